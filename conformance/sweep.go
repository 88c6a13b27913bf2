package conformance

import (
	"encoding/binary"
	"fmt"
	"slices"

	"github.com/backplane/backplane/sdk"
)

const (
	// largestPower is that of the largest size in a sweep. Staging buffers and chunks are smaller.
	largestPower = 24
	// margin is how far around a region a sweep looks for stray writes, and the most that it misaligns one.
	margin    = 256
	arenaSize = 1<<largestPower + 1<<16
)

// arena is an allocation, and what it should hold.
type arena struct {
	sdk.Region
	mirror []byte
}

func (t *trial) arena(s sdk.Stream, size int64, seed byte) arena {
	data := noise(size, seed)
	return arena{t.holding(s, data), data}
}

// around returns the part of the arena that has a range in it, and some on each side.
func (a arena) around(offset, size int64) arena {
	from, to := max(offset-margin, 0)/margin*margin, min(offset+size+2*margin, a.Size)/margin*margin
	return arena{a.Slice(from, to-from), a.mirror[from:to]}
}

// check reads around a range. The read is aligned, so it takes another path than a misaligned call.
func (t *trial) check(s sdk.Stream, a arena, offset, size int64) {
	part := a.around(offset, size)
	t.holds(s, fmt.Sprintf("the memory from offset %d", part.Offset), part.Region, part.mirror)
}

// scramble gives a range new contents on the host, since a copy of what is there already shows nothing.
func (t *trial) scramble(b []byte) []byte {
	key := t.rng.Uint64() | 0x0101010101010101
	for i := 0; i+8 <= len(b); i += 8 {
		binary.LittleEndian.PutUint64(b[i:], binary.LittleEndian.Uint64(b[i:])^key)
	}
	for i := len(b) &^ 7; i < len(b); i++ {
		b[i] ^= byte(key)
	}
	return b
}

// patterns has those that a shortcut could take for a narrower one, or for zero.
var patterns = []uint32{0, 0xFFFFFFFF, 0x5A5A5A5A, 0x1234ABAB, 0xABAB1234, 0x12341234, 0xAB1234AB, 0x12340000, 0x00001200, 0x80000000, 0x00008080, 0x7FC00001}

func (t *trial) pattern() uint32 { return pick(t, t.rng.Uint32(), pick(t, patterns...)) }

// span is a size, and where its two sides start.
type span struct{ size, dst, src int64 }

func (p span) String() string {
	return fmt.Sprintf("%d bytes from offset %d to offset %d", p.size, p.src, p.dst)
}

// spans returns sizes around each power of two, in random order. Small ones are cheap, so
// they come with more pairs of offsets.
func (t *trial) spans() (spans []span) {
	odd := func() int64 { return pick[int64](t, 1, 3, 5, 7, 9, 15, 17, 31, 63, 65, 127) }
	even := func() int64 { return pick[int64](t, 2, 4, 4, 6, 8, 8, 12, 16, 24, 32, 64, 128) }
	for power := range largestPower + 1 {
		n := int64(1) << power
		sizes := []int64{n, n + 1, max(n-1, 1), n + 4, n + t.rng.Int64N(min(n, 1<<15))}
		if power < 21 {
			sizes = append(sizes, n+2, n+8, 3*n, n+t.rng.Int64N(n))
		} else {
			sizes = []int64{n, sizes[1+t.rng.IntN(4)]}
		}
		for _, size := range sizes {
			both := odd()
			pairs := [][2]int64{{0, 0}, {odd(), odd()}, {0, odd()}, {odd(), 0}, {both, both}, {even(), even()}}
			if power > 13 {
				t.rng.Shuffle(len(pairs), func(i, j int) { pairs[i], pairs[j] = pairs[j], pairs[i] })
				pairs = pairs[:1+(largestPower-power)/6]
			}
			for _, pair := range pairs {
				spans = append(spans, span{size, margin*pick[int64](t, 0, 1, 16) + pair[0], margin*pick[int64](t, 0, 1, 16) + pair[1]})
			}
		}
	}
	t.rng.Shuffle(len(spans), func(i, j int) { spans[i], spans[j] = spans[j], spans[i] })
	return spans
}

// sweep calls try for each span, as far as time allows.
func (t *trial) sweep(try func(span)) {
	spans := t.spans()
	// Large ones would use up the time of small ones, so each kind has its own.
	for _, large := range []bool{false, true} {
		kind := slices.DeleteFunc(slices.Clone(spans), func(p span) bool { return p.size > 1<<17 != large })
		for i := range t.rounds(5, len(kind)) {
			during(kind[i].String(), func() { try(kind[i]) })
		}
	}
}

// sweepCopies checks a kind of copy from src, whose own contents stay as they are.
func (t *trial) sweepCopies(s sdk.Stream, src arena, queue func(dst, src sdk.Region) error) {
	dst := t.arena(s, arenaSize, 2)
	t.sweep(func(p span) {
		// Small copies go all over the arena, so that they find other bytes than they bring.
		p.dst += t.rng.Int64N((arenaSize-p.size-32*margin)/small+1) * small
		ok(queue(dst.Slice(p.dst, p.size), src.Slice(p.src, p.size)))
		copy(dst.mirror[p.dst:], src.mirror[p.src:p.src+p.size])
		t.check(s, dst, p.dst, p.size)
	})
	t.holds(s, "the destination, at the end", dst.Region, dst.mirror)
}
