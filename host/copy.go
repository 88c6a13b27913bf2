package host

import (
	"context"

	"github.com/backplane/backplane/host/internal/damage"
	"github.com/backplane/backplane/host/internal/memory"
	"github.com/backplane/backplane/sdk"
)

// Copy queues a copy between two ranges of the same size on the stream's device. The ranges must not overlap, and at
// most one of them may be pinned memory. The copy can be captured.
func (s *Stream) Copy(dst, src Memory) error {
	return s.dev.fail("copy", s.copy(s.dev.lifetime, spanOf(dst), spanOf(src)))
}

func (s *Stream) copy(ctx context.Context, dst, src Span) error {
	to, from, err := s.enterPair(dst, src, s.dev)
	if err != nil {
		return err
	}
	defer dst.exit()
	defer src.exit()
	switch {
	case dst.buffer.pinned && src.buffer.pinned:
		return sdk.Errorf(sdk.ErrInvalidArgument, "both buffers are host memory; copy their bytes instead")
	case to.Overlaps(from):
		return sdk.Errorf(sdk.ErrInvalidArgument, "the source and the destination overlap")
	}
	return memory.Copy(ctx, s.core, to, from, s.uncapturable())
}

// enterPair checks the two sides of a copy on s, and returns their memory. If it succeeds, both buffers stay open until
// the caller calls exit on each span.
func (s *Stream) enterPair(dst, src Span, srcDevice *Device) (to, from memory.Span, err error) {
	if err := s.checkOpen(); err != nil {
		return to, from, err
	}
	if to, err = dst.enter(s.dev, s.overwriting()); err != nil {
		return to, from, err
	}
	from, err = src.enter(srcDevice, s.reading())
	if err == nil && dst.size != src.size {
		src.exit()
		err = sdk.Errorf(sdk.ErrOutOfRange, "the destination has %d bytes and the source %d", dst.size, src.size)
	}
	if err != nil {
		dst.exit()
	}
	return to, from, err
}

// Fill queues repeating pattern over dst, which is device memory. The pattern has 1, 2 or 4 bytes, and its length must
// divide both the offset and the size of dst. The fill can be captured.
func (s *Stream) Fill(dst Memory, pattern ...byte) error {
	return s.dev.fail("fill", s.fill(spanOf(dst), pattern))
}

func (s *Stream) fill(dst Span, pattern []byte) error {
	if err := s.checkOpen(); err != nil {
		return err
	}
	width := len(pattern)
	if width != 1 && width != 2 && width != 4 {
		return sdk.Errorf(sdk.ErrInvalidArgument, "a pattern has 1, 2 or 4 bytes, not %d", width)
	}
	data, err := dst.enter(s.dev, s.overwriting())
	if err != nil {
		return err
	}
	defer dst.exit()
	switch to := data.Region(); {
	case dst.buffer.pinned:
		return sdk.Errorf(sdk.ErrInvalidArgument, "the buffer is host memory; write its bytes instead")
	case (to.Offset|to.Size)%int64(width) != 0:
		return sdk.Errorf(sdk.ErrInvalidArgument, "%d bytes at offset %d are not aligned to a pattern of %d", dst.size, dst.offset, width)
	}
	var value uint32
	for i, b := range pattern {
		value |= uint32(b) << (8 * i)
	}
	return memory.Fill(s.dev.lifetime, s.core, data, value, width)
}

// CopyPeer copies src, which may be on any device, to dst on the stream's own device, in the order of s. The caller
// first makes s wait for the work that writes src. The copy cannot be captured.
//
// Between two devices of one backend with [sdk.CapPeer], CopyPeer only queues the copy. Otherwise the data goes through
// the host, and CopyPeer blocks until all of src has been read.
func (s *Stream) CopyPeer(ctx context.Context, dst, src Memory) error {
	return s.dev.fail("peer copy", s.copyPeer(ctx, spanOf(dst), spanOf(src)))
}

func (s *Stream) copyPeer(ctx context.Context, dst, src Span) error {
	d := s.dev
	if src.buffer == nil || src.buffer.dev == nil || src.buffer.dev == d {
		return s.copy(ctx, dst, src)
	}
	peer := src.buffer.dev
	if err := peer.core.Enter(); err != nil {
		return peer.fail("peer copy", err)
	}
	defer peer.core.Exit()
	to, from, err := s.enterPair(dst, src, peer)
	if err != nil {
		return err
	}
	defer dst.exit()
	defer src.exit()
	if peer.core.Instance != d.core.Instance || !d.Has(sdk.CapPeer) || dst.buffer.pinned || src.buffer.pinned || dst.size == 0 {
		return s.relayCopy(ctx, dst, src)
	}
	return memory.CopyPeer(ctx, s.core, to, from)
}

// relayChunk bounds the host memory that a copy between two backends takes.
const relayChunk = 32 << 20

// relayCopy copies between two devices by downloading and uploading one chunk at a time.
func (s *Stream) relayCopy(ctx context.Context, dst, src Span) error {
	if err := s.Synchronize(ctx); err != nil {
		return err
	}
	if src.buffer.pinned {
		if err := src.inStorage().Verify(ctx); err != nil {
			return err
		}
		return s.upload(ctx, dst, src.inStorage().Bytes())
	}
	write, err := dst.inStorage().BeginWrite(damage.Writes)
	if err != nil {
		return err
	}
	defer write.End()
	// A stream of its own, since any other may be busy with unrelated work.
	side, err := src.buffer.dev.NewStream(nil)
	if err != nil {
		return err
	}
	defer side.core.Release()
	chunk := make([]byte, min(src.size, relayChunk))
	for at := int64(0); at < src.size; at += relayChunk {
		n := min(src.size-at, relayChunk)
		if err := side.Download(ctx, chunk[:n], src.slice(at, n)); err != nil {
			return err
		}
		if err := s.upload(ctx, dst.slice(at, n), chunk[:n]); err != nil {
			return err
		}
	}
	return nil
}
