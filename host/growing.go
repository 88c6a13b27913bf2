package host

import (
	"github.com/backplane/backplane/sdk"
)

// AllocGrowing returns size bytes of device memory, which the caller closes, and which
// [Buffer.Resize] grows in place up to capacity. The capacity takes addresses, and no memory. As
// a kernel's argument the whole buffer spans its capacity, so a graph that was captured earlier
// reaches what it has grown by. It bypasses the cache, and needs [sdk.OpGrow]. It blocks as Alloc does,
// and on a GPU both it and Resize may wait for all queued work.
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

// growInto fills the empty buffer into with a reference to b's memory, which was entered, at a new size.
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
