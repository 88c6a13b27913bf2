package soft

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/backplane/backplane/sdk"
)

// record is what one call of RecordEvent makes. A wait holds the record and not the event, so recording the event
// again, or destroying it, does not change the wait.
type record struct {
	// done is closed when the stream reaches the record.
	done chan struct{}
	// at is the time of that moment, if the event has timing, and err is the stream's failure at that moment. Both are
	// set before done is closed.
	at  time.Time
	err error
	// A record that was made in a capture has none of the fields above. It has the capture, and its point in the
	// capture.
	capture *capture
	covers  clock
}

func (r *record) complete() bool {
	select {
	case <-r.done:
		return true
	default:
		return false
	}
}

// event is what an [sdk.Event] stands for. latest is nil until the event is recorded.
type event struct {
	timing bool
	latest atomic.Pointer[record]
}

// NewEvent implements [sdk.Device].
func (q *Queues) NewEvent(opts sdk.EventOptions) (sdk.Event, error) {
	return q.events.Add(&event{timing: opts.Timing}), nil
}

// DestroyEvent implements [sdk.Device].
func (q *Queues) DestroyEvent(h sdk.Event) error {
	if _, ok := q.events.Remove(h); !ok {
		return unknown("event", uint64(h))
	}
	return nil
}

// RecordEvent implements [sdk.Device].
func (q *Queues) RecordEvent(eh sdk.Event, sh sdk.Stream) error {
	e, err := lookup(&q.events, eh, "event")
	if err != nil {
		return err
	}
	s, err := lookup(&q.streams, sh, "stream")
	if err != nil {
		return err
	}
	r := new(record)
	if !q.captured(s, func(c *capture) { c.mark(s, r) }) {
		r.done = make(chan struct{})
		s.push(step{then: func(s *stream) {
			r.err = s.failure
			if e.timing {
				r.at = time.Now()
			}
			close(r.done)
		}})
	}
	e.latest.Store(r)
	return nil
}

// WaitEvent implements [sdk.Device].
func (q *Queues) WaitEvent(s sdk.Stream, e sdk.Event) error { return q.WaitEventOf(s, q, e) }

// WaitEventOf is WaitEvent for an event that belongs to owner, the Queues of another device. A device can implement
// [sdk.Peer.WaitPeerEvent] with it.
func (q *Queues) WaitEventOf(sh sdk.Stream, owner *Queues, eh sdk.Event) error {
	s, err := lookup(&q.streams, sh, "stream")
	if err != nil {
		return err
	}
	e, err := lookup(&owner.events, eh, "event")
	if err != nil {
		return err
	}
	switch r := e.latest.Load(); {
	case r == nil:
	case r.capture != nil && owner == q:
		return q.join(s, r)
	case r.capture != nil || s.capture.Load() != nil:
		return sdk.Errorf(sdk.ErrCapture, "a wait cannot cross the edge of a capture")
	case !r.complete() || r.err != nil:
		s.push(step{work: func() error {
			<-r.done
			return r.err
		}})
	}
	return nil
}

// latest returns the event's latest record, for a query or a wait by the host. The record is nil if the event was
// never recorded. A record from a capture gives an error, since it never completes.
func (q *Queues) latest(h sdk.Event) (*record, error) {
	e, err := lookup(&q.events, h, "event")
	if err != nil {
		return nil, err
	}
	r := e.latest.Load()
	if r != nil && r.capture != nil {
		return nil, sdk.Errorf(sdk.ErrCapture, "the event was recorded in a capture")
	}
	return r, nil
}

// QueryEvent implements [sdk.Device].
func (q *Queues) QueryEvent(h sdk.Event) (bool, error) {
	r, err := q.latest(h)
	if r == nil {
		return err == nil, err
	}
	if !r.complete() {
		return false, nil
	}
	return true, r.err
}

// SyncEvent implements [sdk.Device].
func (q *Queues) SyncEvent(ctx context.Context, h sdk.Event) error {
	r, err := q.latest(h)
	if r == nil {
		return err
	}
	if !r.complete() {
		select {
		case <-r.done:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return r.err
}

// Elapsed implements [sdk.Timer].
func (q *Queues) Elapsed(start, end sdk.Event) (time.Duration, error) {
	var at [2]time.Time
	for i, h := range [...]sdk.Event{start, end} {
		switch r, err := q.latest(h); {
		case err != nil:
			return 0, err
		case r == nil:
			return 0, sdk.ErrNotRecorded
		case !r.complete():
			return 0, sdk.ErrNotReady
		case r.at.IsZero():
			return 0, sdk.ErrNotTimed
		default:
			at[i] = r.at
		}
	}
	return at[1].Sub(at[0]), nil
}
