package conformance

import (
	"context"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/backplane/backplane/sdk"
)

// queueMany calls queue, which queues one operation on a held stream, up to most times or as
// often as the stream must take it. It checks that no call blocks, and returns how many it made.
func (t *trial) queueMany(what string, most int, queue func(i int)) (n int) {
	const batch = 100
	issued := t.issued()
	for range t.rounds(1, (t.depth(most)-1)/batch) {
		calls := t.inBackground(func() {
			for i := range batch {
				queue(n + i)
			}
			issued()
		})
		expect(calls.returnsIn(t.timeout/3), "%s blocked, with about %d queued before it", what, n)
		n += batch
	}
	return n
}

var countCases = []Case{
	rule("backend.count.streams", core, "Hundreds of streams can be held at once, each by its own gate.", func(t *trial) {
		first := t.stream()
		c, streams, gates := t.tally(first, many), make([]sdk.Stream, many), make([]func(), many)
		for i := range streams {
			streams[i] = t.stream()
		}
		for i, s := range streams {
			gates[i] = t.hold(s)
			c.mark(s, i)
		}
		for i, s := range streams {
			expect(!get(t.QueryStream(s)), "held stream number %d is reported as idle", i)
		}
		for _, open := range gates[:many-1] {
			open()
		}
		t.blocked(streams[many-1], "only other streams' gates were released")
		gates[many-1]()
		for _, s := range streams {
			t.sync(s)
		}
		c.shows(first, "at the end", many)
	}),
	rule("backend.count.independent", core, "However many streams are held, another runs, as far as the device has queues for them.", func(t *trial) {
		t.openWindow(small)
		n := t.independentStreams(many)
		streams := make([]sdk.Stream, n)
		for i := range streams {
			streams[i] = t.stream()
		}
		r := t.zeroed(streams[0])
		var gates []func()
		for i, s := range streams {
			t.set(s, r, byte(i))
			t.holds(s, fmt.Sprintf("with %d streams held, the buffer", i), r, repeat(small, byte(i)))
			gates = append(gates, t.hold(s))
		}
		for i, s := range slices.Backward(streams) {
			expect(!get(t.QueryStream(s)), "stream number %d of %d is idle before its gate was released", i, n)
			gates[i]()
			t.sync(s)
		}
	}),
	rule("backend.count.gates", core, "One stream takes hundreds of gates, and each opens alone, in any order.", func(t *trial) {
		s, side, n := t.stream(), t.stream(), t.depth(3*many)/3
		for _, backward := range []bool{false, true} {
			c, gates, passed := t.tally(s, n), make([]func(), n), make([]sdk.Event, n)
			for i := range n {
				gates[i] = t.hold(s)
				c.mark(s, i)
				passed[i] = t.recorded(s)
			}
			for i := range n - 1 {
				if backward {
					gates[n-1-i]()
					continue
				}
				gates[i]()
				ok(t.SyncEvent(t.ctx, passed[i]))
				expect(!get(t.QueryEvent(passed[i+1])), "releasing gate number %d let the stream past the next", i)
			}
			t.blocked(s, "one of its gates is closed")
			c.shows(side, "with one gate closed", map[bool]int{false: n - 1, true: 0}[backward])
			gates[0]()
			gates[n-1]()
			c.shows(s, "at the end", n)
		}
	}),
	rule("backend.count.records", core, "One event can be recorded hundreds of times behind gates, and each wait keeps its own record.", func(t *trial) {
		producer, consumer, side, e := t.stream(), t.stream(), t.stream(), t.event()
		n := t.depth(3*many) / 3
		c, gates, passed := t.tally(side, n), make([]func(), n), make([]sdk.Event, n)
		for i := range n {
			gates[i] = t.hold(producer)
			ok(t.RecordEvent(e, producer))
			ok(t.WaitEvent(consumer, e))
			c.mark(consumer, i)
			passed[i] = t.recorded(consumer)
		}
		for i := range n {
			expect(!get(t.QueryEvent(e)), "the event is complete, with %d of its %d records still held", n-i, n)
			expect(!get(t.QueryEvent(passed[i])), "the wait for record number %d ended before its gate was released", i)
			if i%50 == 0 {
				c.shows(side, "on the way", i)
			}
			gates[i]()
			ok(t.SyncEvent(t.ctx, passed[i]))
		}
		c.shows(consumer, "at the end", n)
	}),
	rule("backend.count.waits", core, "Each of a stream's hundreds of waits holds it, and each of an event's hundreds of waiters is held.", func(t *trial) {
		held, other, consumer, n := t.stream(), t.stream(), t.stream(), t.depth(2*many)/2-1
		events := make([]sdk.Event, n)
		for i := range events {
			events[i] = t.event()
		}
		for _, last := range []int{0, t.rng.IntN(n), n - 1} {
			open, openOther := t.hold(held), t.hold(other)
			for i, e := range events {
				ok(t.RecordEvent(e, map[bool]sdk.Stream{true: held, false: other}[i == last]))
				ok(t.WaitEvent(consumer, e))
			}
			openOther()
			t.sync(other)
			t.blocked(consumer, fmt.Sprintf("number %d of its %d waits is for an event behind a gate", last, n))
			open()
			t.sync(consumer)
		}
		waiters := make([]sdk.Stream, many/2)
		for i := range waiters {
			waiters[i] = t.stream()
		}
		t.hold(held)
		e := t.recorded(held)
		for _, s := range waiters {
			ok(t.WaitEvent(s, e))
		}
		t.blocked(waiters[len(waiters)-1], "it waits for an event behind a gate")
		for i, s := range waiters {
			expect(!get(t.QueryStream(s)), "waiter number %d of an event behind a gate is idle", i)
		}
	}),
	rule("backend.count.operations", core, "A held stream takes thousands of operations without blocking, or as many as it declares, and runs each once.", func(t *trial) {
		s, side := t.stream(), t.stream()
		c, scratch, open := t.tally(s, t.depth(70_000)), t.alloc(4), t.hold(s)
		n := t.queueMany("a fill", 70_000, func(i int) { c.mark(s, i) })
		expect(!get(t.QueryStream(s)), "a held stream with %d operations is reported as idle", n)
		c.shows(side, "while the stream is held", 0)
		open()
		c.shows(s, "at the end", n)

		// Beyond its depth a call may block, and still nothing may be lost or swapped.
		c, n = t.tally(s, 1500), 0
		whileHeld(t.hold(s), func() {
			for i := range t.rounds(600, 1500) {
				ok(t.Fill(s, scratch, uint32(i+1), 4))
				ok(t.Copy(s, c.cells.Slice(4*int64(i), 4), scratch))
				n++
			}
		})
		c.shows(s, "after fills and copies in turn", n)
	}).slowly(), // The loop bounds the time to queue them. XLA takes many times as long to run them.
	rule("backend.count.every-operation", core, "A held stream takes as many operations of every kind without blocking.", func(t *trial) {
		s, other, e := t.stream(), t.stream(), t.event()
		record := job{name: "a record", queue: func(s sdk.Stream) { ok(t.RecordEvent(e, s)) }}
		for _, j := range append(t.jobs(s, small)[3:], record) { // Fills have a case of their own.
			open := t.hold(s)
			t.queueMany(j.name, 2200, func(int) { j.queue(s) })
			open()
			t.sync(s)
		}
		t.hold(other)
		ok(t.RecordEvent(e, other))
		t.queueMany("a wait", 2200, func(int) { ok(t.WaitEvent(s, e)) })
	}),
	rule("backend.count.launches", sdk.CapKernels, "Thousands of launches, behind a gate or in a graph, each run once with their own arguments.", func(t *trial) {
		s, k := t.stream(), t.kernel("bp_axpy")
		y, x, sum := t.zeroed(s), t.holding(s, ramp(1)), 0
		launch := func(i int) {
			a := 1 + i/2%2 + i/3000 // No period divides a ring's length, and the sum stays exact.
			if i%7 == 0 {
				a = 0
			}
			ok(t.Launch(s, over(k, sdk.Arg{Region: y}, sdk.Arg{Region: x}, float(float32(a)))))
			sum += a
		}
		open := t.hold(s)
		t.queueMany("a launch", 4200, launch)
		open()
		t.holds(s, "the sum", y, ramp(float32(sum)))
		if t.has(sdk.CapCapture) {
			ok(t.LaunchGraph(s, t.capture(s, func() {
				for i := range t.rounds(many, 2100) {
					launch(i)
				}
			})))
			t.holds(s, "the sum after a graph", y, ramp(float32(sum)))
		}
	}),
	rule("backend.count.callbacks", sdk.CapCallbacks, "Hundreds of callbacks can wait behind a gate, and each then runs once, in order.", func(t *trial) {
		s, issued, n := t.stream(), t.issued(), t.depth(2200)/2-1
		var ran, misplaced atomic.Int64
		open := t.hold(s)
		queue := t.inBackground(func() {
			for i := range int64(n) {
				ok(t.Callback(s, func() {
					if ran.Add(1) != i+1 {
						misplaced.Add(1)
					}
				}))
			}
			issued()
		})
		expect(queue.returnsIn(t.timeout/3), "queuing %d callbacks blocked", n)
		t.blocked(s, "it is held")
		expect(ran.Load() == 0, "%d callbacks ran while their stream was held", ran.Load())
		open()
		t.sync(s)
		expect(ran.Load() == int64(n) && misplaced.Load() == 0, "%d of %d ran, %d of them out of order", ran.Load(), n, misplaced.Load())
	}),
	rule("backend.count.waiters", core, "Dozens of threads can wait for one stream or event; all wake, and one that gives up disturbs no other.", func(t *trial) {
		s, r := t.stream(), t.alloc(small)
		open := t.hold(s)
		waits := t.waits(s, t.recorded(s), r)
		quit, cancel := context.WithCancel(t.ctx)
		defer cancel()
		var quitters, stayers []*background
		for range 10 {
			for name, wait := range waits {
				quitters = append(quitters, t.inBackground(func() { refused(name, wait(quit), context.Canceled) }))
				stayers = append(stayers, t.inBackground(func() { ok(wait(t.ctx)) }))
			}
			if len(quitters) == len(waits) {
				time.Sleep(patience) // Whoever comes first may be made to wait for the rest.
			}
		}
		time.Sleep(patience)
		cancel()
		for _, b := range quitters {
			b.join()
		}
		t.blocked(s, "it is held")
		expect(!slices.ContainsFunc(stayers, (*background).returned), "a wait returned although its stream is held")
		open()
	}),
	rule("backend.count.live-handles", core, "Thousands of live events and allocations stay apart.", func(t *trial) {
		t.openWindow(small)
		held, free := t.stream(), t.stream()
		var buffers []sdk.Region
		for i := range t.rounds(many, 1100) {
			buffers = append(buffers, t.alloc(64))
			ok(t.Fill(free, buffers[i], uint32(i), 4))
		}
		for i, r := range buffers {
			t.holds(free, fmt.Sprintf("allocation number %d", i), r, filled(64, uint32(i), 4))
		}
		t.hold(held)
		var events []sdk.Event
		isHeld := func(i int) bool { return i%11 == 0 }
		for i := range t.rounds(many, min(4200, 10*t.depth(4200))) {
			events = append(events, t.recorded(map[bool]sdk.Stream{true: held, false: free}[isHeld(i)]))
		}
		t.sync(free)
		for i, e := range events {
			expect(get(t.QueryEvent(e)) != isHeld(i), "event number %d of %d has another's state", i, len(events))
		}
	}),
	rule("backend.count.old-handles", core, "Old handles keep their meaning while thousands of others come and go, and an event or a stream never wears out.", func(t *trial) {
		held, s, e, issued := t.stream(), t.stream(), t.event(), t.issued()
		old, r := t.holding(s, noise(small, 1)), t.alloc(small)
		for range t.rounds(20, 1100) { // Freeing may wait for a gate, so this comes first.
			m := get(t.Alloc(small, sdk.AllocOptions{}))
			t.set(s, sdk.Region{Memory: m, Size: small}, 0)
			t.sync(s)
			ok(t.Free(m))
		}
		t.holds(s, "an old allocation", old, noise(small, 1))
		open, pending := t.hold(held), t.recorded(held)
		for range t.rounds(20, 1100) {
			ok(t.DestroyStream(get(t.NewStream(t.streamOptions))))
			t.hold(s)()
		}
		for range t.rounds(3, 700) {
			for range 100 {
				passing := get(t.NewEvent(t.eventOptions))
				ok(t.RecordEvent(passing, s))
				ok(t.DestroyEvent(passing))
				ok(t.RecordEvent(e, s))
			}
			issued()
			t.sync(s)
		}
		t.pending(pending, "it is an old one behind a gate")
		t.blocked(held, "its old gate is closed")
		t.hold(s)
		t.unfinished(s, e, "the stream is held after much use")
		t.set(held, r, 1)
		open()
		t.holds(held, "what the old stream wrote", r, repeat(small, 1))
	}),
}
