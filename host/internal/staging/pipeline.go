package staging

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"sync/atomic"

	"github.com/backplane/backplane/host/internal/memory"
	"github.com/backplane/backplane/host/internal/order"
)

// runStaged makes the copy through the chunks, and then releases them. Each thread gets two chunks, so that the device
// can work on one while the thread copies the other.
func (t transfer) runStaged(ctx context.Context, chunks []*memory.Storage) error {
	defer func() {
		for _, chunk := range chunks {
			chunk.Release()
		}
	}()
	var next atomic.Int64
	var errs [maxThreads]error
	var wg sync.WaitGroup
	for i := 2; i < len(chunks); i += 2 {
		wg.Go(func() { errs[i/2] = t.movePieces(ctx, chunks[i:min(i+2, len(chunks))], &next) })
	}
	errs[0] = t.movePieces(ctx, chunks[:min(2, len(chunks))], &next)
	wg.Wait()
	err := cmp.Or(errs[:]...)
	if failed, ok := errors.AsType[earlierFailure](err); ok {
		_ = t.stream.Synchronize(ctx) // The failure is reported here, so the stream must forget it.
		return failed.error
	}
	return err
}

// earlierFailure is a failure of queued work that a chunk's fence has told of. The stream has not reported that failure
// yet.
type earlierFailure struct{ error }

// piece is the part of a transfer that is on its way through one chunk.
type piece struct {
	chunk  memory.Span
	offset int64
	// copied passes when the device is done with the chunk. It is nil if nobody needs to know, or if the device is done
	// already.
	copied *order.Fence
	active bool
}

// movePieces is the work of one thread. It takes piece after piece until none is left. next is the offset of the next
// piece that no thread has taken.
func (t transfer) movePieces(ctx context.Context, chunks []*memory.Storage, next *atomic.Int64) (err error) {
	var pieces [2]piece
	for turn := 0; err == nil; turn++ {
		offset := next.Add(chunkSize) - chunkSize
		if offset >= t.device.Size {
			break
		}
		p := &pieces[turn%len(chunks)]
		if err = cmp.Or(ctx.Err(), t.finish(ctx, p)); err == nil {
			p.chunk, p.offset = memory.Span{Storage: chunks[turn%len(chunks)], Size: min(t.device.Size-offset, chunkSize)}, offset
			err = t.start(ctx, p)
		}
	}
	for i := range pieces {
		if err == nil && !t.up { // An upload's chunks are kept by the work that reads them.
			err = t.finish(ctx, &pieces[i])
		}
		pieces[i].copied.Release()
	}
	if err != nil {
		next.Store(t.device.Size) // It stops the other threads.
	}
	return err
}

// start queues the device's copy of a piece. For an upload, it first fills the chunk.
func (t transfer) start(ctx context.Context, p *piece) (err error) {
	dst, src := p.chunk, t.device.Slice(p.offset, p.chunk.Size)
	if t.up {
		t.copyOnHost(p.chunk.Bytes(), p.offset)
		dst, src = src, dst
	}
	if err = memory.Copy(ctx, t.stream, dst, src, order.SliceCopy); err != nil {
		return err
	}
	if !t.up || t.device.Size > chunkSize {
		p.copied, err = t.stream.Tail(ctx)
		p.active = err == nil
	}
	return err
}

// finish waits for the device's copy of a piece, if one was started. For a download, it then empties the chunk. The
// chunk is free for the next piece afterwards.
func (t transfer) finish(ctx context.Context, p *piece) error {
	if !p.active {
		return nil
	}
	if p.copied != nil { // Or else another wait has already seen the stream finish.
		wait := (*order.Fence).Wait
		if t.device.Size > chunkSize { // The pool has only a few whole chunks, so there are few such waiters.
			wait = (*order.Fence).WaitEagerly
		}
		if err := wait(p.copied, ctx); order.IsWorkFailure(err) {
			return earlierFailure{err}
		} else if err != nil {
			return err
		}
	}
	if !t.up {
		t.copyOnHost(p.chunk.Bytes(), p.offset)
	}
	p.copied.Release()
	p.copied, p.active = nil, false
	return nil
}
