package order

import (
	"context"

	"github.com/backplane/backplane/host/internal/damage"
	"github.com/backplane/backplane/sdk"
)

// Loan keeps a storage for another library, and keeps it mapped even if the device is lost.
type Loan struct {
	Storage *Storage
	// Consumer is the stream on which that library's work runs, if there is one. The loan holds a
	// reference to it.
	Consumer *Stream
	// Reclaim is set if the backend must be told that the loan is over.
	Reclaim bool
}

// Begin lends st, to which the caller has a reference. It fails only if the device has shut down.
func (l *Loan) Begin(st *Storage) error {
	if st.Segment != nil && !st.Segment.object.TryRetain() {
		return st.heap.dev.Instance.Err()
	}
	st.ledger.Record.Share()
	st.Retain()
	l.Storage = st
	return nil
}

// Cancel ends a loan that no consumer has used, and hands its reference to the storage to the caller.
func (l *Loan) Cancel() *Storage {
	st := l.Storage
	if l.Consumer != nil {
		l.Consumer.Release()
	}
	if l.Reclaim {
		st.Retain()
		l.endWhenIdle()
	} else if st.Segment != nil {
		st.Segment.object.Release()
	}
	return st
}

// End ends a loan whose consumer has queued all its work. It does not block, and is safe on any thread.
func (l Loan) End() { l.Storage.soon(l.end) }

func (l Loan) end() {
	st, s := l.Storage, l.Consumer
	if s != nil {
		// If the stream is capturing, the count still has to move, for the work before the capture.
		st.note(s.countUnseenWork(), false)
		s.Release()
	}
	if l.Reclaim || (s != nil && s.Device != st.heap.dev) {
		l.endWhenIdle() // Such a consumer's stream does not end with the storage's device.
		return
	}
	seg := st.Segment
	st.Release()
	if seg != nil {
		seg.object.Release()
	}
}

func (l Loan) endWhenIdle() {
	st := l.Storage
	d, seg := st.heap.dev, st.Segment
	d.disposeAfter(st.pending(nil, position.finished), func() {
		if l.Reclaim {
			d.Note("reclaim", d.Driver.Reclaim(seg.Memory))
		}
		st.Release()
		seg.object.Release()
	})
}

// TryProducer returns the stream of the last write, which the caller releases, if another library
// can carry on there with no more ado. Otherwise it returns nil. It calls no driver.
func (st *Storage) TryProducer() *Stream {
	s := st.inherited.stream
	if s == nil || st.producer.Load() != s || s.MayCapture() || !s.TryRetain() {
		return nil
	}
	return s
}

// IsReadyOn reports whether work on s comes after all work on st anyway. It calls no driver.
func (st *Storage) IsReadyOn(s *Stream) bool {
	return st.onlyOn(s) && st.producer.Load() == s && !s.MayCapture()
}

// Receive prepares s for another library's work on a span. With order it follows all the work on its storage;
// without, only that of the memory's previous owners. The caller has entered the device.
func (s *Stream) Receive(ctx context.Context, span Span, order bool) error {
	st, accesses := span.Storage, []Access{span.Access(damage.Reads)}
	if !order {
		if err := s.followPreviousOwners(ctx, accesses); err != nil {
			return err
		}
	}
	c, err := s.capturing()
	if err == nil && order {
		err = s.followProducer(ctx, st, c)
	}
	if err == nil && order {
		err = s.FollowAll(ctx, st)
	}
	if err == nil && c != nil {
		c.keep(s, accesses)
		c.script.Add(0, damage.Plain, appendUses(nil, accesses))
	}
	return err
}

// followProducer covers what the count of operations cannot see: work that was captured, and
// other libraries' work on the producer's stream. c is the capture that s is in.
func (s *Stream) followProducer(ctx context.Context, st *Storage, c *capture) error {
	p := st.producer.Load()
	if p == nil || p == s || !p.TryRetain() {
		return nil
	}
	defer p.Release()
	theirs, err := p.capturing()
	switch {
	case err != nil:
		return err
	case theirs != nil && theirs != c:
		return sdk.Errorf(sdk.ErrCapture, "the producer's stream is capturing and the consumer's is not in that capture")
	case theirs != nil || (c == nil && p.exposed.Load()):
		return s.FollowStream(ctx, p)
	}
	return nil
}
