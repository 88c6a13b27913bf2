package devices

import (
	"context"
	"errors"
	"maps"
	"math"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/conformance/internal/harness"
	"github.com/backplane/backplane/conformance/internal/probes"
	"github.com/backplane/backplane/dlpack"
	"github.com/backplane/backplane/sdk"
)

// mistakesOf returns each call that the device can be made to fail without harm: the call checks its own error, and can
// be repeated. s and side must be idle, and stay so.
func mistakesOf(t *harness.Trial, s, side sdk.Stream) (calls []harness.Call) {
	r, e, big, bytes := t.Memory(small), t.Event(), t.Memory(1<<20+1), make([]byte, 1<<20+1)
	calls = append(calls, harness.Call{Name: "an allocation that fails", Make: func() {
		check.Refused("allocating a pebibyte", check.ErrOf(t.Alloc(1<<50, sdk.AllocOptions{})), sdk.ErrOutOfMemory)
	}}, harness.Call{Name: "canceled transfers", Make: func() {
		gate := check.Get(t.Hold(s))
		release := sync.OnceFunc(func() { check.OK(t.Release(gate)) })
		defer func() { release(); t.Sync(s) }()
		ctx, cancel := context.WithTimeout(t.Ctx, 100*time.Microsecond)
		defer cancel()
		check.Refused("a large read that ran out of time", t.Read(ctx, s, bytes, big), context.DeadlineExceeded)
		release()
		err := t.Write(ctx, s, big, bytes)
		check.That(err == nil || errors.Is(err, context.DeadlineExceeded), "a large write whose time had run out gave %v", err)
	}}, harness.Call{Name: "canceled waits", Make: func() {
		gate := check.Get(t.Hold(s))
		defer func() { check.OK(t.Release(gate)); t.Sync(s) }()
		check.OK(t.RecordEvent(e, s))
		waits := slices.Collect(maps.Values(t.Waits(s, e, r)))
		ctx, cancel := context.WithTimeout(t.Ctx, 100*time.Microsecond)
		defer cancel()
		check.Together(len(waits), func(i int) { check.Refused("a wait that ran out of time", waits[i](ctx), context.DeadlineExceeded) })
	}})
	if t.Has(sdk.CapKernels) {
		m, format := t.ProbeModule(), check.Get(t.Probes()).Format
		calls = append(calls, harness.Call{Name: "code that does not load", Make: func() {
			check.Refused("rubbish", check.ErrOf(t.LoadModule(t.Ctx, sdk.Source{Format: format, Code: []byte("not code")})), sdk.ErrCompile)
		}}, harness.Call{Name: "an unknown kernel", Make: func() {
			check.Refused("an unknown kernel", check.ErrOf(t.Kernel(m, "bp_absent", nil)), sdk.ErrNotFound)
		}})
	}
	if t.Has(sdk.CapKernels|sdk.CapGrids) && t.Info.MaxBlockThreads > 0 {
		l := probes.Iota(t.Probe("bp_iota"), r, 0)
		l.Block = sdk.Dim{X: 1 << 16, Y: 1 << 15, Z: 1}
		calls = append(calls, harness.Call{Name: "a launch beyond the limits", Make: func() {
			check.That(t.Refusal(s, t.Launch(s, l)) != nil, "a block of %v threads was accepted", l.Block)
		}})
	}
	calls = append(calls, harness.Call{Name: "opening a device that does not exist", Make: func() {
		check.Refused("that", check.ErrOf(t.Subject.Backend.Open(t.Ctx, len(t.Subject.Devices))), sdk.ErrNotFound)
	}})
	if t.Has(sdk.CapCapture) {
		calls = append(calls, harness.Call{Name: "a capture that fails", Make: func() {
			check.OK(t.BeginCapture(s))
			t.FollowThrough(side, s, e)
			t.Set(side, r, 1)
			check.Refused("ending with a fork outstanding", check.ErrOf(t.EndCapture(s)), sdk.ErrCapture)
		}})
	}
	if t.Has(sdk.CapSharedMemory) {
		calls = append(calls, harness.Call{Name: "a shareable allocation that fails", Make: func() {
			check.Refused("sharing a pebibyte", check.ErrOf(t.Alloc(1<<50, sdk.AllocOptions{Shareable: true})), sdk.ErrOutOfMemory)
		}})
	}
	// No other failure of an open can be forced. A GPU's driver may take such a file for a fault.
	if t.Has(sdk.CapSharedMemory|sdk.CapDurableMemory) && !t.Info.Accelerator {
		wrong := sdk.SharedMemory{File: check.Get(os.Open(os.DevNull)), Size: sdk.PlacementUnit}
		t.AtEnd(harness.Release, func() { check.OK(wrong.File.Close()) })
		calls = append(calls, harness.Call{Name: "opening a file that is no memory", Make: func() {
			if m, err := t.OpenMemory(wrong); err == nil { // A backend need not look at the file before it is used.
				check.OK(t.Free(m))
			}
		}})
	}
	calls = append(calls, mappingMistakes(t)...)
	if t.Offers(&sdk.OpWriteGlobal.Operation) {
		m := t.ProbeModule()
		calls = append(calls, harness.Call{Name: "an unknown variable", Make: func() {
			t.ExpectRefused(s, "writing an unknown variable", harness.Enqueue(t, s, sdk.OpWriteGlobal, "absent", uint64(m), r), sdk.ErrNotFound)
		}})
	}
	if t.Offers(&sdk.OpCopyStrided.Operation) {
		t.PrepareStrided()
		calls = append(calls, harness.Call{Name: "a strided copy that is refused", Make: func() {
			t.ExpectMalformed(s, "a strided copy that leaves its regions", t.CopyStrided(s, r.Slice(0, 8), r.Slice(8, 8), harness.Dense(9)))
		}})
	}
	if t.Offers(&sdk.OpGemm.Operation) {
		check.Get(harness.Ask(t, sdk.OpPrepareBLAS, struct{}{}, 0))
		calls = append(calls, harness.Call{Name: "a product that is refused", Make: func() {
			t.ExpectMalformed(s, "an empty product", harness.Enqueue(t, s, sdk.OpGemm, sdk.Gemm{}, 0, r.Slice(0, 8), r.Slice(8, 8), r.Slice(8, 8)))
			one := sdk.Matrix{DType: dlpack.Float32, Stride: 1}
			g := sdk.Gemm{Batch: 1, M: 1, N: 1, K: 1, A: one, B: one, C: one}
			t.ExpectMalformed(s, "a C that lacks a byte", harness.Enqueue(t, s, sdk.OpGemm, g, 0, r.Slice(0, 3), r.Slice(8, 4), r.Slice(8, 4)))
		}})
	}
	if t.Offers(&sdk.OpLaunch.Operation) {
		k := t.Probe("bp_iota")
		calls = append(calls, harness.Call{Name: "an extended launch that is refused", Make: func() {
			c := (&sdk.ExtendedLaunch{Launch: *probes.Iota(k, r, 0)}).Encode()
			c.Payload = c.Payload[:len(c.Payload)-1]
			t.ExpectMalformed(s, "a launch whose payload is cut short", t.QueueCall(s, c))
		}})
	}
	if t.Has(sdk.CapTiming) {
		start, end := t.Timed(s), t.Timed(s)
		t.Sync(s)
		calls = append(calls, harness.Call{Name: "timing a pending event", Make: func() {
			gate := check.Get(t.Hold(s))
			defer func() { check.OK(t.Release(gate)); t.Sync(s) }()
			check.OK(t.RecordEvent(end, s))
			check.Refused("the time to a pending event", check.ErrOf(t.Elapsed(start, end)), sdk.ErrNotReady)
		}})
	}
	return calls
}

// mappingMistakes returns the calls for growing and placed memory that can be made to fail without harm.
func mappingMistakes(t *harness.Trial) (calls []harness.Call) {
	if t.Offers(&sdk.OpGrow.Operation) {
		calls = append(calls, harness.Call{Name: "a reservation that fails", Make: func() {
			for _, size := range []int64{1 << 60, math.MaxInt64} {
				opts := sdk.AllocOptions{Growing: true, Shareable: t.Has(sdk.CapSharedMemory) && t.Info.DLPack.Type.IsHost() && size == 1<<60}
				check.Refused("reserving more addresses than exist", check.ErrOf(t.Alloc(size, opts)), sdk.ErrOutOfMemory)
			}
		}})
	}
	// A GPU's driver may first take all the memory that there is.
	if t.Offers(&sdk.OpGrow.Operation) && !t.Info.Accelerator && t.Info.TotalMemory > 0 {
		if m, err := t.Alloc(2*t.Info.TotalMemory, sdk.AllocOptions{Growing: true}); err == nil { // A device may have few addresses.
			r := t.Keep(m, 2*t.Info.TotalMemory)
			calls = append(calls, harness.Call{Name: "growth that fails", Make: func() {
				check.Refused("growing beyond the device", check.ErrOf(harness.Ask(t, sdk.OpGrow, struct{}{}, 0, r)), sdk.ErrOutOfMemory)
			}})
		}
	}
	if options := t.PlacedRangeOptions(); len(options) > 0 {
		taken := t.MemoryOf(sdk.PlacementUnit, options[0])
		calls = append(calls, harness.Call{Name: "addresses that are taken", Make: func() {
			for _, opts := range options {
				check.Refused("asking for them again", check.ErrOf(t.Alloc(sdk.AddressUnit, opts)), sdk.ErrOutOfRange)
			}
		}}, harness.Call{Name: "a piece that does not fit", Make: func() {
			piece := sdk.Region{Memory: check.Get(t.Alloc(sdk.AddressUnit+sdk.PlacementUnit, sdk.AllocOptions{Shareable: true})), Size: 1}
			_, err := harness.Ask(t, sdk.OpPlace, sdk.ReadOnly, 0, taken.Slice(0, 1), piece)
			check.OK(t.Free(piece.Memory))
			check.That(err != nil, "a piece was placed past the end of its range")
		}})
	}
	return calls
}
