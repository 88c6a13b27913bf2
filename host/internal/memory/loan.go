package memory

import "github.com/backplane/backplane/host/internal/order"

// Loan keeps a storage for another library that has it through DLPack. The memory stays mapped until the loan is
// over, even if the device is lost.
type Loan struct {
	Storage *Storage
	// Consumer is the stream on which that library's work runs, or nil. The loan holds a reference to the stream.
	Consumer *order.Stream
	// Reclaim is set if the backend has pinned the memory's address for the loan, and must be told when the loan is over.
	Reclaim bool
}

// Begin lends st, to which the caller has a reference. It fails only if the device has shut down.
func (l *Loan) Begin(st *Storage) error {
	if st.Segment != nil && !st.Segment.Object.TryRetain() {
		return st.Device().Instance.Err()
	}
	st.Ledger.Record.Share()
	st.Retain()
	l.Storage = st
	return nil
}

// Cancel ends a loan that no consumer has used. The caller gets the loan's reference to the storage.
func (l *Loan) Cancel() *Storage {
	st := l.Storage
	if l.Consumer != nil {
		l.Consumer.Release()
	}
	if l.Reclaim {
		st.Retain()
		l.endWhenIdle()
	} else if st.Segment != nil {
		st.Segment.Object.Release()
	}
	return st
}

// End ends a loan whose consumer has queued all its work. A deleter calls End, so End does not block, and is safe on
// any thread.
func (l Loan) End() { l.Storage.soon(l.end) }

func (l Loan) end() {
	st, consumer := l.Storage, l.Consumer
	if consumer != nil {
		// The consumer's work did not pass through the host. Counting it now makes the memory wait for that work.
		st.AddUse(consumer.CountUnseenWork(), false)
		consumer.Release()
	}
	// A stream of another device is not drained when the storage's device shuts down, so the loan has to outlast its work.
	if l.Reclaim || (consumer != nil && consumer.Device != st.Device()) {
		l.endWhenIdle()
		return
	}
	seg := st.Segment
	st.Release()
	if seg != nil {
		seg.Object.Release()
	}
}

// endWhenIdle gives up the loan's references once all work on the storage has finished.
func (l Loan) endWhenIdle() {
	st := l.Storage
	d, seg := st.Device(), st.Segment
	d.DisposeAfter(st.Pending(nil), func() {
		if l.Reclaim {
			d.Log("reclaim", d.Driver.Reclaim(seg.Memory))
		}
		st.Release()
		seg.Object.Release()
	})
}
