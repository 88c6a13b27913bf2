// Command backplane-xla serves the xla backend as a plugin process.
package main

import (
	"github.com/backplane/backplane/plugins/xla"
	"github.com/backplane/backplane/sdk/plugin"
)

func main() { plugin.Serve(xla.Provider()) }
