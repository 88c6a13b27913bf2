package host

import (
	"context"
	"os"

	"github.com/backplane/backplane/host/internal/durable"
	"github.com/backplane/backplane/sdk"
)

// Durable is device memory that outlives its plugin process. This process holds a descriptor for the memory, and a
// restarted plugin maps the memory again.
//
// Backplane knows which queued work writes the memory, and so which bytes a loss has left half written. But a kernel
// with a stray pointer can change any memory that is not sealed, and leave no trace.
//
// Torn, ClearTorn, Export and Close wait for no queued work, but they block while the memory is being attached, grown or
// taken over.
type Durable struct {
	core durable.Memory
}

// AllocDurable returns size bytes of durable memory with undefined contents, which the caller closes. It needs
// [sdk.CapDurableMemory]. The memory does not come from the cache, so the call blocks while the backend allocates.
func (d *Device) AllocDurable(size int64) (*Durable, error) {
	return d.newDurable("allocate durable", func(m *durable.Memory) error {
		if size <= 0 {
			return sdk.Errorf(sdk.ErrInvalidArgument, "the size %d is not positive", size)
		}
		return m.Alloc(&d.core.Memory, size, 0)
	})
}

// AllocDurableGrowing is [Device.AllocDurable] for memory that [Buffer.Resize] can grow in place, up to capacity. It
// needs [sdk.ExtPlacement].
func (d *Device) AllocDurableGrowing(size, capacity int64) (*Durable, error) {
	return d.newDurable("allocate durable", func(m *durable.Memory) error {
		if err := checkCapacity(size, capacity); err != nil {
			return err
		}
		return m.Alloc(&d.core.Memory, size, capacity)
	})
}

// ImportDurable opens the sealed memory for which [Durable.Export] returned f, and attaches it to d at the address that
// it had in the exporting process. The caller closes the result, and f too. ImportDurable blocks while the memory is
// mapped.
//
// The same memory can be mapped only once in a process. Memory that lies on other hardware gives [sdk.ErrWrongDevice].
func (d *Device) ImportDurable(f *os.File) (*Durable, error) {
	return d.newDurable("import durable", func(m *durable.Memory) error {
		if f == nil {
			return errNil("file")
		}
		return m.Import(&d.core.Memory, f)
	})
}

// newDurable returns the memory that fill allocates or imports. op names the call in errors.
func (d *Device) newDurable(op string, fill func(*durable.Memory) error) (*Durable, error) {
	m := new(Durable)
	m.core.CountIn(&d.account.Durable)
	if err := d.with(op, sdk.CapDurableMemory, func() error { return fill(&m.core) }); err != nil {
		return nil, err
	}
	return m, nil
}

// Size returns the size in bytes. For memory that grows, that is the largest size so far.
func (m *Durable) Size() int64 { return m.core.Size() }

// KeepsAddress reports whether kernels see the memory at the same [Buffer.DeviceAddress] in every plugin process, and
// after an import. They do if the device has [sdk.ExtPlacement] and the machine has addresses of 47 bits.
func (m *Durable) KeepsAddress() bool { return m.core.Address != 0 }

// Attach returns a buffer for the memory on d, which the caller closes. d is either the device that the memory is
// attached to now, or the same hardware after that device was lost. Attach blocks while the memory is mapped. Bytes
// that a loss has left half written cannot be read: see [Durable.Torn].
//
// d may also be a spare. A spare can read the memory, and can capture work that writes it. Any real write gives
// [sdk.ErrReadOnly] until the spare has taken over.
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

// Seal makes the memory read-only for good. It needs [sdk.ExtPlacement], and blocks until the work on the memory has
// finished.
//
// From the moment of the call, a write that Backplane knows of gives [sdk.ErrReadOnly], through any buffer or graph. An
// upload that is under way either finishes or gives that error. A write that Backplane does not know of faults, and
// changes nothing, even if it goes through the mapping of a device that was lost.
//
// Other goroutines may go on reading the memory, and their calls wait while its protection changes. A read that Backplane
// does not know of, such as one through an address, must not run during the call: on an NVIDIA GPU it would fault.
//
// If Seal fails, it can be called again. Writes stay refused meanwhile, even across a loss. There is one exception:
// Seal refuses memory that is torn or that failed work should have written, and then allows writes again so that the
// program can repair the memory.
func (m *Durable) Seal(ctx context.Context) error { return m.core.Seal(ctx) }

// Export returns a descriptor of sealed memory, which the caller closes. Another process can inherit the descriptor or
// be sent it, and pass it to [Device.ImportDurable]. The memory stays on the device for as long as any copy of the
// descriptor is open.
func (m *Durable) Export() (*os.File, error) { return m.core.Export() }

// Torn reports whether a device was lost while it may have been writing the memory. A write is safe only once a wait or
// a query, on its stream or on an event there, has seen it finish. Reading the bytes of any other write gives
// [sdk.ErrWorkFailed] until they are overwritten. Torn itself stays true until [Durable.ClearTorn] or a seal.
func (m *Durable) Torn() bool { return m.core.Torn() }

// ClearTorn says that the caller has repaired the torn bytes, or can use them as they are. They can then be read again.
// It covers every loss so far, whether or not the memory has been attached since.
func (m *Durable) ClearTorn() { m.core.ClearTorn() }

// IgnoreDamage makes every byte count as whole from now on, whatever a loss or failed work has done or will do to it. It is
// for memory whose contents another library owns, since Backplane cannot see that library's repairs. The caller must then
// wait for all work on the memory, and pass any failure on by itself. IgnoreDamage cannot be undone, and does not block.
func (m *Durable) IgnoreDamage() { m.core.IgnoreDamage() }

// Close gives up the descriptor. The memory is freed once its buffers are closed too. Until then those buffers stay
// usable, but they cannot grow, and a spare's buffers stay read-only.
func (m *Durable) Close() error {
	if m == nil {
		return errNil("durable memory")
	}
	return m.core.Close()
}
