package plugin_test

import (
	"fmt"

	"github.com/backplane/backplane/plugins/cpu"
	"github.com/backplane/backplane/sdk/plugin"
)

func ExampleServeIfRequested() {
	plugin.ServeIfRequested(cpu.Provider())
	fmt.Println("this is the program, and not its plugin")
	// Output: this is the program, and not its plugin
}
