package kernels

import (
	"errors"
	"fmt"

	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/conformance/internal/feature"
	"github.com/backplane/backplane/conformance/internal/harness"
	"github.com/backplane/backplane/conformance/internal/probes"
	"github.com/backplane/backplane/conformance/internal/sample"
	"github.com/backplane/backplane/sdk"
)

// The checks here are about how a backend makes a library call.

// checkLibraryLaunches calls bp_fill with geometries that no kernel could have, with attributes that must be refused, and with
// an empty buffer after one that is not.
func checkLibraryLaunches(t *harness.Trial, s sdk.Stream, fill sdk.Kernel) {
	out := t.Memory(small)
	l := probes.Alone(fill, sdk.Arg{Region: out}, sdk.Arg{})
	launches := []func() error{func() error { return t.Launch(s, l) }}
	if t.HasFeature(feature.ExtendedLaunches) {
		launches = append(launches, func() error { return launchWith(t, s, l, sdk.LaunchAttributes{}) })
		for _, a := range everyAttribute() {
			if a.Check(t.Info.Properties, l.Grid) != nil {
				expectNotRun(t, s, "a library call", &sdk.ExtendedLaunch{Launch: *l, LaunchAttributes: a})
			}
		}
	}
	for _, launch := range launches {
		for _, shape := range [][2]sdk.Dim{{probes.Line(3), probes.Line(8192)}, {along(2, 70_001), probes.Line(1)}} {
			l.Grid, l.Block = shape[0], shape[1]
			l.Args[1].Bits++
			check.During(fmt.Sprintf("a call with %v blocks of %v threads", l.Grid, l.Block), func() {
				check.OK(launch())
				harness.ExpectValues[uint32](t, s, "the output", out, sample.Filled(small, uint32(l.Args[1].Bits), 4))
			})
		}
		l.Args[0] = sdk.Arg{}
		l.Args[1].Bits++
		check.OK(launch())
		harness.ExpectValues[uint32](t, s, "the last call's buffer, after a call with none,", out,
			sample.Filled(small, uint32(l.Args[1].Bits-1), 4))
		l.Args[0].Region = out
	}
}

// checkCallCounts checks, if the library has bp_count, that a launch makes one call whatever its grid, and that each of the
// modules has a count of its own.
func checkCallCounts(t *harness.Trial, s sdk.Stream, modules ...sdk.Module) {
	for round, blocks := range []uint32{1, 7, 300, 1} {
		for _, m := range modules {
			k, err := t.Kernel(m, "bp_count", nil)
			if errors.Is(err, sdk.ErrNotFound) {
				return
			}
			l := probes.OverArray(check.Get(k, err))
			l.Grid.X = blocks
			check.Refused(fmt.Sprintf("launch number %d of bp_count", round+1), t.Refusal(s, t.Launch(s, l)), sdk.ErrWorkFailed,
				fmt.Sprintf("call %d of bp_count", round+1))
		}
	}
}
