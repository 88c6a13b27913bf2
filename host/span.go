package host

import (
	"github.com/backplane/backplane/host/internal/damage"
	"github.com/backplane/backplane/host/internal/graph"
	"github.com/backplane/backplane/host/internal/memory"
	"github.com/backplane/backplane/sdk"
)

// Span is a part of a buffer. It holds no reference, and is checked when used.
type Span struct {
	buffer       *Buffer
	offset, size int64
	// strided is set for a tensor whose elements are not one run of bytes.
	strided bool
	// whole is set if the program named the buffer itself, and no part of it.
	whole bool
	// sparse is set if a call that writes the span leaves gaps in it.
	sparse bool
}

// Memory is a [*Buffer], a [Span] or a contiguous [*Tensor].
type Memory interface {
	Operand
	span() Span
}

func (s Span) span() Span { return s }

func (b *Buffer) span() Span {
	if b == nil {
		return Span{}
	}
	return Span{buffer: b, size: b.size, whole: true}
}

func spanOf(m Memory) Span {
	if m == nil {
		return Span{}
	}
	return m.span()
}

// Span returns size bytes at offset in b.
func (b *Buffer) Span(offset, size int64) Span { return Span{buffer: b, offset: offset, size: size} }

// hold checks that s lies in an open buffer of d, and keeps that buffer until exit. It is for a call that makes a
// new reference, and touches no data.
func (s Span) hold(d *Device, writes bool) error {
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
	case !b.refs.TryRetain():
		return errBufferClosed
	}
	return nil
}

// enter is how every call gets at the data of its operands. It is hold for that use, and returns the memory
// behind s. What can change while work is queued is checked by [core.Stream.Submit], or by [core.Span.Verify].
func (s Span) enter(d *Device, use graph.Use) (memory.Span, error) {
	if err := s.hold(d, use.Mode&damage.Writes != 0); err != nil {
		return memory.Span{}, err
	}
	if t := s.buffer.temporary; t != nil {
		use.Certain = use.Certain && s.size == t.Size()
		if err := t.Bind(use); err != nil {
			s.exit()
			return memory.Span{}, err
		}
	}
	return s.inStorage(), nil
}

// modeOf returns what an operation does with s, given what its signature says.
func (s Span) modeOf(access sdk.Access) damage.Mode {
	switch {
	case access == sdk.Reads:
		return damage.Reads
	case access != sdk.Writes:
		return damage.Reads | damage.Writes
	case s.sparse:
		return damage.Writes
	}
	return damage.Overwrites
}

// reading and overwriting are the uses of a copy's two sides, and of a fill.
func (s *Stream) reading() graph.Use { return graph.Use{Stream: s.core, Mode: damage.Reads} }

func (s *Stream) overwriting() graph.Use {
	return graph.Use{Stream: s.core, Mode: damage.Overwrites, Certain: true}
}

func (s Span) exit() { s.buffer.exit() }

// inStorage returns s, whose buffer was entered, as a part of the memory behind that.
func (s Span) inStorage() memory.Span {
	return memory.Span{Storage: s.buffer.memory(), Offset: s.buffer.offset + s.offset, Size: s.size}
}

func (s Span) slice(offset, size int64) Span { return s.buffer.Span(s.offset+offset, size) }

// share turns an empty buffer into a new reference to s, whose own buffer is held.
func (s Span) share(into *Buffer) {
	b := s.buffer
	if b.temporary != nil {
		b.temporary.Retain()
	} else {
		b.storage.Retain()
	}
	into.dev, into.storage, into.temporary, into.offset, into.size = b.dev, b.storage, b.temporary, b.offset+s.offset, s.size
	into.readOnly, into.pinned = b.readOnly, b.pinned
}
