package plugin

import (
	"fmt"
	"os"

	"github.com/backplane/backplane/internal/driver"
	"github.com/backplane/backplane/internal/transport/cabi"
	"github.com/backplane/backplane/sdk"
)

// Serve serves the backend to the host that started this process, and never returns: the process exits when the host
// is done. If no host started the process, Serve prints what the executable is for, and exits with status 1.
func Serve(backend sdk.Provider) {
	if !requested() {
		exit("This is the Backplane plugin %q. Put its folder on BACKPLANE_PLUGIN_PATH, or run: backplane conform %s", backend.Name, os.Args[0])
	}
	run(backend.New())
}

// ServeIfRequested returns at once, unless a host started this process as a copy of the host's own program. In such a
// copy it serves what the host asked for, which is one of backends or a plugin's shared library, and then exits. Call
// it first in main or TestMain.
func ServeIfRequested(backends ...sdk.Provider) {
	if !requested() {
		return
	}
	if path := os.Getenv(driver.EnvLibrary); path != "" {
		run(cabi.New(path))
	}
	name := os.Getenv(driver.EnvBackend)
	for _, backend := range backends {
		if backend.Name == name {
			run(backend.New())
		}
	}
	exit("%s does not pass the backend %q to plugin.ServeIfRequested", os.Args[0], name)
}

// run serves backend until the host is done, and exits.
func run(backend sdk.Backend) {
	// A backend may be a host itself, or start a program that is one, and their plugins must not inherit this request.
	_, _ = os.Unsetenv(driver.EnvBackend), os.Unsetenv(driver.EnvLibrary) // Only a bad name fails.
	serveHost(backend)
	os.Exit(0)
}

func exit(format string, args ...any) {
	fmt.Fprintf(os.Stderr, format+"\n", args...)
	os.Exit(1)
}
