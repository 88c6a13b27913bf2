package host

import (
	"context"

	"github.com/backplane/backplane/host/internal/damage"
	"github.com/backplane/backplane/host/internal/graph"
	"github.com/backplane/backplane/host/internal/memory"
	"github.com/backplane/backplane/host/internal/staging"
	"github.com/backplane/backplane/sdk"
)

// Upload copies src to dst, which has the same size, in the order of s. src can
// be reused as soon as it returns. A small copy does not wait for the stream if
// the device has [sdk.CapPinnedMemory]; any other may. It cannot be captured.
func (s *Stream) Upload(ctx context.Context, dst Memory, src []byte) error {
	return s.dev.fail("upload", s.upload(ctx, spanOf(dst), src))
}

func (s *Stream) upload(ctx context.Context, dst Span, src []byte) error {
	return s.transfer(dst, len(src), damage.Overwrites, func(dst memory.Span) error { return staging.Upload(ctx, s.core, &s.dev.core.Staging, dst, src) })
}

// Download copies src to dst, which has the same size, after the work queued on
// s. It blocks until dst is filled, and reports failed work as
// [Stream.Synchronize] does. If failed work should have written any byte of src, it gives that failure every
// time, until the byte is overwritten. If ctx ends first, dst is not touched after the
// call has returned. It cannot be captured.
func (s *Stream) Download(ctx context.Context, dst []byte, src Memory) error {
	return s.dev.fail("download", s.transfer(spanOf(src), len(dst), damage.Reads, func(src memory.Span) error { return staging.Download(ctx, s.core, &s.dev.core.Staging, dst, src) }))
}

// transfer checks a copy between m and a slice of that size, and keeps s and m while move makes it.
func (s *Stream) transfer(m Span, size int, mode damage.Mode, move func(memory.Span) error) error {
	if err := s.enter(); err != nil {
		return err
	}
	defer s.exit()
	data, err := m.enter(s.dev, graph.Use{Mode: mode})
	if err != nil {
		return err
	}
	defer m.exit()
	if m.size != int64(size) {
		return sdk.Errorf(sdk.ErrOutOfRange, "the buffer has %d bytes and the slice %d", m.size, size)
	}
	return move(data)
}
