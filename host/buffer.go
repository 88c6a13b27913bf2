package host

import (
	"context"

	"github.com/backplane/backplane/host/internal/damage"
	"github.com/backplane/backplane/host/internal/graph"
	"github.com/backplane/backplane/host/internal/memory"
	"github.com/backplane/backplane/host/internal/order"
	"github.com/backplane/backplane/internal/base/ref"
)

// Buffer is a reference to device memory or to pinned host memory. Several buffers and tensors may refer to the same
// memory, which is freed after the last of them is closed.
type Buffer struct {
	// refs counts the handle's own reference, and one more for each call that is using the buffer. If Close races with
	// such a call, the memory is released only when that call has returned.
	refs ref.Count
	// The flags share a word with refs, since the size of a Buffer shows in the time of an allocation.
	readOnly, pinned bool
	// growing is set on a buffer that Resize grows in place. It is not set on a slice of such a buffer.
	growing bool
	dev     *Device
	// Exactly one of storage and temporary is set. A buffer that was allocated in a capture may turn out to be a
	// temporary, so its storage can still change. It asks temporary where its storage is.
	storage   *memory.Storage
	temporary *graph.Temporary
	// The buffer has size bytes, which start offset bytes into the storage.
	offset, size int64
}

// Device returns the buffer's device.
func (b *Buffer) Device() *Device { return b.dev }

// Size returns the size in bytes.
func (b *Buffer) Size() int64 { return b.size }

// ReadOnly reports whether writes to the buffer are refused. They are for a read-only import, and for sealed durable
// memory.
func (b *Buffer) ReadOnly() bool {
	if b.readOnly || !b.refs.TryRetain() {
		return b.readOnly
	}
	defer b.exit()
	return b.isReadOnly()
}

// isReadOnly is ReadOnly for a caller that is keeping the buffer open.
func (b *Buffer) isReadOnly() bool { return b.readOnly || (b.storage != nil && b.storage.IsSealed()) }

// memory returns the storage of a buffer that the caller has entered.
func (b *Buffer) memory() *memory.Storage {
	if b.temporary != nil {
		return b.temporary.Storage()
	}
	return b.storage
}

// Close gives up this reference to the memory, and waits for no work. No later user of the memory can overtake the work
// that is queued on it, so a buffer may be closed as soon as its last launch is queued. If the memory was imported and
// no work is using it, Close calls its owner's deleter.
func (b *Buffer) Close() error {
	if b == nil || b.dev == nil {
		return errNil("buffer")
	}
	first, last := b.refs.Close()
	if !first {
		return b.dev.fail("close buffer", errBufferClosed)
	}
	if last {
		b.drop()
	}
	return nil
}

// drop gives up the buffer's reference to its memory. It is for a buffer whose last reference has gone, or that was
// never handed to the program.
func (b *Buffer) drop() {
	st, t := b.storage, b.temporary
	b.storage, b.temporary = nil, nil
	if t != nil {
		t.Release()
	} else {
		st.Release()
	}
}

var errBufferClosed = order.ErrClosed("buffer")

// exit undoes [Span.hold] or [Span.enter]. If the buffer was closed meanwhile, the last caller to exit releases the
// memory.
func (b *Buffer) exit() {
	if b.refs.Release() {
		b.drop()
	}
}

// with calls fn with the memory of b, and keeps b and its device open meanwhile. op names the call in errors. with is
// for a call that queues no work on a stream of the caller's.
func (b *Buffer) with(op string, fn func(memory.Span) error) error {
	return b.dev.with(op, 0, func() error {
		data, err := b.span().enter(b.dev, graph.Use{})
		if err != nil {
			return err
		}
		defer b.exit()
		return fn(data)
	})
}

// Slice returns a new reference to size bytes at offset in b, which the caller closes. The two buffers share memory,
// and can be closed in either order. Slice does not block.
func (b *Buffer) Slice(offset, size int64) (*Buffer, error) {
	part := b.Span(offset, size)
	if err := part.hold(b.dev, false); err != nil {
		return nil, b.dev.fail("slice", err)
	}
	defer part.exit()
	view := new(Buffer)
	part.share(view)
	return view, nil
}

// Producer returns a new reference to the stream that wrote b last, or else to the stream that allocated b. The caller
// closes the result. If that stream has been closed, the result is another stream that waits for it: the default
// stream, or a new stream if the default stream is capturing.
func (b *Buffer) Producer() (s *Stream, err error) {
	err = b.with("producer", func(data memory.Span) error {
		producer, err := b.dev.core.ProducerOf(b.dev.lifetime, &data.Storage.Resource)
		if err == nil {
			s = &Stream{dev: b.dev, core: producer}
		}
		return err
	})
	return s, err
}

// onProducer is [order.Device.OnProducer] for the memory of b, which the caller has entered.
func (b *Buffer) onProducer(ctx context.Context, work func(*Stream) error) error {
	return b.dev.core.OnProducer(ctx, b.span().inStorage().Access(damage.Reads), func(s *order.Stream) error {
		return work(&Stream{dev: b.dev, core: s, streamless: true})
	})
}

// adopt makes the empty buffer b a reference to span, on d. It takes over the caller's reference to the storage.
func (b *Buffer) adopt(d *Device, span memory.Span) {
	b.dev, b.storage, b.offset, b.size = d, span.Storage, span.Offset, span.Size
}

// settled reports whether b has its final storage. The caller holds b.
func (b *Buffer) settled() bool { return b.temporary == nil || b.temporary.Settled() }
