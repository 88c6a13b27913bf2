package conformance

import (
	"slices"

	"github.com/backplane/backplane/sdk"
)

var hostAllocatorCases = []Case{
	hostRule("allocator.other-stream", core, "Memory that a slice uses on another stream is not reused until that stream has passed.", func(h *hostTrial) {
		home, other := h.stream(), h.stream()
		b, out := h.holding(home, noise(small, 1)), h.alloc(other, 100)
		part, open := get(b.Slice(100, 100)), h.hold(other)
		ok(other.Copy(out, part))
		ok(part.Close())
		ok(b.Close())
		h.holding(home, noise(small, 2))
		open()
		h.holds(other, "the copy", out, noise(small, 1)[100:200])
	}),
	hostRule("allocator.previous-owner", core, "A new buffer is safe on any stream while its memory's previous owner still has work queued.", func(h *hostTrial) {
		home, other := h.stream(), h.stream()
		old := h.zeroed(home)
		open := h.hold(home)
		ok(home.Fill(old, 1))
		ok(old.Close())
		fresh := h.alloc(home, small)
		ok(other.Fill(fresh, 2))
		_ = briefly(h.ctx, other.Synchronize) // It may run ahead, if the memory is new.
		open()
		ok(h.Synchronize(h.ctx))
		h.holds(other, "the new buffer", fresh, repeat(small, 2))
	}),
	hostRule("allocator.statistics", core, "The statistics follow allocations, and an emptied cache reserves nothing.", func(h *hostTrial) {
		s := h.stream()
		b := h.alloc(s, 3<<20)
		ok(s.Fill(b, 1))
		during := h.MemoryStats()
		ok(b.Close())
		ok(h.EmptyCache(h.ctx))
		after := h.MemoryStats()
		expect(during.Allocated >= 3<<20 && during.Reserved >= during.Allocated, "with 3 MiB allocated: %+v", during)
		expect(after.Allocated == 0 && after.Reserved == 0 && after.Peak == during.Allocated, "after emptying: %+v", after)
	}),
	hostRule("allocator.limit", core, "At the limit the cache is released and the allocation tried again, and only then does it fail.", func(h *hostTrial) {
		a, b := h.stream(), h.stream()
		h.SetMemoryLimit(40 << 20)
		first := h.alloc(a, 30<<20)
		refused("an allocation beyond the limit", errOf(b.Alloc(30<<20)), sdk.ErrOutOfMemory, "30 MiB", "limit")
		ok(a.Fill(first.Span(0, small), 1))
		ok(first.Close())
		h.alloc(b, 30<<20)
		h.usable(b)
	}),
	hostRule("allocator.steady", sdk.CapStableAddresses, "A steady loop of mixed sizes makes no backend allocation once it is warm.", func(h *hostTrial) {
		s, sizes := h.stream(), []int64{100, 3 << 20, 70000, 1 << 20, 12 << 20, 513}
		round := func() int64 {
			kept := get(s.Alloc(5 << 20))
			for _, size := range slices.Concat(sizes, sizes) {
				b := get(s.Alloc(size))
				ok(s.Fill(b.Span(0, 100), 1))
				ok(kept.Close())
				kept = b
			}
			ok(kept.Close())
			return h.MemoryStats().BackendAllocations
		}
		round()
		warm := round()
		for range 10 {
			expect(round() == warm, "a warm round allocated again: %+v", h.MemoryStats())
		}
	}),
	hostRule("allocator.oversize", sdk.CapStableAddresses, "A small buffer never pins a huge cached block.", func(h *hostTrial) {
		s := h.stream()
		ok(get(s.Alloc(200 << 20)).Close())
		h.alloc(s, 2<<20)
		ok(h.EmptyCache(h.ctx))
		expect(h.MemoryStats().Reserved < 100<<20, "2 MiB keep %d bytes reserved", h.MemoryStats().Reserved)
	}),
	hostRule("allocator.mark-used", core, "Memory that is marked as used waits for all the work that its stream has when it is closed.", func(h *hostTrial) {
		home, other := h.stream(), h.stream()
		b := h.zeroed(home)
		ok(other.MarkUsed(b))
		h.sync(other)
		open := h.hold(other)
		ok(b.Close())
		h.blocked(other, "it is held")
		expect(h.MemoryStats().Allocated > 0, "the memory was released while its stream was held")
		open()
		eventually(h.ctx, "the release", func() bool { return h.MemoryStats().Allocated == 0 })
	}),
}
