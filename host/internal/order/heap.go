package order

import (
	"errors"
	"sync/atomic"

	"github.com/backplane/backplane/host/internal/alloc"
	"github.com/backplane/backplane/internal/base/lock"
	"github.com/backplane/backplane/internal/driver"
	"github.com/backplane/backplane/internal/sys/shm"
	"github.com/backplane/backplane/sdk"
)

const (
	// maxAllocation leaves room to round a size up.
	maxAllocation = 1 << 60
	// stagingLimit bounds the pinned memory through which Go slices are copied.
	stagingLimit = 64 << 20
)

type heapKind int

const (
	deviceMemory heapKind = iota
	pinnedMemory
	// stagingMemory is pinned too. Its users have another way, so it never waits.
	stagingMemory
)

// Stats are those of host.MemoryStats.
type Stats struct {
	Allocated, Reserved, Peak, Limit, BackendAllocations, Forgotten int64
}

// Heap is the caching allocator for one kind of a device's memory. It gets segments from the
// backend, and hands out blocks of them as storage.
type Heap struct {
	dev  *Device
	kind heapKind
	// mask rounds the sizes of blocks up, so that each starts where the device takes an argument.
	mask int64
	// limit bounds the reserved bytes, unless it is zero. That of device memory is shared by every life of the device.
	limit *atomic.Int64

	// mu guards the fields below, and the caches of the device's streams.
	mu     lock.Mutex[lock.Heap]
	blocks alloc.Heap[*Segment]
	// idle has the free blocks that no stream is using: all cached pinned memory, and the
	// device memory of streams that are gone.
	idle  alloc.Pool[*Segment]
	stats Stats
	// spare has unused storage records. It is off once the device is destroyed.
	spare    []*Storage
	noSpares bool
	// trimAt is how much must be reserved before the cache is trimmed again.
	trimAt int64
}

func (h *Heap) init(d *Device, kind heapKind) {
	h.dev, h.kind, h.mask = d, kind, driver.ArgumentMask(d.Info)
	h.limit = new(atomic.Int64)
	if kind == stagingMemory {
		h.limit.Store(stagingLimit)
	} else if kind == deviceMemory && d.Limit != nil {
		h.limit = d.Limit
	}
}

// Stats returns the figures of the moment.
func (h *Heap) Stats() Stats {
	h.mu.Lock()
	defer h.mu.Unlock()
	stats := h.stats
	stats.Limit = h.limit.Load()
	return stats
}

// SetLimit bounds what later allocations may reserve. Zero means no bound.
func (h *Heap) SetLimit(bytes int64) { h.limit.Store(bytes) }

// Alloc returns size bytes for first use on s, which is nil for pinned memory. The caller
// releases them. When memory is short it blocks, for a few seconds at most.
func (h *Heap) Alloc(s *Stream, size int64, opts sdk.AllocOptions) (*Storage, error) {
	if st := h.fromCache(s, size); st != nil {
		return st, nil
	}
	if s != nil {
		// The stream's cache must not be handed on while this adds to it.
		if !s.TryRetain() {
			return nil, ErrClosed("stream")
		}
		defer s.Release()
	}
	if err := h.dev.Enter(); err != nil {
		return nil, err
	}
	defer h.dev.Exit()
	if size < 0 {
		return nil, sdk.Errorf(sdk.ErrInvalidArgument, "negative size %d", size)
	}
	if size > h.capacity() {
		return nil, h.errFull(size, nil)
	}
	h.dev.reclaimer.trySweep()
	return h.retryWhenScarce(size, func() (*Storage, error) {
		if st := h.fromCache(s, size); st != nil {
			return st, nil
		}
		return h.fromBackend(s, size, opts)
	})
}

func (h *Heap) capacity() int64 {
	if h.kind != deviceMemory {
		return shm.Limit()
	}
	if total := h.dev.Info.TotalMemory; total > 0 {
		return total
	}
	return maxAllocation
}

// splits reports whether a segment can be divided into blocks.
func (h *Heap) splits() bool { return h.kind != deviceMemory || h.dev.Has(sdk.CapStableAddresses) }

func (h *Heap) poolOf(s *Stream) *alloc.Pool[*Segment] {
	if s == nil {
		return &h.idle
	}
	return &s.cache
}

// fromCache returns storage that needs no call to the backend, or nil. It takes any arguments,
// and leaves the errors to Alloc.
func (h *Heap) fromCache(s *Stream, size int64) *Storage {
	h.mu.Lock()
	defer h.mu.Unlock()
	switch {
	case size < 0 || size > maxAllocation || h.dev.Instance.Err() != nil:
		return nil
	case s != nil && !s.refs.Open():
		return nil // Its cache may have been handed on, which takes this lock.
	case size == 0:
		return h.newStorageLocked(s, nil, 0, 0)
	case !h.splits():
		return nil
	}
	size = (size + h.mask) &^ h.mask
	b := h.blocks.Take(h.poolOf(s), size)
	if b == nil && s != nil {
		b = h.blocks.Steal(&s.cache, &h.idle, size)
	}
	if b == nil {
		return nil
	}
	return h.blockStorageLocked(s, b)
}

func (h *Heap) blockStorageLocked(s *Stream, b *alloc.Block[*Segment]) *Storage {
	st := h.newStorageLocked(s, b.Segment.Data, b.Offset, b.Size)
	st.block, st.inherited = b, position{s, b.After}
	return st
}

func (h *Heap) fromBackend(s *Stream, size int64, opts sdk.AllocOptions) (*Storage, error) {
	if !h.splits() {
		return h.uncached(s, size, opts)
	}
	h.trim()
	size = (size + h.mask) &^ h.mask
	opts = sdk.AllocOptions{Shareable: h.dev.Mapped}
	segmentSize := alloc.SegmentSize(size)
	if opts.Shareable && h.kind == deviceMemory && h.dev.Info.DLPack.Type.IsHost() {
		// The plugin keeps a descriptor for each segment, and may have only a thousand.
		segmentSize = alloc.GrownSegmentSize(size, h.Stats().Reserved)
	}
	seg, err := h.newSegment(segmentSize, opts)
	if errors.Is(err, sdk.ErrOutOfMemory) && h.kind != stagingMemory && alloc.Round(size) < segmentSize {
		seg, err = h.newSegment(alloc.Round(size), opts)
	}
	if err != nil {
		return nil, err
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.blockStorageLocked(s, h.blocks.Grow(h.poolOf(s), seg, seg.Size, size)), nil
}

// uncached returns storage that has a new segment to itself, which is freed with it.
func (h *Heap) uncached(s *Stream, size int64, opts sdk.AllocOptions) (*Storage, error) {
	seg, err := h.newSegment(size, opts)
	if err != nil {
		return nil, err
	}
	return h.adopt(s, seg, size), nil
}

// adopt returns storage for all of seg, of which counted bytes are in the statistics.
func (h *Heap) adopt(s *Stream, seg *Segment, counted int64) *Storage {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.newStorageLocked(s, seg, 0, counted)
}

// inherit keeps the cache of a stream that is gone, for others.
func (h *Heap) inherit(s *Stream) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.blocks.Merge(&h.idle, &s.cache)
	s.cache = alloc.Pool[*Segment]{} // Buffers may point at the stream for long.
}
