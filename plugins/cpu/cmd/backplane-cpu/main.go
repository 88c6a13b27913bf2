// Command backplane-cpu serves the cpu backend as a plugin process.
package main

import (
	"github.com/backplane/backplane/plugins/cpu"
	"github.com/backplane/backplane/sdk/plugin"
)

func main() { plugin.Serve(cpu.Provider()) }
