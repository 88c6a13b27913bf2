package host

import (
	"context"

	"github.com/backplane/backplane/host/internal/damage"
	"github.com/backplane/backplane/host/internal/graph"
	"github.com/backplane/backplane/host/internal/memory"
	"github.com/backplane/backplane/internal/sys/ffi"
	"github.com/backplane/backplane/sdk"
)

// Bytes returns the memory of a pinned buffer. It is valid until b is closed,
// even if the device is lost. The caller orders its own access with queued copies.
// If failed work should have written any of the bytes, Bytes gives that failure. So call it after the wait.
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

// Address returns where the memory lies in this process, for use with other
// libraries. Kernels need [Buffer.DeviceAddress] instead. It is
// valid until b is closed. Call [Stream.MarkUsed] before queuing such work. It
// needs [sdk.CapDLPack] and [sdk.CapStableAddresses], and blocks while a plugin
// process's memory is mapped here.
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

// DeviceAddress returns where the device's kernels see the memory, for a table of pointers or a
// descriptor. For a plugin process that is not [Buffer.Address], which is a mapping in this one. It
// is valid until b is closed. Call [Stream.MarkUsed] before queuing work that follows such a
// pointer. It blocks, but not for queued work, and needs [sdk.OpAddress].
func (b *Buffer) DeviceAddress(ctx context.Context) (address uint64, err error) {
	err = b.with("device address", func(data memory.Span) (err error) {
		whole := b.span()
		if b.growing {
			whole = (&Buffer{dev: b.dev, storage: b.storage, size: 1}).span() // An empty one has an address too.
		}
		if address, err = ask(ctx, b.dev, sdk.OpAddress, struct{}{}, whole); err == nil {
			data.Storage.ExposeToKernels()
		}
		return err
	})
	return address, err
}

// MarkUsed says that work which Backplane cannot see reads or writes m on s:
// another library's, or a kernel's through a pointer in its data. Call it before
// queuing that work. Once m is closed, its memory waits for all the work that s
// has by then. If a kernel on s fails, or is cut off by a loss, m counts as written by it.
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
