package hostapi

import (
	"runtime"
	"sync/atomic"

	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/conformance/internal/harness"
	"github.com/backplane/backplane/conformance/internal/sample"
	"github.com/backplane/backplane/host"
	"github.com/backplane/backplane/sdk"
)

// Streams checks the host's streams: default, pooled, shared and wrapped ones.
var Streams = []harness.Case{
	rule("stream.default", harness.Core,
		"The default stream is always the same one, and closing it does nothing.", func(h *hostTrial) {
			s := h.DefaultStream()
			check.OK(s.Close())
			check.That(s.ID() == h.DefaultStream().ID() && s.Device() == h.Device, "the default stream changed")
			h.expectUsable(s)
		}),
	rule("stream.pool", harness.Core,
		"Pooled streams come round again, and an unshared stream is never among them.", func(h *hostTrial) {
			pooled := map[uint64]bool{}
			own := h.stream()
			for range 100 {
				s := check.Get(h.PooledStream(nil))
				pooled[s.ID()] = true
				check.OK(s.Close())
			}
			check.That(len(pooled) > 1 && len(pooled) < 100, "100 requests gave %d streams", len(pooled))
			check.That(!pooled[own.ID()] && !pooled[h.stream().ID()] && !pooled[h.DefaultStream().ID()], "an unshared stream is in the pool")
			h.expectUsable(check.Get(h.PooledStream(nil)))
		}),
	rule("stream.references", harness.Core,
		"A stream lives until its last reference is closed, and each closes once.", func(h *hostTrial) {
			first := h.stream()
			second := check.Get(first.Retain())
			check.OK(first.Close())
			check.Refused("a second close", first.Close(), sdk.ErrClosed)
			check.Refused("a wait on a closed reference", first.Synchronize(h.ctx), sdk.ErrClosed)
			check.Refused("work on a closed reference", first.Fill(h.zeroed(second), 1), sdk.ErrClosed, "stream")
			h.expectUsable(second)
		}),
	rule("stream.close-busy", harness.Core,
		"Closing a stream with queued work is safe, and a wait for the device covers that work.", func(h *hostTrial) {
			s := h.stream()
			b := h.zeroed(s)
			open := h.gate(s)
			check.OK(s.Fill(b, 1))
			check.OK(s.Close())
			check.That(check.Briefly(h.ctx, h.Synchronize) != nil, "a wait for the device ignored the closed stream")
			open()
			check.OK(h.Synchronize(h.ctx))
			h.expect(h.DefaultStream(), "the buffer", b, sample.Repeat(small, 1))
		}),
	rule("stream.priority-clamped", harness.Core,
		"A priority is clamped to the device's range, which may be just zero.", func(h *hostTrial) {
			lowest, highest := h.PriorityRange()
			low, high := check.Get(h.NewStream(&host.StreamOptions{Priority: -1000})), check.Get(h.PooledStream(&host.StreamOptions{Priority: 1000}))
			check.That(low.Priority() == lowest && high.Priority() == highest,
				"got %d and %d, in a range of %d to %d", low.Priority(), high.Priority(), lowest, highest)
			h.expectUsable(high)
		}),
	rule("stream.wait-stream", harness.Core,
		"Waiting for a stream covers the work that it has now, and no later work.", func(h *hostTrial) {
			producer, consumer := h.stream(), h.stream()
			open := h.gate(producer)
			check.OK(consumer.WaitStream(producer))
			h.gate(producer)
			h.expectBlocked(consumer, "it waits for a held stream")
			check.That(!check.Get(consumer.Query()), "a waiting stream is reported as idle")
			open()
			h.sync(consumer)
		}),
	rule("stream.goroutines", harness.Core,
		"64 goroutines that yield between calls share one device.", func(h *hostTrial) {
			check.Together(64, func(i int) {
				s, e := check.Get(h.PooledStream(nil)), h.event()
				for round := range 3 {
					value, b := byte(3*i+round), check.Get(s.Alloc(small))
					for _, step := range []func() error{
						func() error { return s.Fill(b, value) }, func() error { return e.Record(s) }, func() error { return e.Synchronize(h.ctx) },
					} {
						runtime.Gosched()
						check.OK(step())
					}
					h.expect(s, "a goroutine's buffer", b, sample.Repeat(small, value))
					check.OK(b.Close())
				}
			})
		}),
	rule("stream.callback-panic", sdk.CapCallbacks,
		"A panic in a callback is reported once by its stream, and by events recorded after it.", func(h *hostTrial) {
			s := h.stream()
			var later atomic.Bool
			before := h.recorded(s)
			check.OK(s.Callback(func() { panic("on purpose") }))
			check.OK(s.Callback(func() { later.Store(true) }))
			after, waiter := h.recorded(s), h.stream()
			check.OK(waiter.Wait(after))
			check.Refused("the stream's next wait", s.Synchronize(h.ctx), sdk.ErrWorkFailed)
			check.Refused("an event after the panic", after.Synchronize(h.ctx), sdk.ErrWorkFailed, "on purpose")
			check.Refused("a stream that waits for that event", waiter.Synchronize(h.ctx), sdk.ErrWorkFailed)
			check.OK(before.Synchronize(h.ctx))
			h.sync(s)
			check.That(later.Load(), "work after the panic did not run")
		}),
	rule("stream.foreign", sdk.CapNative,
		"Work on a wrapped stream joins its owner's, and the host never destroys it.", func(h *hostTrial) {
			t := h.backend
			owner := t.Stream()
			s := check.Get(h.WrapStream(check.Get(t.NativeStream(owner))))
			b, open := h.zeroed(s), t.Gate(owner)
			check.OK(s.Fill(b, 1))
			h.expectBlocked(s, "its owner holds it")
			check.OK(s.Close())
			open()
			t.Sync(owner)
			h.expect(h.DefaultStream(), "the buffer", b, sample.Repeat(small, 1))
		}),
}
