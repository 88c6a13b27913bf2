// Command backplane-hip serves the hip backend as a plugin process.
package main

import (
	"github.com/backplane/backplane/plugins/hip"
	"github.com/backplane/backplane/sdk/plugin"
)

func main() { plugin.Serve(hip.Provider()) }
