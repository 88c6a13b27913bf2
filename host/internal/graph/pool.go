package graph

import (
	"github.com/backplane/backplane/host/internal/alloc"
	"github.com/backplane/backplane/host/internal/memory"
	"github.com/backplane/backplane/host/internal/order"
	"github.com/backplane/backplane/internal/base/lock"
	"github.com/backplane/backplane/internal/base/ref"
	"github.com/backplane/backplane/sdk"
)

// Pool is the memory of temporaries. It takes storages from the heap, which are called its slabs, and cuts them into
// blocks. A graph keeps the slabs that it uses, so a graph stays valid after its pool is closed.
type Pool struct {
	// refs has the reference of the program's handle, and one for a capture in progress.
	refs ref.Count
	// turns is what all graphs of a shared pool order their replays by. It is nil for the pool that a capture has to itself.
	turns *turns

	// mu guards the fields below.
	mu     lock.Mutex[lock.Leaf]
	blocks alloc.Heap[*memory.Storage]
	free   alloc.Pool[*memory.Storage]
	slabs  []*memory.Storage
	// capturing is set while a capture is using the pool.
	capturing bool
}

// block is a part of a slab.
type block = alloc.Block[*memory.Storage]

// NewPool returns an empty pool for several graphs to share. The caller closes it.
func NewPool() *Pool { return &Pool{turns: new(turns)} }

func (p *Pool) isShared() bool { return p.turns != nil }

// Close gives up the reference of the program's handle, and reports whether this was the first call.
func (p *Pool) Close() bool {
	first, last := p.refs.Close()
	if last {
		p.releaseSlabs()
	}
	return first
}

func (p *Pool) releaseSlabs() {
	p.mu.Lock()
	slabs := p.slabs
	p.slabs, p.free = nil, alloc.Pool[*memory.Storage]{}
	p.mu.Unlock()
	for _, slab := range slabs {
		slab.Release()
	}
}

// beginCapture keeps the pool for one capture, until endCapture.
func (p *Pool) beginCapture() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	switch {
	case p.capturing:
		return sdk.Errorf(sdk.ErrCapture, "another capture is using the pool")
	case !p.refs.TryRetain():
		return order.ErrClosed("graph pool")
	}
	p.capturing = true
	return nil
}

func (p *Pool) endCapture() {
	p.mu.Lock()
	p.capturing = false
	p.mu.Unlock()
	if p.refs.Release() {
		p.releaseSlabs()
	}
}

// has reports whether take would find a block of size bytes.
func (p *Pool) has(size int64) bool {
	b := p.take(size)
	if b != nil {
		p.put(b)
	}
	return b != nil
}

// take returns a free block of size bytes, or nil.
func (p *Pool) take(size int64) *block {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.blocks.Take(&p.free, size)
}

// put gives back a block that take or grow returned.
func (p *Pool) put(b *block) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.blocks.Put(b, 0)
}

// slabSize returns how large a slab the pool wants for a block of size bytes.
func (p *Pool) slabSize(size int64) int64 {
	if p.isShared() {
		return alloc.SegmentSize(size) // Later graphs will ask for other sizes, which a larger slab serves better.
	}
	return size
}

// grow adds slab to the pool, and returns a block of size bytes from it. The pool takes over the caller's reference.
func (p *Pool) grow(slab *memory.Storage, size int64) *block {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.slabs = append(p.slabs, slab)
	return p.blocks.Grow(&p.free, slab, p.slabSize(size), size)
}

// lease is the origin of a storage that is a block of a pool. It holds a reference to the block's slab.
type lease struct {
	slab *memory.Storage
	// recording is that of the capture which the storage was made for.
	recording *recording
}

// lease returns a storage for b, which the caller releases.
func (r *recording) lease(b *block) *memory.Storage {
	slab := b.Segment.Data
	slab.Retain()
	return slab.Part(r.capture.Root, b.Offset, b.Size, &lease{slab, r})
}

// Effort implements [memory.Origin].
func (*lease) Effort() memory.Effort { return memory.Quick }

// GiveBack implements [memory.Origin]. The block itself goes back to its pool when the temporary leaves it.
func (l *lease) GiveBack(order.Position) { l.slab.Release() }
