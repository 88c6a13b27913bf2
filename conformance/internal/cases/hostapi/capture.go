package hostapi

import (
	"errors"

	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/conformance/internal/harness"
	"github.com/backplane/backplane/conformance/internal/probes"
	"github.com/backplane/backplane/conformance/internal/sample"
	"github.com/backplane/backplane/host"
	"github.com/backplane/backplane/sdk"
)

// Captures checks capturing through the host, and what a graph keeps alive.
var Captures = []harness.Case{
	rule("capture.fork-join", sdk.CapCapture,
		"A stream is capturing from the wait that forks it until the capture ends.", func(h *hostTrial) {
			s, side := h.stream(), h.stream()
			a, b := h.zeroed(s), h.zeroed(s)
			g := h.capture(s, func() {
				check.That(check.Get(s.IsCapturing()) && !check.Get(side.IsCapturing()), "the wrong streams are capturing")
				check.OK(side.WaitStream(s))
				check.That(check.Get(side.IsCapturing()), "the fork is not capturing")
				check.OK(side.Copy(b, a))
				check.OK(s.WaitStream(side))
			})
			check.That(!check.Get(s.IsCapturing()) && !check.Get(side.IsCapturing()), "a stream is still capturing")
			check.OK(s.Fill(a, 3))
			check.OK(s.Replay(g))
			h.expect(s, "the copy", b, sample.Repeat(small, 3))
		}),
	// The graph's source and scratch buffer are closed during the capture. Two later allocations would get their memory
	// if the graph did not keep it, and the replay would then read or overwrite those.
	rule("capture.keeps-memory", sdk.CapCapture,
		"Memory that a graph uses stays valid as long as the graph, and no longer.", func(h *hostTrial) {
			s := h.stream()
			src, dst := h.bufferWith(s, sample.Noise(small, 1)), h.zeroed(s)
			g := h.capture(s, func() {
				scratch := check.Get(s.Alloc(small))
				check.OK(s.Copy(scratch, src))
				check.OK(s.Copy(dst, scratch))
				check.OK(scratch.Close())
				check.OK(src.Close())
			})
			a, b := h.bufferWith(s, sample.Noise(small, 2)), h.bufferWith(s, sample.Noise(small, 3))
			check.OK(s.Replay(g))
			check.OK(g.Close())
			h.expect(s, "the graph's output", dst, sample.Noise(small, 1))
			h.expect(s, "a later buffer", a, sample.Noise(small, 2))
			check.OK(errors.Join(a.Close(), b.Close(), dst.Close(), h.Synchronize(h.ctx)))
			check.That(h.MemoryStats().Allocated == 0, "the closed graph keeps %d bytes", h.MemoryStats().Allocated)
		}),
	rule("capture.keeps-module", sdk.CapCapture|sdk.CapKernels,
		"A graph keeps the module of its kernels.", func(h *hostTrial) {
			s := h.stream()
			k, m := h.probe("bp_iota")
			out := h.zeroed(s)
			g := h.capture(s, func() { check.OK(s.Launch(k, overArray, out.Arg(), host.Scalar(uint32(6)))) })
			check.OK(m.Close())
			check.OK(h.Synchronize(h.ctx))
			check.That(h.backend.Modules.Load() == 1, "the module was unloaded under the graph")
			check.OK(s.Replay(g))
			h.expect(s, "the output", out, probes.Counting(6))
		}),
	rule("capture.refusals", sdk.CapCapture,
		"A call that would ruin a capture is refused, and the capture stays valid.", func(h *hostTrial) {
			s, held := h.stream(), h.stream()
			b := h.zeroed(s)
			open := h.gate(held)
			outside := h.recorded(held)
			g := h.capture(s, func() {
				check.OK(s.Fill(b, 1))
				for _, err := range []error{
					s.Upload(h.ctx, b, sample.Repeat(small, 2)), s.Download(h.ctx, sample.Repeat(small, 2), b), s.Synchronize(h.ctx),
					check.ErrOf(s.Query()),
					h.recorded(s).Synchronize(h.ctx), s.Wait(outside), s.BeginCapture(), check.ErrOf(s.Hold()), h.EmptyCache(h.ctx),
				} {
					check.Refused("a call in a capture", err, sdk.ErrCapture)
				}
				open()
			})
			check.OK(s.Replay(g))
			h.expect(s, "the buffer", b, sample.Repeat(small, 1))
		}),
	rule("capture.failure", sdk.CapCapture,
		"A capture that fails, panics or is abandoned gives back its memory and leaves its streams usable.", func(h *hostTrial) {
			s, side, abandoned := h.stream(), h.stream(), h.stream()
			use := func(s *host.Stream) {
				b := check.Get(s.Alloc(small))
				check.OK(errors.Join(s.Fill(b, 1), b.Close()))
			}
			_, err := s.Capture(func() error { check.OK(side.WaitStream(s)); use(side); return nil })
			check.Refused("a capture with a fork outstanding", err, sdk.ErrCapture)
			check.Catch(func() { _, _ = s.Capture(func() error { use(s); panic("on purpose") }) })
			check.OK(abandoned.BeginCapture())
			use(abandoned)
			check.OK(abandoned.Close())
			check.OK(h.EmptyCache(h.ctx))
			check.That(h.MemoryStats().Reserved == 0, "failed captures keep %+v", h.MemoryStats())
			h.expectUsable(s)
			h.expectUsable(side)
		}),
	// A large block lies in the cache, and the limit leaves no room for the next allocation. Outside a capture the host
	// would free the block and try again. Here the backend's count of allocations must stay as it is.
	rule("capture.no-frees", sdk.CapCapture,
		"Nothing is freed during a capture, even when memory runs out.", func(h *hostTrial) {
			s, other := h.stream(), h.stream()
			check.OK(check.Get(other.Alloc(30 << 20)).Close())
			doomed := h.zeroed(other)
			h.SetMemoryLimit(h.MemoryStats().Reserved + 1<<20)
			h.capture(s, func() {
				before := h.backend.Memories.Load()
				check.OK(doomed.Close())
				check.Refused("an allocation beyond the limit", check.ErrOf(s.Alloc(40<<20)), sdk.ErrOutOfMemory)
				check.That(h.backend.Memories.Load() == before, "memory was freed during the capture")
			})
		}),
	rule("capture.foreign", sdk.CapCapture|sdk.CapForeignCapture,
		"A capture by a wrapped stream's owner is respected, and its graph keeps the memory it uses.", func(h *hostTrial) {
			t := h.backend
			owner := t.Stream()
			s := check.Get(h.WrapStream(check.Get(t.NativeStream(owner))))
			src, dst := h.bufferWith(s, sample.Noise(small, 1)), h.zeroed(s)
			g := t.Capture(owner, func() {
				check.That(check.Get(s.IsCapturing()), "the wrapped stream is not seen to capture")
				check.Refused("a wait in the capture", s.Synchronize(h.ctx), sdk.ErrCapture)
				check.OK(s.Copy(dst, src))
				check.OK(src.Close())
			})
			h.bufferWith(s, sample.Noise(small, 2))
			check.OK(t.LaunchGraph(owner, g))
			h.expect(s, "the graph's output", dst, sample.Noise(small, 1))
		}),
}
