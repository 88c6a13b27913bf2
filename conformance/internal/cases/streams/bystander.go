package streams

import (
	"errors"

	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/conformance/internal/feature"
	"github.com/backplane/backplane/conformance/internal/harness"
	"github.com/backplane/backplane/conformance/internal/probes"
	"github.com/backplane/backplane/conformance/internal/sample"
	"github.com/backplane/backplane/sdk"
)

// A bystander is a call of the device that names no stream.
type bystander struct {
	name string
	// prepare makes what the call needs before the capture of s begins, and returns the call. Whatever the call releases is
	// the only one of its kind, since a backend may tidy up when the last one goes.
	prepare func(t *harness.Trial, s sdk.Stream) func()
}

// forkedRun returns a call that captures a graph with a fork on streams of its own, and checks a launch of the graph.
func forkedRun(t *harness.Trial) func() {
	s, fork := t.Stream(), t.Stream()
	r := t.Zeroed(s)
	return func() {
		t.RunAsGraph(s, func() { t.Follow(fork, s); t.Set(fork, r, 1); t.Follow(s, fork) })
		t.Expect(s, "what the other graph writes", r, sample.Repeat(small, 1))
	}
}

// bystanders returns those that the device has.
func bystanders(t *harness.Trial) (all []bystander) {
	add := func(has bool, name string, prepare func(t *harness.Trial, s sdk.Stream) func()) {
		if has {
			all = append(all, bystander{name, prepare})
		}
	}
	// Each of these needs nothing prepared, and releases what it makes before it returns.
	plain := func(has bool, name string, fn func(t *harness.Trial)) {
		add(has, name, func(t *harness.Trial, _ sdk.Stream) func() { return func() { t.Apart("in the call", fn) } })
	}
	add(true, "freeing memory that the stream has used", func(t *harness.Trial, s sdk.Stream) func() {
		used := check.Get(t.Alloc(8<<20, sdk.AllocOptions{}))
		t.Set(s, sdk.Region{Memory: used, Size: small}, 1)
		return func() { check.OK(t.Free(used)) }
	})
	add(true, "waiting for an event from before the capture, and destroying it", func(t *harness.Trial, s sdk.Stream) func() {
		e := check.Get(t.NewEvent(t.EventOptions))
		check.OK(t.RecordEvent(e, s))
		return func() {
			check.OK(t.SyncEvent(t.Ctx, e))
			check.That(check.Get(t.QueryEvent(e)), "the event is pending")
			check.OK(t.DestroyEvent(e))
		}
	})
	add(true, "destroying an event that was recorded in the capture", func(t *harness.Trial, s sdk.Stream) func() {
		e := check.Get(t.NewEvent(t.EventOptions))
		return func() { check.OK(errors.Join(t.RecordEvent(e, s), t.DestroyEvent(e))) }
	})
	add(t.Has(sdk.CapCapture), "destroying a graph", func(t *harness.Trial, s sdk.Stream) func() {
		r := t.Memory(small)
		check.OK(t.BeginCapture(s))
		t.Set(s, r, 1)
		g := check.Get(t.EndCapture(s))
		check.OK(t.LaunchGraph(s, g))
		return func() { check.OK(t.DestroyGraph(g)) }
	})
	add(t.Has(sdk.CapTiming), "timing earlier events", func(t *harness.Trial, s sdk.Stream) func() {
		start, end := t.Timed(s), t.Timed(s)
		return func() { check.Get(t.Elapsed(start, end)) }
	})
	plain(true, "allocating and freeing", func(t *harness.Trial) { t.Memory(small); t.Memory(8 << 20) })
	plain(true, "an allocation that fails", func(t *harness.Trial) { check.Refused("a pebibyte", t.TryAlloc(1<<50), sdk.ErrOutOfMemory) })
	plain(true, "making, holding and destroying a stream", func(t *harness.Trial) { s := t.Stream(); t.Gate(s); t.Recorded(s) })
	plain(true, "describing the backend", func(t *harness.Trial) { check.Get(t.Subject.Backend.Describe(t.Ctx)) })
	plain(t.Has(sdk.CapCapture), "another capture that fails", func(t *harness.Trial) {
		s, fork, r := t.Stream(), t.Stream(), t.Memory(small)
		check.OK(t.BeginCapture(s))
		t.Follow(fork, s)
		t.Set(fork, r, 1)
		check.Refused("ending with a fork outstanding", check.ErrOf(t.EndCapture(s)), sdk.ErrCapture)
	})
	add(t.Has(sdk.CapCapture), "another capture that forks, and its graph", func(t *harness.Trial, _ sdk.Stream) func() {
		return forkedRun(t)
	})
	if t.CanCopyWithPeer() {
		add(t.Peer().Has(sdk.CapCapture), "a capture on another device, and its graph", func(t *harness.Trial, _ sdk.Stream) func() {
			return forkedRun(t.Peer())
		})
	}
	add(t.Has(sdk.CapCapture), "destroying a stream that was in an earlier capture", func(t *harness.Trial, s sdk.Stream) func() {
		fork, r := check.Get(t.NewStream(t.StreamOptions)), t.Memory(small)
		destroy := t.AtEnd(harness.Release, func() { check.OK(t.DestroyStream(fork)) })
		t.Capture(s, func() { t.Follow(fork, s); t.Set(fork, r, 1); t.Follow(s, fork) })
		return destroy
	})
	plain(t.Has(sdk.CapCallbacks), "a callback on another stream", func(t *harness.Trial) { check.OK(t.Callback(t.Stream(), func() {})) })
	plain(t.Has(sdk.CapForeignCapture), "allocating unobtrusively", func(t *harness.Trial) {
		var err error
		t.Unobtrusively(func() { err = t.TryAlloc(small) })
		check.OK(err)
	})
	plain(!t.Info.Accelerator && !t.IsIsolated(), "opening and closing a second instance of the backend", func(t *harness.Trial) {
		t.Elsewhere()
	})
	last := len(t.Subject.Devices) - 1
	add(!t.Info.Accelerator && t.Ordinal == 0 && last > 0, "closing and opening another device", func(t *harness.Trial, s sdk.Stream) func() {
		if t.Has(sdk.CapPeer) && t.On(last).Has(sdk.CapPeer) { // A backend may settle the streams that have used the closing device.
			t.Apart("using that device", func(t *harness.Trial) {
				other := t.On(last)
				theirs := other.Stream()
				check.OK(t.WaitPeerEvent(s, last, other.Recorded(theirs)))
				check.OK(t.CopyPeer(s, t.Memory(small), last, other.Zeroed(theirs)))
				t.Sync(s)
			})
		}
		return func() { t.Subject.Reopen(t.Ctx, t.On(last).Tracked, func() {}) }
	})
	plain(t.Has(sdk.CapMemoryInfo), "asking for free memory", func(t *harness.Trial) { _, _, err := t.MemoryInfo(); check.OK(err) })
	plain(t.Has(sdk.CapPriorities), "asking for priorities", func(t *harness.Trial) { _, _, err := t.PriorityRange(); check.OK(err) })
	plain(t.Has(sdk.CapPinnedMemory), "pinning and unpinning", func(t *harness.Trial) { t.Pinned(small) })
	plain(t.Has(sdk.CapKernels), "loading and unloading a module", func(t *harness.Trial) {
		m := t.ProbeModule()
		k := t.ProbeOf(m, "bp_iota")
		check.Refused("an unknown kernel", check.ErrOf(t.Kernel(m, "bp_absent", nil)), sdk.ErrNotFound)
		check.Refused("rubbish", check.ErrOf(t.LoadModule(t.Ctx, probes.Source(check.Get(t.Probes()).Format, "not code"))), sdk.ErrCompile)
		if t.Offers(&sdk.OpDescribeKernel.Operation) {
			check.Get(harness.Ask(t, sdk.OpDescribeKernel, sdk.BlockShape{Threads: 1}, uint64(k)))
		}
		if t.Offers(&sdk.OpFindGlobal.Operation) {
			check.Refused("an unknown variable", check.ErrOf(harness.Ask(t, sdk.OpFindGlobal, "absent", uint64(m))), sdk.ErrNotFound)
			check.Get(harness.Ask(t, sdk.OpReadModule, sdk.ModulePage{Part: sdk.PartLog}, uint64(m)))
		}
	})
	plain(t.HasFeature(feature.LibraryCalls), "loading and unloading a library", func(t *harness.Trial) { t.Load(probes.Library) })
	plain(t.Has(sdk.CapDLPack), "lending and borrowing", func(t *harness.Trial) { t.Borrowed(t.Loan(t.Zeroed(t.Stream())), small) })
	plain(t.Has(sdk.CapNative), "binding and unbinding", func(t *harness.Trial) {
		check.OnFreshThread(func() { t.Unbind(check.Get(t.Bind())) })
	})
	plain(t.Has(sdk.CapSharedMemory), "sharing memory", func(t *harness.Trial) {
		t.Share(t.MemoryOf(small, sdk.AllocOptions{Shareable: true}))
	})
	plain(t.Has(sdk.CapDurableMemory), "opening memory", func(t *harness.Trial) { harness.OpenedMemory(t, small) })
	plain(t.Has(sdk.CapSharedEvents), "sharing an event", func(t *harness.Trial) {
		check.Get(t.ShareEvent(t.EventWith(sdk.EventOptions{Shareable: true})))
	})
	plain(t.Offers(&sdk.OpPrepareCopy.Operation), "preparing strided copies", (*harness.Trial).PrepareStrided)
	plain(t.Offers(&sdk.OpPrepareBLAS.Operation), "preparing products", func(t *harness.Trial) {
		check.Get(harness.Ask(t, sdk.OpPrepareBLAS, struct{}{}, 0))
	})
	plain(t.Offers(&sdk.OpAddress.Operation), "asking for an address", func(t *harness.Trial) { t.AddressOf(t.Memory(small)) })
	plain(t.Offers(&sdk.OpGrow.Operation), "growing memory", func(t *harness.Trial) { harness.GrownMemory(t, small) })
	plain(t.Offers(&sdk.OpPlace.Operation), "placing and protecting memory", func(t *harness.Trial) {
		t.Protect(harness.PlacedMemory(t, small), sdk.ReadOnly)
	})
	return all
}

// Bystanders checks calls that are made while a stream has work, captures or is marked, and that do not name it.
var Bystanders = []harness.Case{
	harness.Rule("backend.graph.bystanders", sdk.CapCapture,
		"A call that names no stream works during a capture, and leaves that capture as it is.", func(t *harness.Trial) {
			s, fork := t.Stream(), t.Stream()
			r, w := t.Zeroed(s).Slice(0, 3), newWitness(t, s)
			for _, b := range bystanders(t) {
				t.Apart("with "+b.name+" in a capture", func(t *harness.Trial) {
					call := b.prepare(t, s)
					t.Sync(s)
					g := t.Capture(s, func() {
						t.Set(s, r.Slice(0, 1), 1)
						w.queue(s)
						t.Follow(fork, s)
						call()
						t.Set(fork, r.Slice(1, 1), 2)
						t.Follow(s, fork)
						t.Set(s, r.Slice(2, 1), 3)
					})
					t.Expect(s, "what the graph writes, before its launch,", r, []byte{0, 0, 0})
					check.OK(t.LaunchGraph(s, g))
					t.Expect(s, "what the graph writes", r, []byte{1, 2, 3})
					w.expect(s, "in the graph")
					t.Store(s, r, []byte{0, 0, 0})
				})
			}
		}),
	harness.Rule("backend.order.bystanders", harness.Core,
		"A call that names no stream leaves the work that is queued, and the graphs that were captured, as they are.", func(t *harness.Trial) {
			s := t.Stream()
			w, graph := newWitness(t, s), sdk.Graph(0)
			if t.Has(sdk.CapCapture) {
				graph = t.Capture(s, func() { w.queue(s) })
			}
			for _, b := range bystanders(t) {
				t.Apart("with "+b.name, func(t *harness.Trial) {
					call := b.prepare(t, s)
					t.Sync(s)
					open := t.Gate(s)
					w.queue(s)
					harness.WhileBrieflyHeld(open, call)
					w.expect(s, "that was queued before")
					if graph != 0 {
						check.OK(t.LaunchGraph(s, graph))
						w.expect(s, "that was captured before")
					}
				})
			}
		}),
	// Many such calls wait for the whole device inside, and a driver reports a failure to whichever wait comes first.
	harness.Rule("backend.failure.bystanders", sdk.CapKernels,
		"A call that does not wait for a marked stream neither reports its failure nor clears it.", func(t *harness.Trial) {
			s, fail := t.Stream(), t.Failing()
			for _, b := range bystanders(t) {
				t.Apart("with "+b.name+" after failed work", func(t *harness.Trial) {
					call := b.prepare(t, s)
					t.Sync(s)
					fail(s)
					failed := t.Recorded(s)
					check.Refused("a wait for an event", t.SyncEvent(t.Ctx, failed), sdk.ErrWorkFailed)
					call()
					check.Refused("a query of that event", check.ErrOf(t.QueryEvent(failed)), sdk.ErrWorkFailed)
					check.Refused("the next wait for the stream", t.SyncStream(t.Ctx, s), sdk.ErrWorkFailed)
				})
			}
		}).With(feature.FailingWork),
	harness.Rule("backend.graph.other-work", sdk.CapCapture,
		"Work of every kind runs at once on a stream that is not capturing, while another stream is.", func(t *harness.Trial) {
			s, other := t.Stream(), t.Stream()
			r, jobs := t.Zeroed(s), t.Jobs(other, small)
			jobs = append(jobs, t.WriteJob(jobs[0].Dst))
			g := t.Capture(s, func() {
				t.Set(s, r, 1)
				for _, j := range jobs {
					t.Set(other, j.Dst, 9)
					j.Queue(other)
					t.Expect(other, "the result of "+j.Name, j.Dst, j.Want)
				}
			})
			t.Set(s, jobs[0].Dst, 0)
			check.OK(t.LaunchGraph(s, g))
			t.Expect(s, "what the graph writes", r, sample.Repeat(small, 1))
			t.Expect(s, "what only the other stream wrote", jobs[0].Dst, make([]byte, small))
		}),
	harness.Rule("backend.graph.any-thread", sdk.CapCapture,
		"Each call of a capture may come from another thread, and several threads can each capture a fork at once.", func(t *harness.Trial) {
			s, forks := t.Stream(), t.Streams(4)
			jobs := t.CapturableJobs(s, small)
			results, c := sample.List(len(jobs), func(i int) sdk.Region { return t.MemoryWith(s, make([]byte, jobs[i].Dst.Size)) }),
				newTally(t, s, 400)
			g := t.Capture(s, func() {
				for i, j := range jobs {
					check.OnFreshThread(func() { j.Queue(s) }, func() { check.OK(t.Copy(s, results[i], j.Dst)) })
				}
				for _, fork := range forks {
					check.OnFreshThread(func() { t.Follow(fork, s) })
				}
				check.Together(len(forks), func(thread int) {
					for i := range 100 {
						c.mark(forks[thread], 100*thread+i)
					}
					t.Follow(s, forks[thread])
				})
			})
			c.shows(s, "after the capture", 0)
			t.Expect(s, "a result that was only captured", results[0], make([]byte, results[0].Size))
			check.OnFreshThread(func() { check.OK(t.LaunchGraph(s, g)) })
			c.shows(s, "after the launch", 400)
			for i, j := range jobs {
				t.Expect(s, "the result of "+j.Name, results[i], j.Want)
			}
		}),
}
