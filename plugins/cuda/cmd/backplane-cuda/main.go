// Command backplane-cuda serves the cuda backend as a plugin process.
package main

import (
	"github.com/backplane/backplane/plugins/cuda"
	"github.com/backplane/backplane/sdk/plugin"
)

func main() { plugin.Serve(cuda.Provider()) }
