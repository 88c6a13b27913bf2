package conformance

import (
	"encoding/binary"
	"fmt"

	"github.com/backplane/backplane/sdk"
)

// growingCapacity is several of the 2 MiB pages in which GPUs map memory, and part of another.
const growingCapacity = 9<<20 + small

func (t *trial) allocGrowing() sdk.Region {
	return t.keep(get(t.Alloc(growingCapacity, sdk.AllocOptions{Growing: true})), growingCapacity)
}

func (t *trial) grow(r sdk.Region, size int64) {
	get(ask(t, sdk.OpGrow, struct{}{}, 0, r.Slice(0, size)))
}

var addressCases = []Case{
	rule("backend.address.table", sdk.CapKernels, "A kernel reaches memory through a table of the addresses that the backend gave.", func(t *trial) {
		s, k, out := t.stream(), t.kernel("bp_gather"), t.alloc(16)
		sources := []arena{t.arena(s, small, 1), t.arena(s, small, 2)}
		var table, want []byte
		for i, offset := range []int64{0, 0, 260, small - 4} {
			table = binary.LittleEndian.AppendUint64(table, t.addressOf(sources[i%2].Slice(offset, 4)))
			want = append(want, sources[i%2].mirror[offset:offset+4]...)
		}
		ok(t.Launch(s, alone(k, sdk.Arg{Region: out}, sdk.Arg{Region: t.holding(s, table)})))
		t.holds(s, "what the pointers lead to", out, want)
	}).with(gatherKernel).with(deviceAddresses),
	rule("backend.growing.keeps", core, "Memory that grows keeps its address and its contents, and work can span the old part and the new.", func(t *trial) {
		s, r, other := t.stream(), t.allocGrowing(), t.allocGrowing()
		want := noise(growingCapacity, 1)
		var had int64
		var first uint64
		for _, size := range []int64{1, small, 2 << 20, 2<<20 + 1, 7 << 20, growingCapacity} {
			t.grow(r, size)
			t.grow(r, 1) // Asking for less takes nothing away.
			t.grow(other, size)
			ok(t.Write(t.ctx, s, r.Slice(had, size-had), want[had:size]))
			ok(t.Copy(s, other.Slice(0, size), r.Slice(0, size)))
			t.holds(s, fmt.Sprintf("a copy of memory that grew to %d bytes", size), other.Slice(0, size), want[:size])
			if t.offers(&sdk.OpAddress.Operation) {
				if had == 0 {
					first = t.addressOf(r.Slice(0, 1))
				}
				expect(t.addressOf(r.Slice(0, size)) == first, "the memory moved when it grew to %d bytes", size)
			}
			had = size
		}
	}).with(growingMemory),
	rule("backend.growing.graph", sdk.CapCapture, "A graph that was captured before memory grew works on that same memory afterwards.", func(t *trial) {
		s, r := t.stream(), t.allocGrowing()
		t.grow(r, small)
		g := t.capture(s, func() { t.set(s, r.Slice(0, small), 7) })
		t.grow(r, growingCapacity)
		t.set(s, r, 1)
		ok(t.LaunchGraph(s, g))
		t.holds(s, "the memory", r.Slice(0, 2*small), append(repeat(small, 7), repeat(small, 1)...))
	}).with(growingMemory),
	hostRule("growing.resize", core, "Resizing a growing buffer keeps its contents and takes memory only as it grows, up to its capacity.", func(h *hostTrial) {
		const capacity = 64 << 20
		s, before := h.stream(), h.MemoryStats().Reserved
		b := closing(h, get(h.AllocGrowing(small, capacity)))
		ok(s.Upload(h.ctx, b, noise(small, 1)))
		b = closing(h, get(b.Resize(3<<20)))
		ok(s.Fill(b.Span(small, b.Size()-small), 5))
		refused("growing past the capacity", errOf(b.Resize(capacity+1)), sdk.ErrOutOfRange, "capacity")
		h.holds(s, "the buffer", b, append(noise(small, 1), repeat(3<<20-small, 5)...))
		taken := h.MemoryStats().Reserved - before
		expect(taken >= 3<<20 && taken < capacity/2, "a buffer of 3 MiB reserves %d bytes", taken)
	}).with(growingMemory),
}
