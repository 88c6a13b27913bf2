package host

import (
	"github.com/backplane/backplane/sdk"
)

// AllocGrowing returns size bytes of device memory that [Buffer.Resize] can grow in place, up to capacity. The caller
// closes the buffer. The capacity takes only addresses, and no memory. It needs [sdk.OpGrow].
//
// When the whole buffer is a kernel's argument, the argument spans the capacity. So a graph that was captured earlier
// can reach what the buffer has grown by since.
//
// The memory does not come from the cache. AllocGrowing blocks as Alloc does, and on a GPU both AllocGrowing and Resize
// may wait for all queued work.
func (d *Device) AllocGrowing(size, capacity int64) (*Buffer, error) {
	b := &Buffer{dev: d, size: size, growing: true}
	err := d.with("allocate growing", 0, func() (err error) {
		if err := d.offers(&sdk.OpGrow.Operation); err != nil {
			return err
		}
		if err := checkCapacity(size, capacity); err != nil {
			return err
		}
		b.storage, err = d.core.Memory.AllocGrowing(size, capacity)
		return err
	})
	if err != nil {
		return nil, err
	}
	return b, nil
}

func checkCapacity(size, capacity int64) error {
	if size < 0 || capacity < max(size, 1) {
		return sdk.Errorf(sdk.ErrInvalidArgument, "a buffer cannot have %d bytes and a capacity of %d", size, capacity)
	}
	return nil
}

// growInto is Resize for a buffer that grows in place. It makes the empty buffer into a reference to b's memory at the
// new size. The caller has entered b.
func (b *Buffer) growInto(into *Buffer, size int64) error {
	if capacity := b.storage.Segment.Size; size < 0 || size > capacity {
		return sdk.Errorf(sdk.ErrOutOfRange, "%d bytes do not fit the buffer's capacity of %d", size, capacity)
	}
	if err := b.storage.Grow(size); err != nil {
		return err
	}
	b.Span(0, size).share(into)
	into.growing = true
	return nil
}
