package host

import (
	"github.com/backplane/backplane/host/internal/memory"
	"github.com/backplane/backplane/sdk"
)

// Resize returns a buffer of size bytes on b's device that starts with b's contents, and closes b. The caller closes
// the result, which is ready for work on any stream. If Resize fails, b is unchanged.
//
// An ordinary buffer is copied. The copy is queued after all work on b, on the stream that [Buffer.Producer] of the
// result returns, and never becomes part of a capture. Slices of b keep the old memory. A graph that was captured with
// b would go on using the old memory too, so its replays are refused from then on. The host cannot refuse the replays
// of another library's graph, so Resize itself is refused if such a graph uses b, or a capture in progress does.
//
// A buffer from [Device.AllocGrowing], or of durable memory that can grow, is not copied. It keeps its address, so
// graphs stay valid, and Resize fails rather than move it. Such a buffer keeps all its memory if it shrinks.
func (b *Buffer) Resize(size int64) (resized *Buffer, err error) {
	err = b.with("resize", func(data memory.Span) error {
		resized = new(Buffer)
		switch {
		case b.pinned:
			return sdk.Errorf(sdk.ErrInvalidArgument, "a pinned buffer cannot be resized")
		case b.growing:
			return b.growInto(resized, size)
		}
		moved, err := data.PrepareMove()
		if err != nil {
			return err
		}
		if err := b.onProducer(b.dev.lifetime, func(s *Stream) error { return s.clone(resized, b, size) }); err != nil {
			return err
		}
		moved()
		return nil
	})
	if err != nil {
		return nil, err
	}
	_ = b.Close() // It fails only if a racing Close has done the job.
	return resized, nil
}

// clone makes the empty buffer into a copy of b with the given size. The caller has entered the device.
func (s *Stream) clone(into, b *Buffer, size int64) error {
	if err := s.alloc(into, size, sdk.AllocOptions{}); err != nil {
		return err
	}
	ctx, n := s.dev.lifetime, min(size, b.size)
	err := s.copy(ctx, into.Span(0, n), b.Span(0, n))
	if err == nil {
		err = into.storage.ReadyEverywhere(ctx, s.core)
	}
	if err != nil {
		into.drop()
	}
	return err
}
