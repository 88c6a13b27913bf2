package host

import (
	"context"

	"github.com/backplane/backplane/host/internal/damage"
	"github.com/backplane/backplane/host/internal/graph"
	"github.com/backplane/backplane/host/internal/memory"
	"github.com/backplane/backplane/host/internal/staging"
	"github.com/backplane/backplane/sdk"
)

// Upload copies src to dst, which must have the same size, in the order of s. The caller may reuse src as soon as
// Upload returns. If the device has [sdk.CapPinnedMemory], a small upload does not wait for the stream. Any other
// upload may. An upload cannot be captured.
func (s *Stream) Upload(ctx context.Context, dst Memory, src []byte) error {
	return s.dev.fail("upload", s.upload(ctx, spanOf(dst), src))
}

func (s *Stream) upload(ctx context.Context, dst Span, src []byte) error {
	return s.transfer(dst, len(src), damage.Overwrites,
		func(dst memory.Span) error { return staging.Upload(ctx, s.core, &s.dev.core.Staging, dst, src) })
}

// Download copies src to dst, which must have the same size, after the work that is queued on s. It blocks until dst is
// filled. If ctx ends first, nothing touches dst after Download has returned. A download cannot be captured.
//
// Download reports a failure of the stream as [Stream.Synchronize] does. If failed work should have written any byte of
// src, Download gives that failure every time, until the byte is overwritten.
func (s *Stream) Download(ctx context.Context, dst []byte, src Memory) error {
	return s.dev.fail("download", s.transfer(spanOf(src), len(dst), damage.Reads,
		func(src memory.Span) error { return staging.Download(ctx, s.core, &s.dev.core.Staging, dst, src) }))
}

// transfer checks a copy between m and a Go slice of size bytes, and keeps s and m open while move makes that copy.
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
