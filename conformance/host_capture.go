package conformance

import (
	"errors"

	"github.com/backplane/backplane/host"
	"github.com/backplane/backplane/sdk"
)

var hostCaptureCases = []Case{
	hostRule("capture.fork-join", sdk.CapCapture, "A stream is capturing from the wait that forks it until the capture ends.", func(h *hostTrial) {
		s, side := h.stream(), h.stream()
		a, b := h.zeroed(s), h.zeroed(s)
		g := h.capture(s, func() {
			expect(get(s.IsCapturing()) && !get(side.IsCapturing()), "the wrong streams are capturing")
			ok(side.WaitStream(s))
			expect(get(side.IsCapturing()), "the fork is not capturing")
			ok(side.Copy(b, a))
			ok(s.WaitStream(side))
		})
		expect(!get(s.IsCapturing()) && !get(side.IsCapturing()), "a stream is still capturing")
		ok(s.Fill(a, 3))
		ok(s.Replay(g))
		h.holds(s, "the copy", b, repeat(small, 3))
	}),
	hostRule("capture.keeps-memory", sdk.CapCapture, "Memory that a graph uses stays valid as long as the graph, and no longer.", func(h *hostTrial) {
		s := h.stream()
		src, dst := h.holding(s, noise(small, 1)), h.zeroed(s)
		g := h.capture(s, func() {
			scratch := get(s.Alloc(small))
			ok(s.Copy(scratch, src))
			ok(s.Copy(dst, scratch))
			ok(scratch.Close())
			ok(src.Close())
		})
		a, b := h.holding(s, noise(small, 2)), h.holding(s, noise(small, 3))
		ok(s.Replay(g))
		ok(g.Close())
		h.holds(s, "the graph's output", dst, noise(small, 1))
		h.holds(s, "a later buffer", a, noise(small, 2))
		ok(errors.Join(a.Close(), b.Close(), dst.Close(), h.Synchronize(h.ctx)))
		expect(h.MemoryStats().Allocated == 0, "the closed graph keeps %d bytes", h.MemoryStats().Allocated)
	}),
	hostRule("capture.keeps-module", sdk.CapCapture|sdk.CapKernels, "A graph keeps the module of its kernels.", func(h *hostTrial) {
		s := h.stream()
		k, m := h.kernel("bp_iota")
		out := h.zeroed(s)
		g := h.capture(s, func() { ok(s.Launch(k, overArray, out.Arg(), host.Scalar(uint32(6)))) })
		ok(m.Close())
		ok(h.Synchronize(h.ctx))
		expect(h.backend.modules.Load() == 1, "the module was unloaded under the graph")
		ok(s.Replay(g))
		h.holds(s, "the output", out, counting(6))
	}),
	hostRule("capture.refusals", sdk.CapCapture, "A call that would ruin a capture is refused, and the capture stays valid.", func(h *hostTrial) {
		s, held := h.stream(), h.stream()
		b := h.zeroed(s)
		open := h.hold(held)
		outside := h.recorded(held)
		g := h.capture(s, func() {
			ok(s.Fill(b, 1))
			for _, err := range []error{
				s.Upload(h.ctx, b, repeat(small, 2)), s.Download(h.ctx, repeat(small, 2), b), s.Synchronize(h.ctx), errOf(s.Query()),
				h.recorded(s).Synchronize(h.ctx), s.Wait(outside), s.BeginCapture(), errOf(s.Hold()), h.EmptyCache(h.ctx),
			} {
				refused("a call in a capture", err, sdk.ErrCapture)
			}
			open()
		})
		ok(s.Replay(g))
		h.holds(s, "the buffer", b, repeat(small, 1))
	}),
	hostRule("capture.failure", sdk.CapCapture, "A capture that fails, panics or is abandoned gives back its memory and leaves its streams usable.", func(h *hostTrial) {
		s, side, abandoned := h.stream(), h.stream(), h.stream()
		use := func(s *host.Stream) {
			b := get(s.Alloc(small))
			ok(errors.Join(s.Fill(b, 1), b.Close()))
		}
		_, err := s.Capture(func() error { ok(side.WaitStream(s)); use(side); return nil })
		refused("a capture with a fork outstanding", err, sdk.ErrCapture)
		catch(func() { _, _ = s.Capture(func() error { use(s); panic("on purpose") }) })
		ok(abandoned.BeginCapture())
		use(abandoned)
		ok(abandoned.Close())
		ok(h.EmptyCache(h.ctx))
		expect(h.MemoryStats().Reserved == 0, "failed captures keep %+v", h.MemoryStats())
		h.usable(s)
		h.usable(side)
	}),
	hostRule("capture.no-frees", sdk.CapCapture, "Nothing is freed during a capture, even when memory runs out.", func(h *hostTrial) {
		s, other := h.stream(), h.stream()
		ok(get(other.Alloc(30 << 20)).Close())
		doomed := h.zeroed(other)
		h.SetMemoryLimit(h.MemoryStats().Reserved + 1<<20)
		h.capture(s, func() {
			before := h.backend.memories.Load()
			ok(doomed.Close())
			refused("an allocation beyond the limit", errOf(s.Alloc(40<<20)), sdk.ErrOutOfMemory)
			expect(h.backend.memories.Load() == before, "memory was freed during the capture")
		})
	}),
	hostRule("capture.foreign", sdk.CapCapture|sdk.CapForeignCapture, "A capture by a wrapped stream's owner is respected, and its graph keeps the memory it uses.", func(h *hostTrial) {
		t := h.backend
		owner := t.stream()
		s := get(h.WrapStream(get(t.NativeStream(owner))))
		src, dst := h.holding(s, noise(small, 1)), h.zeroed(s)
		g := t.capture(owner, func() {
			expect(get(s.IsCapturing()), "the wrapped stream is not seen to capture")
			refused("a wait in the capture", s.Synchronize(h.ctx), sdk.ErrCapture)
			ok(s.Copy(dst, src))
			ok(src.Close())
		})
		h.holding(s, noise(small, 2))
		ok(t.LaunchGraph(owner, g))
		h.holds(s, "the graph's output", dst, noise(small, 1))
	}),
}
