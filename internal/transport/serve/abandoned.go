package serve

import (
	"cmp"
	"context"
	"slices"
	"sync"
)

// streamWaits are the waits for one stream that can be given up. One that was may still be in the backend, and take the
// stream's failure from there. It puts that back a moment later, and no other call may report success in between. It may also
// query the stream, so no capture may begin.
type streamWaits struct {
	// mu guards all.
	mu  sync.Mutex
	all []*streamWait
}

type streamWait struct {
	ctx   context.Context // It is one call's.
	ended chan struct{}
}

// begin notes a wait. The caller calls end once its outcome has been answered or put back. If ctx
// has ended by now, awaitAbandoned may have missed the wait, so that must stay out of the backend.
func (w *streamWaits) begin(ctx context.Context) (end func()) {
	wait := &streamWait{ctx, make(chan struct{})}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.all = append(w.all, wait)
	return func() {
		close(wait.ended)
		w.mu.Lock()
		defer w.mu.Unlock()
		w.all = slices.DeleteFunc(w.all, func(other *streamWait) bool { return other == wait })
	}
}

// awaitAbandoned blocks until the stream's waits and reads that were given up have ended.
func (o *object) awaitAbandoned(ctx context.Context) error {
	return cmp.Or(o.waits.awaitAbandoned(ctx), o.reads.awaitAbandoned(ctx))
}

// awaitAbandoned blocks until those of w that were given up have ended.
func (w *streamWaits) awaitAbandoned(ctx context.Context) error {
	w.mu.Lock()
	all := slices.Clone(w.all)
	w.mu.Unlock()
	for _, wait := range all {
		if wait.ctx.Err() == nil {
			continue
		}
		select {
		case <-wait.ended:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return nil
}
