package harness

import (
	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/sdk"
)

func (t *Trial) Stream() sdk.Stream { return t.Own(check.Get(t.NewStream(t.StreamOptions))) }

func (t *Trial) Own(s sdk.Stream) sdk.Stream {
	t.AtEnd(Settle, func() { t.Sync(s) })
	t.AtEnd(Release, func() { check.OK(t.DestroyStream(s)) })
	return s
}

func (t *Trial) Sync(s sdk.Stream) { check.OK(t.SyncStream(t.Ctx, s)) }

func (t *Trial) EventWith(opts sdk.EventOptions) sdk.Event {
	e := check.Get(t.NewEvent(opts))
	t.AtEnd(Release, func() { check.OK(t.DestroyEvent(e)) })
	return e
}

func (t *Trial) Event() sdk.Event { return t.EventWith(t.EventOptions) }

func (t *Trial) Recorded(s sdk.Stream) sdk.Event {
	e := t.Event()
	check.OK(t.RecordEvent(e, s))
	return e
}

func (t *Trial) Timed(s sdk.Stream) sdk.Event {
	e := t.EventWith(sdk.EventOptions{Timing: true})
	check.OK(t.RecordEvent(e, s))
	return e
}

// Follow makes s wait for what is queued on earlier.
func (t *Trial) Follow(s, earlier sdk.Stream) { check.OK(t.WaitEvent(s, t.Recorded(earlier))) }

// Gate closes a gate on s, and returns the function that opens it.
func (t *Trial) Gate(s sdk.Stream) (open func()) {
	check.That(t.Has(sdk.CapGates), "the device does not declare gates, which every certified backend has")
	g := check.Get(t.Hold(s))
	return t.AtEnd(Unblock, func() { check.OK(t.Release(g)) })
}

func (t *Trial) Capture(s sdk.Stream, queue func()) sdk.Graph {
	check.OK(t.BeginCapture(s))
	seen := check.Catch(queue)
	g, err := t.EndCapture(s)
	if err == nil {
		t.AtEnd(Release, func() { check.OK(t.DestroyGraph(g)) })
	}
	check.That(seen == "", "%s", seen)
	return check.Get(g, err)
}

// RunAsGraph captures the work that queue puts on s, and launches the graph on s.
func (t *Trial) RunAsGraph(s sdk.Stream, queue func()) {
	check.OK(t.LaunchGraph(s, t.Capture(s, queue)))
}

// Many is more than a table that is indexed by a byte holds.
const Many = 300

// defaultQueueDepth is how many unfinished operations a stream must take without blocking if its device does not
// declare [sdk.PropQueueDepth]. The host does not hold back a producer on such a device, so the suite expects its queues
// to have no limit in practice. No case queues more than this behind one gate.
const defaultQueueDepth = 70_000

// QueueDepth returns how many operations, up to most, a case may queue on one held stream and expect no call to block.
func (t *Trial) QueueDepth(most int) int {
	depth, declared := t.Info.Properties.Int(sdk.PropQueueDepth)
	if !declared {
		depth = defaultQueueDepth
	}
	return min(most, int(depth))
}

// IndependentStreams returns how many streams, up to most, must be able to stand still side by
// side. A GPU has few queues, and one held stream there holds up those that share its queue.
// NVIDIA's have half as many for copies as they declare for kernels.
func (t *Trial) IndependentStreams(most int) int {
	switch queues, declared := t.Info.Properties.Int(sdk.PropHardwareQueues); {
	case t.Info.Accelerator:
		return min(most, max(int(queues)/2, 2))
	case declared:
		return min(most, max(int(queues), 2))
	}
	return most
}
