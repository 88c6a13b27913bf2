package host

import (
	"context"

	"github.com/backplane/backplane/host/internal/damage"
	"github.com/backplane/backplane/host/internal/graph"
	"github.com/backplane/backplane/host/internal/memory"
	"github.com/backplane/backplane/host/internal/order"
	"github.com/backplane/backplane/internal/base/ref"
)

// Buffer is a reference to device memory or to pinned host memory.
type Buffer struct {
	// refs has the handle's own reference, and one for each call that is using it. So a Close that
	// races with those releases the storage only when the last has returned.
	refs ref.Count
	// The flags share a word with refs, since the size of a Buffer shows in the time of an allocation.
	readOnly, pinned bool
	// growing is set on a whole buffer from AllocGrowing, and not on its slices.
	growing bool
	dev     *Device
	// A buffer that was allocated in a capture has a temporary, which knows its storage. Any other has the storage itself.
	storage   *memory.Storage
	temporary *graph.Temporary
	// offset is into the storage.
	offset, size int64
}

// Device returns the buffer's device.
func (b *Buffer) Device() *Device { return b.dev }

// Size returns the size in bytes.
func (b *Buffer) Size() int64 { return b.size }

// ReadOnly reports whether writes to the buffer are refused.
func (b *Buffer) ReadOnly() bool {
	if b.readOnly || !b.refs.TryRetain() {
		return b.readOnly
	}
	defer b.exit()
	return b.isReadOnly()
}

// isReadOnly is ReadOnly for a buffer that is held. It also knows of a seal that came later.
func (b *Buffer) isReadOnly() bool { return b.readOnly || (b.storage != nil && b.storage.IsSealed()) }

// memory returns the storage of a buffer that was entered.
func (b *Buffer) memory() *memory.Storage {
	if b.temporary != nil {
		return b.temporary.Storage()
	}
	return b.storage
}

// Close gives up this reference. The memory is reused only after the work that
// is known to use it has finished.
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

// drop gives up the storage of a buffer that is closed, or was never handed out.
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

func (b *Buffer) exit() {
	if b.refs.Release() {
		b.drop()
	}
}

// with runs fn, the operation op, on the memory of b, while b and its device are kept. It is for a call that
// queues no work on a stream of the caller's.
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

// Slice returns a new reference to size bytes at offset in b, which the caller
// closes. The two share memory, and can be closed in either order.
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

// Producer returns a new reference to the stream that wrote b last, or else the
// one that allocated it. If that stream is gone, the result is the default
// stream, made to wait for it, or a new one if the default stream is capturing. The caller closes it.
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

// onProducer is [core.Span.OnProducer] for the memory of b, which was entered.
func (b *Buffer) onProducer(ctx context.Context, work func(*Stream) error) error {
	return b.dev.core.OnProducer(ctx, b.span().inStorage().Access(damage.Reads), func(s *order.Stream) error {
		return work(&Stream{dev: b.dev, core: s, real: true})
	})
}

// adopt makes b a reference to span, on d. It takes over the caller's reference to the storage.
func (b *Buffer) adopt(d *Device, span memory.Span) {
	b.dev, b.storage, b.offset, b.size = d, span.Storage, span.Offset, span.Size
}

// settled reports whether b, which is held, has its final memory.
func (b *Buffer) settled() bool { return b.temporary == nil || b.temporary.Settled() }
