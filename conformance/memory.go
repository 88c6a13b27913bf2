package conformance

import (
	"context"

	"github.com/backplane/backplane/dlpack"
	"github.com/backplane/backplane/sdk"
)

var memoryCases = []Case{
	rule("backend.memory.round-trip", core, "What is written is read back, at sizes that are no multiple of anything.", func(t *trial) {
		s := t.stream()
		for _, size := range []int64{1, 3, 4097} {
			t.holds(s, "the buffer", t.holding(s, noise(size, 1)), noise(size, 1))
		}
	}),
	rule("backend.memory.large", core, "A transfer of many megabytes arrives whole.", func(t *trial) {
		s, data := t.stream(), noise(9<<20+5, 2)
		t.holds(s, "the buffer", t.holding(s, data), data)
	}),
	rule("backend.memory.distinct", core, "Live allocations share no bytes.", func(t *trial) {
		s := t.stream()
		var all []sdk.Region
		for i := range byte(8) {
			all = append(all, t.holding(s, noise(small, i)))
		}
		for i, r := range all {
			t.holds(s, "an earlier allocation", r, noise(small, byte(i)))
		}
	}),
	rule("backend.memory.typed", core, "Memory that was allocated with a type and a shape still takes plain bytes.", func(t *trial) {
		s, data := t.stream(), series(probeElements, func(i int) float32 { return float32(i) })
		r := t.keep(get(t.Alloc(small, sdk.AllocOptions{DType: dlpack.Float32, Shape: []int64{32, probeElements / 32}})), small)
		ok(t.Write(t.ctx, s, r, data))
		t.set(s, r.Slice(5, 2), 9)
		t.holds(s, "the array", r, spliced(data, 5, []byte{9, 9}))
	}),
	rule("backend.memory.write-offset", core, "A write at an offset changes that range alone.", func(t *trial) {
		s := t.stream()
		r := t.holding(s, noise(small, 1))
		ok(t.Write(t.ctx, s, r.Slice(13, 100), noise(100, 2)))
		t.holds(s, "the buffer", r, spliced(noise(small, 1), 13, noise(100, 2)))
	}),
	rule("backend.memory.read-offset", core, "A read at an offset returns that range, and writes nothing beyond its slice.", func(t *trial) {
		s, got := t.stream(), make([]byte, 200)
		ok(t.Read(t.ctx, s, got[:100], t.holding(s, noise(small, 1)).Slice(13, 100)))
		same("the slice and what follows it", got, spliced(make([]byte, 200), 0, noise(small, 1)[13:113]))
	}),
	rule("backend.memory.write-releases-source", core, "A write is done with its source when it returns.", func(t *trial) {
		s, r, data := t.stream(), t.alloc(small), noise(small, 1)
		whileHeld(t.hold(s), func() {
			ok(t.Write(t.ctx, s, r, data))
			clear(data)
		})
		t.holds(s, "the buffer", r, noise(small, 1))
	}),
	rule("backend.memory.write-in-order", core, "A write comes after the work queued before it.", func(t *trial) {
		s := t.stream()
		r := t.zeroed(s)
		open := t.hold(s)
		t.set(s, r, 1)
		whileHeld(open, func() { ok(t.Write(t.ctx, s, r, repeat(small, 2))) })
		t.holds(s, "the buffer", r, repeat(small, 2))
	}),
	rule("backend.memory.read-in-order", core, "A read comes after the work queued before it.", func(t *trial) {
		s := t.stream()
		r := t.zeroed(s)
		open := t.hold(s)
		t.set(s, r, 1)
		whileHeld(open, func() { t.holds(s, "the buffer", r, repeat(small, 1)) })
	}),
	rule("backend.memory.read-canceled", core, "A read whose context ends returns its error, and never touches the slice afterwards.", func(t *trial) {
		s, got := t.stream(), make([]byte, small)
		r := t.holding(s, repeat(small, 1))
		open := t.hold(s)
		err := briefly(t.ctx, func(ctx context.Context) error { return t.Read(ctx, s, got, r) })
		refused("a read behind a gate", err, context.DeadlineExceeded)
		open()
		t.sync(s)
		same("the slice of a canceled read", got, make([]byte, small))
	}),
	rule("backend.memory.copy", core, "A copy makes the destination equal the source, and the two stay independent.", func(t *trial) {
		s := t.stream()
		src, dst := t.holding(s, noise(small, 1)), t.alloc(small)
		ok(t.Copy(s, dst, src))
		t.holds(s, "the source", src, noise(small, 1))
		t.set(s, src.Slice(0, 100), 0)
		t.holds(s, "the destination", dst, noise(small, 1))
	}),
	rule("backend.memory.copy-offsets", core, "A copy honours both offsets and its size.", func(t *trial) {
		s := t.stream()
		src, dst := t.holding(s, noise(small, 1)), t.holding(s, noise(small, 2))
		ok(t.Copy(s, dst.Slice(501, 100), src.Slice(7, 100)))
		t.holds(s, "the destination", dst, spliced(noise(small, 2), 501, noise(small, 1)[7:107]))
	}),
	rule("backend.memory.copy-within", core, "A copy works between two ranges of one allocation.", func(t *trial) {
		s := t.stream()
		r := t.holding(s, noise(small, 1))
		ok(t.Copy(s, r.Slice(100, 100), r.Slice(0, 100)))
		t.holds(s, "the buffer", r, spliced(noise(small, 1), 100, noise(small, 1)[:100]))
	}),
	rule("backend.memory.fill-widths", core, "A fill repeats a pattern of 1, 2 or 4 bytes, low byte first.", func(t *trial) {
		s, r := t.stream(), t.alloc(small)
		for _, width := range []int{1, 2, 4} {
			ok(t.Fill(s, r, 0xF4030281, width))
			t.holds(s, "the buffer", r, repeat(small, []byte{0x81, 2, 3, 0xF4}[:width]...))
		}
	}),
	rule("backend.memory.fill-offset", core, "A fill at an offset changes that range alone.", func(t *trial) {
		s := t.stream()
		r := t.holding(s, noise(small, 1))
		ok(t.Fill(s, r.Slice(14, 100), 0x0201, 2))
		t.holds(s, "the buffer", r, spliced(noise(small, 1), 14, repeat(100, 1, 2)))
	}),
	rule("backend.memory.exhausted", core, "Asking for more memory than exists gives the out-of-memory error, and no later call repeats it.", func(t *trial) {
		s := t.stream()
		refused("allocating a pebibyte", errOf(t.Alloc(1<<50, sdk.AllocOptions{})), sdk.ErrOutOfMemory)
		t.holds(s, "a later buffer", t.holding(s, noise(small, 1)), noise(small, 1))
	}),
	rule("backend.memory.free-leaves-others", core, "Freeing one allocation leaves the others intact, also when its place is taken again.", func(t *trial) {
		s := t.stream()
		first, kept := get(t.Alloc(small, sdk.AllocOptions{})), t.holding(s, noise(small, 1))
		ok(t.Free(first))
		t.holding(s, noise(small, 2))
		t.holds(s, "the allocation that was kept", kept, noise(small, 1))
	}),
	rule("backend.memory.info", sdk.CapMemoryInfo, "Free memory is at most the total, and comes back when an allocation is freed.", func(t *trial) {
		free, total, err := t.MemoryInfo()
		ok(err)
		expect(free > 0 && free <= total, "%d bytes are free of %d", free, total)
		// The check for leaks that follows every case is the judge of this.
		ok(t.Free(get(t.Alloc(min(4*memorySlack, free/2), sdk.AllocOptions{}))))
	}),
	rule("backend.memory.pinned", sdk.CapPinnedMemory, "Copies go to and from pinned memory, at any offset.", func(t *trial) {
		s := t.stream()
		r := t.zeroed(s)
		pinned, bytes := t.pinned(small)
		copy(bytes, noise(small, 1))
		ok(t.Copy(s, r.Slice(3, 100), pinned.Slice(50, 100)))
		ok(t.Copy(s, pinned.Slice(1001, 100), r.Slice(3, 100)))
		t.sync(s)
		same("the pinned memory", bytes, spliced(noise(small, 1), 1001, noise(small, 1)[50:150]))
	}),
	rule("backend.memory.pinned-async", sdk.CapPinnedMemory, "A copy reads pinned memory when its stream reaches it, not when it is queued.", func(t *trial) {
		s, r := t.stream(), t.alloc(1<<20)
		pinned, bytes := t.pinned(1 << 20)
		open := t.hold(s)
		ok(t.Copy(s, r, pinned))
		t.blocked(s, "it is held")
		copy(bytes, noise(1<<20, 1))
		open()
		t.holds(s, "the buffer", r, noise(1<<20, 1))
	}),
	rule("backend.memory.peer-copy", sdk.CapPeer, "A peer copy moves a range from another device, in the order of its stream.", func(t *trial) {
		other, s := t.peer(), t.stream()
		src, dst := other.holding(other.stream(), noise(small, 1)), t.zeroed(s)
		open := t.hold(s)
		t.set(s, dst, 9)
		ok(t.CopyPeer(s, dst.Slice(40, 100), 1, src.Slice(7, 100)))
		open()
		t.holds(s, "the destination", dst, spliced(repeat(small, 9), 40, noise(small, 1)[7:107]))
	}),
}
