// Package staging copies between Go slices and a device's memory.
//
// A driver copies ordinary memory with one thread, and blocks meanwhile. This package passes the data through chunks of
// pinned memory instead, on several threads, which comes close to the speed of the bus. It also lets a small upload
// return before its stream has reached the copy.
package staging

import (
	"context"
	"runtime"

	"github.com/backplane/backplane/host/internal/damage"
	"github.com/backplane/backplane/host/internal/memory"
	"github.com/backplane/backplane/host/internal/order"
	"github.com/backplane/backplane/internal/sys/shm"
	"github.com/backplane/backplane/sdk"
)

const (
	chunkSize  = 2 << 20
	maxThreads = 12
)

// Upload copies src to dst, which has the same size, in the order of s. pool is the heap that the chunks come from.
// Upload is done with src when it returns. The caller has entered the device, and holds references to s and to the
// storage of dst.
func Upload(ctx context.Context, s *order.Stream, pool *memory.Heap, dst memory.Span, src []byte) error {
	return transfer{stream: s, pool: pool, device: dst, host: src, up: true}.run(ctx)
}

// Download is Upload in the other direction. It blocks until dst is filled, and reports failed work as a wait for s
// does.
func Download(ctx context.Context, s *order.Stream, pool *memory.Heap, dst []byte, src memory.Span) error {
	if err := src.Check(); err != nil {
		// The stream may still hold the same failure, and this is its report.
		if waitErr := s.Synchronize(ctx); waitErr != nil && !order.IsWorkFailure(waitErr) {
			return waitErr
		}
		return err
	}
	if err := (transfer{stream: s, pool: pool, device: src, host: dst}).run(ctx); err != nil {
		return err
	}
	return src.Verify(ctx)
}

// transfer is one upload or download. up says which of the two it is.
type transfer struct {
	stream *order.Stream
	pool   *memory.Heap
	device memory.Span
	host   []byte
	up     bool
}

func (t transfer) run(ctx context.Context) error {
	if err := t.stream.RefuseCapture(order.SliceCopy); err != nil {
		return err
	}
	if err := ctx.Err(); err != nil || t.device.Size == 0 {
		return err
	}
	if t.device.Storage.Pinned() {
		return t.runOnHost(ctx)
	}
	if t.up {
		write, err := t.device.BeginWrite(damage.Writes)
		if err != nil {
			return err
		}
		defer write.End()
	}
	if chunks := t.takeChunks(); len(chunks) > 0 {
		return t.runStaged(ctx, chunks)
	}
	if t.up {
		return t.stream.Write(ctx, t.device.Access(damage.Writes), t.device.Region(), t.host)
	}
	return t.stream.Read(ctx, t.device.Access(damage.Reads), t.host, t.device.Region())
}

// runOnHost is for a buffer that is pinned memory itself. This thread copies it, once the stream has finished its
// earlier work.
func (t transfer) runOnHost(ctx context.Context) error {
	if err := t.stream.Synchronize(ctx); err != nil {
		return err
	}
	if t.up {
		write, err := t.device.BeginWrite(damage.Overwrites)
		if err != nil {
			return err
		}
		defer write.End()
	}
	t.copyOnHost(t.device.Bytes(), 0)
	return nil
}

// copyOnHost copies between pinned memory and the part of the Go slice that starts at offset.
func (t transfer) copyOnHost(pinned []byte, offset int64) {
	switch {
	case !t.up:
		copy(t.host[offset:], pinned)
	case len(t.host) > chunkSize:
		shm.CopyUncached(pinned, t.host[offset:]) // The device is next to read it, not this processor.
	default:
		copy(pinned, t.host[offset:])
	}
}

// takeChunks returns as many pinned chunks as are useful and available, which the caller releases. If other streams
// hold all the chunks, it returns none rather than wait for those streams, and the backend then makes the copy itself.
func (t transfer) takeChunks() (chunks []*memory.Storage) {
	d, size := t.stream.Device, t.device.Size
	// A device in this process's own memory gains only that a small upload need not wait.
	local := d.Has(sdk.CapDLPack) && d.Info.DLPack.Type.IsHost()
	if !d.Has(sdk.CapPinnedMemory) || (local && (!t.up || size > chunkSize)) {
		return nil
	}
	for range min((size+chunkSize-1)/chunkSize, int64(2*min(runtime.GOMAXPROCS(0), maxThreads))) {
		chunk, err := t.pool.Alloc(nil, min(size, chunkSize), sdk.AllocOptions{})
		if err != nil {
			break
		}
		chunks = append(chunks, chunk)
	}
	return chunks
}
