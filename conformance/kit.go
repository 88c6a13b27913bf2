package conformance

import (
	"context"
	"fmt"
	"runtime"
	"sync/atomic"

	"github.com/backplane/backplane/sdk"
)

type call struct {
	name string
	make func()
}

// kit has what a round of all the common calls needs. One goroutine uses it at a time.
type kit struct {
	*trial
	s, other     sdk.Stream
	e            sdk.Event
	a, b, output sdk.Region
	// iota is zero without kernels.
	iota sdk.Kernel
}

func (t *trial) newKit() *kit {
	var iota sdk.Kernel
	if t.has(sdk.CapKernels) {
		iota = t.kernel("bp_iota")
	}
	return t.kitWith(iota)
}

func (t *trial) kitWith(iota sdk.Kernel) *kit {
	return &kit{t, t.stream(), t.stream(), t.event(), t.alloc(small), t.alloc(small), t.alloc(small), iota}
}

// round makes each common call once, so that any one of them that goes wrong shows. It neither
// frees nor waits while its gate is closed, so rounds can run side by side on any device.
func (k *kit) round(n int) {
	want := noise(small, byte(n))
	ok(k.Write(k.ctx, k.s, k.a, want))
	gate := get(k.Hold(k.s))
	var released atomic.Bool
	release := k.atEnd(unblock, func() { released.Store(true); ok(k.Release(gate)) })
	width := 1 << (n % 3)
	ok(k.Fill(k.s, k.a.Slice(64, 64), uint32(n)+0x0100, width))
	copy(want[64:], filled(64, uint32(n)+0x0100, width))
	if k.iota != 0 {
		ok(k.Launch(k.s, iota32(k.iota, k.output, uint32(n))))
	}
	var calls atomic.Int32
	if k.has(sdk.CapCallbacks) {
		ok(k.Callback(k.s, func() { calls.Add(1) }))
	}
	ok(k.RecordEvent(k.e, k.s))
	ok(k.WaitEvent(k.other, k.e))
	ok(k.Copy(k.other, k.b, k.a))
	ctx := []context.Context{k.ctx, context.WithoutCancel(k.ctx)}[n/3%2]
	waits := []call{
		{"the wait for the stream", func() { ok(k.SyncStream(ctx, k.s)) }},
		{"the wait for the event", func() { ok(k.SyncEvent(ctx, k.e)) }},
		{"the read", func() { k.holds(k.other, "the copy", k.b, want) }},
	}
	together(1+len(waits), func(i int) {
		if i > 0 {
			waits[i-1].make()
			expect(released.Load(), "%s returned before the gate was released", waits[i-1].name)
			return
		}
		defer release()
		for range 1 + n%2 {
			runtime.Gosched()
			expect(!get(k.QueryStream(k.s)), "a held stream is reported as idle")
			expect(!get(k.QueryEvent(k.e)), "an event behind a gate is reported as complete")
			expect(!get(k.QueryStream(k.other)), "a stream that waits for an event behind a gate is reported as idle")
		}
		expect(calls.Load() == 0, "a callback ran while its stream was held")
	})
	expect(get(k.QueryStream(k.s)) && get(k.QueryEvent(k.e)), "a stream or an event is busy after a wait for it")
	expect(!k.has(sdk.CapCallbacks) || calls.Load() == 1, "a callback ran %d times", calls.Load())
	if k.iota != 0 {
		k.holds(k.s, "the kernel's output", k.output, counting(uint32(n)))
	}
}

// lifetime makes one handle of each kind but a module, uses it and releases it.
func (t *trial) lifetime(n int) {
	t.apart(fmt.Sprintf("in round %d", n), func(t *trial) {
		s, data := t.stream(), noise(small, byte(n))
		src, dst := t.holding(s, data), t.alloc(small)
		if t.has(sdk.CapPinnedMemory) {
			pinned, bytes := t.pinned(small)
			ok(t.Copy(s, pinned, src))
			t.sync(s)
			same("pinned memory", bytes, data)
		}
		if t.has(sdk.CapCapture) {
			ok(t.LaunchGraph(s, t.capture(s, func() { ok(t.Copy(s, dst, src)) })))
		} else {
			ok(t.Copy(s, dst, src))
		}
		if t.has(sdk.CapTiming) {
			start, end := t.timed(s), t.timed(s)
			t.sync(s)
			elapsed := get(t.Elapsed(start, end))
			expect(elapsed >= 0 && elapsed < t.timeout, "%v elapsed between two records in a row", elapsed)
		}
		ok(t.SyncEvent(t.ctx, t.recorded(s)))
		t.holds(s, "the copy", dst, data)
	})
}
