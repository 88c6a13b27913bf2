package streams

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync/atomic"

	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/conformance/internal/feature"
	"github.com/backplane/backplane/conformance/internal/harness"
	"github.com/backplane/backplane/conformance/internal/probes"
	"github.com/backplane/backplane/sdk"
)

// The checks here are about a failure that a backend keeps for too long, or gives to too many.

// checkFailureAmongWaiters starts every call that reports a failure, and one more that gives up, before the work fails.
func checkFailureAmongWaiters(t *harness.Trial) {
	s, r, fail := t.Stream(), t.Memory(small), t.Failing()
	for round := range t.Rounds(2, 4) {
		open := t.Gate(s)
		fail(s)
		var reports atomic.Int32
		calls := slices.Collect(maps.Values(clearers(t, s, r)))
		if round%2 == 1 {
			calls = append(calls, func() error {
				ctx, cancel := context.WithTimeout(t.Ctx, check.Patience/10)
				defer cancel()
				return t.SyncStream(ctx, s)
			})
		}
		harness.WhileBrieflyHeld(open, func() {
			check.Together(len(calls), func(i int) {
				if errors.Is(calls[i](), sdk.ErrWorkFailed) {
					reports.Add(1)
				}
			})
		})
		check.That(reports.Load() == 1, "%d of %d waits reported one failure", reports.Load(), len(calls))
		t.Sync(s)
	}
}

// checkPassingFailures runs the same work while it must fail and while it must not. The work is a kernel in Go that looks at
// a flag, and each way of writing memory that is at times read-only.
func checkPassingFailures(t *harness.Trial) {
	s := t.Stream()
	if t.HasFeature(feature.Format(sdk.FormatGo)) {
		var fails atomic.Bool
		m := t.Load(sdk.Source{Format: sdk.FormatGo, Funcs: map[string]sdk.KernelFunc{"moody": func(*sdk.Work) error {
			return map[bool]error{true: errors.New("on purpose")}[fails.Load()]
		}}})
		l := probes.OverArray(check.Get(t.Kernel(m, "moody", nil)))
		checkPassing(t, s, harness.Writer{Name: "a kernel", Queue: func(s sdk.Stream) error { return t.Launch(s, l) }}, fails.Store)
	}
	if !t.IsIsolated() && t.SurvivesFaults() {
		r := harness.PlacedMemory(t, small)
		for _, w := range t.Writers(s, r) {
			checkPassing(t, s, w, func(fails bool) { t.Protect(r, map[bool]sdk.Protection{true: sdk.ReadOnly}[fails]) })
		}
	}
}

// checkPassing runs w and a graph of it in turn, and lets setFailing make them fail every other time.
func checkPassing(t *harness.Trial, s sdk.Stream, w harness.Writer, setFailing func(bool)) {
	runs := []func(sdk.Stream) error{w.Queue}
	if t.Has(sdk.CapCapture) && !w.Direct {
		g := t.Capture(s, func() { check.OK(w.Queue(s)) })
		runs = append(runs, func(s sdk.Stream) error { return t.LaunchGraph(s, g) })
	}
	for round, fails := range []bool{false, true, false, true, false} {
		setFailing(fails)
		for i, run := range runs {
			err := t.Refusal(s, run(s))
			check.That((err != nil) == fails, "in round %d, %s gave %v; it had cause to fail: %t; captured: %t", round, w.Name, err, fails, i > 0)
		}
	}
}
