package memory

import (
	"errors"
	"fmt"
	"slices"

	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/conformance/internal/harness"
	"github.com/backplane/backplane/conformance/internal/sample"
	"github.com/backplane/backplane/sdk"
)

// checkLargeShortcuts makes the large operations for which a backend may drop, share or remap whole pages instead of writing
// them. Whether that is right depends on the kind of memory, so package variants runs it on each kind.
func checkLargeShortcuts(t *harness.Trial) {
	const size = 2<<20 + 3*small
	t.OpenWindow(size)
	s := t.Stream()
	r, other, noise := t.Memory(size), t.Memory(size), sample.Noise(size, 1)
	for i, value := range []byte{0, 0, 0xFF} {
		at := int64(i%2) * 4
		part, even := r.Slice(at, size-2*at), sample.Repeat(size-2*at, value)
		want := sample.Spliced(noise, at, even)
		t.Store(s, r, noise)
		check.OK(t.Fill(s, part, uint32(value)*0x01010101, 1<<i))
		t.Expect(s, fmt.Sprintf("the memory after a large fill with %#x", value), r, want)
		t.Store(s, other, noise)
		check.OK(t.Copy(s, other, r))
		t.Store(s, r, noise)
		t.Expect(s, "a large copy, after its source was overwritten,", other, want)
		t.Store(s, part, even)
		t.Expect(s, fmt.Sprintf("the memory after a large write of %#x", value), r, want)
	}
}

// checkLargeTails makes the rarer operations on all of src and dst, which have one even size. It compares only their landmarks.
func checkLargeTails(t *harness.Trial, s sdk.Stream, src, dst sdk.Region) {
	setLandmarks(t, s, src, 1)
	fill := func() { check.OK(t.Fill(s, dst, 0x0807, 2)) }
	expectFilled := func(what string) {
		checkLandmarks(t, s, what, dst, func(int) []byte { return sample.Repeat(small, 7, 8) })
	}
	expectCopied := func(what string) { checkLandmarks(t, s, what, dst, func(i int) []byte { return landmark(i, 1) }) }
	fill()
	expectFilled("a fill of pairs")
	if t.Has(sdk.CapCapture) {
		t.RunAsGraph(s, func() { check.OK(t.Copy(s, dst, src)) })
		expectCopied("a graph's copy")
		t.RunAsGraph(s, fill)
		expectFilled("a graph's fill")
	}
	if t.Has(sdk.CapPinnedMemory) {
		pinned, _ := t.Pinned(src.Size)
		check.OK(errors.Join(t.Copy(s, pinned, src), t.Copy(s, dst, pinned)))
		expectCopied("copies to pinned memory and back")
	}
}

// Sizes checks each way of moving bytes at many sizes and alignments; see [harness.Trial.Sweep].
var Sizes = []harness.Case{
	harness.Rule("backend.size.write", harness.Core,
		"A write of any size and alignment changes exactly its range, and leaves its source alone.", func(t *harness.Trial) {
			t.OpenWindow(harness.ArenaSize)
			s, source := t.Stream(), sample.Noise(harness.ArenaSize, 1)
			a, staged := t.Arena(s, harness.ArenaSize, 2), t.Memory(harness.ArenaSize)
			t.Sweep(func(p harness.Span) {
				data := t.Scramble(source[p.Src : p.Src+p.Size])
				copy(a.Mirror[p.Dst:], data)
				check.OK(t.Write(t.Ctx, s, a.Slice(p.Dst, p.Size), data))
				check.Same("the source", data, a.Mirror[p.Dst:p.Dst+p.Size])
				// A copy on the device sees the bytes that are really there, which a read might not.
				part := a.Around(p.Dst, p.Size)
				check.OK(t.Copy(s, staged.Slice(0, part.Size), part.Region))
				t.Expect(s, fmt.Sprintf("a copy of the memory from offset %d", part.Offset), staged.Slice(0, part.Size), part.Mirror)
			})
			t.Expect(s, "the memory, at the end", a.Region, a.Mirror)
		}),
	// A backend may turn a write of equal bytes into a fill, or skip one that it has made before, after a look at a few bytes.
	harness.Rule("backend.size.nearly-even", harness.Core,
		"A write or a copy of bytes that are all alike but one brings that one too.", func(t *harness.Trial) {
			s := t.Stream()
			for i := range t.Rounds(4, 2*len(sample.PathSizes)) {
				t.Apart("with bytes that are alike", func(t *harness.Trial) {
					size, value := sample.PathSizes[i/2]+int64(i%2*7), harness.Pick[byte](t, 0, 0, 0xFF, 7)
					r, copied, data := t.Arena(s, size, 1).Region, t.Memory(size), sample.Repeat(size, value)
					for _, at := range []int64{0, size - 1, size / 2, t.Rand.Int64N(size), t.Rand.Int64N(size), max(size-5, 0)} {
						for _, b := range []byte{value + 1, value} {
							data[at] = b
							check.OK(t.Write(t.Ctx, s, r, data))
							check.OK(t.Copy(s, copied, r))
							t.Expect(s, fmt.Sprintf("a copy of %d bytes of %#x with %#x at %d", size, value, b, at), copied, data)
						}
					}
				})
			}
		}),
	harness.Rule("backend.size.whole-pages", harness.Core,
		"A large fill, write or copy of equal bytes replaces what the memory held.", checkLargeShortcuts),
	harness.Rule("backend.size.read", harness.Core,
		"A read of any size and alignment returns exactly its range.", func(t *harness.Trial) {
			s, got, want := t.Stream(), sample.Noise(harness.ArenaSize, 1), make([]byte, harness.ArenaSize)
			a := t.Arena(s, harness.ArenaSize, 2)
			t.Sweep(func(p harness.Span) {
				end := p.Dst + p.Size + harness.Margin
				copy(want, t.Scramble(got[:end]))
				copy(want[p.Dst:], a.Mirror[p.Src:p.Src+p.Size])
				check.OK(t.Read(t.Ctx, s, got[p.Dst:p.Dst+p.Size], a.Slice(p.Src, p.Size)))
				check.Same("the slice and what lies around it", got[:end], want[:end])
			})
		}),
	harness.Rule("backend.size.copy", harness.Core,
		"A copy of any size, with each side aligned or not, changes exactly its destination.", func(t *harness.Trial) {
			t.OpenWindow(harness.ArenaSize)
			s := t.Stream()
			src := t.Arena(s, harness.ArenaSize, 1)
			t.SweepCopies(s, src, func(dst, src sdk.Region) error { return t.Copy(s, dst, src) })
			t.Expect(s, "the source, at the end", src.Region, src.Mirror)
		}),
	harness.Rule("backend.size.copy-within", harness.Core,
		"A copy of any size works within one allocation, up or down, also between ranges that touch.", func(t *harness.Trial) {
			t.OpenWindow(harness.ArenaSize)
			s := t.Stream()
			a := t.Arena(s, harness.ArenaSize, 1)
			t.Sweep(func(p harness.Span) {
				size := min(p.Size, harness.ArenaSize/8+p.Size%harness.Margin)
				from := p.Src + t.Rand.Int64N(1<<10)*small
				to := from + size + harness.Pick(t, 0, p.Dst)
				if t.Rand.IntN(2) == 0 {
					from, to = to, from
				}
				check.OK(t.Copy(s, a.Slice(to, size), a.Slice(from, size)))
				copy(a.Mirror[to:], a.Mirror[from:from+size])
				t.ExpectAround(s, a, to, size)
			})
		}),
	harness.Rule("backend.size.fill", harness.Core,
		"A fill of any size, width and pattern changes exactly its range.", func(t *harness.Trial) {
			t.OpenWindow(harness.ArenaSize)
			s := t.Stream()
			a := t.Arena(s, harness.ArenaSize, 1)
			fill := func(offset, size int64, pattern uint32, width int) {
				check.OK(t.Fill(s, a.Slice(offset, size), pattern, width))
				copy(a.Mirror[offset:], sample.Filled(size, pattern, width))
				check.During(fmt.Sprintf("%d bytes of %#x over %d at offset %d", width, pattern, size, offset),
					func() { t.ExpectAround(s, a, offset, size) })
			}
			for i, pattern := range harness.Patterns {
				for _, width := range []int{1, 2, 4} {
					fill(int64(i*4+width)*small, 64, pattern, width)
				}
			}
			large := t.Memory(8<<20 + 4) // A shortcut for a pattern may be taken only at such a size.
			for i := range t.Rounds(2, 2*len(harness.Patterns)) {
				pattern, width, end := harness.Patterns[i/2], 2<<(i%2), large.Slice(large.Size-64, 64)
				t.Set(s, end, 9)
				check.OK(t.Fill(s, large, pattern, width))
				t.Expect(s, fmt.Sprintf("the end of a large fill with %d bytes of %#x", width, pattern), end, sample.Filled(64, pattern, width))
			}
			t.Sweep(func(p harness.Span) {
				for _, width := range []int64{1, 2, 4} {
					if p.Size < 1<<19 || t.Rand.IntN(2) == 0 {
						offset := p.Dst*width + t.Rand.Int64N((harness.ArenaSize-p.Size-80*harness.Margin)/small+1)*small
						fill(offset, max(p.Size/width, 1)*width, t.Pattern(), int(width))
					}
				}
			})
		}),
	harness.Rule("backend.size.pinned", sdk.CapPinnedMemory,
		"A copy of any size and alignment goes from pinned memory and to it.", func(t *harness.Trial) {
			t.OpenWindow(harness.ArenaSize)
			s := t.Stream()
			pinned, bytes := t.Pinned(harness.ArenaSize)
			copy(bytes, sample.Noise(harness.ArenaSize, 1))
			t.SweepCopies(s, harness.Arena{Region: pinned, Mirror: bytes}, func(dst, src sdk.Region) error { return t.Copy(s, dst, src) })
			a, want := t.Arena(s, harness.ArenaSize, 3), make([]byte, harness.ArenaSize)
			t.Sweep(func(p harness.Span) {
				end := p.Dst + p.Size + harness.Margin
				copy(want, t.Scramble(bytes[:end]))
				copy(want[p.Dst:], a.Mirror[p.Src:p.Src+p.Size])
				check.OK(t.Copy(s, pinned.Slice(p.Dst, p.Size), a.Slice(p.Src, p.Size)))
				t.Sync(s)
				check.Same("the pinned memory", bytes[:end], want[:end])
			})
		}),
	harness.Rule("backend.size.beyond-staging", harness.Core,
		"An odd number of bytes, more than any staging buffer has, is written, copied, filled and read whole.", func(t *harness.Trial) {
			const size = 1<<26 + 1<<20 + 5
			s := t.Stream()
			a, b := t.Arena(s, size+3, 1), t.Memory(size+1)
			check.OK(t.Copy(s, b.Slice(1, size), a.Slice(3, size)))
			t.Expect(s, "the copy", b.Slice(1, size), a.Mirror[3:])
			check.OK(t.Fill(s, a.Slice(4, size-5), 0x04030201, 4))
			copy(a.Mirror[4:], sample.Repeat(size-5, 1, 2, 3, 4))
			t.Expect(s, "the fill", a.Region, a.Mirror)
			if t.IsDeep() {
				checkLargeTails(t, s, a.Slice(0, size+1), b)
			}
		}),
	// Allocations of random sizes come and go, and each is checked just before it is freed. A pool that gives out a block
	// which is too small, or still in use, lets one allocation overwrite another.
	harness.Rule("backend.size.allocations", harness.Core,
		"An allocation of any size has all its bytes to itself, whatever was freed before.", func(t *harness.Trial) {
			t.OpenWindow(8 << 20)
			s := t.Stream()
			live := map[sdk.Memory][]byte{}
			whole := func(m sdk.Memory) sdk.Region { return sdk.Region{Memory: m, Size: int64(len(live[m]))} }
			free := func(m sdk.Memory) {
				t.Expect(s, fmt.Sprintf("an allocation of %d bytes", len(live[m])), whole(m), live[m])
				check.OK(t.Free(m))
				delete(live, m)
			}
			var order []sdk.Memory
			size := int64(1)
			for round := range t.Rounds(20, 400) {
				// A pool's mistakes show when a size follows one that is close to it.
				n := int64(1) << t.Rand.IntN(harness.Pick(t, 10, 14, 22))
				size = max(harness.Pick(t, n, n+1, n-1, n+t.Rand.Int64N(n), size, size+1, size+size/8, size-size/8), 1)
				m := check.Get(t.Alloc(size, sdk.AllocOptions{Shareable: t.Has(sdk.CapSharedMemory) && t.Rand.IntN(8) == 0}))
				check.That(m != 0 && live[m] == nil, "the handle %d is zero or was given out twice", m)
				live[m], order = sample.Noise(size, byte(round)), append(order, m)
				if t.Rand.IntN(4) == 0 { // It may be memory that held something before.
					clear(live[m])
					t.Set(s, whole(m), 0)
				} else {
					check.OK(t.Write(t.Ctx, s, whole(m), live[m]))
				}
				if last := size - 1; t.Rand.IntN(2) == 0 {
					live[m][last]++
					t.Set(s, whole(m).Slice(last, 1), live[m][last])
				}
				t.Sync(s)
				if len(order) > t.Rand.IntN(12) {
					i := harness.Pick(t, len(order)-1, t.Rand.IntN(len(order)))
					free(order[i])
					order = slices.Delete(order, i, i+1)
				}
			}
			for _, m := range order {
				free(m)
			}
		}),
	harness.Rule("backend.size.successors", harness.Core,
		"Memory of every kind works as that kind, whichever kind of the same size was freed just before.", checkSuccessors),
	harness.Rule("backend.size.room-returns", sdk.CapMemoryInfo|sdk.CapStableAddresses,
		"A request of any kind that found no room takes nothing, and succeeds once smaller blocks of any kind are freed.", checkRoomReturns),
	harness.Rule("backend.size.accounting", sdk.CapMemoryInfo,
		"Shareable memory counts as used, and freeing a handle of any kind gives back no more and no less than it took.", checkAccounting),
	harness.Rule("backend.size.used-memory", sdk.CapMemoryInfo,
		"Freeing memory gives it back, whichever work of the device or of a peer used it last.", checkUsedMemoryReturns),
}
