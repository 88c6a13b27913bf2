package conformance

import (
	"errors"

	"github.com/backplane/backplane/internal/sys/shm"
	"github.com/backplane/backplane/sdk"
)

// leakRule returns a case that churns what prepare returns. That gets a stream, and small memory.
func leakRule(id string, needs sdk.Capabilities, text string, prepare func(t *trial, s sdk.Stream, r sdk.Region) (cycle func())) Case {
	return rule("backend.leak."+id, needs, text, func(t *trial) {
		s := t.stream()
		t.churn(prepare(t, s, t.zeroed(s)))
	})
}

var leakCases = []Case{
	leakRule("memory", core, "Freeing memory of any size gives all of it back.", func(t *trial, s sdk.Stream, _ sdk.Region) func() {
		return func() {
			t.apart("allocating", func(t *trial) {
				t.atEnd(settle, func() { t.sync(s) })
				for _, size := range []int64{64, 1<<16 + 1, pick[int64](t, small, 1<<20, 3<<19)} {
					t.set(s, t.alloc(size).Slice(0, 64), 1)
				}
			})
		}
	}),
	rule("backend.leak.capacity", core, "Far more memory than the device has can be allocated and freed, a piece at a time.", func(t *trial) {
		// This needs no way of measuring, so it finds a leak on a device too.
		size := max(t.info.TotalMemory/16, 16<<20) &^ 0xFFFFF
		switch { // Host memory may be cleared as it is allocated, which takes time.
		case t.info.Accelerator:
		case t.has(sdk.CapStableAddresses):
			size = min(size, 1<<30)
		default:
			size = min(size, 64<<20)
		}
		if largest, declared := t.info.Properties.Int(sdk.PropMaxAllocation); declared {
			size = min(size, largest)
		}
		cycle := func() error {
			m, err := t.Alloc(size, sdk.AllocOptions{})
			if err == nil {
				ok(t.Free(m))
			}
			return err
		}
		for size > 1<<20 && errors.Is(cycle(), sdk.ErrOutOfMemory) { // Other programs may have most of it.
			size /= 2
		}
		for i := range t.rounds(4, int(2*max(t.info.TotalMemory/size, 16))) {
			err := cycle()
			expect(err == nil, "after %d allocations of %d bytes were freed, the next gave %v", i+1, size, err)
		}
		t.churn(func() { ok(cycle()) })
	}),
	leakRule("streams", core, "Destroying a stream gives back all that it had, whether or not it had work left.", func(t *trial, s sdk.Stream, r sdk.Region) func() {
		e := t.event()
		return func() {
			idle, busy := get(t.NewStream(t.streamOptions)), get(t.NewStream(t.streamOptions))
			t.holds(idle, "the buffer", r, make([]byte, small))
			ok(t.DestroyStream(idle))
			gate := get(t.Hold(busy))
			t.set(busy, r, 0)
			ok(t.RecordEvent(e, busy))
			ok(t.DestroyStream(busy))
			ok(t.WaitEvent(s, e))
			get(t.QueryEvent(e)) // The destruction has arrived before the gate opens.
			ok(t.Release(gate))
			t.sync(s)
		}
	}),
	leakRule("events", core, "Events, their records, waits and gates leave nothing behind.", func(t *trial, s sdk.Stream, _ sdk.Region) func() {
		other, kept := t.stream(), t.event()
		return func() {
			gate := get(t.Hold(s))
			done := get(t.NewEvent(t.eventOptions))
			for _, opts := range []sdk.EventOptions{{}, {Timing: t.has(sdk.CapTiming)}} {
				ok(t.DestroyEvent(get(t.NewEvent(opts))))
				e := get(t.NewEvent(opts))
				for _, e := range []sdk.Event{e, e, kept, done} {
					ok(t.RecordEvent(e, s))
					ok(t.WaitEvent(other, e))
				}
				ok(t.DestroyEvent(e))
			}
			get(t.QueryEvent(done))
			ok(t.Release(gate))
			ok(t.SyncEvent(t.ctx, done))
			ok(t.DestroyEvent(done))
			t.sync(other)
		}
	}),
	leakRule("work", core, "Finished work of every kind leaves nothing behind.", func(t *trial, s sdk.Stream, r sdk.Region) func() {
		jobs, big, data := t.jobs(s, small), t.alloc(1<<17), make([]byte, 1<<17)
		return func() {
			for _, j := range jobs {
				j.queue(s)
			}
			if t.has(sdk.CapCallbacks) {
				ok(t.Callback(s, func() {}))
			}
			for _, r := range []sdk.Region{r, big} {
				ok(t.Write(t.ctx, s, r, data[:r.Size]))
				ok(t.Read(t.ctx, s, data[:r.Size], r))
			}
		}
	}),
	rule("backend.leak.errors", core, "Calls that fail and waits that are given up leave nothing behind.", func(t *trial) {
		mistakes := t.mistakes(t.stream(), t.stream())
		t.churn(func() {
			for _, mistake := range mistakes {
				mistake.make()
			}
		})
	}),
	leakRule("pins", sdk.CapPinnedMemory, "Freeing pinned memory gives back all that pinning took.", func(t *trial, s sdk.Stream, r sdk.Region) func() {
		return func() {
			pages := get(shm.New(1 << 16))
			m := get(t.Pin(pages.Bytes))
			ok(t.Copy(s, r, sdk.Region{Memory: m, Size: small}))
			t.sync(s)
			ok(errors.Join(t.Free(m), pages.Close()))
		}
	}),
	leakRule("modules", sdk.CapKernels, "Unloading a module gives back all that it and its kernels had.", func(t *trial, s sdk.Stream, r sdk.Region) func() {
		src := get(t.Probes())
		return func() {
			m := get(t.LoadModule(t.ctx, src))
			ok(t.Launch(s, iota32(t.kernelOf(m, "bp_iota"), r, 1)))
			t.sync(s)
			ok(t.UnloadModule(m))
		}
	}),
	leakRule("graphs", sdk.CapCapture, "Destroying a graph gives back all that it had, whether or not it ran.", func(t *trial, s sdk.Stream, r sdk.Region) func() {
		return func() {
			t.apart("capturing", func(t *trial) {
				t.capture(s, func() { t.set(s, r, 1) })
				ok(t.LaunchGraph(s, t.capture(s, func() { t.set(s, r, 2) })))
				t.sync(s)
			})
		}
	}),
	leakRule("loans", sdk.CapDLPack, "Lending and borrowing leave nothing behind.", func(t *trial, s sdk.Stream, _ sdk.Region) func() {
		return func() {
			t.apart("lending", func(t *trial) { ok(t.Free(get(t.Borrow(t.lend(t.zeroed(s)), small, byteArray)))) })
		}
	}),
	leakRule("sharing", sdk.CapSharedMemory, "Sharing and opening memory leave nothing behind.", func(t *trial, s sdk.Stream, _ sdk.Region) func() {
		return func() {
			t.apart("sharing", func(t *trial) {
				r := t.shareable(s, noise(64, 1))
				t.share(r)
				if shared := t.share(r); t.has(sdk.CapDurableMemory) {
					ok(t.Free(get(t.OpenMemory(shared))))
				}
			})
		}
	}),
	rule("backend.leak.devices", core, "Closing a device gives back all that it had.", func(t *trial) {
		t.churn(func() {
			t.apart("using the device", func(t *trial) { t.zeroed(t.stream()) })
			t.subject.reopen(t.ctx, t.probe, func() {})
		})
	}),
}
