package conformance

import (
	"context"
	"math"

	"github.com/backplane/backplane/dlpack"
	"github.com/backplane/backplane/sdk"
)

var hostMemoryCases = []Case{
	hostRule("memory.transfers", core, "Go slices of any size go up and come down, and can be reused at once.", func(h *hostTrial) {
		s := h.stream()
		for i, size := range []int64{1, 2 << 20, 11<<20 + 3} {
			b, data := h.alloc(s, size), noise(size, byte(i))
			ok(s.Upload(h.ctx, b, data))
			clear(data)
			h.holds(s, "the buffer", b, noise(size, byte(i)))
		}
	}),
	hostRule("memory.download-canceled", core, "A canceled download never touches its slice afterwards.", func(h *hostTrial) {
		s, got := h.stream(), make([]byte, small)
		b := h.holding(s, repeat(small, 1))
		h.holds(s, "the buffer", b, repeat(small, 1))
		open := h.hold(s)
		refused("a held download", briefly(h.ctx, func(ctx context.Context) error { return s.Download(ctx, got, b) }), context.DeadlineExceeded)
		open()
		h.sync(s)
		same("the slice", got, make([]byte, small))
	}),
	hostRule("memory.empty", core, "A buffer of no bytes works in every operation.", func(h *hostTrial) {
		s := h.stream()
		a, b := h.alloc(s, 0), h.alloc(s, 0)
		for _, err := range []error{s.Upload(h.ctx, a, nil), s.Fill(a, 1), s.Copy(b, a), s.Download(h.ctx, nil, b), a.Close()} {
			ok(err)
		}
	}),
	hostRule("memory.out-of-range", core, "A range that leaves its buffer is an error that gives the sizes, and changes nothing.", func(h *hostTrial) {
		s := h.stream()
		a, b := h.zeroed(s), h.zeroed(s)
		for _, err := range []error{
			s.Fill(a.Span(small-1, 2), 1), s.Fill(a.Span(-1, 2), 1), s.Fill(a.Span(math.MaxInt64, 2), 1), s.Fill(a.Span(1, -1), 1),
			s.Copy(a, b.Span(0, 10)), s.Upload(h.ctx, a, repeat(small+1, 1)), errOf(a.Slice(1, small)),
		} {
			refused("a bad range", err, sdk.ErrOutOfRange, "4096")
		}
		h.holds(s, "the buffer", a, repeat(small, 0))
	}),
	hostRule("memory.invalid", core, "Overlapping copies, misaligned fills, negative sizes and nil buffers are invalid arguments.", func(h *hostTrial) {
		s := h.stream()
		a := h.zeroed(s)
		for _, err := range []error{
			s.Copy(a.Span(0, 100), a.Span(99, 100)), s.Fill(a.Span(1, 4), 1, 2), s.Fill(a, 1, 2, 3), errOf(s.Alloc(-1)), s.Copy(a, nil),
		} {
			refused("a bad argument", err, sdk.ErrInvalidArgument)
		}
		h.usable(s)
	}),
	hostRule("memory.closed", core, "A closed buffer gives the closed error, also once its memory has a new owner.", func(h *hostTrial) {
		s := h.stream()
		old := h.zeroed(s)
		ok(old.Close())
		fresh := h.zeroed(s)
		for _, err := range []error{old.Close(), s.Fill(old, 1), s.Copy(fresh, old), errOf(old.Resize(1))} {
			refused("a call on a closed buffer", err, sdk.ErrClosed, "buffer")
		}
		h.holds(s, "the new owner's buffer", fresh, repeat(small, 0))
	}),
	hostRule("memory.wrong-device", core, "A buffer of another device is an error that names it.", func(h *hostTrial) {
		other := h.stranger()
		refused("the fill", h.stream().Fill(other.zeroed(other.stream()), 1), sdk.ErrWrongDevice, other.String())
	}),
	hostRule("memory.exhausted", core, "The out-of-memory error gives the size asked for and what is cached, and the device stays usable.", func(h *hostTrial) {
		s := h.stream()
		refused("allocating a pebibyte", errOf(s.Alloc(1<<50)), sdk.ErrOutOfMemory, "1 PiB", "cached")
		h.usable(s)
	}),
	hostRule("memory.slice", core, "A slice shares its parent's memory, and outlives it.", func(h *hostTrial) {
		s := h.stream()
		parent := h.zeroed(s)
		part := closing(h, get(parent.Slice(100, 100)))
		ok(s.Fill(part, 1))
		h.holds(s, "the parent", parent, spliced(repeat(small, 0), 100, repeat(100, 1)))
		ok(parent.Close())
		h.holding(s, noise(small, 2))
		h.holds(s, "the slice", part, repeat(100, 1))
	}),
	hostRule("memory.resize", core, "Resizing keeps the contents, those still being written too.", func(h *hostTrial) {
		s := h.stream()
		b := h.zeroed(s)
		open := h.hold(s)
		ok(s.Fill(b, 1))
		grown := closing(h, get(b.Resize(2*small)))
		open()
		h.holds(s, "the grown buffer", grown.Span(0, small), repeat(small, 1))
		h.holds(s, "the shrunk buffer", closing(h, get(grown.Resize(100))), repeat(100, 1))
	}),
	hostRule("memory.resize-keeps-device", sdk.CapPeer, "A buffer stays on its device when it is resized while another is current.", func(h *hostTrial) {
		other, scope := h.peer(), h.NewScope()
		s := other.stream()
		b := other.holding(s, noise(small, 1))
		if h.Has(sdk.CapNative) {
			defer get(scope.UseNative(h.Device)).Restore()
		}
		grown := closing(h, get(b.Resize(4<<20)))
		expect(grown.Device() == other.Device && h.MemoryStats().Reserved == 0, "the buffer moved to %v", grown.Device())
		h.holds(s, "the resized buffer", grown.Span(0, small), noise(small, 1))
	}),
	hostRule("memory.copy-across-backends", core, "A peer copy works between backends, through the host.", func(h *hostTrial) {
		other, s := h.stranger(), h.stream()
		dst := h.zeroed(s)
		ok(s.CopyPeer(h.ctx, dst, other.holding(other.stream(), noise(small, 1))))
		h.holds(s, "the destination", dst, noise(small, 1))
	}),
	hostRule("memory.copy-peer", sdk.CapPeer, "A peer copy does not block, and keeps its source until it has run.", func(h *hostTrial) {
		other, s := h.peer(), h.stream()
		theirs := other.stream()
		src, dst := other.holding(theirs, noise(small, 1)), h.zeroed(s)
		open := h.hold(s)
		ok(s.CopyPeer(h.ctx, dst, src))
		ok(src.Close())
		other.holding(theirs, noise(small, 2))
		open()
		h.holds(s, "the destination", dst, noise(small, 1))
	}),
	hostRule("memory.tensor-bytes", core, "A strided view reads back in row-major order, and one that leaves its buffer is refused.", func(h *hostTrial) {
		b := h.holding(h.stream(), []byte{0, 1, 2, 3, 4, 5})
		layout := dlpack.Layout{DType: dlpack.Uint8, Shape: []int64{3, 2}, Strides: []int64{-1, 3}}
		same("the view", get(closing(h, get(b.View(2, layout))).ToBytes(h.ctx)), []byte{2, 5, 1, 4, 0, 3})
		refused("a view that starts too early", errOf(b.View(1, layout)), sdk.ErrOutOfRange)
		layout.Strides[1] = math.MaxInt64
		refused("a view that overflows", errOf(b.View(2, layout)), sdk.ErrInvalidArgument)
	}),
	hostRule("memory.upload-async", sdk.CapPinnedMemory, "A small upload does not wait for its stream.", func(h *hostTrial) {
		s := h.stream()
		b, data := h.zeroed(s), noise(small, 1)
		open := h.hold(s)
		ok(s.Upload(h.ctx, b, data))
		clear(data)
		open()
		h.holds(s, "the buffer", b, noise(small, 1))
	}),
	hostRule("memory.pinned", sdk.CapPinnedMemory, "Pinned memory is cached, and is not reused while a queued copy needs it.", func(h *hostTrial) {
		s, first := h.stream(), get(h.AllocPinned(small))
		b := h.zeroed(s)
		copy(get(first.Bytes()), noise(small, 1))
		open := h.hold(s)
		ok(s.Copy(b, first))
		ok(first.Close())
		clear(get(closing(h, get(h.AllocPinned(small))).Bytes()))
		open()
		h.holds(s, "the buffer", b, noise(small, 1))
		expect(h.PinnedStats().BackendAllocations == 1, "two small buffers took %+v", h.PinnedStats())
	}),
	hostRule("memory.durable", sdk.CapDurableMemory, "Durable memory keeps its contents between attachments, and is not marked while its device lives.", func(h *hostTrial) {
		s, m := h.stream(), closing(h, get(h.AllocDurable(small)))
		first := get(m.Attach(h.Device))
		ok(s.Fill(first, 1))
		ok(first.Close())
		expect(!m.Torn(), "the memory is marked as torn")
		h.holds(s, "the memory", closing(h, get(m.Attach(h.Device))), repeat(small, 1))
	}),
}
