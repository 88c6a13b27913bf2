package streams

import (
	"context"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/conformance/internal/harness"
	"github.com/backplane/backplane/conformance/internal/probes"
	"github.com/backplane/backplane/conformance/internal/sample"
	"github.com/backplane/backplane/sdk"
)

// queueMany calls queue, which queues one operation on a stream that one gate holds, up to most times or until the stream
// has as many operations as the device's queue depth allows. It checks that no call blocks, and returns how many calls
// it made.
func queueMany(t *harness.Trial, what string, most int, queue func(i int)) (n int) {
	const batch = 100
	issued, room := t.Issued(), t.QueueDepth(most)-1
	for range t.Rounds(1, (room+batch-1)/batch) {
		first, end := n, min(n+batch, room)
		calls := t.InBackground(func() {
			for i := first; i < end; i++ {
				queue(i)
			}
			issued()
		})
		check.That(calls.ReturnsIn(t.Timeout/3), "%s blocked, with about %d queued before it", what, n)
		n = end
	}
	return n
}

// Counts uses hundreds or thousands of streams, gates, events and operations at once. It finds tables of a fixed size,
// counters that wrap around, and queues that fill before their declared depth.
var Counts = []harness.Case{
	harness.Rule("backend.count.streams", harness.Core,
		"Hundreds of streams can be held at once, each by its own gate.", func(t *harness.Trial) {
			first := t.Stream()
			c, streams, gates := newTally(t, first, harness.Many), t.Streams(harness.Many), make([]func(), harness.Many)
			for i, s := range streams {
				gates[i] = t.Gate(s)
				c.mark(s, i)
			}
			for i, s := range streams {
				check.That(!check.Get(t.QueryStream(s)), "held stream number %d is reported as idle", i)
			}
			for _, open := range gates[:harness.Many-1] {
				open()
			}
			t.ExpectBlocked(streams[harness.Many-1], "only other streams' gates were released")
			gates[harness.Many-1]()
			for _, s := range streams {
				t.Sync(s)
			}
			c.shows(first, "at the end", harness.Many)
		}),
	harness.Rule("backend.count.independent", harness.Core,
		"However many streams are held, another runs, as far as the device has queues for them.", func(t *harness.Trial) {
			t.OpenWindow(small)
			n := t.IndependentStreams(harness.Many)
			streams := t.Streams(n)
			r := t.Zeroed(streams[0])
			var gates []func()
			for i, s := range streams {
				t.ExpectFillWorks(s, fmt.Sprintf("with %d streams held, the buffer", i), r, byte(i))
				gates = append(gates, t.Gate(s))
			}
			for i, s := range slices.Backward(streams) {
				check.That(!check.Get(t.QueryStream(s)), "stream number %d of %d is idle before its gate was released", i, n)
				gates[i]()
				t.Sync(s)
			}
		}),
	harness.Rule("backend.count.gates", harness.Core,
		"One stream takes hundreds of gates, and each opens alone, in any order.", func(t *harness.Trial) {
			s, side, n := t.Stream(), t.Stream(), t.QueueDepth(3*harness.Many)/3
			for _, backward := range []bool{false, true} {
				c, gates, passed := newTally(t, s, n), make([]func(), n), make([]sdk.Event, n)
				for i := range n {
					gates[i] = t.Gate(s)
					c.mark(s, i)
					passed[i] = t.Recorded(s)
				}
				for i := range n - 1 {
					if backward {
						gates[n-1-i]()
						continue
					}
					gates[i]()
					check.OK(t.SyncEvent(t.Ctx, passed[i]))
					check.That(!check.Get(t.QueryEvent(passed[i+1])), "releasing gate number %d let the stream past the next", i)
				}
				t.ExpectBlocked(s, "one of its gates is closed")
				c.shows(side, "with one gate closed", map[bool]int{false: n - 1, true: 0}[backward])
				gates[0]()
				gates[n-1]()
				c.shows(s, "at the end", n)
			}
		}),
	harness.Rule("backend.count.records", harness.Core,
		"One event can be recorded hundreds of times behind gates, and each wait keeps its own record.", func(t *harness.Trial) {
			producer, consumer, side, e := t.Stream(), t.Stream(), t.Stream(), t.Event()
			n := t.QueueDepth(3*harness.Many) / 3
			c, gates, passed := newTally(t, side, n), make([]func(), n), make([]sdk.Event, n)
			for i := range n {
				gates[i] = t.Gate(producer)
				t.FollowThrough(consumer, producer, e)
				c.mark(consumer, i)
				passed[i] = t.Recorded(consumer)
			}
			for i := range n {
				check.That(!check.Get(t.QueryEvent(e)), "the event is complete, with %d of its %d records still held", n-i, n)
				check.That(!check.Get(t.QueryEvent(passed[i])), "the wait for record number %d ended before its gate was released", i)
				if i%50 == 0 {
					c.shows(side, "on the way", i)
				}
				gates[i]()
				check.OK(t.SyncEvent(t.Ctx, passed[i]))
			}
			c.shows(consumer, "at the end", n)
		}),
	harness.Rule("backend.count.wraps", harness.Core,
		"A record or an operation is not taken for one that came a power of two before it.", checkWraps).Slowly(),
	// All the events but one are completed, and that one is the first, a random one or the last. A backend that keeps
	// only some of a stream's waits lets the stream go on.
	harness.Rule("backend.count.waits", harness.Core,
		"Each of a stream's hundreds of waits holds it, and each of an event's hundreds of waiters is held.", func(t *harness.Trial) {
			held, other, consumer, n := t.Stream(), t.Stream(), t.Stream(), t.QueueDepth(2*harness.Many)/2-1
			events := sample.List(n, func(int) sdk.Event { return t.Event() })
			for _, last := range []int{0, t.Rand.IntN(n), n - 1} {
				open, openOther := t.Gate(held), t.Gate(other)
				for i, e := range events {
					t.FollowThrough(consumer, map[bool]sdk.Stream{true: held, false: other}[i == last], e)
				}
				openOther()
				t.Sync(other)
				t.ExpectBlocked(consumer, fmt.Sprintf("number %d of its %d waits is for an event behind a gate", last, n))
				open()
				t.Sync(consumer)
			}
			waiters := t.Streams(harness.Many / 2)
			t.Gate(held)
			e, waitsEach := t.Recorded(held), 1
			if t.IsDeep() && !t.Info.Accelerator { // A GPU's streams share a few queues, which would fill up.
				waitsEach = t.QueueDepth(1<<16/len(waiters) + 2) // Together they are more than 16 bits can count.
			}
			for _, s := range waiters {
				for range waitsEach {
					check.OK(t.WaitEvent(s, e))
				}
				t.Progress()
			}
			t.ExpectBlocked(waiters[len(waiters)-1], "it waits for an event behind a gate")
			for i, s := range waiters {
				check.That(!check.Get(t.QueryStream(s)), "waiter number %d of an event behind a gate is idle", i)
			}
		}),
	harness.Rule("backend.count.operations", harness.Core,
		"A held stream takes thousands of operations without blocking, or as many as it declares, and runs each once.", func(t *harness.Trial) {
			s, side := t.Stream(), t.Stream()
			c, scratch, open := newTally(t, s, t.QueueDepth(70_000)), t.Memory(4), t.Gate(s)
			n := queueMany(t, "a fill", 70_000, func(i int) { c.mark(s, i) })
			check.That(!check.Get(t.QueryStream(s)), "a held stream with %d operations is reported as idle", n)
			c.shows(side, "while the stream is held", 0)
			open()
			c.await(side, n)
			c.shows(s, "at the end", n)
			// Beyond its depth a call may block, and still nothing may be lost or swapped.
			c, n = newTally(t, s, 1500), 0
			harness.WhileHeld(t.Gate(s), func() {
				for i := range t.Rounds(600, 1500) {
					check.OK(t.Fill(s, scratch, uint32(i+1), 4))
					check.OK(t.Copy(s, c.cells.Slice(4*int64(i), 4), scratch))
					n++
				}
			})
			c.shows(s, "after fills and copies in turn", n)
		}).Slowly(),
	harness.Rule("backend.count.each-stream", harness.Core,
		"The depth of a queue is each stream's own, and is there again once the stream has run.", func(t *harness.Trial) {
			streams := t.Streams(t.IndependentStreams(3))
			streams = streams[:min(len(streams), map[bool]int{true: 2, false: 3}[t.Info.Accelerator])]
			cells := t.Memory(int64(len(streams)))
			for round := range byte(2) {
				gates := sample.List(len(streams), func(i int) func() { return t.Gate(streams[i]) })
				for i, s := range streams {
					queueMany(t, fmt.Sprintf("a fill, beside %d full streams,", i), []int{24_000, 1100}[round], func(int) {
						t.Set(s, cells.Slice(int64(i), 1), round+1)
					})
				}
				for i, s := range streams {
					gates[i]()
					t.Expect(s, "what the fills wrote", cells.Slice(int64(i), 1), []byte{round + 1})
				}
			}
		}).Slowly(),
	harness.Rule("backend.count.every-operation", harness.Core,
		"A held stream takes as many operations of every kind without blocking.", func(t *harness.Trial) {
			s, other, e := t.Stream(), t.Stream(), t.Event()
			firsts := t.Jobs(s, small)
			for i, j := range t.Jobs(s, small) {
				// The first operation has other arguments than the rest, which overwrite them if they are kept in a ring.
				first, captured := firsts[i], sdk.Graph(0)
				t.Store(s, first.Dst, make([]byte, first.Dst.Size))
				if t.Has(sdk.CapCapture) && !first.Direct {
					captured = t.Capture(s, func() { first.Queue(s) })
				}
				open := t.Gate(s)
				first.Queue(s)
				queueMany(t, j.Name, t.QueueDepth(2200*max(j.Calls, 1))/max(j.Calls, 1)-1, func(int) { j.Queue(s) })
				open()
				t.Expect(s, "the result of "+first.Name+" that many others followed", first.Dst, first.Want)
				if captured != 0 {
					t.Set(s, first.Dst, 9)
					check.OK(t.LaunchGraph(s, captured))
					t.Expect(s, "the result of "+first.Name+" that was captured before many others", first.Dst, first.Want)
				}
			}
			open := t.Gate(s)
			queueMany(t, "a record", 2200, func(int) { check.OK(t.RecordEvent(e, s)) })
			open()
			t.Sync(s)
			t.Gate(other)
			check.OK(t.RecordEvent(e, other))
			queueMany(t, "a wait", 2200, func(int) { check.OK(t.WaitEvent(s, e)) })
		}),
	harness.Rule("backend.count.launches", sdk.CapKernels,
		"Thousands of launches, behind a gate or in a graph, each run once with their own arguments.", func(t *harness.Trial) {
			s, k := t.Stream(), t.Probe("bp_axpy")
			y, x, sum := t.Zeroed(s), t.MemoryWith(s, probes.Ramp(1)), 0
			launch := func(i int) {
				a := 1 + i/2%2 + i/3000 // No period divides a ring's length, and the sum stays exact.
				if i%7 == 0 {
					a = 0
				}
				check.OK(t.Launch(s, probes.Axpy(k, y, x, float32(a))))
				sum += a
			}
			open := t.Gate(s)
			queueMany(t, "a launch", 4200, launch)
			open()
			harness.ExpectValues[float32](t, s, "the sum", y, probes.Ramp(float32(sum)))
			if t.Has(sdk.CapCapture) {
				t.RunAsGraph(s, func() {
					for i := range t.Rounds(harness.Many, 2100) {
						launch(i)
					}
				})
				harness.ExpectValues[float32](t, s, "the sum after a graph", y, probes.Ramp(float32(sum)))
			}
		}),
	harness.Rule("backend.count.callbacks", sdk.CapCallbacks,
		"Hundreds of callbacks can wait behind a gate, and each then runs once, in order.", func(t *harness.Trial) {
			s := t.Stream()
			var ran, misplaced atomic.Int64
			open := t.Gate(s)
			// A callback may take two places in a driver's queue.
			n := queueMany(t, "a callback", t.QueueDepth(2200)/2, func(i int) {
				check.OK(t.Callback(s, func() {
					t.Progress()
					if ran.Add(1) != int64(i+1) {
						misplaced.Add(1)
					}
				}))
			})
			t.ExpectBlocked(s, "it is held")
			check.That(ran.Load() == 0, "%d callbacks ran while their stream was held", ran.Load())
			open()
			t.Sync(s)
			check.That(ran.Load() == int64(n) && misplaced.Load() == 0, "%d of %d ran, %d of them out of order", ran.Load(), n, misplaced.Load())
		}),
	harness.Rule("backend.count.waiters", harness.Core,
		"Dozens of threads can wait for one stream or event; all wake, and one that gives up disturbs no other.", func(t *harness.Trial) {
			s, r, other, theirs := t.Stream(), t.Memory(small), t.Stream(), t.Memory(small)
			open := t.Gate(s)
			waits := t.Waits(s, t.Recorded(s), r)
			quit, cancel := context.WithCancel(t.Ctx)
			defer cancel()
			var quitters, stayers []*harness.Background
			for range 10 {
				for name, wait := range waits {
					quitters = append(quitters, t.InBackground(func() { check.Refused(name, wait(quit), context.Canceled) }))
					stayers = append(stayers, t.InBackground(func() { check.OK(wait(t.Ctx)) }))
				}
				if len(quitters) == len(waits) {
					time.Sleep(check.Patience) // Whoever comes first may be made to wait for the rest.
				}
			}
			time.Sleep(check.Patience)
			cancel()
			for _, b := range quitters {
				b.Join()
			}
			t.ExpectBlocked(s, "it is held")
			if !t.IsIsolated() { // A server may have fewer threads than there are waiters.
				t.Expect(other, "what another stream wrote meanwhile", t.Store(other, theirs, sample.Noise(small, 1)), sample.Noise(small, 1))
			}
			check.That(!slices.ContainsFunc(stayers, (*harness.Background).Returned), "a wait returned although its stream is held")
			open()
		}),
	harness.Rule("backend.count.live-handles", harness.Core,
		"Thousands of live events and allocations stay apart.", func(t *harness.Trial) {
			t.OpenWindow(small)
			held, free := t.Stream(), t.Stream()
			var buffers []sdk.Region
			for i := range t.Rounds(harness.Many, 1100) {
				buffers = append(buffers, t.Memory(64))
				check.OK(t.Fill(free, buffers[i], uint32(i), 4))
			}
			for i, r := range buffers {
				t.Expect(free, fmt.Sprintf("allocation number %d", i), r, sample.Filled(64, uint32(i), 4))
			}
			t.Gate(held)
			var events []sdk.Event
			isHeld := func(i int) bool { return i%11 == 0 }
			for i := range t.Rounds(harness.Many, min(4200, 10*t.QueueDepth(4200))) {
				events = append(events, t.Recorded(map[bool]sdk.Stream{true: held, false: free}[isHeld(i)]))
			}
			t.Sync(free)
			for i, e := range events {
				check.That(check.Get(t.QueryEvent(e)) != isHeld(i), "event number %d of %d has another's state", i, len(events))
			}
		}),
	// A gate and a pending event stay in place while thousands of handles are made and destroyed. A backend whose numbers
	// for handles go round gives one of theirs to a new handle.
	harness.Rule("backend.count.old-handles", harness.Core,
		"Old handles keep their meaning while thousands of others come and go, and an event or a stream never wears out.",
		func(t *harness.Trial) {
			held, s, e, issued := t.Stream(), t.Stream(), t.Event(), t.Issued()
			old, r := t.MemoryWith(s, sample.Noise(small, 1)), t.Memory(small)
			for range t.Rounds(20, 1100) { // Freeing may wait for a gate, so this comes first.
				m := check.Get(t.Alloc(small, sdk.AllocOptions{}))
				t.Set(s, sdk.Region{Memory: m, Size: small}, 0)
				t.Sync(s)
				check.OK(t.Free(m))
			}
			t.Expect(s, "an old allocation", old, sample.Noise(small, 1))
			open, pending := t.Gate(held), t.Recorded(held)
			for range t.Rounds(20, 1100) {
				check.OK(t.DestroyStream(check.Get(t.NewStream(t.StreamOptions))))
				t.Gate(s)()
			}
			for range t.Rounds(3, 700) {
				for range 100 {
					passing := check.Get(t.NewEvent(t.EventOptions))
					check.OK(t.RecordEvent(passing, s))
					check.OK(t.DestroyEvent(passing))
					check.OK(t.RecordEvent(e, s))
				}
				issued()
				t.Sync(s)
			}
			t.ExpectPending(pending, "it is an old one behind a gate")
			t.ExpectBlocked(held, "its old gate is closed")
			t.Gate(s)
			t.ExpectUnfinished(s, e, "the stream is held after much use")
			t.Set(held, r, 1)
			open()
			t.Expect(held, "what the old stream wrote", r, sample.Repeat(small, 1))
		}),
}
