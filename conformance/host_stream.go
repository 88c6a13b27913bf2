package conformance

import (
	"runtime"
	"sync/atomic"

	"github.com/backplane/backplane/host"
	"github.com/backplane/backplane/sdk"
)

var hostStreamCases = []Case{
	hostRule("stream.default", core, "The default stream is always the same one, and closing it does nothing.", func(h *hostTrial) {
		s := h.DefaultStream()
		ok(s.Close())
		expect(s.ID() == h.DefaultStream().ID() && s.Device() == h.Device, "the default stream changed")
		h.usable(s)
	}),
	hostRule("stream.pool", core, "Pooled streams come round again, and an unshared stream is never among them.", func(h *hostTrial) {
		pooled := map[uint64]bool{}
		own := h.stream()
		for range 100 {
			s := get(h.PooledStream(nil))
			pooled[s.ID()] = true
			ok(s.Close())
		}
		expect(len(pooled) > 1 && len(pooled) < 100, "100 requests gave %d streams", len(pooled))
		expect(!pooled[own.ID()] && !pooled[h.stream().ID()] && !pooled[h.DefaultStream().ID()], "an unshared stream is in the pool")
		h.usable(get(h.PooledStream(nil)))
	}),
	hostRule("stream.references", core, "A stream lives until its last reference is closed, and each closes once.", func(h *hostTrial) {
		first := h.stream()
		second := get(first.Retain())
		ok(first.Close())
		refused("a second close", first.Close(), sdk.ErrClosed)
		refused("a wait on a closed reference", first.Synchronize(h.ctx), sdk.ErrClosed)
		refused("work on a closed reference", first.Fill(h.zeroed(second), 1), sdk.ErrClosed, "stream")
		h.usable(second)
	}),
	hostRule("stream.close-busy", core, "Closing a stream with queued work is safe, and a wait for the device covers that work.", func(h *hostTrial) {
		s := h.stream()
		b := h.zeroed(s)
		open := h.hold(s)
		ok(s.Fill(b, 1))
		ok(s.Close())
		expect(briefly(h.ctx, h.Synchronize) != nil, "a wait for the device ignored the closed stream")
		open()
		ok(h.Synchronize(h.ctx))
		h.holds(h.DefaultStream(), "the buffer", b, repeat(small, 1))
	}),
	hostRule("stream.priority-clamped", core, "A priority is clamped to the device's range, which may be just zero.", func(h *hostTrial) {
		lowest, highest := h.PriorityRange()
		low, high := get(h.NewStream(&host.StreamOptions{Priority: -1000})), get(h.PooledStream(&host.StreamOptions{Priority: 1000}))
		expect(low.Priority() == lowest && high.Priority() == highest, "got %d and %d, in a range of %d to %d", low.Priority(), high.Priority(), lowest, highest)
		h.usable(high)
	}),
	hostRule("stream.wait-stream", core, "Waiting for a stream covers the work that it has now, and no later work.", func(h *hostTrial) {
		producer, consumer := h.stream(), h.stream()
		open := h.hold(producer)
		ok(consumer.WaitStream(producer))
		h.hold(producer)
		h.blocked(consumer, "it waits for a held stream")
		expect(!get(consumer.Query()), "a waiting stream is reported as idle")
		open()
		h.sync(consumer)
	}),
	hostRule("stream.goroutines", core, "64 goroutines that yield between calls share one device.", func(h *hostTrial) {
		together(64, func(i int) {
			s, e := get(h.PooledStream(nil)), h.event()
			for round := range 3 {
				value, b := byte(3*i+round), get(s.Alloc(small))
				for _, step := range []func() error{
					func() error { return s.Fill(b, value) }, func() error { return e.Record(s) }, func() error { return e.Synchronize(h.ctx) },
				} {
					runtime.Gosched()
					ok(step())
				}
				h.holds(s, "a goroutine's buffer", b, repeat(small, value))
				ok(b.Close())
			}
		})
	}),
	hostRule("stream.callback-panic", sdk.CapCallbacks, "A panic in a callback is reported once by its stream, and by events recorded after it.", func(h *hostTrial) {
		s := h.stream()
		var later atomic.Bool
		before := h.recorded(s)
		ok(s.Callback(func() { panic("on purpose") }))
		ok(s.Callback(func() { later.Store(true) }))
		after, waiter := h.recorded(s), h.stream()
		ok(waiter.Wait(after))
		refused("the stream's next wait", s.Synchronize(h.ctx), sdk.ErrWorkFailed)
		refused("an event after the panic", after.Synchronize(h.ctx), sdk.ErrWorkFailed, "on purpose")
		refused("a stream that waits for that event", waiter.Synchronize(h.ctx), sdk.ErrWorkFailed)
		ok(before.Synchronize(h.ctx))
		h.sync(s)
		expect(later.Load(), "work after the panic did not run")
	}),
	hostRule("stream.foreign", sdk.CapNative, "Work on a wrapped stream joins its owner's, and the host never destroys it.", func(h *hostTrial) {
		t := h.backend
		owner := t.stream()
		s := get(h.WrapStream(get(t.NativeStream(owner))))
		b, open := h.zeroed(s), t.hold(owner)
		ok(s.Fill(b, 1))
		h.blocked(s, "its owner holds it")
		ok(s.Close())
		open()
		t.sync(owner)
		h.holds(h.DefaultStream(), "the buffer", b, repeat(small, 1))
	}),
}
