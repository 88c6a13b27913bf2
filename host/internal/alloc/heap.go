// Package alloc cuts large segments into blocks, and caches the free blocks in pools. It only keeps the books. Its
// caller gets the segments from a driver, decides when a block is safe to reuse, and holds the lock.
package alloc

const (
	// Granule is the size and the alignment that every block is a multiple of.
	Granule = 512

	// Small and large blocks never share a segment, so that a short-lived large
	// block's segment is not kept by a long-lived small one.
	maxSmall      = 1 << 20
	smallSegment  = 2 << 20
	maxMedium     = 10 << 20
	mediumSegment = 20 << 20
	// A segment above this size is never split, or a small block could pin it.
	maxSplit = 128 << 20
)

// SegmentSize returns how much to ask the driver for to serve size bytes.
func SegmentSize(size int64) int64 {
	switch {
	case size <= maxSmall:
		return smallSegment
	case size < maxMedium:
		return mediumSegment
	}
	return RoundUp(size, smallSegment)
}

// GrownSegmentSize is SegmentSize for a heap whose segments must stay few, and that has reserved that many bytes so
// far. The segments grow with the heap, and so waste only a small share of it.
func GrownSegmentSize(size, reserved int64) int64 {
	const share = 64
	return max(SegmentSize(size), min(RoundUp(reserved/share, smallSegment), maxSplit))
}

// Round returns the least that a block of size bytes takes.
func Round(size int64) int64 { return RoundUp(size, Granule) }

// RoundUp returns the least multiple of unit that is no less than n.
func RoundUp(n, unit int64) int64 { return (n + unit - 1) / unit * unit }

// Segment is one allocation of the driver. Data is whatever the caller needs to know of it.
type Segment[T any] struct {
	Data  T
	size  int64
	small bool
	pool  *Pool[T]
	first *Block[T]
}

// Pool returns the pool that the segment's blocks go back to.
func (s *Segment[T]) Pool() *Pool[T] { return s.pool }

// Block is a part of a segment.
type Block[T any] struct {
	Segment      *Segment[T]
	Offset, Size int64
	// After is the number of the last operation on the pool's stream that an earlier user of the block has queued.
	// When blocks are merged, the result has the highest of their numbers.
	After uint64

	// free is set while the block is in a bin. left and right are its neighbours in the segment, and prevFree and
	// nextFree are its neighbours in the bin.
	free               bool
	left, right        *Block[T]
	prevFree, nextFree *Block[T]
}

func (b *Block[T]) whole() bool { return b.Size == b.Segment.size }

// Pool holds the free blocks of one stream. The zero Pool is empty.
type Pool[T any] struct {
	small, large *bins[T]
	segments     map[*Segment[T]]struct{}
	// parked is the block that Park has left out of the bins, or nil.
	parked *Block[T]
}

func (p *Pool[T]) bins(small bool) *bins[T] {
	which := &p.large
	if small {
		which = &p.small
	}
	if *which == nil {
		*which = new(bins[T])
	}
	return *which
}

// own makes p the pool that the blocks of s go back to.
func (p *Pool[T]) own(s *Segment[T]) {
	if p.segments == nil {
		p.segments = map[*Segment[T]]struct{}{}
	}
	if s.pool != nil {
		delete(s.pool.segments, s)
	}
	s.pool, p.segments[s] = p, struct{}{}
}

// Heap has the methods that change pools. It reuses Block values, so that it allocates nothing once it is warm. The
// zero Heap is ready.
type Heap[T any] struct {
	unused *Block[T]
}

func (h *Heap[T]) newBlock(s *Segment[T], offset, size int64) *Block[T] {
	b := h.unused
	if b == nil {
		b = new(Block[T])
	} else {
		h.unused = b.nextFree
	}
	b.Segment, b.Offset, b.Size = s, offset, size
	return b
}

// recycle keeps the value of a block that no longer exists, and is in no bin, for newBlock.
func (h *Heap[T]) recycle(b *Block[T]) {
	b.Segment, b.left, b.right, b.After = nil, nil, nil, 0
	b.nextFree, h.unused = h.unused, b
}

// Take returns a cached block of at least size bytes, or nil.
func (h *Heap[T]) Take(p *Pool[T], size int64) *Block[T] {
	size = Round(size)
	if b := p.parked; b != nil && b.Size == size && b.Segment.small == (size <= maxSmall) {
		p.parked = nil
		return b
	}
	h.unpark(p)
	free := p.bins(size <= maxSmall)
	b := free.find(size)
	if b == nil || !suits(b, size) {
		return nil
	}
	free.remove(b)
	return h.trim(b, size)
}

// suits reports whether the free block b should serve a request of size bytes. A block that is too large to be split
// serves only a request that nearly fills it.
func suits[T any](b *Block[T], size int64) bool { return b.Size <= maxSplit || b.Size-size <= size/8 }

// Grow adds a segment of segmentSize bytes to p and takes size bytes from it.
func (h *Heap[T]) Grow(p *Pool[T], data T, segmentSize, size int64) *Block[T] {
	s := &Segment[T]{Data: data, size: segmentSize, small: size <= maxSmall}
	s.first = h.newBlock(s, 0, segmentSize)
	p.own(s)
	return h.trim(s.first, Round(size))
}

// Steal takes size bytes from the pool from, whose work has all finished, and moves the segment that they are in to p.
// The segment's other blocks then come back to p too. Steal returns nil if no block suits.
func (h *Heap[T]) Steal(p, from *Pool[T], size int64) *Block[T] {
	b := h.Take(from, size)
	if b != nil {
		p.adopt(b.Segment)
	}
	return b
}

// adopt moves s to p from a pool whose work has all finished.
func (p *Pool[T]) adopt(s *Segment[T]) {
	for b := s.first; b != nil; b = b.right {
		b.After = 0
		if b.free {
			s.pool.bins(s.small).remove(b)
			p.bins(s.small).insert(b)
		}
	}
	p.own(s)
}

// trim cuts b down to size bytes and makes the rest a free block, unless the rest would be too small to be useful.
func (h *Heap[T]) trim(b *Block[T], size int64) *Block[T] {
	s, rest := b.Segment, b.Size-size
	if rest < Granule || s.size > maxSplit || (!s.small && rest <= maxSmall) {
		return b
	}
	tail := h.newBlock(s, b.Offset+size, rest)
	tail.After, tail.left, tail.right = b.After, b, b.right
	if b.right != nil {
		b.right.left = tail
	}
	b.Size, b.right = size, tail
	s.pool.bins(s.small).insert(tail)
	return b
}

// Put gives b back to its segment's pool, and merges it with its free neighbours. after is the number of the last
// operation on the pool's stream that used b.
func (h *Heap[T]) Put(b *Block[T], after uint64) {
	free := b.Segment.pool.bins(b.Segment.small)
	b.After = max(b.After, after)
	if right := b.right; right != nil && right.free {
		free.remove(right)
		h.absorbRight(b)
	}
	if left := b.left; left != nil && left.free {
		free.remove(left)
		h.absorbRight(left)
		b = left
	}
	free.insert(b)
}

// Park is Put for a block that is likely to be wanted again at once, as in a loop that allocates and frees one size.
// It puts off merging the block until the pool's next use, which saves such a loop a merge and a split in each round.
func (h *Heap[T]) Park(b *Block[T], after uint64) {
	p := b.Segment.pool
	h.unpark(p)
	b.After = max(b.After, after)
	p.parked = b
}

func (h *Heap[T]) unpark(p *Pool[T]) {
	if b := p.parked; b != nil {
		p.parked = nil
		h.Put(b, 0)
	}
}

func (h *Heap[T]) absorbRight(b *Block[T]) {
	right := b.right
	b.Size, b.After, b.right = b.Size+right.Size, max(b.After, right.After), right.right
	if b.right != nil {
		b.right.left = b
	}
	h.recycle(right)
}

// Merge moves every segment of from, whose work has all finished, to p.
func (h *Heap[T]) Merge(p, from *Pool[T]) {
	h.unpark(from)
	for s := range from.segments {
		p.adopt(s)
	}
}

// Evict takes the wholly free segments out of p whose last use is no later than the operation finished, and returns
// their data. latest is the last use of any wholly free segment, whether or not that segment was taken.
func (h *Heap[T]) Evict(p *Pool[T], finished uint64) (evicted []T, latest uint64) {
	h.unpark(p)
	for s := range p.segments {
		b := s.first
		if !b.free || !b.whole() {
			continue
		}
		latest = max(latest, b.After)
		if b.After <= finished {
			p.bins(s.small).remove(b)
			delete(p.segments, s)
			h.recycle(b)
			evicted = append(evicted, s.Data)
		}
	}
	return evicted, latest
}
