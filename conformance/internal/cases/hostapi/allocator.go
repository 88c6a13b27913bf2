package hostapi

import (
	"slices"

	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/conformance/internal/harness"
	"github.com/backplane/backplane/conformance/internal/sample"
	"github.com/backplane/backplane/sdk"
)

// Allocator checks the host's caching allocator, above all that memory is not reused while queued work still needs it.
var Allocator = []harness.Case{
	// The buffer is closed while a copy from it is held on another stream. The next allocation on the home stream would
	// get the same memory if the allocator did not wait, and writes other bytes to it.
	rule("allocator.other-stream", harness.Core,
		"Memory that a slice uses on another stream is not reused until that stream has passed.", func(h *hostTrial) {
			home, other := h.stream(), h.stream()
			b, out := h.bufferWith(home, sample.Noise(small, 1)), h.buffer(other, 100)
			part, open := check.Get(b.Slice(100, 100)), h.gate(other)
			check.OK(other.Copy(out, part))
			check.OK(part.Close())
			check.OK(b.Close())
			h.bufferWith(home, sample.Noise(small, 2))
			open()
			h.expect(other, "the copy", out, sample.Noise(small, 1)[100:200])
		}),
	// The old buffer's fill is still held when its memory is given to a new buffer. If the new buffer's fill on another
	// stream does not wait for it, the old fill runs last and its value stays.
	rule("allocator.previous-owner", harness.Core,
		"A new buffer is safe on any stream while its memory's previous owner still has work queued.", func(h *hostTrial) {
			home, other := h.stream(), h.stream()
			old := h.zeroed(home)
			open := h.gate(home)
			check.OK(home.Fill(old, 1))
			check.OK(old.Close())
			fresh := h.buffer(home, small)
			check.OK(other.Fill(fresh, 2))
			_ = check.Briefly(h.ctx, other.Synchronize) // It may run ahead, if the memory is new.
			open()
			check.OK(h.Synchronize(h.ctx))
			h.expect(other, "the new buffer", fresh, sample.Repeat(small, 2))
		}),
	rule("allocator.statistics", harness.Core,
		"The statistics follow allocations, and an emptied cache reserves nothing.", func(h *hostTrial) {
			s := h.stream()
			b := h.buffer(s, 3<<20)
			check.OK(s.Fill(b, 1))
			during := h.MemoryStats()
			check.OK(b.Close())
			check.OK(h.EmptyCache(h.ctx))
			after := h.MemoryStats()
			check.That(during.Allocated >= 3<<20 && during.Reserved >= during.Allocated, "with 3 MiB allocated: %+v", during)
			check.That(after.Allocated == 0 && after.Reserved == 0 && after.Peak == during.Allocated, "after emptying: %+v", after)
		}),
	rule("allocator.limit", harness.Core,
		"At the limit the cache is released and the allocation tried again, and only then does it fail.", func(h *hostTrial) {
			a, b := h.stream(), h.stream()
			h.SetMemoryLimit(40 << 20)
			first := h.buffer(a, 30<<20)
			check.Refused("an allocation beyond the limit", check.ErrOf(b.Alloc(30<<20)), sdk.ErrOutOfMemory, "30 MiB", "limit")
			check.OK(a.Fill(first.Span(0, small), 1))
			check.OK(first.Close())
			h.buffer(b, 30<<20)
			h.expectUsable(b)
		}),
	rule("allocator.steady", sdk.CapStableAddresses,
		"A steady loop of mixed sizes makes no backend allocation once it is warm.", func(h *hostTrial) {
			s, sizes := h.stream(), []int64{100, 3 << 20, 70000, 1 << 20, 12 << 20, 513}
			round := func() int64 {
				kept := check.Get(s.Alloc(5 << 20))
				for _, size := range slices.Concat(sizes, sizes) {
					b := check.Get(s.Alloc(size))
					check.OK(s.Fill(b.Span(0, 100), 1))
					check.OK(kept.Close())
					kept = b
				}
				check.OK(kept.Close())
				return h.MemoryStats().BackendAllocations
			}
			round()
			warm := round()
			for range 10 {
				check.That(round() == warm, "a warm round allocated again: %+v", h.MemoryStats())
			}
		}),
	rule("allocator.oversize", sdk.CapStableAddresses,
		"A small buffer never pins a huge cached block.", func(h *hostTrial) {
			s := h.stream()
			check.OK(check.Get(s.Alloc(200 << 20)).Close())
			h.buffer(s, 2<<20)
			check.OK(h.EmptyCache(h.ctx))
			check.That(h.MemoryStats().Reserved < 100<<20, "2 MiB keep %d bytes reserved", h.MemoryStats().Reserved)
		}),
	rule("allocator.mark-used", harness.Core,
		"Memory that is marked as used waits for all the work that its stream has when it is closed.", func(h *hostTrial) {
			home, other := h.stream(), h.stream()
			b := h.zeroed(home)
			check.OK(other.MarkUsed(b))
			h.sync(other)
			open := h.gate(other)
			check.OK(b.Close())
			h.expectBlocked(other, "it is held")
			check.That(h.MemoryStats().Allocated > 0, "the memory was released while its stream was held")
			open()
			h.awaitRelease()
		}),
}
