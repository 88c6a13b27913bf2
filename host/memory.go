package host

import (
	"context"

	"github.com/backplane/backplane/host/internal/graph"
	"github.com/backplane/backplane/sdk"
)

// MemoryStats describes an allocator. Sizes are in bytes.
type MemoryStats struct {
	// Allocated is the memory of open buffers, and of closed buffers that work on another stream is still using.
	Allocated int64
	// Reserved is all the memory that has been taken from the backend. That is Allocated, the cache, and what growing
	// and durable memory has been rounded up by.
	Reserved int64
	// Peak is the most that Allocated has been.
	Peak int64
	// Limit bounds Reserved. Zero means no bound.
	Limit int64
	// BackendAllocations counts the allocations that the cache could not serve.
	BackendAllocations int64
	// Forgotten counts the buffers that became unreachable without being closed.
	Forgotten int64
}

// Alloc returns size bytes of device memory with undefined contents, which the caller closes. The memory comes from the
// cache of s, and is cheapest to use on s, but is safe to use on any stream. When memory is short, Alloc gives the
// cache back to the backend, and blocks for a few seconds at most.
func (s *Stream) Alloc(size int64) (*Buffer, error) {
	b := new(Buffer)
	if err := s.alloc(b, size, sdk.AllocOptions{}); err != nil {
		return nil, s.dev.fail("allocate", err)
	}
	return b, nil
}

// alloc gives the empty buffer b its memory. In a capture that began on s, that memory is a temporary.
func (s *Stream) alloc(b *Buffer, size int64, opts sdk.AllocOptions) (err error) {
	if s.closed.Load() {
		return errStreamClosed
	}
	b.dev, b.size = s.dev, size
	if !s.streamless && s.core.MayCapture() {
		if b.temporary, err = graph.Alloc(s.core, size); b.temporary != nil || err != nil {
			return err
		}
	}
	b.storage, err = s.dev.core.Memory.Alloc(s.core, size, opts)
	return err
}

// Alloc is [Stream.Alloc] on the default stream, except that the buffer is never a temporary of a capture.
func (d *Device) Alloc(size int64) (*Buffer, error) {
	return (&Stream{dev: d, core: d.core.Default, streamless: true}).Alloc(size)
}

// AllocPinned returns size bytes of pinned host memory, which the caller closes. [Stream.Copy] can copy from and to
// such memory without blocking. AllocPinned needs [sdk.CapPinnedMemory], and blocks as Alloc does.
func (d *Device) AllocPinned(size int64) (*Buffer, error) {
	const op = "allocate pinned"
	if err := d.need(sdk.CapPinnedMemory); err != nil {
		return nil, d.fail(op, err)
	}
	st, err := d.core.Pinned.Alloc(nil, size, sdk.AllocOptions{})
	if err != nil {
		return nil, d.fail(op, err)
	}
	return &Buffer{dev: d, storage: st, size: size, pinned: true}, nil
}

// MemoryStats returns the figures of the allocator of device memory. It does not block.
func (d *Device) MemoryStats() MemoryStats { return MemoryStats(d.core.Memory.Stats()) }

// PinnedStats returns the figures of the allocator of pinned memory. They leave out the bounded pool through which
// Backplane copies Go slices. It does not block.
func (d *Device) PinnedStats() MemoryStats { return MemoryStats(d.core.Pinned.Stats()) }

// SetMemoryLimit bounds the device memory that later allocations may reserve. Zero or less removes the bound. Durable
// memory counts with all that its pieces really take. The bound also holds on a spare, and on the device that takes
// over after a loss.
func (d *Device) SetMemoryLimit(bytes int64) { d.core.Memory.SetLimit(max(bytes, 0)) }

// MemoryInfo returns the device's free and total bytes, as the backend sees them. To the backend, Backplane's cache is
// not free. MemoryInfo needs [sdk.CapMemoryInfo], and does not wait for queued work.
func (d *Device) MemoryInfo() (free, total int64, err error) {
	err = d.with("memory info", sdk.CapMemoryInfo, func() (err error) {
		free, total, err = d.core.Driver.MemoryInfo()
		return err
	})
	return free, total, err
}

// EmptyCache gives all cached device memory and pinned memory back to the backend. It blocks for the work that still
// uses that memory, and is refused during a capture.
func (d *Device) EmptyCache(ctx context.Context) error {
	return d.with("empty cache", 0, func() error { return d.core.EmptyCache(ctx) })
}
