package streams

import (
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/conformance/internal/harness"
	"github.com/backplane/backplane/conformance/internal/sample"
	"github.com/backplane/backplane/sdk"
)

// checkRepeatedUnseen queues a, b and a again before any of them can run: behind a gate, and in a graph.
func checkRepeatedUnseen(t *harness.Trial, s sdk.Stream, a, b harness.Job) {
	t.Apart(fmt.Sprintf("with %s, repeated right after %s", a.Name, b.Name), func(t *harness.Trial) {
		queue, open := func() { a.Queue(s); b.Queue(s); a.Queue(s) }, t.Gate(s)
		queue()
		open()
		t.Expect(s, "the result behind a gate", a.Dst, a.Want)
		if t.Has(sdk.CapCapture) {
			t.RunAsGraph(s, queue)
			t.Expect(s, "the result in a graph", a.Dst, a.Want)
		}
	})
}

// forEveryJob calls try with each job of the device at each of [sample.PathSizes]. It also gives
// try memory of the job's size, for a copy of the job's result. The message of a failure is prefixed with what.
func forEveryJob(t *harness.Trial, s sdk.Stream, what string, try func(t *harness.Trial, j harness.Job, later sdk.Region)) {
	for i := range t.Rounds(4, len(sample.PathSizes)) {
		t.Apart(what, func(t *harness.Trial) {
			later := t.Memory(sample.PathSizes[i])
			for _, j := range t.Jobs(s, later.Size) {
				try(t, j, later.Slice(0, j.Dst.Size))
			}
		})
	}
}

// checkFreshAfterCapture checks the handles that a backend with a pool would make of those whose last use was a capture.
func checkFreshAfterCapture(t *harness.Trial) {
	r := t.Memory(small)
	s, e := check.Get(t.NewStream(t.StreamOptions)), check.Get(t.NewEvent(t.EventOptions))
	t.Capture(s, func() {
		t.Set(s, r, 1)
		check.OK(t.RecordEvent(e, s))
	})
	check.OK(t.DestroyEvent(e))
	check.OK(t.DestroyStream(s))
	s, e = t.Stream(), t.Event()
	check.That(check.Get(t.QueryEvent(e)), "a new event is pending")
	check.OK(t.SyncEvent(t.Ctx, e))
	check.OK(t.WaitEvent(s, e))
	t.Set(s, r, 2)
	t.Expect(s, "what a new stream wrote", r, sample.Repeat(small, 2))
}

// checkTransfers writes and reads behind a gate, with slices from newSlice. Each size has a stream of its own, and all wait for
// one gate.
func checkTransfers(t *harness.Trial, newSlice func(size int64) []byte) {
	first, streams := t.Stream(), t.Streams(2*len(sample.PathSizes))
	buffers := sample.List(len(streams), func(i int) sdk.Region { return t.MemoryWith(streams[i], make([]byte, sample.PathSizes[i/2])) })
	data := sample.List(len(streams), func(i int) []byte { return newSlice(buffers[i].Size) })
	open, gate := t.Gate(first), t.Recorded(first)
	for i, s := range streams {
		check.OK(t.WaitEvent(s, gate))
		t.Set(s, buffers[i], 1)
	}
	harness.WhileHeld(open, func() {
		check.Together(len(streams), func(i int) {
			s, r := streams[i], buffers[i]
			want := sample.Repeat(r.Size, 1)
			if i%2 == 0 {
				want = sample.Noise(r.Size, 2)
				copy(data[i], want)
				check.OK(t.Write(t.Ctx, s, r, data[i]))
				clear(data[i])
			}
			check.OK(t.Read(t.Ctx, s, data[i], r))
			check.Same(fmt.Sprintf("a buffer of %d bytes", r.Size), data[i], want)
		})
	})
}

// Order checks the order of a stream for every kind and size of operation, and for every way of waiting.
var Order = []harness.Case{
	// Each job is queued behind a gate, between a fill of its destination and a copy from there. A job that starts early
	// shows from the side stream, or is overwritten by the fill. One that ends late is missing from the copy.
	harness.Rule("backend.order.every-operation", harness.Core,
		"Work of every kind and size comes after what was queued before it, and before what is queued after it.", func(t *harness.Trial) {
			t.OpenWindow(8 << 20)
			s, side := t.Stream(), t.Stream()
			forEveryJob(t, s, "behind a gate", func(t *harness.Trial, j harness.Job, later sdk.Region) {
				t.Set(s, j.Dst, 8)
				t.Sync(s)
				open := t.Gate(s)
				t.Set(s, j.Dst, 9)
				j.Queue(s)
				check.OK(t.Copy(s, later, j.Dst))
				t.Expect(side, "the destination of "+j.Name+" that is held", j.Dst, sample.Repeat(j.Dst.Size, 8))
				inTurn := t.Info.Accelerator && strings.HasPrefix(j.Name, harness.GraphJob) // A GPU runs a graph's launches one after another.
				if j.Dst.Size <= small && !inTurn {
					j.Queue(side)
					t.Expect(side, "the result of "+j.Name+" that is also held on another stream", j.Dst, j.Want)
				}
				open()
				t.Expect(s, "what followed "+j.Name, later, j.Want)
			})
		}),
	harness.Rule("backend.order.transfers", harness.Core,
		"Writes and reads of every size keep their stream's order, and a write is done with its source on return.", func(t *harness.Trial) {
			t.Apart("with ordinary slices", func(t *harness.Trial) { checkTransfers(t, func(size int64) []byte { return make([]byte, size) }) })
			if t.Has(sdk.CapPinnedMemory) { // A driver sees that a slice is pinned, and its copy then returns before it is done.
				t.Apart("with slices of pinned memory", func(t *harness.Trial) {
					checkTransfers(t, func(size int64) []byte { _, pages := t.Pinned(size); return pages })
				})
			}
		}),
	// A backend may run some operations on a queue of their own, which a wait forgets. So the job is the stream's only
	// work, and the case looks at its last bytes from another stream as soon as the wait returns.
	harness.Rule("backend.order.waits-cover-all", harness.Core,
		"Every way of waiting covers work of every kind, also when that is all that the stream has.", func(t *harness.Trial) {
			const size = 4 << 20 // It takes long enough for a wait that returns early to show.
			s, side, e := t.Stream(), t.Stream(), t.Event()
			jobs := t.Jobs(s, size)
			jobs = append(jobs, t.WriteJob(jobs[0].Dst))
			for i := range t.Rounds(len(harness.Ways), len(jobs)*len(harness.Ways)) {
				j, w := jobs[i/len(harness.Ways)], harness.Ways[i%len(harness.Ways)]
				end := j.Dst.Slice(size-64, 64)
				t.Set(s, end, 9)
				check.OK(w.Wait(t.Ctx, t, s, e))
				j.Queue(s)
				check.OK(w.Wait(t.Ctx, t, s, e))
				t.Expect(side, fmt.Sprintf("after %s, the end of %s", w.Name, j.Name), end, j.Want[size-64:])
				t.Sync(s)
			}
		}),
	// A backend may collect work and submit it only at a later call. So the case makes no further call on the stream, and
	// watches for the result from another.
	harness.Rule("backend.order.progress", harness.Core,
		"Work of every kind finishes with no later call on its stream, and whatever stops the stream after it.", func(t *harness.Trial) {
			s, side, other := t.Stream(), t.Stream(), t.Stream()
			blockers, large, bytes := queuedBlockersOf(t), t.Memory(4<<20), make([]byte, 4<<20)
			for i, j := range t.Jobs(s, small) {
				got := make([]byte, j.Dst.Size)
				expectEnd := func(what string) {
					check.Eventually(t.Ctx, "the end of "+what, func() bool {
						check.OK(t.Read(t.Ctx, side, got, j.Dst))
						return string(got) == string(j.Want)
					})
				}
				t.Set(s, j.Dst, 9)
				t.Sync(s)
				j.Queue(s)
				expectEnd(j.Name)
				t.Sync(s)
				if t.Work == nil { // A backend may let a reader run the stream's work, and start nothing that arrives meanwhile.
					t.ExpectFillWorks(s, "the buffer", j.Dst, 9)
					reader := t.InBackground(func() { check.OK(t.Read(t.Ctx, s, bytes, large)) })
					reader.ReturnsIn(100 * time.Microsecond)
					j.Queue(s)
					reader.Join()
					expectEnd(j.Name + " that was queued during a read")
					t.Sync(s)
				}
				// A backend may also collect the work of a busy stream, and submit it together with what follows.
				tried := blockers
				if t.Work != nil { // An extension has many jobs, which take turns.
					tried = blockers[i%len(blockers):][:1]
				}
				for _, b := range tried {
					t.Set(s, j.Dst, 9)
					t.Sync(s)
					first := t.Gate(s)
					j.Queue(s)
					second := b.block(t, s, other)
					t.Set(s, j.Dst, 8)
					first()
					expectEnd(j.Name + " that comes before " + b.name)
					second()
					t.Expect(s, "what followed "+j.Name+" and "+b.name, j.Dst, sample.Repeat(j.Dst.Size, 8))
				}
			}
		}),
	harness.Rule("backend.order.wait-so-far", harness.Core,
		"A wait for a stream does not grow with what is queued meanwhile.", func(t *harness.Trial) {
			s := t.Stream()
			// Nothing tells when the waiter is inside its call, so one that was late gets more tries.
			for delay := check.Patience; delay < 3*time.Second; delay *= 4 {
				first, waiter := t.Gate(s), t.InBackground(func() { t.Sync(s) })
				check.That(!waiter.ReturnsIn(delay), "the wait returned although the stream is held")
				second := t.Gate(s)
				// A backend that waits in short slices sees the second gate only in its next slice, so it is given time.
				check.That(!waiter.ReturnsIn(delay), "the wait returned when a second gate was queued")
				first()
				returned := waiter.ReturnsIn(4 * delay)
				t.ExpectUnfinished(s, t.Event(), "a gate came after the wait that ended")
				second()
				waiter.Join()
				if returned {
					return
				}
			}
			check.Failf("the wait also waited for a gate that came after it")
		}),
	// A backend may let waiters share one wait of its driver. The case starts a second set of waiters, behind a second
	// gate, while the first set still waits, and then opens only the first gate.
	harness.Rule("backend.order.later-waiter", harness.Core,
		"A wait covers what was queued before it, also while an earlier wait is still going on.", func(t *harness.Trial) {
			s, e, r := t.Stream(), t.Event(), t.Memory(small)
			first := t.Gate(s)
			check.OK(t.RecordEvent(e, s))
			start := func() (waiters []*harness.Background) {
				for name, wait := range t.Waits(s, e, r) {
					waiters = append(waiters, t.InBackground(func() { check.During(name, func() { check.OK(wait(t.Ctx)) }) }))
				}
				time.Sleep(check.Patience) // This gives the waiters time to get into their calls.
				return waiters
			}
			start()
			t.Gate(s)
			check.OK(t.RecordEvent(e, s))
			later := start()
			first()
			t.ExpectBlocked(s, "its second gate is closed")
			check.That(!slices.ContainsFunc(later, (*harness.Background).Returned),
				"a later wait ended with an earlier one, although a gate lies between them")
			// The earlier waits have ended by now, and must not have left the stream or the event looking finished.
			check.That(!check.Get(t.QueryEvent(e)) && !check.Get(t.QueryStream(s)), "the end of an earlier wait made later work look finished")
			t.ExpectPending(e, "its latest record is behind a gate")
			behind := t.Stream()
			check.OK(t.WaitEvent(behind, e))
			t.ExpectBlocked(behind, "it waits for a record behind a gate")
		}),
	harness.Rule("backend.order.many-writes", harness.Core,
		"Hundreds of writes to a held stream, which may block, each bring their own bytes.", func(t *harness.Trial) {
			s := t.Stream()
			for _, size := range []int64{8, 256, 1 << 14} {
				a, piece := t.Arena(s, harness.Many*size, 1), make([]byte, size)
				harness.WhileHeld(t.Gate(s), func() {
					for i := range t.Rounds(70, harness.Many) {
						at := int64(i) * size
						copy(piece, t.Scramble(a.Mirror[at:at+size]))
						check.OK(t.Write(t.Ctx, s, a.Slice(at, size), piece))
					}
				})
				t.Expect(s, fmt.Sprintf("the result of writes of %d bytes", size), a.Region, a.Mirror)
			}
		}),
	// A backend may skip an operation that it believes to have been done already. So the case runs pairs of jobs in the
	// order a, b, a, with b at times on another stream or past the memory's handle.
	harness.Rule("backend.order.overwritten", harness.Core,
		"Work is done again when it is repeated, whatever has overwritten its result meanwhile.", func(t *harness.Trial) {
			s, side := t.Stream(), t.Stream()
			for _, size := range []int64{small, 16} {
				jobs := t.Jobs(s, size)
				dst := jobs[0].Dst
				jobs = append(slices.DeleteFunc(jobs, func(j harness.Job) bool { return j.Dst != dst }), t.WriteJob(dst))
				jobs = append(jobs, t.AliasJobs(dst)...)
				pairs := t.Rand.Perm(len(jobs) * len(jobs))
				for i := range t.Rounds(10, len(pairs)) {
					a, b, read := jobs[pairs[i]/len(jobs)], jobs[pairs[i]%len(jobs)], i%2 == 0
					between := harness.Pick(t, s, s, side)
					a.Queue(s)
					t.Sync(s)
					if read {
						t.Expect(s, "the result of "+a.Name, dst, a.Want)
					}
					b.Queue(between)
					t.Sync(between)
					if read {
						t.Expect(s, fmt.Sprintf("the result of %s, after %s", b.Name, a.Name), dst, b.Want)
					}
					a.Queue(s)
					t.Expect(s, fmt.Sprintf("the result of %s, repeated after %s", a.Name, b.Name), dst, a.Want)
					if size == small && !a.Direct && !b.Direct {
						checkRepeatedUnseen(t, s, a, b)
					}
				}
			}
		}),
	// A backend may keep destroyed streams and events in a pool. The case destroys one of each while it has work pending,
	// so that the next new one would bring that work along.
	harness.Rule("backend.order.fresh-handles", harness.Core,
		"A new stream or event is idle, and has nothing of one that was destroyed while in use.", func(t *harness.Trial) {
			for range t.Rounds(2, 6) {
				t.Apart("after a destruction", func(t *harness.Trial) {
					r, end := t.Memory(small), t.Event()
					s, e := check.Get(t.NewStream(t.StreamOptions)), check.Get(t.NewEvent(t.EventOptions))
					open := t.Gate(s)
					t.Set(s, r, 1)
					check.OK(t.RecordEvent(e, s))
					check.OK(t.RecordEvent(end, s))
					t.AtEnd(harness.Settle, func() { check.OK(t.SyncEvent(t.Ctx, end)) })
					check.OK(t.DestroyEvent(e))
					check.OK(t.DestroyStream(s))
					check.That(check.Get(t.QueryEvent(t.Event())), "a new event is pending")
					fresh := t.Stream()
					check.That(check.Get(t.QueryStream(fresh)), "a new stream is busy")
					check.That(!check.Get(t.QueryEvent(end)), "destroying a held stream completed its event")
					check.OK(t.WaitEvent(fresh, end))
					t.ExpectUnfinished(fresh, t.Event(), "it waits for a destroyed stream that is held")
					open()
					check.OK(t.SyncEvent(t.Ctx, end))
					t.Expect(fresh, "what the destroyed stream wrote", r, sample.Repeat(small, 1))
				})
				if t.Has(sdk.CapCapture) {
					t.Apart("after the destruction of a stream and an event that were captured", checkFreshAfterCapture)
				}
			}
		}),
	harness.Rule("backend.order.callbacks", sdk.CapCallbacks,
		"A callback that is running counts as work, holds up no other stream, and needs neither a wait nor a live stream.",
		func(t *harness.Trial) {
			s, side, e := t.Stream(), t.Stream(), t.Event()
			r := t.Zeroed(s)
			check.OK(harness.Ways[2].Wait(t.Ctx, t, s, e))
			leave := blockingCallback(t, s)
			t.ExpectUnfinished(s, e, "a callback has not returned")
			t.Set(s, r, 1)
			t.Expect(side, "what follows a callback that has not returned", r, sample.Repeat(small, 0))
			if !t.Info.Accelerator { // A GPU's driver runs all callbacks on one thread.
				t.Apart("beside other callbacks that have not returned", func(t *harness.Trial) {
					for range t.IndependentStreams(42) - 2 {
						blockingCallback(t, t.Stream())
					}
				})
			}
			leave()
			var ran atomic.Int32
			doomed := check.Get(t.NewStream(t.StreamOptions))
			open := t.Gate(doomed)
			check.OK(t.Callback(doomed, func() { ran.Add(1) }))
			check.OK(t.DestroyStream(doomed))
			t.Issued()()
			open()
			check.Eventually(t.Ctx, "the callback of a destroyed stream", func() bool { return ran.Load() == 1 })
		}),
	harness.Rule("backend.order.pinned", sdk.CapPinnedMemory,
		"Copies of every size read and write pinned memory when their stream reaches them.", func(t *harness.Trial) {
			s, side := t.Stream(), t.Stream()
			for _, size := range sample.PathSizes {
				r := t.MemoryWith(s, make([]byte, size))
				in, source := t.Pinned(size)
				out, result := t.Pinned(size)
				for round := range byte(2) {
					clear(result)
					open := t.Gate(s)
					check.OK(t.Copy(s, r, in))
					check.OK(t.Copy(s, out, r))
					check.OK(t.Read(t.Ctx, side, make([]byte, 1), r.Slice(0, 1))) // This gives them time to run too early.
					check.Same("pinned memory that only held work writes", result, make([]byte, size))
					copy(source, sample.Noise(size, round+1))
					open()
					check.OK(harness.Ways[2*round].Wait(t.Ctx, t, s, t.Event()))
					check.Same(fmt.Sprintf("the result of copies of %d bytes", size), result, source)
				}
			}
		}),
	harness.Rule("backend.order.priorities", sdk.CapPriorities,
		"A held stream of one priority holds up no stream of another, or of the same.", func(t *harness.Trial) {
			lowest, highest, err := t.PriorityRange()
			check.OK(err)
			levels := []int{lowest, (lowest + highest) / 2, 0, highest}
			for _, a := range levels {
				for _, b := range levels {
					t.Apart(fmt.Sprintf("with priorities %d and %d", a, b), func(t *harness.Trial) {
						held := t.Own(check.Get(t.NewStream(sdk.StreamOptions{Priority: a})))
						free := t.Own(check.Get(t.NewStream(sdk.StreamOptions{Priority: b})))
						r := t.Zeroed(free)
						t.Gate(held)
						t.ExpectFillWorks(free, "the buffer", r, 1)
					})
				}
				if !t.Info.Accelerator { // A GPU's queues may be divided among the priorities.
					t.Apart(fmt.Sprint("with many held streams of priority ", a), func(t *harness.Trial) {
						t.StreamOptions.Priority = a
						r := t.Memory(4)
						for i, s := range t.Streams(t.IndependentStreams(40)) {
							t.ExpectFillWorks(s, fmt.Sprintf("with %d held, the buffer", i), r, byte(i))
							t.Gate(s)
						}
					})
				}
			}
		}),
}
