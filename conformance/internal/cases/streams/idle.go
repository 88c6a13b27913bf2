package streams

import (
	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/conformance/internal/feature"
	"github.com/backplane/backplane/conformance/internal/harness"
	"github.com/backplane/backplane/sdk"
)

// leaveIdle makes streams that have no work to run, and still have something to remember: a failure, or a capture. A backend
// may give an idle stream's resources back after a while, and lose that. The result checks that nothing was lost.
func leaveIdle(t *harness.Trial) (expectUnchanged func()) {
	expectMark, expectCapture := func() {}, func() {}
	if t.Has(sdk.CapKernels) && t.HasFeature(feature.FailingWork) {
		s := t.Stream()
		t.Failing()(s)
		failed := t.Recorded(s)
		expectMark = func() {
			check.Refused("a wait for an event after failed work", t.SyncEvent(t.Ctx, failed), sdk.ErrWorkFailed)
			check.Refused("a wait for the stream of that work", t.SyncStream(t.Ctx, s), sdk.ErrWorkFailed)
		}
	}
	if t.Has(sdk.CapCapture) {
		s := t.Stream()
		earlier, open := newWitness(t, s), newWitness(t, s)
		g := t.Capture(s, func() { earlier.queue(s) })
		check.OK(t.BeginCapture(s))
		var ended sdk.Graph
		end := t.AtEnd(harness.Unblock, func() {
			ended = check.Get(t.EndCapture(s))
			t.AtEnd(harness.Release, func() { check.OK(t.DestroyGraph(ended)) })
		})
		open.queue(s)
		expectCapture = func() {
			end()
			check.OK(t.LaunchGraph(s, g))
			earlier.expect(s, "in a graph")
			check.OK(t.LaunchGraph(s, ended))
			open.expect(s, "in a capture that was open meanwhile")
		}
	}
	return func() { expectMark(); expectCapture() }
}
