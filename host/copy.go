package host

import (
	"context"

	"github.com/backplane/backplane/sdk"
)

// submit queues one operation on buffers that the caller has entered.
func (s *Stream) submit(accesses []access, call func(c *capture) error) error {
	if err := s.q.fence(accesses); err != nil {
		return err
	}
	return s.q.issue(s, accesses, call)
}

// Copy queues a copy between two ranges of the same size on the stream's device.
// They must not overlap, and at most one may be pinned memory.
func (s *Stream) Copy(dst, src Memory) error {
	return s.q.dev.fail("copy", s.copy(spanOf(dst), spanOf(src)))
}

func (s *Stream) copy(dst, src Span) error {
	d := s.q.dev
	if err := enterPair(dst, d, src, d); err != nil {
		return err
	}
	defer dst.exit()
	defer src.exit()
	to, from := dst.region(), src.region()
	switch {
	case dst.buffer.pinned && src.buffer.pinned:
		return sdk.Errorf(sdk.ErrInvalidArgument, "both buffers are host memory; copy their bytes instead")
	case to.Memory == from.Memory && to.Offset < from.Offset+from.Size && from.Offset < to.Offset+to.Size:
		return sdk.Errorf(sdk.ErrInvalidArgument, "the source and the destination overlap")
	}
	return s.submit([]access{dst.access(true), src.access(false)}, func(*capture) error {
		if to.Size == 0 {
			return nil
		}
		return d.drv.Copy(s.q.handle, to, from)
	})
}

func enterPair(dst Span, dstDevice *Device, src Span, srcDevice *Device) error {
	if err := dst.enter(dstDevice, true); err != nil {
		return err
	}
	err := src.enter(srcDevice, false)
	if err == nil && dst.size != src.size {
		src.exit()
		err = sdk.Errorf(sdk.ErrOutOfRange, "the destination has %d bytes and the source %d", dst.size, src.size)
	}
	if err != nil {
		dst.exit()
	}
	return err
}

// Fill queues repeating pattern, which has 1, 2 or 4 bytes, over device memory.
// The pattern's length must divide the offset and the size.
func (s *Stream) Fill(dst Memory, pattern ...byte) error {
	return s.q.dev.fail("fill", s.fill(spanOf(dst), pattern))
}

func (s *Stream) fill(dst Span, pattern []byte) error {
	d, width := s.q.dev, len(pattern)
	if width != 1 && width != 2 && width != 4 {
		return sdk.Errorf(sdk.ErrInvalidArgument, "a pattern has 1, 2 or 4 bytes, not %d", width)
	}
	if err := dst.enter(d, true); err != nil {
		return err
	}
	defer dst.exit()
	to := dst.region()
	switch {
	case dst.buffer.pinned:
		return sdk.Errorf(sdk.ErrInvalidArgument, "the buffer is host memory; write its bytes instead")
	case (to.Offset|to.Size)%int64(width) != 0:
		return sdk.Errorf(sdk.ErrInvalidArgument, "%d bytes at offset %d are not aligned to a pattern of %d", dst.size, dst.offset, width)
	}
	var value uint32
	for i, b := range pattern {
		value |= uint32(b) << (8 * i)
	}
	return s.submit([]access{dst.access(true)}, func(*capture) error {
		if to.Size == 0 {
			return nil
		}
		return d.drv.Fill(s.q.handle, to, value, width)
	})
}

// CopyPeer copies from any device to the stream's own, in the order of s. The
// caller makes s wait for the work that writes src. Between devices of one
// backend with [sdk.CapPeer] it only queues the copy. Otherwise it goes through
// the host, and blocks until src has been read. It cannot be captured.
func (s *Stream) CopyPeer(ctx context.Context, dst, src Memory) error {
	return s.q.dev.fail("peer copy", s.copyPeer(ctx, spanOf(dst), spanOf(src)))
}

func (s *Stream) copyPeer(ctx context.Context, dst, src Span) error {
	d := s.q.dev
	if src.buffer == nil || src.buffer.dev == nil || src.buffer.dev == d {
		return s.copy(dst, src)
	}
	peer := src.buffer.dev
	if err := peer.enter(); err != nil {
		return peer.fail("peer copy", err)
	}
	defer peer.exit()
	if err := enterPair(dst, d, src, peer); err != nil {
		return err
	}
	defer dst.exit()
	defer src.exit()
	if peer.inst != d.inst || !d.declared.Has(sdk.CapPeer) || dst.buffer.pinned || src.buffer.pinned || dst.size == 0 {
		return s.relayCopy(ctx, dst, src)
	}
	return s.submit([]access{dst.access(true), src.access(false)}, func(c *capture) error {
		if c != nil {
			return errCapturing("a peer copy")
		}
		return d.drv.CopyPeer(s.q.handle, dst.region(), peer.info.Ordinal, src.region())
	})
}

const relayChunk = 32 << 20

func (s *Stream) relayCopy(ctx context.Context, dst, src Span) error {
	if err := s.Synchronize(ctx); err != nil {
		return err
	}
	if src.buffer.pinned {
		return s.upload(ctx, dst, src.bytes())
	}
	defer dst.buffer.storage.beginWrite()()
	// A stream of its own, since any other may be busy with unrelated work.
	side, err := src.buffer.dev.NewStream(nil)
	if err != nil {
		return err
	}
	defer side.q.release()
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
