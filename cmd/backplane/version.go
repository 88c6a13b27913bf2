package main

import (
	"context"
	"fmt"
	"runtime"
	"runtime/debug"

	"github.com/backplane/backplane/conformance"
)

// release is set by "make dist".
var release string

func moduleVersion() string {
	if info, ok := debug.ReadBuildInfo(); ok && release == "" {
		return info.Main.Version
	}
	return release
}

func version(_ context.Context, args []string) error {
	if _, err := parse(newFlags(), args, 0); err != nil {
		return err
	}
	fmt.Printf("backplane %s, suite %s, %s %s/%s\n", moduleVersion(), conformance.SuiteVersion, runtime.Version(), runtime.GOOS, runtime.GOARCH)
	return nil
}
