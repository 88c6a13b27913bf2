package host

import (
	"context"

	"github.com/backplane/backplane/host/internal/damage"
	"github.com/backplane/backplane/host/internal/graph"
	"github.com/backplane/backplane/host/internal/memory"
	"github.com/backplane/backplane/internal/sys/ffi"
	"github.com/backplane/backplane/sdk"
)

// Bytes returns the memory of a pinned buffer. The slice is valid until b is closed, even if the device is lost.
//
// Bytes does not wait for queued copies, so the caller waits for their stream before it touches the slice. If failed
// work should have written any of the bytes, Bytes returns that failure. To be sure of hearing of it, call Bytes after
// the wait.
func (b *Buffer) Bytes() (bytes []byte, err error) {
	err = b.with("bytes", func(data memory.Span) error {
		if !b.pinned {
			return sdk.Errorf(sdk.ErrInvalidArgument, "only a pinned buffer has bytes on the host")
		}
		if err := data.Verify(b.dev.lifetime); err != nil {
			return err
		}
		data.Storage.Expose()
		bytes = data.Bytes()
		if len(bytes) > 0 {
			data.Storage.Publish(ffi.Address(bytes) - uintptr(b.offset))
		}
		return nil
	})
	return bytes, err
}

// Address returns where the memory lies in this process, for use with another library. A kernel needs
// [Buffer.DeviceAddress] instead. The address is valid until b is closed. Call [Stream.MarkUsed] before the other
// library queues work on it.
//
// Address needs [sdk.CapDLPack] and [sdk.CapStableAddresses]. For a device in a plugin process, it blocks while the
// memory is mapped in this process.
func (b *Buffer) Address(ctx context.Context) (address uintptr, err error) {
	err = b.with("address", func(data memory.Span) (err error) {
		if err = b.dev.need(sdk.CapDLPack | sdk.CapStableAddresses); err != nil || b.size == 0 {
			return err
		}
		if kind := b.dev.info.DLPack.Type; kind.HasHandles() && !b.pinned {
			return sdk.Errorf(sdk.ErrUnsupported, "memory of %v has a handle and no address; export a tensor of it", kind)
		}
		if err = data.Check(); err == nil && (b.pinned || b.dev.info.DLPack.Type.IsHost()) {
			err = data.Verify(ctx) // The program can read it with no further call.
		}
		if err != nil {
			return err
		}
		if address, err = b.dev.port.Locate(ctx, data.Storage); err == nil {
			data.Storage.Publish(address)
			address += uintptr(b.offset)
			data.Storage.Expose()
		}
		return err
	})
	return address, err
}

// DeviceAddress returns where the device's kernels see the memory, for use in a table of pointers or in a descriptor.
// For a device in a plugin process, that differs from [Buffer.Address], which is a mapping in this process. The address
// is valid until b is closed. Call [Stream.MarkUsed] before queuing work that follows such a pointer.
//
// DeviceAddress needs [sdk.OpAddress]. It blocks, but does not wait for queued work.
func (b *Buffer) DeviceAddress(ctx context.Context) (address uint64, err error) {
	err = b.with("device address", func(data memory.Span) (err error) {
		whole := b.span()
		if b.growing {
			whole = (&Buffer{dev: b.dev, storage: b.storage, size: 1}).span() // An empty one has an address too.
		}
		if address, err = ask(ctx, b.dev, sdk.OpAddress, struct{}{}, whole); err != nil {
			return err
		}
		data.Storage.ExposeToKernels()
		// Other libraries in this process can use the address too, and hand it back as a tensor.
		if d := b.dev.core; d.Has(sdk.CapDLPack|sdk.CapStableAddresses) && !d.Info.DLPack.Type.HasHandles() && whole.size > 0 {
			data.Storage.Publish(uintptr(address) - uintptr(b.offset))
		}
		return nil
	})
	return address, err
}

// MarkUsed tells Backplane of work on s that reads or writes m, and that Backplane cannot see. That is another
// library's work, or a kernel that follows a pointer in its data. Call MarkUsed before queuing that work. It does not
// block.
//
// When m is closed, its memory is then reused only after all the work that s has been given by that time. And if a
// kernel on s fails, or a loss cuts one off, m counts as written by that kernel.
func (s *Stream) MarkUsed(m Memory) error {
	const op = "mark used"
	part := spanOf(m)
	part.strided = false
	data, err := part.enter(s.dev, graph.Use{})
	if err != nil {
		return s.dev.fail(op, err)
	}
	defer part.exit()
	if err := s.checkOpen(); err != nil {
		return s.dev.fail(op, err)
	}
	mode := damage.Reads
	if !part.buffer.isReadOnly() {
		mode |= damage.Writes
	}
	return s.dev.fail(op, s.core.MarkUsed(s.dev.lifetime, data.Access(mode)))
}
