package order

import (
	"github.com/backplane/backplane/host/internal/alloc"
	"github.com/backplane/backplane/internal/base/ref"
	"github.com/backplane/backplane/sdk"
)

// GraphPool is the memory of temporaries. It takes backing storage from the heap, and cuts it into blocks. A graph
// keeps the backing that it uses, so it does not need the pool.
type GraphPool struct {
	heap *Heap
	// refs has the handle's reference, and that of a capture in progress.
	refs ref.Count
	// turns is nil for the pool that a capture has to itself. All graphs of any other have the same temporaries.
	turns *turns

	// The heap's mutex guards the fields below.
	blocks    alloc.Heap[*Storage]
	free      alloc.Pool[*Storage]
	backing   []*Storage
	capturing bool
}

// lease makes a storage a part of a pool's backing.
type lease struct {
	// backing has a reference. It is nil for any other storage.
	backing *Storage
	// capture is the one that the storage was made for.
	capture *capture
	size    int64
}

// NewGraphPool returns a pool for several graphs, which the caller closes.
func (d *Device) NewGraphPool() *GraphPool { return &GraphPool{heap: &d.Memory, turns: new(turns)} }

func (p *GraphPool) shared() bool { return p.turns != nil }

// Close gives up the handle's reference, and reports whether this was the first call.
func (p *GraphPool) Close() bool {
	first, last := p.refs.Close()
	if last {
		p.releaseBacking()
	}
	return first
}

func (p *GraphPool) releaseBacking() {
	p.heap.mu.Lock()
	backing := p.backing
	p.backing, p.free = nil, alloc.Pool[*Storage]{}
	p.heap.mu.Unlock()
	for _, st := range backing {
		st.Release()
	}
}

// beginCapture keeps the pool for one capture, until endCapture.
func (p *GraphPool) beginCapture() error {
	p.heap.mu.Lock()
	defer p.heap.mu.Unlock()
	switch {
	case p.capturing:
		return sdk.Errorf(sdk.ErrCapture, "another capture is using the pool")
	case !p.refs.TryRetain():
		return ErrClosed("graph pool")
	}
	p.capturing = true
	return nil
}

func (p *GraphPool) endCapture() {
	p.heap.mu.Lock()
	p.capturing = false
	p.heap.mu.Unlock()
	if p.refs.Release() {
		p.releaseBacking()
	}
}

// has reports whether take would find a block.
func (p *GraphPool) has(size int64) bool {
	p.heap.mu.Lock()
	defer p.heap.mu.Unlock()
	b := p.blocks.Take(&p.free, size)
	if b != nil {
		p.blocks.Put(b, 0)
	}
	return b != nil
}

// take returns a free block of size bytes, or nil.
func (p *GraphPool) take(size int64) *alloc.Block[*Storage] {
	p.heap.mu.Lock()
	defer p.heap.mu.Unlock()
	return p.blocks.Take(&p.free, size)
}

// put gives back a block that take or grow returned.
func (p *GraphPool) put(b *alloc.Block[*Storage]) {
	p.heap.mu.Lock()
	defer p.heap.mu.Unlock()
	p.blocks.Put(b, 0)
}

// backingSize returns how much backing the pool wants for a block of size bytes.
func (p *GraphPool) backingSize(size int64) int64 {
	if p.shared() {
		return alloc.SegmentSize(size) // Later graphs have other sizes, which larger pieces serve better.
	}
	return size
}

// grow takes over the caller's reference to backing, and returns a block of size bytes from it.
func (p *GraphPool) grow(backing *Storage, size int64) *alloc.Block[*Storage] {
	p.heap.mu.Lock()
	defer p.heap.mu.Unlock()
	p.backing = append(p.backing, backing)
	return p.blocks.Grow(&p.free, backing, p.backingSize(size), size)
}

// lease returns storage for a block of a pool, which the caller releases.
func (h *Heap) lease(c *capture, b *alloc.Block[*Storage]) *Storage {
	backing := b.Segment.Data
	backing.Retain()
	st := h.adopt(c.origin, backing.Segment, 0)
	st.Offset, st.inherited, st.lease = backing.Offset+b.Offset, backing.inherited, lease{backing, c, b.Size}
	return st
}
