package conformance

import (
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/backplane/backplane/sdk"
)

var orderCases = []Case{
	rule("backend.order.every-operation", core, "Work of every kind and size comes after what was queued before it, and before what is queued after it.", func(t *trial) {
		t.openWindow(8 << 20)
		s, side := t.stream(), t.stream()
		for i := range t.rounds(4, len(pathSizes)) {
			t.apart("behind a gate", func(t *trial) {
				size := pathSizes[i]
				later := t.alloc(size)
				for _, j := range t.jobs(s, size) {
					t.set(s, j.dst, 8)
					t.sync(s)
					open := t.hold(s)
					t.set(s, j.dst, 9)
					j.queue(s)
					ok(t.Copy(s, later, j.dst))
					t.holds(side, "the destination of "+j.name+" that is held", j.dst, repeat(size, 8))
					inTurn := t.info.Accelerator && strings.HasPrefix(j.name, graphJob) // A GPU runs a graph's launches one after another.
					if size <= small && !inTurn {
						j.queue(side)
						t.holds(side, "the result of "+j.name+" that is also held on another stream", j.dst, j.want)
					}
					open()
					t.holds(s, "what followed "+j.name, later, j.want)
				}
			})
		}
	}),
	rule("backend.order.transfers", core, "Writes and reads of every size keep their stream's order, and a write is done with its source on return.", func(t *trial) {
		// Each size has a stream of its own, and all wait for one gate.
		first := t.stream()
		streams, buffers := make([]sdk.Stream, 2*len(pathSizes)), make([]sdk.Region, 2*len(pathSizes))
		for i := range streams {
			streams[i] = t.stream()
			buffers[i] = t.holding(streams[i], make([]byte, pathSizes[i/2]))
		}
		open, gate := t.hold(first), t.recorded(first)
		for i, s := range streams {
			ok(t.WaitEvent(s, gate))
			t.set(s, buffers[i], 1)
		}
		whileHeld(open, func() {
			together(len(streams), func(i int) {
				s, r := streams[i], buffers[i]
				want := repeat(r.Size, 1)
				if i%2 == 0 {
					data := noise(r.Size, 2)
					copy(want, data)
					ok(t.Write(t.ctx, s, r, data))
					clear(data)
				}
				t.holds(s, fmt.Sprintf("a buffer of %d bytes", r.Size), r, want)
			})
		})
	}),
	rule("backend.order.waits-cover-all", core, "Every way of waiting covers work of every kind, also when that is all that the stream has.", func(t *trial) {
		const size = 4 << 20 // It takes long enough for a wait that returns early to show.
		s, side, e := t.stream(), t.stream(), t.event()
		jobs := t.jobs(s, size)
		jobs = append(jobs, t.writeJob(jobs[0].dst))
		for i := range t.rounds(len(ways), len(jobs)*len(ways)) {
			j, w := jobs[i/len(ways)], ways[i%len(ways)]
			end := j.dst.Slice(size-64, 64)
			t.set(s, end, 9)
			ok(w.wait(t.ctx, t, s, e))
			j.queue(s)
			ok(w.wait(t.ctx, t, s, e))
			t.holds(side, fmt.Sprintf("after %s, the end of %s", w.name, j.name), end, j.want[size-64:])
			t.sync(s)
		}
	}),
	rule("backend.order.progress", core, "Work of every kind finishes with no later call on its stream.", func(t *trial) {
		s, side := t.stream(), t.stream()
		got := make([]byte, small)
		for _, j := range t.jobs(s, small) {
			t.set(s, j.dst, 9)
			t.sync(s)
			j.queue(s)
			eventually(t.ctx, "the end of "+j.name, func() bool {
				ok(t.Read(t.ctx, side, got, j.dst))
				return string(got) == string(j.want)
			})
			t.sync(s)
		}
	}),
	rule("backend.order.wait-so-far", core, "A wait for a stream does not grow with what is queued meanwhile.", func(t *trial) {
		s := t.stream()
		// Nothing tells when the waiter is inside its call, so one that was late gets more tries.
		for delay := patience; delay < t.timeout/20; delay *= 4 {
			first, waiter := t.hold(s), t.inBackground(func() { t.sync(s) })
			expect(!waiter.returnsIn(delay), "the wait returned although the stream is held")
			second := t.hold(s)
			// A backend that waits in short slices sees the second gate only in its next slice, so it is given time.
			expect(!waiter.returnsIn(delay), "the wait returned when a second gate was queued")
			first()
			returned := waiter.returnsIn(4 * delay)
			t.unfinished(s, t.event(), "a gate came after the wait that ended")
			second()
			if waiter.join(); returned {
				return
			}
		}
		failf("the wait also waited for a gate that came after it")
	}),
	rule("backend.order.later-waiter", core, "A wait covers what was queued before it, also while an earlier wait is still going on.", func(t *trial) {
		s, e, r := t.stream(), t.event(), t.alloc(small)
		first := t.hold(s)
		ok(t.RecordEvent(e, s))
		start := func() (waiters []*background) {
			for name, wait := range t.waits(s, e, r) {
				waiters = append(waiters, t.inBackground(func() { during(name, func() { ok(wait(t.ctx)) }) }))
			}
			time.Sleep(patience) // They get into their calls.
			return waiters
		}
		start()
		t.hold(s)
		ok(t.RecordEvent(e, s))
		later := start()
		first()
		t.blocked(s, "its second gate is closed")
		expect(!slices.ContainsFunc(later, (*background).returned), "a later wait ended with an earlier one, although a gate lies between them")
		// The earlier waits have ended by now, and must not have left the stream or the event looking finished.
		expect(!get(t.QueryEvent(e)) && !get(t.QueryStream(s)), "the end of an earlier wait made later work look finished")
		t.pending(e, "its latest record is behind a gate")
		behind := t.stream()
		ok(t.WaitEvent(behind, e))
		t.blocked(behind, "it waits for a record behind a gate")
	}),
	rule("backend.order.many-writes", core, "Hundreds of writes to a held stream, which may block, each bring their own bytes.", func(t *trial) {
		s := t.stream()
		for _, size := range []int64{8, 256, 1 << 14} {
			a, piece := t.arena(s, many*size, 1), make([]byte, size)
			whileHeld(t.hold(s), func() {
				for i := range t.rounds(70, many) {
					at := int64(i) * size
					copy(piece, t.scramble(a.mirror[at:at+size]))
					ok(t.Write(t.ctx, s, a.Slice(at, size), piece))
				}
			})
			t.holds(s, fmt.Sprintf("the result of writes of %d bytes", size), a.Region, a.mirror)
		}
	}),
	rule("backend.order.overwritten", core, "Work is done again when it is repeated, whatever has overwritten its result meanwhile.", func(t *trial) {
		s, side := t.stream(), t.stream()
		for _, size := range []int64{small, 16} {
			jobs := t.jobs(s, size)
			dst := jobs[0].dst
			jobs = append(slices.DeleteFunc(jobs, func(j job) bool { return j.dst != dst }), t.writeJob(dst))
			jobs = append(jobs, t.aliasJobs(dst)...)
			pairs := t.rng.Perm(len(jobs) * len(jobs))
			for i := range t.rounds(10, len(pairs)) {
				a, b, read := jobs[pairs[i]/len(jobs)], jobs[pairs[i]%len(jobs)], i%2 == 0
				between := pick(t, s, s, side)
				a.queue(s)
				if t.sync(s); read {
					t.holds(s, "the result of "+a.name, dst, a.want)
				}
				b.queue(between)
				if t.sync(between); read {
					t.holds(s, fmt.Sprintf("the result of %s, after %s", b.name, a.name), dst, b.want)
				}
				a.queue(s)
				t.holds(s, fmt.Sprintf("the result of %s, repeated after %s", a.name, b.name), dst, a.want)
			}
		}
	}),
	rule("backend.order.fresh-handles", core, "A new stream or event is idle, and has nothing of one that was destroyed with work pending.", func(t *trial) {
		for range t.rounds(2, 6) {
			t.apart("after a destruction", func(t *trial) {
				r, end := t.alloc(small), t.event()
				s, e := get(t.NewStream(t.streamOptions)), get(t.NewEvent(t.eventOptions))
				open := t.hold(s)
				t.set(s, r, 1)
				ok(t.RecordEvent(e, s))
				ok(t.RecordEvent(end, s))
				t.atEnd(settle, func() { ok(t.SyncEvent(t.ctx, end)) })
				ok(t.DestroyEvent(e))
				ok(t.DestroyStream(s))
				expect(get(t.QueryEvent(t.event())), "a new event is pending")
				fresh := t.stream()
				expect(get(t.QueryStream(fresh)), "a new stream is busy")
				expect(!get(t.QueryEvent(end)), "destroying a held stream completed its event")
				ok(t.WaitEvent(fresh, end))
				t.unfinished(fresh, t.event(), "it waits for a destroyed stream that is held")
				open()
				ok(t.SyncEvent(t.ctx, end))
				t.holds(fresh, "what the destroyed stream wrote", r, repeat(small, 1))
			})
		}
	}),
	rule("backend.order.callbacks", sdk.CapCallbacks, "A callback that is running counts as work, holds up no other stream, and needs neither a wait nor a live stream.", func(t *trial) {
		s, side, e := t.stream(), t.stream(), t.event()
		r := t.zeroed(s)
		ok(ways[2].wait(t.ctx, t, s, e))
		leave := t.blockingCallback(s)
		t.unfinished(s, e, "a callback has not returned")
		t.set(s, r, 1)
		t.holds(side, "what follows a callback that has not returned", r, repeat(small, 0))
		if !t.info.Accelerator { // A GPU's driver runs all callbacks on one thread.
			t.apart("beside other callbacks that have not returned", func(t *trial) {
				for range t.independentStreams(42) - 2 {
					t.blockingCallback(t.stream())
				}
			})
		}
		leave()
		var ran atomic.Int32
		doomed := get(t.NewStream(t.streamOptions))
		open := t.hold(doomed)
		ok(t.Callback(doomed, func() { ran.Add(1) }))
		ok(t.DestroyStream(doomed))
		t.issued()()
		open()
		eventually(t.ctx, "the callback of a destroyed stream", func() bool { return ran.Load() == 1 })
	}),
	rule("backend.order.pinned", sdk.CapPinnedMemory, "Copies of every size read and write pinned memory when their stream reaches them.", func(t *trial) {
		s, side := t.stream(), t.stream()
		for _, size := range pathSizes {
			r := t.holding(s, make([]byte, size))
			in, source := t.pinned(size)
			out, result := t.pinned(size)
			for round := range byte(2) {
				clear(result)
				open := t.hold(s)
				ok(t.Copy(s, r, in))
				ok(t.Copy(s, out, r))
				ok(t.Read(t.ctx, side, make([]byte, 1), r.Slice(0, 1))) // This gives them time to run too early.
				same("pinned memory that only held work writes", result, make([]byte, size))
				copy(source, noise(size, round+1))
				open()
				ok(ways[2*round].wait(t.ctx, t, s, t.event()))
				same(fmt.Sprintf("the result of copies of %d bytes", size), result, source)
			}
		}
	}),
	rule("backend.order.priorities", sdk.CapPriorities, "A held stream of one priority holds up no stream of another, or of the same.", func(t *trial) {
		lowest, highest, err := t.PriorityRange()
		ok(err)
		levels := []int{lowest, (lowest + highest) / 2, 0, highest}
		for _, a := range levels {
			for _, b := range levels {
				t.apart(fmt.Sprintf("with priorities %d and %d", a, b), func(t *trial) {
					held, free := t.own(get(t.NewStream(sdk.StreamOptions{Priority: a}))), t.own(get(t.NewStream(sdk.StreamOptions{Priority: b})))
					r := t.zeroed(free)
					t.hold(held)
					t.set(free, r, 1)
					t.holds(free, "the buffer", r, repeat(small, 1))
				})
			}
		}
	}),
}
