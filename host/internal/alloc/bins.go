package alloc

import "math/bits"

const (
	// Each power of two is cut into 1<<fineBits size classes.
	fineBits = 3
	binCount = (64 - 9) << fineBits
	// Blocks in a request's own class may be too small. Looking at only so many
	// keeps the cost of a search flat.
	maxProbes = 16
)

// bins finds a near-best fit in constant time: one list of free blocks for each
// size class, and a bitmap of the lists that are not empty.
type bins[T any] struct {
	heads  [binCount]*Block[T]
	filled [(binCount + 63) / 64]uint64
}

func binOf(size int64) int {
	units := uint64(size / Granule)
	shift := max(bits.Len64(units)-1-fineBits, 0)
	return shift<<fineBits + int(units>>shift)
}

func (f *bins[T]) insert(b *Block[T]) {
	i := binOf(b.Size)
	b.free, b.prevFree, b.nextFree = true, nil, f.heads[i]
	if b.nextFree != nil {
		b.nextFree.prevFree = b
	}
	f.heads[i] = b
	f.filled[i/64] |= 1 << (i % 64)
}

func (f *bins[T]) remove(b *Block[T]) {
	if b.nextFree != nil {
		b.nextFree.prevFree = b.prevFree
	}
	if b.prevFree != nil {
		b.prevFree.nextFree = b.nextFree
	} else {
		i := binOf(b.Size)
		f.heads[i] = b.nextFree
		if b.nextFree == nil {
			f.filled[i/64] &^= 1 << (i % 64)
		}
	}
	b.free, b.prevFree, b.nextFree = false, nil, nil
}

func (f *bins[T]) find(size int64) *Block[T] {
	i := binOf(size)
	for b, n := f.heads[i], 0; b != nil && n < maxProbes; b, n = b.nextFree, n+1 {
		if b.Size >= size {
			return b
		}
	}
	i++
	mask := ^uint64(0) << (i % 64)
	for word := i / 64; word < len(f.filled); word++ {
		if set := f.filled[word] & mask; set != 0 {
			return f.heads[word*64+bits.TrailingZeros64(set)]
		}
		mask = ^uint64(0)
	}
	return nil
}
