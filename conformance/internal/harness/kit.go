package harness

import (
	"context"
	"fmt"
	"runtime"
	"sync/atomic"

	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/conformance/internal/probes"
	"github.com/backplane/backplane/conformance/internal/sample"
	"github.com/backplane/backplane/sdk"
)

type Call struct {
	Name string
	Make func()
}

// Kit has what a round of all the common calls needs. One goroutine uses it at a time.
type Kit struct {
	*Trial
	Main, Side   sdk.Stream
	Reached      sdk.Event
	A, B, Output sdk.Region
	// iota is zero without kernels.
	Iota sdk.Kernel
}

func (t *Trial) NewKit() *Kit {
	var iota sdk.Kernel
	if t.Has(sdk.CapKernels) {
		iota = t.Probe("bp_iota")
	}
	return t.KitWith(iota)
}

func (t *Trial) KitWith(iota sdk.Kernel) *Kit {
	return &Kit{t, t.Stream(), t.Stream(), t.Event(), t.Memory(small), t.Memory(small), t.Memory(small), iota}
}

// Round makes each common call once, so that any one of them that goes wrong shows. It neither
// frees nor waits while its gate is closed, so rounds can run side by side on any device.
func (k *Kit) Round(n int) {
	want := sample.Noise(small, byte(n))
	check.OK(k.Write(k.Ctx, k.Main, k.A, want))
	gate := check.Get(k.Hold(k.Main))
	var released atomic.Bool
	release := k.AtEnd(Unblock, func() { released.Store(true); check.OK(k.Release(gate)) })
	width := 1 << (n % 3)
	check.OK(k.Fill(k.Main, k.A.Slice(64, 64), uint32(n)+0x0100, width))
	copy(want[64:], sample.Filled(64, uint32(n)+0x0100, width))
	if k.Iota != 0 {
		check.OK(k.Launch(k.Main, probes.Iota(k.Iota, k.Output, uint32(n))))
	}
	var calls atomic.Int32
	if k.Has(sdk.CapCallbacks) {
		check.OK(k.Callback(k.Main, func() { calls.Add(1) }))
	}
	check.OK(k.RecordEvent(k.Reached, k.Main))
	check.OK(k.WaitEvent(k.Side, k.Reached))
	check.OK(k.Copy(k.Side, k.B, k.A))
	ctx := []context.Context{k.Ctx, context.WithoutCancel(k.Ctx)}[n/3%2]
	waits := []Call{
		{"the wait for the stream", func() { check.OK(k.SyncStream(ctx, k.Main)) }},
		{"the wait for the event", func() { check.OK(k.SyncEvent(ctx, k.Reached)) }},
		{"the read", func() { k.Expect(k.Side, "the copy", k.B, want) }},
	}
	check.Together(1+len(waits), func(i int) {
		if i > 0 {
			waits[i-1].Make()
			check.That(released.Load(), "%s returned before the gate was released", waits[i-1].Name)
			return
		}
		defer release()
		for range 1 + n%2 {
			runtime.Gosched()
			check.That(!check.Get(k.QueryStream(k.Main)), "a held stream is reported as idle")
			check.That(!check.Get(k.QueryEvent(k.Reached)), "an event behind a gate is reported as complete")
			check.That(!check.Get(k.QueryStream(k.Side)), "a stream that waits for an event behind a gate is reported as idle")
		}
		check.That(calls.Load() == 0, "a callback ran while its stream was held")
	})
	check.That(check.Get(k.QueryStream(k.Main)) && check.Get(k.QueryEvent(k.Reached)), "a stream or an event is busy after a wait for it")
	check.That(!k.Has(sdk.CapCallbacks) || calls.Load() == 1, "a callback ran %d times", calls.Load())
	if k.Iota != 0 {
		k.Expect(k.Main, "the kernel's output", k.Output, probes.Counting(uint32(n)))
	}
}

// Lifetime makes one handle of each kind but a module, uses it and releases it.
func (t *Trial) Lifetime(n int) {
	t.Apart(fmt.Sprintf("in round %d", n), func(t *Trial) {
		s, data := t.Stream(), sample.Noise(small, byte(n))
		src, dst := t.MemoryWith(s, data), t.Memory(small)
		if t.Has(sdk.CapPinnedMemory) {
			pinned, bytes := t.Pinned(small)
			check.OK(t.Copy(s, pinned, src))
			t.Sync(s)
			check.Same("pinned memory", bytes, data)
		}
		if t.Has(sdk.CapCapture) {
			t.RunAsGraph(s, func() { check.OK(t.Copy(s, dst, src)) })
		} else {
			check.OK(t.Copy(s, dst, src))
		}
		if t.Has(sdk.CapTiming) {
			start, end := t.Timed(s), t.Timed(s)
			t.Sync(s)
			elapsed := check.Get(t.Elapsed(start, end))
			check.That(elapsed >= 0 && elapsed < t.Timeout, "%v elapsed between two records in a row", elapsed)
		}
		check.OK(t.SyncEvent(t.Ctx, t.Recorded(s)))
		t.Expect(s, "the copy", dst, data)
	})
}
