package conformance

import (
	"context"
	"time"

	"github.com/backplane/backplane/sdk"
)

var eventCases = []Case{
	rule("backend.event.unrecorded", core, "An event that was never recorded is complete, and waiting for it holds nothing.", func(t *trial) {
		s, e := t.stream(), t.event()
		expect(get(t.QueryEvent(e)), "an unrecorded event is pending")
		ok(t.SyncEvent(t.ctx, e))
		ok(t.WaitEvent(s, e))
		t.sync(s)
	}),
	rule("backend.event.query", core, "A query says that an event is pending until the work before it has finished.", func(t *trial) {
		s := t.stream()
		open := t.hold(s)
		e := t.recorded(s)
		t.blocked(s, "it is held")
		expect(!get(t.QueryEvent(e)), "an event behind a gate is reported as complete")
		open()
		t.sync(s)
		expect(get(t.QueryEvent(e)), "an event is pending on an idle stream")
	}),
	rule("backend.event.sync", core, "A wait for an event returns only when the work before it has finished.", func(t *trial) {
		s, side := t.stream(), t.stream()
		r := t.zeroed(s)
		open := t.hold(s)
		t.set(s, r, 1)
		e := t.recorded(s)
		t.pending(e, "its stream is held")
		whileHeld(open, func() {
			ok(t.SyncEvent(context.WithoutCancel(t.ctx), e))
			t.holds(side, "the buffer, after the wait", r, repeat(small, 1))
		})
	}),
	rule("backend.event.covers-earlier-only", core, "An event does not wait for work that is queued after it.", func(t *trial) {
		s := t.stream()
		first := t.hold(s)
		e := t.recorded(s)
		t.hold(s)
		first()
		ok(t.SyncEvent(t.ctx, e))
	}),
	rule("backend.event.wait", core, "A stream that waits for an event runs nothing more until the event is complete.", func(t *trial) {
		producer, consumer := t.stream(), t.stream()
		src, dst := t.zeroed(producer), t.zeroed(consumer)
		open := t.hold(producer)
		t.set(producer, src, 1)
		ok(t.WaitEvent(consumer, t.recorded(producer)))
		ok(t.Copy(consumer, dst, src))
		t.blocked(consumer, "it waits for an event behind a gate")
		open()
		t.holds(consumer, "the consumer's copy", dst, repeat(small, 1))
	}),
	rule("backend.event.wait-own-stream", core, "A stream may wait for its own event.", func(t *trial) {
		s := t.stream()
		open := t.hold(s)
		ok(t.WaitEvent(s, t.recorded(s)))
		open()
		t.sync(s)
	}),
	rule("backend.event.many-waiters", core, "Every stream that waits for one event is held by it.", func(t *trial) {
		producer, consumers := t.stream(), []sdk.Stream{t.stream(), t.stream(), t.stream()}
		t.hold(producer)
		e := t.recorded(producer)
		for _, s := range consumers {
			ok(t.WaitEvent(s, e))
		}
		for _, s := range consumers {
			t.blocked(s, "it waits for an event behind a gate")
		}
	}),
	rule("backend.event.many-waits", core, "A stream that waits for several events is held by each of them.", func(t *trial) {
		a, b, consumer := t.stream(), t.stream(), t.stream()
		t.hold(a)
		openB := t.hold(b)
		ok(t.WaitEvent(consumer, t.recorded(a)))
		ok(t.WaitEvent(consumer, t.recorded(b)))
		openB()
		t.blocked(consumer, "the first of its two events is pending")
	}),
	rule("backend.event.transitive", core, "An event covers what its stream waits for.", func(t *trial) {
		a, b := t.stream(), t.stream()
		t.hold(a)
		ok(t.WaitEvent(b, t.recorded(a)))
		t.pending(t.recorded(b), "its stream waits for a held one")
	}),
	rule("backend.event.rerecord", core, "Recording a complete event again makes it pending again.", func(t *trial) {
		s := t.stream()
		e := t.recorded(s)
		ok(t.SyncEvent(t.ctx, e))
		t.hold(s)
		ok(t.RecordEvent(e, s))
		t.pending(e, "its latest record is behind a gate")
	}),
	rule("backend.event.latest-counts", core, "Of an event's records on several streams, only the latest counts.", func(t *trial) {
		held, free := t.stream(), t.stream()
		t.hold(held)
		e := t.recorded(held)
		ok(t.RecordEvent(e, free))
		t.sync(free)
		expect(get(t.QueryEvent(e)), "the event is pending although its latest record is complete")
	}),
	rule("backend.event.wait-binds", core, "A wait keeps the record that was the latest when it was queued.", func(t *trial) {
		held, consumer, free := t.stream(), t.stream(), t.stream()
		t.hold(held)
		e, open := t.recorded(held), t.hold(consumer)
		ok(t.WaitEvent(consumer, e))
		ok(t.RecordEvent(e, free))
		open()
		t.blocked(consumer, "the record that it waits for is behind a gate")
	}),
	rule("backend.event.destroy-pending", core, "Destroying a pending event returns at once, and waits for it keep their meaning.", func(t *trial) {
		producer, consumer, e := t.stream(), t.stream(), get(t.NewEvent(sdk.EventOptions{}))
		t.hold(producer)
		ok(t.RecordEvent(e, producer))
		ok(t.WaitEvent(consumer, e))
		ok(t.DestroyEvent(e))
		t.blocked(consumer, "the destroyed event that it waits for is behind a gate")
	}),
	rule("backend.event.elapsed", sdk.CapTiming, "The time between two events is the time between the stream's reaching them.", func(t *trial) {
		s, outer := t.stream(), time.Now()
		start := t.timed(s)
		ok(t.SyncEvent(t.ctx, start))
		inner, open := time.Now(), t.hold(s)
		end := t.timed(s)
		t.blocked(s, "it is held")
		least := time.Since(inner)
		open()
		t.sync(s)
		elapsed, most := get(t.Elapsed(start, end)), time.Since(outer)
		expect(elapsed >= least*8/10 && elapsed <= most*12/10, "%v elapsed, and the host's clock says %v to %v", elapsed, least, most)
	}),
	rule("backend.event.elapsed-pending", sdk.CapTiming, "The time to a pending event is the not-ready error, which harms no later call.", func(t *trial) {
		s := t.stream()
		start, open := t.timed(s), t.hold(s)
		end := t.timed(s)
		refused("the time to a pending event", errOf(t.Elapsed(start, end)), sdk.ErrNotReady)
		open()
		t.sync(s)
		ok(errOf(t.Elapsed(start, end)))
	}),
	rule("backend.event.peer-wait", sdk.CapPeer, "A stream can wait for an event of another device.", func(t *trial) {
		other, s := t.peer(), t.stream()
		producer := other.stream()
		other.hold(producer)
		ok(t.WaitPeerEvent(s, 1, other.recorded(producer)))
		t.blocked(s, "it waits for another device's event behind a gate")
	}),
}
