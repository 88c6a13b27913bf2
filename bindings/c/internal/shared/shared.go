// Package shared keeps memory that both this process and an isolated device can address, for another library's allocator.
//
// A kernel in a plugin process cannot reach memory that PyTorch has allocated, so such a tensor is copied for each
// launch. But PyTorch can take its segments from a [Pool]. Each segment is durable memory of the isolated device, mapped
// in this process too. The mapping outlives the plugin, and the pool attaches the segment to each successor.
//
// The other library owns the contents, and writes them without the host's knowledge. So the host keeps no record of
// a segment's damaged bytes. The caller must instead wait for each kernel, and report its failure at once.
package shared

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"

	"github.com/backplane/backplane/dlpack"
	"github.com/backplane/backplane/host"
	"github.com/backplane/backplane/sdk"
)

// Pool is the segments that have been allocated and not freed. The zero Pool is empty, and is safe for concurrent use.
type Pool struct {
	// mu guards segments, which is sorted by address, and the buffer of each segment.
	mu       sync.Mutex
	segments []*segment
}

type segment struct {
	memory *host.Durable
	// mapping is the export that keeps the memory mapped at start, in this process.
	mapping *dlpack.Managed
	start   uintptr
	// buffer is the memory on the device that it was last attached to.
	buffer *host.Buffer
}

func bytesOf(b *host.Buffer, offset, size int64) (*host.Tensor, error) {
	return b.View(offset, dlpack.Layout{DType: dlpack.Uint8, Shape: []int64{size}})
}

// Alloc returns the address in this process of size new bytes of d. The caller passes it to [Pool.Free]. Alloc blocks.
func (p *Pool) Alloc(ctx context.Context, d *host.Device, size int64) (uintptr, error) {
	memory, err := d.AllocDurable(size)
	if err != nil {
		return 0, err
	}
	memory.IgnoreDamage()
	s := &segment{memory: memory}
	if err := s.mapHere(ctx, d); err != nil {
		return 0, errors.Join(err, s.close())
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	i, _ := p.searchLocked(s.start)
	p.segments = slices.Insert(p.segments, i, s)
	return s.start, nil
}

func (s *segment) mapHere(ctx context.Context, d *host.Device) (err error) {
	if s.buffer, err = s.memory.Attach(d); err != nil {
		return err
	}
	whole, err := bytesOf(s.buffer, 0, s.memory.Size())
	if err != nil {
		return err
	}
	defer whole.Close()
	if s.mapping, err = whole.DLPack(ctx, dlpack.Request{}); err != nil {
		return err
	}
	view, err := s.mapping.View()
	s.start = view.Data
	return err
}

func (s *segment) close() error {
	if s.mapping != nil {
		s.mapping.Release()
	}
	if s.buffer != nil {
		_ = s.buffer.Close() // It fails only if its runtime was closed, which has released it.
	}
	return s.memory.Close()
}

func (p *Pool) searchLocked(address uintptr) (int, bool) {
	return slices.BinarySearchFunc(p.segments, address, func(s *segment, a uintptr) int { return cmp.Compare(s.start, a) })
}

// Free gives back what [Pool.Alloc] returned. The other library's work on the memory must have finished.
func (p *Pool) Free(address uintptr) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	i, found := p.searchLocked(address)
	if !found {
		return sdk.Errorf(sdk.ErrInvalidArgument, "no shared memory starts at %#x", address)
	}
	s := p.segments[i]
	p.segments = slices.Delete(p.segments, i, i+1)
	return s.close()
}

// View returns a tensor of bytes on d for the size bytes at address, which the caller closes. It returns nil if they
// do not lie in one segment that d, or a predecessor of d, has allocated.
//
// View blocks the first time that it meets a segment after a loss, until the old plugin can write no more. It does so
// even if d is the device that was lost, and then returns that loss.
func (p *Pool) View(ctx context.Context, d *host.Device, address uintptr, size int64) (*host.Tensor, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	s := p.containingLocked(address, size)
	if s == nil || s.buffer.Device().Runtime() != d.Runtime() || d.IsSpare() {
		return nil, nil
	}
	live, loss := d, d.Err()
	if errors.Is(loss, sdk.ErrDeviceLost) {
		successor, err := d.Runtime().Device(ctx, d.Info().Name)
		if err != nil {
			return nil, errors.Join(loss, err)
		}
		live = successor
	}
	if last := s.buffer.Device(); last != live {
		if last.Info().Name != live.Info().Name {
			return nil, nil
		}
		if err := s.moveTo(live); err != nil {
			return nil, err
		}
	}
	if loss != nil {
		return nil, loss
	}
	return bytesOf(s.buffer, int64(address-s.start), size)
}

// containingLocked returns the segment that has all the size bytes at address, or nil.
func (p *Pool) containingLocked(address uintptr, size int64) *segment {
	i, found := p.searchLocked(address)
	if !found {
		i--
	}
	if i < 0 || size > p.segments[i].buffer.Size()-int64(address-p.segments[i].start) {
		return nil
	}
	return p.segments[i]
}

func (s *segment) moveTo(successor *host.Device) error {
	attached, err := s.memory.Attach(successor)
	if err != nil {
		return err
	}
	_ = s.buffer.Close() // Its device is gone.
	s.buffer = attached
	return nil
}
