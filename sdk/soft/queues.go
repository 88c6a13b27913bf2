package soft

import (
	"context"
	"sync"
	"sync/atomic"

	"github.com/backplane/backplane/internal/base/handle"
	"github.com/backplane/backplane/sdk"
)

// Queues is the streams and events of one device. The zero value is ready to use, and must not be copied after use. A
// stream has a goroutine only while it has work.
type Queues struct {
	streams handle.Table[sdk.Stream, *stream]
	events  handle.Table[sdk.Event, *event]
	gates   handle.Table[sdk.Gate, chan struct{}]
	graphs  handle.Table[sdk.Graph, []step]
	// workers counts the streams' goroutines and timers, for Close to wait for.
	workers sync.WaitGroup
	// capturing guards every capture. One lock serves all streams, because a capture can span several.
	capturing sync.Mutex
}

// lookup returns what the handle h stands for in t. kind names such a thing in the error.
func lookup[H ~uint64, V any](t *handle.Table[H, V], h H, kind string) (V, error) {
	v, ok := t.Get(h)
	if !ok {
		return v, unknown(kind, uint64(h))
	}
	return v, nil
}

func unknown(kind string, h uint64) error {
	return sdk.Errorf(sdk.ErrInvalidArgument, "no %s has the handle %d", kind, h)
}

// live returns the stream for an operation that cannot be captured, or an error if the stream is capturing. op names
// the operation in that error.
func (q *Queues) live(h sdk.Stream, op string) (*stream, error) {
	s, err := lookup(&q.streams, h, "stream")
	if err == nil && s.capture.Load() != nil {
		return nil, sdk.Errorf(sdk.ErrCapture, "%s on a stream that is capturing", op)
	}
	return s, err
}

// Enqueue queues task to run after the earlier work of the stream, and does not block. If the stream is capturing,
// task runs at each replay instead. An error or a panic in task is a failure of queued work.
func (q *Queues) Enqueue(h sdk.Stream, task func() error) error { return q.EnqueueFor(0, h, task) }

// EnqueueFor is Enqueue for the work of an [sdk.Launch] or an [sdk.Call] that has the given ticket. If the task
// fails, the host learns which operation it was, and goes on trusting what the stream's other operations wrote.
func (q *Queues) EnqueueFor(ticket sdk.Ticket, h sdk.Stream, task func() error) error {
	s, err := lookup(&q.streams, h, "stream")
	if err != nil {
		return err
	}
	st := step{work: task, ticket: ticket}
	if !q.captured(s, func(c *capture) { c.add(s, st) }) {
		s.push(st)
	}
	return nil
}

// Run runs task in the order of the stream, and blocks until task has returned. That suits a task that uses the
// caller's memory, as Read and Write do. Run returns the failure of task or of earlier work. If ctx ends before task
// has started, Run returns the context's error and task never runs.
func (q *Queues) Run(ctx context.Context, h sdk.Stream, task func() error) error {
	s, err := q.live(h, "a blocking copy")
	if err != nil {
		return err
	}
	if err := ctx.Err(); err != nil {
		return err
	}
	// The stream and a caller whose context has ended race for claimed. If the stream wins, the caller waits for the
	// task.
	var claimed atomic.Bool
	done := make(chan error, 1)
	var ran bool
	st := step{
		work: func() error {
			ran = claimed.CompareAndSwap(false, true)
			if !ran {
				return nil
			}
			return task()
		},
		then: func(s *stream) {
			if ran {
				done <- s.takeFailure()
			}
		},
	}
	if ctx.Done() == nil {
		s.pushAndFinish(st)
	} else {
		s.push(st)
	}
	select {
	case err := <-done:
		return err
	case <-ctx.Done():
		if claimed.CompareAndSwap(false, true) {
			return ctx.Err()
		}
		return <-done
	}
}

// NewStream implements [sdk.Device].
func (q *Queues) NewStream(sdk.StreamOptions) (sdk.Stream, error) {
	return q.streams.Add(&stream{workers: &q.workers}), nil
}

// DestroyStream implements [sdk.Device].
func (q *Queues) DestroyStream(h sdk.Stream) error {
	if _, ok := q.streams.Remove(h); !ok {
		return unknown("stream", uint64(h))
	}
	return nil
}

// QueryStream implements [sdk.Device].
func (q *Queues) QueryStream(h sdk.Stream) (bool, error) {
	s, err := q.live(h, "a query")
	if err != nil {
		return false, err
	}
	return s.query()
}

// SyncStream implements [sdk.Device].
func (q *Queues) SyncStream(ctx context.Context, h sdk.Stream) error {
	s, err := q.live(h, "a wait")
	if err != nil {
		return err
	}
	// A caller whose context cannot end may run the queued work itself. Any other must stay free to return.
	check := s.query
	if ctx.Done() == nil {
		check = s.finish
	}
	if done, err := check(); done {
		return err
	}
	return q.Run(ctx, h, func() error { return nil })
}

// Callback implements [sdk.Notifier].
func (q *Queues) Callback(h sdk.Stream, fn func()) error {
	s, err := q.live(h, "a callback")
	if err != nil {
		return err
	}
	s.push(step{work: func() error {
		fn()
		return nil
	}})
	return nil
}

// Hold implements [sdk.Gatekeeper].
func (q *Queues) Hold(h sdk.Stream) (sdk.Gate, error) {
	open := make(chan struct{})
	if err := q.Callback(h, func() { <-open }); err != nil {
		return 0, err
	}
	return q.gates.Add(open), nil
}

// Release implements [sdk.Gatekeeper].
func (q *Queues) Release(g sdk.Gate) error {
	open, ok := q.gates.Remove(g)
	if !ok {
		return unknown("gate", uint64(g))
	}
	close(open)
	return nil
}

// Close opens all gates, and blocks until the queued work has run.
func (q *Queues) Close() error {
	for _, open := range q.gates.Drain() {
		close(open)
	}
	q.workers.Wait()
	return nil
}
