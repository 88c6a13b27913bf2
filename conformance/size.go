package conformance

import (
	"fmt"

	"github.com/backplane/backplane/sdk"
)

var sizeCases = []Case{
	rule("backend.size.write", core, "A write of any size and alignment changes exactly its range, and leaves its source alone.", func(t *trial) {
		t.openWindow(arenaSize)
		s, source := t.stream(), noise(arenaSize, 1)
		a, staged := t.arena(s, arenaSize, 2), t.alloc(arenaSize)
		t.sweep(func(p span) {
			data := t.scramble(source[p.src : p.src+p.size])
			copy(a.mirror[p.dst:], data)
			ok(t.Write(t.ctx, s, a.Slice(p.dst, p.size), data))
			same("the source", data, a.mirror[p.dst:p.dst+p.size])
			// A copy on the device sees the bytes that are really there, which a read might not.
			part := a.around(p.dst, p.size)
			ok(t.Copy(s, staged.Slice(0, part.Size), part.Region))
			t.holds(s, fmt.Sprintf("a copy of the memory from offset %d", part.Offset), staged.Slice(0, part.Size), part.mirror)
		})
		t.holds(s, "the memory, at the end", a.Region, a.mirror)
	}),
	rule("backend.size.read", core, "A read of any size and alignment returns exactly its range.", func(t *trial) {
		s, got, want := t.stream(), noise(arenaSize, 1), make([]byte, arenaSize)
		a := t.arena(s, arenaSize, 2)
		t.sweep(func(p span) {
			end := p.dst + p.size + margin
			copy(want, t.scramble(got[:end]))
			copy(want[p.dst:], a.mirror[p.src:p.src+p.size])
			ok(t.Read(t.ctx, s, got[p.dst:p.dst+p.size], a.Slice(p.src, p.size)))
			same("the slice and what lies around it", got[:end], want[:end])
		})
	}),
	rule("backend.size.copy", core, "A copy of any size, with each side aligned or not, changes exactly its destination.", func(t *trial) {
		t.openWindow(arenaSize)
		s := t.stream()
		src := t.arena(s, arenaSize, 1)
		t.sweepCopies(s, src, func(dst, src sdk.Region) error { return t.Copy(s, dst, src) })
		t.holds(s, "the source, at the end", src.Region, src.mirror)
	}),
	rule("backend.size.copy-within", core, "A copy of any size works within one allocation, up or down, also between ranges that touch.", func(t *trial) {
		t.openWindow(arenaSize)
		s := t.stream()
		a := t.arena(s, arenaSize, 1)
		t.sweep(func(p span) {
			size := min(p.size, arenaSize/8+p.size%margin)
			from := p.src + t.rng.Int64N(1<<10)*small
			to := from + size + pick(t, 0, p.dst)
			if t.rng.IntN(2) == 0 {
				from, to = to, from
			}
			ok(t.Copy(s, a.Slice(to, size), a.Slice(from, size)))
			copy(a.mirror[to:], a.mirror[from:from+size])
			t.check(s, a, to, size)
		})
	}),
	rule("backend.size.fill", core, "A fill of any size, width and pattern changes exactly its range.", func(t *trial) {
		t.openWindow(arenaSize)
		s := t.stream()
		a := t.arena(s, arenaSize, 1)
		fill := func(offset, size int64, pattern uint32, width int) {
			ok(t.Fill(s, a.Slice(offset, size), pattern, width))
			copy(a.mirror[offset:], filled(size, pattern, width))
			during(fmt.Sprintf("%d bytes of %#x over %d at offset %d", width, pattern, size, offset), func() { t.check(s, a, offset, size) })
		}
		for i, pattern := range patterns {
			for _, width := range []int{1, 2, 4} {
				fill(int64(i*4+width)*small, 64, pattern, width)
			}
		}
		t.sweep(func(p span) {
			for _, width := range []int64{1, 2, 4} {
				if p.size < 1<<19 || t.rng.IntN(2) == 0 {
					offset := p.dst*width + t.rng.Int64N((arenaSize-p.size-80*margin)/small+1)*small
					fill(offset, max(p.size/width, 1)*width, t.pattern(), int(width))
				}
			}
		})
	}),
	rule("backend.size.pinned", sdk.CapPinnedMemory, "A copy of any size and alignment goes from pinned memory and to it.", func(t *trial) {
		t.openWindow(arenaSize)
		s := t.stream()
		pinned, bytes := t.pinned(arenaSize)
		copy(bytes, noise(arenaSize, 1))
		t.sweepCopies(s, arena{pinned, bytes}, func(dst, src sdk.Region) error { return t.Copy(s, dst, src) })
		a, want := t.arena(s, arenaSize, 3), make([]byte, arenaSize)
		t.sweep(func(p span) {
			end := p.dst + p.size + margin
			copy(want, t.scramble(bytes[:end]))
			copy(want[p.dst:], a.mirror[p.src:p.src+p.size])
			ok(t.Copy(s, pinned.Slice(p.dst, p.size), a.Slice(p.src, p.size)))
			t.sync(s)
			same("the pinned memory", bytes[:end], want[:end])
		})
	}),
	rule("backend.size.beyond-staging", core, "An odd number of bytes, more than any staging buffer has, is written, copied, filled and read whole.", func(t *trial) {
		const size = 1<<26 + 1<<20 + 5
		s := t.stream()
		a, b := t.arena(s, size+3, 1), t.alloc(size+1)
		ok(t.Copy(s, b.Slice(1, size), a.Slice(3, size)))
		t.holds(s, "the copy", b.Slice(1, size), a.mirror[3:])
		ok(t.Fill(s, a.Slice(4, size-5), 0x04030201, 4))
		copy(a.mirror[4:], repeat(size-5, 1, 2, 3, 4))
		t.holds(s, "the fill", a.Region, a.mirror)
	}),
	rule("backend.size.allocations", core, "An allocation of any size has all its bytes to itself, whatever was freed before.", func(t *trial) {
		t.openWindow(8 << 20)
		s := t.stream()
		live := map[sdk.Memory][]byte{}
		whole := func(m sdk.Memory) sdk.Region { return sdk.Region{Memory: m, Size: int64(len(live[m]))} }
		free := func(m sdk.Memory) {
			t.holds(s, fmt.Sprintf("an allocation of %d bytes", len(live[m])), whole(m), live[m])
			ok(t.Free(m))
			delete(live, m)
		}
		var order []sdk.Memory
		size := int64(1)
		for round := range t.rounds(20, 400) {
			// A pool's mistakes show when a size follows one that is close to it.
			n := int64(1) << t.rng.IntN(pick(t, 10, 14, 22))
			size = max(pick(t, n, n+1, n-1, n+t.rng.Int64N(n), size, size+1, size+size/8, size-size/8), 1)
			m := get(t.Alloc(size, sdk.AllocOptions{Shareable: t.has(sdk.CapSharedMemory) && t.rng.IntN(8) == 0}))
			expect(m != 0 && live[m] == nil, "the handle %d is zero or was given out twice", m)
			live[m], order = noise(size, byte(round)), append(order, m)
			if t.rng.IntN(4) == 0 { // It may be memory that held something before.
				clear(live[m])
				t.set(s, whole(m), 0)
			} else {
				ok(t.Write(t.ctx, s, whole(m), live[m]))
			}
			if last := size - 1; t.rng.IntN(2) == 0 {
				live[m][last]++
				t.set(s, whole(m).Slice(last, 1), live[m][last])
			}
			if t.sync(s); len(order) > t.rng.IntN(12) {
				i := pick(t, len(order)-1, t.rng.IntN(len(order)))
				free(order[i])
				order = append(order[:i], order[i+1:]...)
			}
		}
		for _, m := range order {
			free(m)
		}
	}),
}
