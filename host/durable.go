package host

import (
	"context"
	"os"

	"github.com/backplane/backplane/host/internal/durable"
	"github.com/backplane/backplane/sdk"
)

// Durable is device memory that outlives its plugin. This process holds a
// descriptor for it, and a restarted plugin maps it again.
//
// Backplane knows which queued work writes it, but a wild kernel can damage any
// memory that is not sealed, without a trace.
type Durable struct {
	core durable.Memory
}

// AllocDurable returns size bytes of durable memory with undefined contents,
// which the caller closes. It bypasses the cache, and needs [sdk.CapDurableMemory].
func (d *Device) AllocDurable(size int64) (*Durable, error) {
	m := new(Durable)
	err := d.with("allocate durable", sdk.CapDurableMemory, func() error {
		if size <= 0 {
			return sdk.Errorf(sdk.ErrInvalidArgument, "the size %d is not positive", size)
		}
		return m.core.Alloc(&d.core.Memory, size, 0)
	})
	if err != nil {
		return nil, err
	}
	return m, nil
}

// AllocDurableGrowing is [Device.AllocDurable] for memory that [Buffer.Resize] grows in place, up to
// capacity, as it does that of [Device.AllocGrowing]. It needs [sdk.ExtPlacement].
func (d *Device) AllocDurableGrowing(size, capacity int64) (*Durable, error) {
	m := new(Durable)
	err := d.with("allocate durable", sdk.CapDurableMemory, func() error {
		if err := checkCapacity(size, capacity); err != nil {
			return err
		}
		return m.core.Alloc(&d.core.Memory, size, capacity)
	})
	if err != nil {
		return nil, err
	}
	return m, nil
}

// ImportDurable returns the sealed memory that [Durable.Export] gave f for, at the same address, attached
// to d. The caller closes it, and f too. The memory of other hardware gives [sdk.ErrWrongDevice]. It blocks
// while the memory is mapped, which it can be only once in a process.
func (d *Device) ImportDurable(f *os.File) (*Durable, error) {
	m := new(Durable)
	err := d.with("import durable", sdk.CapDurableMemory, func() error {
		if f == nil {
			return errNil("file")
		}
		return m.core.Import(&d.core.Memory, f)
	})
	if err != nil {
		return nil, err
	}
	return m, nil
}

// Size returns the size in bytes. For memory that grows, that is the largest so far.
func (m *Durable) Size() int64 { return m.core.Size() }

// KeepsAddress reports whether kernels see the memory at the same [Buffer.DeviceAddress] in every
// plugin process and after an import. That takes [sdk.ExtPlacement], and 47 bits of addresses.
func (m *Durable) KeepsAddress() bool { return m.core.Address != 0 }

// Attach returns a reference to the memory on d, which the caller closes. d is
// the device that it is attached to, or the same hardware after that was lost.
// It blocks while the memory is mapped. Bytes that a loss has left half written cannot be read: see [Durable.Torn].
//
// d may also be a spare. That can read the memory and capture writes to it, and writes
// give [sdk.ErrReadOnly] until it has taken over.
func (m *Durable) Attach(d *Device) (*Buffer, error) {
	if d == nil || d.core == nil {
		return nil, errNil("device")
	}
	st, size, err := m.core.Attach(&d.core.Durable)
	if err != nil {
		return nil, d.fail("attach durable", err)
	}
	return &Buffer{dev: d, storage: st, size: size, growing: m.core.Growing}, nil
}

// Seal makes the memory read-only for good. A write that Backplane knows of gives [sdk.ErrReadOnly] from
// the moment of the call, through any buffer or graph. Any other faults, and changes nothing, also through
// the mapping of a device that was lost. An upload that is under way either finishes or gives that error.
// It needs [sdk.ExtPlacement].
//
// Seal blocks until the work on the memory has finished. If it fails it can be called again, and writes stay
// refused meanwhile, also across a loss. The exception is memory that is torn, or that failed work should have
// written. Seal refuses such memory, and allows writes again so that it can be repaired.
func (m *Durable) Seal(ctx context.Context) error { return m.core.Seal(ctx) }

// Export returns a descriptor of sealed memory, which the caller closes. Another process can inherit it or
// be sent it, for [Device.ImportDurable]. The memory stays on the device for as long as any copy of the
// descriptor is open. It does not block.
func (m *Durable) Export() (*os.File, error) { return m.core.Export() }

// Torn reports whether a device was lost while a write to the memory had not been seen to finish, by a wait or a
// query on its stream or on an event there. Reading the bytes of such a write gives [sdk.ErrWorkFailed] until
// they are overwritten. The mark stays until [Durable.ClearTorn] or a seal. It does not block.
func (m *Durable) Torn() bool { return m.core.Torn() }

// ClearTorn says that the caller has repaired the contents, or can use them as they are. They can then be read
// again. It covers every loss so far, whether or not the memory has been attached since. It does not block.
func (m *Durable) ClearTorn() { m.core.ClearTorn() }

// Close gives up the descriptor. The memory is freed once its buffers are closed too. Until then they
// cannot grow, and those of a spare stay read-only.
func (m *Durable) Close() error {
	if m == nil {
		return errNil("durable memory")
	}
	return m.core.Close()
}
