package conformance

import "github.com/backplane/backplane/sdk"

func (t *trial) stream() sdk.Stream { return t.own(get(t.NewStream(t.streamOptions))) }

func (t *trial) own(s sdk.Stream) sdk.Stream {
	t.atEnd(settle, func() { t.sync(s) })
	t.atEnd(release, func() { ok(t.DestroyStream(s)) })
	return s
}

func (t *trial) sync(s sdk.Stream) { ok(t.SyncStream(t.ctx, s)) }

func (t *trial) eventWith(opts sdk.EventOptions) sdk.Event {
	e := get(t.NewEvent(opts))
	t.atEnd(release, func() { ok(t.DestroyEvent(e)) })
	return e
}

func (t *trial) event() sdk.Event { return t.eventWith(t.eventOptions) }

func (t *trial) recorded(s sdk.Stream) sdk.Event {
	e := t.event()
	ok(t.RecordEvent(e, s))
	return e
}

func (t *trial) timed(s sdk.Stream) sdk.Event {
	e := t.eventWith(sdk.EventOptions{Timing: true})
	ok(t.RecordEvent(e, s))
	return e
}

// follow makes s wait for what is queued on earlier.
func (t *trial) follow(s, earlier sdk.Stream) { ok(t.WaitEvent(s, t.recorded(earlier))) }

// hold closes a gate on s, and returns the function that opens it.
func (t *trial) hold(s sdk.Stream) (open func()) {
	expect(t.info.Capabilities.Has(sdk.CapGates), "the device does not declare gates, which every certified backend has")
	g := get(t.Hold(s))
	return t.atEnd(unblock, func() { ok(t.Release(g)) })
}

func (t *trial) capture(s sdk.Stream, queue func()) sdk.Graph {
	ok(t.BeginCapture(s))
	seen := catch(queue)
	g, err := t.EndCapture(s)
	if err == nil {
		t.atEnd(release, func() { ok(t.DestroyGraph(g)) })
	}
	expect(seen == "", "%s", seen)
	return get(g, err)
}

// many is more than a table that is indexed by a byte holds.
const many = 300

// depth returns how many operations, up to most, one held stream must take without blocking.
func (t *trial) depth(most int) int {
	depth, declared := t.info.Properties.Int(sdk.PropQueueDepth)
	switch {
	case declared:
		return min(most, int(depth))
	case t.info.Accelerator: // Plugins older than properties cannot say, and every GPU's queue is bounded.
		return min(most, 500)
	}
	return most
}

// independentStreams returns how many streams, up to most, must be able to stand still side by
// side. A GPU has few queues, and one held stream there holds up those that share its queue.
// NVIDIA's have half as many for copies as they declare for kernels.
func (t *trial) independentStreams(most int) int {
	switch queues, declared := t.info.Properties.Int(sdk.PropHardwareQueues); {
	case t.info.Accelerator:
		return min(most, max(int(queues)/2, 2))
	case declared:
		return min(most, max(int(queues), 2))
	}
	return most
}
