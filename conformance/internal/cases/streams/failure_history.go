package streams

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync/atomic"

	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/conformance/internal/feature"
	"github.com/backplane/backplane/conformance/internal/harness"
	"github.com/backplane/backplane/conformance/internal/probes"
	"github.com/backplane/backplane/sdk"
)

// The checks here are about a failure that a backend keeps for too long, forgets, or gives to too many.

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

// checkMarksAgain has streams wait for a failed record that they already come after. Such a wait adds no order, so a backend
// may drop it, but it still brings the failure.
func checkMarksAgain(t *harness.Trial) {
	own, other, fail, chosen := t.Stream(), t.Stream(), t.Failing(), t.Variant
	for round := range t.Rounds(2, 8) {
		t.Vary(chosen)
		fail(own)
		failed := t.Recorded(own)
		check.Refused("a wait for the failed work", t.SyncStream(t.Ctx, own), sdk.ErrWorkFailed)
		if round/2%2 == 1 { // The other stream comes after a later record, which has no failure.
			t.Follow(other, own)
		}
		for i, s := range []sdk.Stream{own, other, own, other} {
			open := func() {}
			if round%2 == 1 {
				open = t.Gate(s)
			}
			check.OK(t.WaitEvent(s, failed))
			after := t.Recorded(s)
			open()
			what := fmt.Sprintf("after wait number %d for a failed record, which the stream itself has made: %t,", i+1, s == own)
			check.Refused(what+" a wait for an event", t.SyncEvent(t.Ctx, after), sdk.ErrWorkFailed)
			check.Refused(what+" a wait for the stream", t.SyncStream(t.Ctx, s), sdk.ErrWorkFailed)
		}
	}
}

// checkPassingFailures runs the same work while it must fail and while it must not. The work is a kernel in Go that looks at
// a flag, and a fill of memory that is at times read-only.
func checkPassingFailures(t *harness.Trial) {
	s := t.Stream()
	if t.HasFeature(feature.Format(sdk.FormatGo)) {
		var fails atomic.Bool
		m := t.Load(sdk.Source{Format: sdk.FormatGo, Funcs: map[string]sdk.KernelFunc{"moody": func(*sdk.Work) error {
			return map[bool]error{true: errors.New("on purpose")}[fails.Load()]
		}}})
		l := probes.OverArray(check.Get(t.Kernel(m, "moody", nil)))
		checkPassing(t, s, "a kernel", func() error { return t.Launch(s, l) }, fails.Store)
	}
	if !t.IsIsolated() && t.SurvivesFaults() {
		r := harness.PlacedMemory(t, small)
		checkPassing(t, s, "a fill", func() error { return t.Fill(s, r, 1, 1) },
			func(fails bool) { t.Protect(r, map[bool]sdk.Protection{true: sdk.ReadOnly}[fails]) })
	}
}

// checkPassing runs the work that queue puts on s, and a graph of that work. It lets setFailing make them fail every other time.
func checkPassing(t *harness.Trial, s sdk.Stream, what string, queue func() error, setFailing func(bool)) {
	runs := []func() error{queue}
	if t.Has(sdk.CapCapture) {
		g := t.Capture(s, func() { check.OK(queue()) })
		runs = append(runs, func() error { return t.LaunchGraph(s, g) })
	}
	for round, fails := range []bool{false, true, false, true, false} {
		setFailing(fails)
		for i, run := range runs {
			err := t.Refusal(s, run())
			check.That((err != nil) == fails, "in round %d, %s gave %v; it had cause to fail: %t; captured: %t", round, what, err, fails, i > 0)
		}
	}
}

// checkTransfersReport reads r and then writes it, each time after failed work on s. A backend may have other code for a
// context that cannot end.
func checkTransfersReport(t *harness.Trial, s sdk.Stream, r sdk.Region, fail func(sdk.Stream)) {
	data := make([]byte, r.Size)
	for _, ctx := range []context.Context{t.Ctx, context.WithoutCancel(t.Ctx)} {
		fail(s)
		check.Refused(fmt.Sprintf("a read of %d bytes", r.Size), t.Read(ctx, s, data, r), sdk.ErrWorkFailed)
		clear(data)
		fail(s)
		// Either may report it, and exactly one must.
		wrote, waited := t.Write(ctx, s, r, data), t.SyncStream(t.Ctx, s)
		check.That((wrote == nil) != (waited == nil), "after failed work, a write of %d bytes gave %v, and a wait then %v", r.Size, wrote, waited)
		check.Refused("a write and a wait", errors.Join(wrote, waited), sdk.ErrWorkFailed)
		if wrote == nil {
			t.Expect(s, "what a write wrote on a marked stream", r, data)
		}
		t.Set(s, r, 1)
	}
}
