package host

import (
	"context"

	"github.com/backplane/backplane/sdk"
)

// Buffer is a reference to device memory or to pinned host memory.
type Buffer struct {
	life    life
	dev     *Device
	storage *storage
	// offset is into the storage.
	offset, size     int64
	readOnly, pinned bool
}

// Span is a part of a buffer. It holds no reference, and is checked when used.
type Span struct {
	buffer       *Buffer
	offset, size int64
	// strided is set for a tensor whose elements are not one run of bytes.
	strided bool
}

// Memory is a [*Buffer], a [Span] or a contiguous [*Tensor].
type Memory interface {
	span() Span
}

func (s Span) span() Span { return s }

func (b *Buffer) span() Span {
	if b == nil {
		return Span{}
	}
	return b.Span(0, b.size)
}

func spanOf(m Memory) Span {
	if m == nil {
		return Span{}
	}
	return m.span()
}

// Span returns size bytes at offset in b.
func (b *Buffer) Span(offset, size int64) Span { return Span{buffer: b, offset: offset, size: size} }

// Device returns the buffer's device.
func (b *Buffer) Device() *Device { return b.dev }

// Size returns the size in bytes.
func (b *Buffer) Size() int64 { return b.size }

// ReadOnly reports whether writes to the buffer are refused.
func (b *Buffer) ReadOnly() bool { return b.readOnly }

// Close gives up this reference. The memory is reused only after the work that
// is known to use it has finished.
func (b *Buffer) Close() error {
	if b == nil || b.dev == nil {
		return errNil("buffer")
	}
	first, release := b.life.close()
	if !first {
		return b.dev.fail("close buffer", errClosed("buffer"))
	}
	if release {
		b.drop()
	}
	return nil
}

func (b *Buffer) drop() {
	st := b.storage
	b.storage = nil
	st.release()
}

func (b *Buffer) exit() {
	if b.life.exit() {
		b.drop()
	}
}

// enter checks that s is good for use on d, and keeps its buffer until exit.
func (s Span) enter(d *Device, writes bool) error {
	b := s.buffer
	switch {
	case b == nil:
		return errNil("buffer")
	case b.dev != d:
		return d.errForeign("buffer", b.dev)
	case s.strided:
		return sdk.Errorf(sdk.ErrInvalidArgument, "the tensor is not contiguous")
	case s.offset < 0 || s.size < 0 || s.size > b.size-s.offset:
		return sdk.Errorf(sdk.ErrOutOfRange, "%d bytes at offset %d do not fit a buffer of %d", s.size, s.offset, b.size)
	case writes && b.readOnly:
		return sdk.Errorf(sdk.ErrReadOnly, "the buffer must not be written")
	case !b.life.enter():
		return errClosed("buffer")
	}
	return nil
}

func (s Span) exit() { s.buffer.exit() }

func (s Span) region() sdk.Region { return s.buffer.storage.region(s.buffer.offset+s.offset, s.size) }

func (s Span) access(writes bool) access { return s.buffer.storage.access(writes) }

func (s Span) slice(offset, size int64) Span { return s.buffer.Span(s.offset+offset, size) }

// bytes is for pinned memory.
func (s Span) bytes() []byte {
	if s.size == 0 {
		return nil
	}
	r := s.region()
	return s.buffer.storage.segment.pages[r.Offset : r.Offset+r.Size : r.Offset+r.Size]
}

// share makes into a new reference to s, whose buffer was entered.
func (s Span) share(into *Buffer) {
	b := s.buffer
	b.storage.refs.Add(1)
	into.dev, into.storage, into.offset, into.size = b.dev, b.storage, b.offset+s.offset, s.size
	into.readOnly, into.pinned = b.readOnly, b.pinned
}

// with runs fn while b and its device are kept.
func (b *Buffer) with(op string, fn func() error) error {
	if err := b.enter(); err != nil {
		return b.dev.fail(op, err)
	}
	defer b.leave()
	return b.dev.fail(op, fn())
}

// enter keeps b and its device until leave.
func (b *Buffer) enter() error {
	if err := b.dev.enter(); err != nil {
		return err
	}
	if !b.life.enter() {
		b.dev.exit()
		return errClosed("buffer")
	}
	return nil
}

func (b *Buffer) leave() {
	b.exit()
	b.dev.exit()
}

// Slice returns a new reference to size bytes at offset in b, which the caller
// closes. The two share memory, and can be closed in either order.
func (b *Buffer) Slice(offset, size int64) (*Buffer, error) {
	part := b.Span(offset, size)
	if err := part.enter(b.dev, false); err != nil {
		return nil, b.dev.fail("slice", err)
	}
	defer part.exit()
	view := new(Buffer)
	part.share(view)
	return view, nil
}

// Bytes returns the memory of a pinned buffer. It is valid until b is closed,
// even if the device is lost. The caller orders its own access with queued copies.
func (b *Buffer) Bytes() (bytes []byte, err error) {
	err = b.with("bytes", func() error {
		if !b.pinned {
			return sdk.Errorf(sdk.ErrInvalidArgument, "only a pinned buffer has bytes on the host")
		}
		b.storage.expose()
		bytes = b.span().bytes()
		return nil
	})
	return bytes, err
}

// Address returns where the memory lies, for use with other libraries. It is
// valid until b is closed. Call [Stream.MarkUsed] before queuing such work. It
// needs [sdk.CapDLPack] and [sdk.CapStableAddresses], and blocks while a plugin
// process's memory is mapped here.
func (b *Buffer) Address(ctx context.Context) (address uintptr, err error) {
	err = b.with("address", func() (err error) {
		if err = b.dev.need(sdk.CapDLPack | sdk.CapStableAddresses); err != nil || b.size == 0 {
			return err
		}
		if address, err = b.storage.locate(ctx); err == nil {
			address += uintptr(b.offset)
			b.storage.expose()
		}
		return err
	})
	return address, err
}

// MarkUsed says that work which Backplane cannot see reads or writes m on s:
// another library's, or a kernel's through a pointer in its data. Call it before
// queuing that work. Once m is closed, its memory waits for all the work that s
// has by then.
func (s *Stream) MarkUsed(m Memory) error {
	const op = "mark used"
	q, part := s.q, spanOf(m)
	part.strided = false
	if err := part.enter(q.dev, false); err != nil {
		return q.dev.fail(op, err)
	}
	defer part.exit()
	a := part.access(!part.buffer.readOnly)
	return q.dev.fail(op, s.submit([]access{a}, func(c *capture) error {
		if c == nil {
			a.resource.note(q, unbounded, a.writes)
		}
		return nil
	}))
}

// Resize returns a buffer of size bytes on b's device that starts with b's
// contents, and closes b. The caller closes the result. The copy is queued on
// the stream that wrote b last, after all work on b; that is [Buffer.Producer]
// of the result. Slices of b keep the old memory. If it fails, b is unchanged.
func (b *Buffer) Resize(size int64) (resized *Buffer, err error) {
	err = b.with("resize", func() error {
		if b.pinned {
			return sdk.Errorf(sdk.ErrInvalidArgument, "a pinned buffer cannot be resized")
		}
		resized = new(Buffer)
		return b.clone(resized, size)
	})
	if err != nil {
		return nil, err
	}
	_ = b.Close() // It fails only if a racing Close has done the job.
	return resized, nil
}

// clone makes into a copy of b, which was entered, with a size of its own.
func (b *Buffer) clone(into *Buffer, size int64) error {
	q, err := b.storage.producerQueue()
	if err != nil {
		return err
	}
	defer q.release()
	s := &Stream{q: q}
	if err := q.followAll(&b.storage.resource); err != nil {
		return err
	}
	if err := s.alloc(into, size, sdk.AllocOptions{}); err != nil {
		return err
	}
	n := min(size, b.size)
	if err = s.copy(into.Span(0, n), b.Span(0, n)); err != nil {
		into.drop()
	}
	return err
}

// Producer returns a new reference to the stream that wrote b last, or else the
// one that allocated it. If that stream is gone, the result is the default
// stream, made to wait for it. The caller closes it.
func (b *Buffer) Producer() (s *Stream, err error) {
	err = b.with("producer", func() error {
		q, err := b.storage.producerQueue()
		if err == nil {
			s = &Stream{q: q}
		}
		return err
	})
	return s, err
}

// producerQueue returns the stream of the last write, or one that follows it, retained.
func (st *storage) producerQueue() (*queue, error) {
	last := st.producer.Load()
	if last != nil && last.refs.TryRetain() {
		return last, nil
	}
	q := st.heap.dev.defaultStream.q
	if last != nil {
		if err := q.follow(last, unbounded); err != nil {
			return nil, err
		}
	}
	q.refs.Add(1)
	return q, nil
}
