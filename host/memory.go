package host

import (
	"context"

	"github.com/backplane/backplane/host/internal/graph"
	"github.com/backplane/backplane/sdk"
)

// MemoryStats describes an allocator. Sizes are in bytes.
type MemoryStats struct {
	// Allocated is in buffers, and in closed ones that work on another stream still uses.
	Allocated int64
	// Reserved is taken from the backend: Allocated, the cache, and what growing and durable memory is rounded up by.
	Reserved int64
	// Peak is the most that was allocated at once.
	Peak int64
	// Limit bounds Reserved. Zero means no bound.
	Limit int64
	// BackendAllocations counts the requests that reached the backend.
	BackendAllocations int64
	// Forgotten counts the buffers that became unreachable without being closed.
	Forgotten int64
}

// Alloc returns size bytes of device memory with undefined contents. The caller
// closes it. It is safe on every stream, and cheapest on s, whose cache it comes
// from. When memory is short it blocks, for a few seconds at most, to release
// the cache.
func (s *Stream) Alloc(size int64) (*Buffer, error) {
	b := new(Buffer)
	if err := s.alloc(b, size, sdk.AllocOptions{}); err != nil {
		return nil, s.dev.fail("allocate", err)
	}
	return b, nil
}

func (s *Stream) alloc(b *Buffer, size int64, opts sdk.AllocOptions) (err error) {
	if s.closed.Load() {
		return errStreamClosed
	}
	b.dev, b.size = s.dev, size
	if !s.real && s.core.MayCapture() {
		if b.temporary, err = graph.Alloc(s.core, size); b.temporary != nil || err != nil {
			return err
		}
	}
	b.storage, err = s.dev.core.Memory.Alloc(s.core, size, opts)
	return err
}

// Alloc is [Stream.Alloc] from the cache of the default stream. The buffer is never one of a capture's temporaries.
func (d *Device) Alloc(size int64) (*Buffer, error) {
	return (&Stream{dev: d, core: d.core.Default, real: true}).Alloc(size)
}

// AllocPinned returns size bytes of host memory that [Stream.Copy] can reach
// without blocking. The caller closes it. It needs [sdk.CapPinnedMemory].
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

// MemoryStats describes the allocator of device memory.
func (d *Device) MemoryStats() MemoryStats { return MemoryStats(d.core.Memory.Stats()) }

// PinnedStats describes the allocator of pinned memory. It leaves out the
// bounded pool through which Go slices are staged.
func (d *Device) PinnedStats() MemoryStats { return MemoryStats(d.core.Pinned.Stats()) }

// SetMemoryLimit bounds the device memory that later allocations may reserve.
// Zero or less removes the bound. Durable memory counts with what its pieces really take. The bound also holds
// on a spare, and on the device that takes over after a loss.
func (d *Device) SetMemoryLimit(bytes int64) { d.core.Memory.SetLimit(max(bytes, 0)) }

// MemoryInfo returns the free and total bytes as the backend sees them, for which
// the cache is not free. It needs [sdk.CapMemoryInfo].
func (d *Device) MemoryInfo() (free, total int64, err error) {
	err = d.with("memory info", sdk.CapMemoryInfo, func() (err error) {
		free, total, err = d.core.Driver.MemoryInfo()
		return err
	})
	return free, total, err
}

// EmptyCache gives cached device and pinned memory back to the backend. It blocks
// for the work that still uses it, and is refused during a capture.
func (d *Device) EmptyCache(ctx context.Context) error {
	return d.with("empty cache", 0, func() error { return d.core.EmptyCache(ctx) })
}
