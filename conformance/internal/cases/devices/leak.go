package devices

import (
	"errors"
	"maps"
	"slices"

	"github.com/backplane/backplane/conformance/internal/cases/products"
	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/conformance/internal/feature"
	"github.com/backplane/backplane/conformance/internal/harness"
	"github.com/backplane/backplane/conformance/internal/probes"
	"github.com/backplane/backplane/conformance/internal/sample"
	"github.com/backplane/backplane/dlpack"
	"github.com/backplane/backplane/internal/load"
	"github.com/backplane/backplane/internal/sys/shm"
	"github.com/backplane/backplane/sdk"
)

// prepareCycle makes what a case's cycle needs, and returns the cycle. It is given a stream and a small zeroed buffer.
type prepareCycle func(t *harness.Trial, s sdk.Stream, r sdk.Region) (cycle func())

// leakRule returns a case that repeats the cycle which prepare returns, and fails if the backend's process keeps
// growing. Its id starts with "backend.leak.".
func leakRule(id string, needs sdk.Capabilities, text string, prepare prepareCycle) harness.Case {
	return harness.Rule("backend.leak."+id, needs, text, func(t *harness.Trial) {
		s := t.Stream()
		t.Churn(prepare(t, s, t.Zeroed(s)))
	})
}

// apart is for a cycle that needs nothing prepared. Each cycle runs as a trial of its own, which releases the handles
// that the cycle made. The message of a failure is prefixed with what.
func apart(what string, cycle func(t *harness.Trial, s sdk.Stream, r sdk.Region)) prepareCycle {
	return func(t *harness.Trial, s sdk.Stream, r sdk.Region) func() {
		return func() { t.Apart(what, func(t *harness.Trial) { cycle(t, s, r) }) }
	}
}

// useOptions makes the handles and the calls that the other cycles leave out.
func useOptions(t *harness.Trial, s sdk.Stream, r sdk.Region) {
	t.Set(s, t.MemoryOf(small, sdk.AllocOptions{DType: dlpack.Float32, Shape: []int64{4, 2, small / 32}}), 1)
	other := t.Stream()
	if t.Has(sdk.CapPriorities) {
		_, highest, err := t.PriorityRange()
		check.OK(err)
		t.Set(t.Own(check.Get(t.NewStream(sdk.StreamOptions{Priority: highest}))), t.Memory(64), 1)
	}
	if t.Has(sdk.CapTiming) {
		start, end := t.Timed(s), t.Timed(s)
		t.Sync(s)
		check.Get(t.Elapsed(start, end))
	}
	if t.Has(sdk.CapSharedEvents) {
		check.Get(t.ShareEvent(t.EventWith(sdk.EventOptions{Shareable: true})))
	}
	if t.Has(sdk.CapNative) {
		t.Set(t.Own(check.Get(t.WrapStream(check.Get(t.NativeStream(s))))), r, 1)
	}
	if t.Has(sdk.CapCapture) {
		t.RunAsGraph(s, func() {
			t.Follow(other, s)
			t.Set(other, r, 2)
			t.Follow(s, other)
			if t.Has(sdk.CapForeignCapture) {
				_ = t.OnGraphRelease(s, func() {}) // A backend may lack it.
			}
		})
	}
	if t.Has(sdk.CapPeer) {
		peer := t.Peer()
		check.OK(t.WaitPeerEvent(s, peer.Ordinal, peer.Recorded(peer.Stream())))
		check.OK(t.CopyPeer(s, r, peer.Ordinal, peer.Zeroed(peer.Stream()))) // A backend may map each new source.
	}
	if t.Offers(&sdk.OpPrepareBLAS.Operation) {
		check.Get(harness.Ask(t, sdk.OpPrepareBLAS, struct{}{}, 0))
	}
	t.PrepareStrided()
	if t.Offers(&sdk.OpAddress.Operation) {
		t.AddressOf(t.Zeroed(s))
	}
	if t.Has(sdk.CapCallbacks) {
		check.OK(t.Callback(other, func() {}))
	}
	t.Sync(s)
}

// Leaks checks that each kind of handle and call gives back what it took. The runner's count of handles cannot see what
// a backend forgets inside itself, so these cases measure the process; see [harness.Trial.Churn].
var Leaks = []harness.Case{
	leakRule("memory", harness.Core,
		"Freeing memory of any size gives all of it back.", apart("allocating", func(t *harness.Trial, s sdk.Stream, _ sdk.Region) {
			t.AtEnd(harness.Settle, func() { t.Sync(s) })
			for _, size := range []int64{64, 1<<16 + 1, harness.Pick[int64](t, small, 1<<20, 3<<19)} {
				t.Set(s, t.Memory(size).Slice(0, 64), 1)
			}
		})),
	harness.Rule("backend.leak.capacity", harness.Core,
		"Far more memory than the device has can be allocated and freed, a piece at a time.", func(t *harness.Trial) {
			// If freed memory is not given back, an allocation fails in the end. That needs no gauge, so it also finds a
			// leak on a device that does not report its free memory.
			size := max(t.Info.TotalMemory/16, 16<<20) &^ 0xFFFFF
			switch { // Host memory may be cleared as it is allocated, which takes time.
			case t.Info.Accelerator:
			case t.Has(sdk.CapStableAddresses):
				size = min(size, 1<<30)
			default:
				size = min(size, 64<<20)
			}
			if largest, declared := t.Info.Properties.Int(sdk.PropMaxAllocation); declared {
				size = min(size, largest)
			}
			for size > 1<<20 && errors.Is(t.TryAlloc(size), sdk.ErrOutOfMemory) { // Other programs may have most of it.
				size /= 2
			}
			for i := range t.Rounds(4, int(2*max(t.Info.TotalMemory/size, 16))) {
				err := t.TryAlloc(size)
				check.That(err == nil, "after %d allocations of %d bytes were freed, the next gave %v", i+1, size, err)
			}
			t.ChurnCostly(func() { check.OK(t.TryAlloc(size)) })
		}),
	leakRule("streams", harness.Core,
		"Destroying a stream gives back all that it had, whether or not it had work left.",
		func(t *harness.Trial, s sdk.Stream, r sdk.Region) func() {
			e := t.Event()
			return func() {
				idle, busy := check.Get(t.NewStream(t.StreamOptions)), check.Get(t.NewStream(t.StreamOptions))
				t.Expect(idle, "the buffer", r, make([]byte, small))
				check.OK(t.DestroyStream(idle))
				gate := check.Get(t.Hold(busy))
				t.Set(busy, r, 0)
				check.OK(t.RecordEvent(e, busy))
				check.OK(t.DestroyStream(busy))
				check.OK(t.WaitEvent(s, e))
				check.Get(t.QueryEvent(e)) // The destruction has arrived before the gate opens.
				check.OK(t.Release(gate))
				t.Sync(s)
			}
		}),
	leakRule("events", harness.Core,
		"Events, their records, waits and gates leave nothing behind.", func(t *harness.Trial, s sdk.Stream, _ sdk.Region) func() {
			other, kept := t.Stream(), t.Event()
			return func() {
				gate := check.Get(t.Hold(s))
				done := check.Get(t.NewEvent(t.EventOptions))
				for _, opts := range []sdk.EventOptions{{}, {Timing: t.Has(sdk.CapTiming)}} {
					check.OK(t.DestroyEvent(check.Get(t.NewEvent(opts))))
					e := check.Get(t.NewEvent(opts))
					for _, e := range []sdk.Event{e, e, kept, done} {
						t.FollowThrough(other, s, e)
					}
					check.OK(t.DestroyEvent(e))
				}
				check.Get(t.QueryEvent(done))
				check.OK(t.Release(gate))
				check.OK(t.SyncEvent(t.Ctx, done))
				check.OK(t.DestroyEvent(done))
				t.Sync(other)
			}
		}),
	leakRule("work", harness.Core,
		"Finished work of every kind leaves nothing behind.", func(t *harness.Trial, s sdk.Stream, r sdk.Region) func() {
			jobs, big, data := t.Jobs(s, small), t.Memory(1<<20+1), make([]byte, 1<<20+1)
			return func() {
				for _, j := range jobs {
					j.Queue(s)
				}
				if t.Has(sdk.CapCallbacks) {
					check.OK(t.Callback(s, func() {}))
				}
				for _, r := range []sdk.Region{r, big} {
					check.OK(t.Write(t.Ctx, s, r, data[:r.Size]))
					check.OK(t.Read(t.Ctx, s, data[:r.Size], r))
				}
			}
		}),
	// A backend may give a stream scratch memory or a library's handle when the stream first meets a kind of work.
	harness.Rule("backend.leak.stream-work", harness.Core,
		"Destroying a stream gives back what work of every kind made it take.", func(t *harness.Trial) {
			size := int64(small)
			if t.Work == &products.Work { // The products for a small buffer include slow ones.
				size = 256
			}
			jobs := t.Jobs(t.Stream(), size)
			t.ChurnCostly(func() {
				t.Apart("with a new stream", func(t *harness.Trial) {
					s := t.Stream()
					for _, j := range jobs {
						j.Queue(s)
					}
				})
			})
		}),
	// A backend may keep a plan, or a converted copy, for each operand that it has seen.
	harness.Rule("backend.leak.operands", harness.Core,
		"Freeing memory gives back what work of every kind has kept about it.", func(t *harness.Trial) {
			s := t.Stream()
			t.ChurnCostly(func() {
				t.Apart("with new operands", func(t *harness.Trial) {
					for _, j := range t.Jobs(s, 256) {
						j.Queue(s)
					}
					t.Sync(s)
				})
			})
		}),
	harness.Rule("backend.leak.unwatched", harness.Core,
		"Finished work leaves nothing behind, also if only queries or events ever look at its stream.", func(t *harness.Trial) {
			for _, w := range harness.Ways[1:] {
				t.Apart("with "+w.Name, func(t *harness.Trial) {
					s, e := t.Stream(), t.Event()
					jobs := t.Jobs(s, small)
					t.Churn(func() {
						for _, j := range jobs {
							j.Queue(s)
						}
						check.OK(w.Wait(t.Ctx, t, s, e))
					})
				})
			}
		}),
	leakRule("options", harness.Core, "Handles that have options, and calls that are rarely made, leave nothing behind.",
		apart("with options", useOptions)),
	leakRule("captured-work", sdk.CapCapture,
		"A graph of work of every kind leaves nothing behind, whether or not it ran.", func(t *harness.Trial, s sdk.Stream, r sdk.Region) func() {
			jobs := t.CapturableJobs(s, small)
			queue := func() {
				for _, j := range jobs {
					j.Queue(s)
				}
			}
			fork := t.Stream()
			return func() {
				t.Apart("capturing", func(t *harness.Trial) {
					unjoined := t.TryAsGraph(s, func() error { t.Follow(fork, s); queue(); return t.Fill(fork, r, 1, 1) })
					check.Refused("ending with a fork outstanding", unjoined, sdk.ErrCapture)
					t.Capture(s, queue)
					t.RunAsGraph(s, queue)
					t.Sync(s)
				})
			}
		}),
	leakRule("failures", sdk.CapKernels,
		"Failed work leaves nothing behind, whether or not its failure is reported.", func(t *harness.Trial, s sdk.Stream, r sdk.Region) func() {
			fail, failed, data := t.Failing(), t.Event(), make([]byte, small)
			reports := []func() error{
				func() error { return t.Write(t.Ctx, s, r.Slice(0, small), data) },
				func() error { return t.Read(t.Ctx, s, data, r.Slice(0, small)) },
			}
			for _, w := range harness.Ways {
				reports = append(reports, func() error { return w.Wait(t.Ctx, t, s, failed) })
			}
			return func() {
				for _, report := range reports { // Each has a path of its own on which it returns early.
					fail(s)
					check.Refused("a call or a wait after failed work", t.Refusal(s, report()), sdk.ErrWorkFailed)
				}
				doomed, e := check.Get(t.NewStream(t.StreamOptions)), check.Get(t.NewEvent(t.EventOptions))
				fail(doomed)
				fail(doomed)
				fail(s)
				t.FollowThrough(s, doomed, e)
				check.Refused("a wait after failed work", t.SyncStream(t.Ctx, s), sdk.ErrWorkFailed)
				check.OK(errors.Join(t.DestroyStream(doomed), t.DestroyEvent(e)))
			}
		}).With(feature.FailingWork),
	leakRule("growing", harness.Core,
		"Freeing memory that can grow gives back its addresses and all that it grew by.",
		apart("growing", func(t *harness.Trial, s sdk.Stream, _ sdk.Region) {
			t.Reserve(1 << 20)
			t.Grow(t.MemoryOf(1<<20, harness.Pick(t, t.RangeOptions()...)), small+1)
			t.Set(s, harness.GrownMemory(t, small), 1)
			t.Sync(s)
		})).With(feature.GrowingMemory),
	leakRule("placement", sdk.CapDurableMemory,
		"Freeing a range gives back its addresses and its pieces.", apart("placing", func(t *harness.Trial, s sdk.Stream, _ sdk.Region) {
			r := harness.PlacedMemory(t, small)
			t.Set(s, r, 1)
			t.Sync(s)
			piece, file := t.Piece(sdk.PlacementUnit)
			mixed := t.Reserve(2 * file.Size)
			t.Place(mixed, 0, piece, sdk.ReadOnly)
			t.Place(mixed, file.Size, sdk.Region{Memory: check.Get(t.OpenMemory(file)), Size: file.Size}, sdk.ReadWrite)
			for _, p := range []sdk.Protection{sdk.ReadOnly, sdk.ReadOnly, sdk.ReadWrite, sdk.ReadOnly} {
				t.Protect(r, p)
			}
			t.Protect(t.Opened(file, file.Size), sdk.ReadOnly)
		})).With(feature.PlacedMemory),
	harness.Rule("backend.leak.errors", harness.Core,
		"Calls that fail and waits that are given up leave nothing behind.", func(t *harness.Trial) {
			mistakes := mistakesOf(t, t.Stream(), t.Stream())
			t.ChurnCostly(func() {
				for _, mistake := range mistakes {
					mistake.Make()
				}
			})
		}),
	leakRule("pins", sdk.CapPinnedMemory,
		"Freeing pinned memory gives back all that pinning took.", func(t *harness.Trial, s sdk.Stream, r sdk.Region) func() {
			return func() {
				pages := check.Get(shm.ForPinning(1 << 16))
				m := check.Get(t.Pin(pages.Bytes))
				check.OK(t.Copy(s, r, sdk.Region{Memory: m, Size: small}))
				t.Sync(s)
				check.OK(errors.Join(t.Free(m), pages.Close()))
			}
		}),
	harness.Rule("backend.leak.modules", sdk.CapKernels,
		"Unloading a module gives back all that it and its kernels had.", func(t *harness.Trial) {
			s, r, src := t.Stream(), t.Memory(small), check.Get(t.Probes())
			t.ChurnCostly(func() {
				m := check.Get(t.LoadModule(t.Ctx, src))
				check.OK(t.Launch(s, probes.Iota(t.ProbeOf(m, "bp_iota"), r, 1)))
				t.Sync(s)
				check.OK(t.UnloadModule(m))
			})
		}),
	leakRule("graphs", sdk.CapCapture,
		"Destroying a graph gives back all that it had, whether or not it ran.",
		apart("capturing", func(t *harness.Trial, s sdk.Stream, r sdk.Region) {
			t.Capture(s, func() { t.Set(s, r, 1) })
			t.RunAsGraph(s, func() { t.Set(s, r, 2) })
			t.Sync(s)
		})),
	leakRule("loans", sdk.CapDLPack,
		"Lending and borrowing leave nothing behind.", apart("lending", func(t *harness.Trial, s sdk.Stream, _ sdk.Region) {
			check.OK(t.Free(check.Get(t.Borrow(t.Loan(t.Zeroed(s)), small, harness.BytesOf(small)))))
		})),
	leakRule("sharing", sdk.CapSharedMemory,
		"Sharing and opening memory leave nothing behind.", apart("sharing", func(t *harness.Trial, s sdk.Stream, _ sdk.Region) {
			r := t.Shareable(s, sample.Noise(64, 1))
			t.Share(r)
			if shared := t.Share(r); t.Has(sdk.CapDurableMemory) {
				check.OK(t.Free(check.Get(t.OpenMemory(shared))))
			}
		})),
	harness.Rule("backend.leak.backends", harness.Core,
		"Closing a backend gives back all that describing its devices took.", func(t *harness.Trial) {
			if t.IsIsolated() || t.Info.Accelerator || t.Subject.Info.Library != "" {
				return // A plugin's process ends with its backend, and a vendor's library may never give back what it took to start.
			}
			t.ChurnCostly(func() {
				if backend, _, err := t.Subject.Source.Start(t.Ctx, load.Options{Start: t.Timeout}); err == nil { // It may allow only one.
					check.OK(backend.Close())
				}
			})
		}),
	harness.Rule("backend.leak.devices", harness.Core,
		"Closing a device gives back all that it had.", func(t *harness.Trial) {
			large := make([]byte, 1<<17)
			t.ChurnCostly(func() {
				useAll(t, 0)
				t.Apart("using the extensions", func(t *harness.Trial) {
					s := t.Stream()
					for _, w := range t.Writers(s, t.Memory(small)) {
						check.OK(w.Queue(s))
					}
					for _, name := range slices.Sorted(maps.Keys(t.MemoryKinds())) {
						if allocate := t.MemoryKinds()[name]; allocate != nil {
							allocate(t, small)
						}
					}
					t.Expect(s, "a large buffer", t.MemoryWith(s, large), large)
				})
				t.Subject.Reopen(t.Ctx, t.Tracked, func() {})
			})
		}),
}
