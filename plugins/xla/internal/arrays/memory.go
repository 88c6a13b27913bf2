package arrays

import (
	"context"

	"github.com/backplane/backplane/plugins/xla/internal/stablehlo"
	"github.com/backplane/backplane/sdk"
)

// Transfers and copies move arrays of bytes, because the device may store a typed array in tiles, in another order.

func (d *device) Alloc(size int64, _ sdk.AllocOptions) (sdk.Memory, error) {
	// The size is checked here, because XLA may abort the process or retry for seconds when it cannot allocate.
	if d.total > 0 && size > d.total-d.allocated.Load() {
		return 0, sdk.Errorf(sdk.ErrOutOfMemory, "%d bytes, with %d of %d in use", size, d.allocated.Load(), d.total)
	}
	d.allocated.Add(size)
	return d.arrays.Add(&array{size: size}), nil
}

func (d *device) Free(m sdk.Memory) error {
	a, err := d.find(sdk.Region{Memory: m})
	if err != nil {
		return err
	}
	d.arrays.Remove(m)
	d.allocated.Add(-a.size)
	a.mu.Lock()
	defer a.mu.Unlock()
	d.replaceLocked(a, nil)
	return nil
}

func (d *device) Write(ctx context.Context, s sdk.Stream, dst sdk.Region, src []byte) error {
	a, err := d.find(dst)
	if err != nil {
		return err
	}
	return d.Run(ctx, s, func() error {
		t := stablehlo.Bytes(dst.Size)
		part, err := d.pjrt.Upload(src, t.PJRT, t.Dims)
		if err != nil {
			return err
		}
		return d.store(a, dst.Offset, newBuffer(part, t))
	})
}

func (d *device) Read(ctx context.Context, s sdk.Stream, dst []byte, src sdk.Region) error {
	a, err := d.find(src)
	if err != nil {
		return err
	}
	return d.Run(ctx, s, func() error {
		b, err := d.bytesOf(a, src)
		if err != nil {
			return err
		}
		defer d.drop(b)
		return d.pjrt.Download(dst, b.handle)
	})
}

// bytesOf returns the region r of a as an array of bytes, which the caller drops. Unlike view, it leaves a's type as it is.
func (d *device) bytesOf(a *array, r sdk.Region) (*buffer, error) {
	t := stablehlo.Bytes(r.Size)
	b, err := d.read(a, t)
	if err != nil || b.shape.Equal(t) {
		return b, err
	}
	d.drop(b)
	return d.extract(a, r.Offset, t)
}

// produce queues a task on s, which calls part and writes the buffer that it returns to dst. No other write
// changes the array meanwhile.
func (d *device) produce(ticket sdk.Ticket, s sdk.Stream, dst sdk.Region, part func() (*buffer, error)) error {
	a, err := d.find(dst)
	if err != nil {
		return err
	}
	return d.EnqueueFor(ticket, s, func() error {
		a.writing.Lock()
		defer a.writing.Unlock()
		b, err := part()
		if err != nil {
			return err
		}
		return d.storeLocked(a, dst.Offset, b)
	})
}

func (d *device) Copy(s sdk.Stream, dst, src sdk.Region) error {
	source, err := d.find(src)
	if err != nil {
		return err
	}
	return d.produce(0, s, dst, func() (*buffer, error) { return d.extract(source, src.Offset, stablehlo.Bytes(src.Size)) })
}

func (d *device) Fill(s sdk.Stream, dst sdk.Region, pattern uint32, width int) error {
	return d.produce(0, s, dst, func() (*buffer, error) {
		unit, err := d.scalar(uint64(pattern), stablehlo.Bytes(int64(width)))
		if err != nil {
			return nil, err
		}
		defer d.drop(unit)
		return d.run(repeatProgram(dst.Size, int64(width)), stablehlo.Bytes(dst.Size), unit.handle)
	})
}
