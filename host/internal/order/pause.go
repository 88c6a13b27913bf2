package order

import (
	"context"
	"errors"
	"time"

	"github.com/backplane/backplane/host/internal/damage"
)

// WhileUnused calls fn at a moment when no work that the host knows of is using r, and has new work on r wait until fn has
// returned. NVIDIA's driver needs that to change the protection of memory, since it faults any access meanwhile. WhileUnused
// blocks. The caller has entered the device, and holds no lock.
//
// New work cannot simply wait from the start, because its caller may be about to open a gate that holds the older work. So
// each pause has a limit. If the older work outlasts it, the new work goes ahead, and the next pause is twice as long.
func (d *Device) WhileUnused(ctx context.Context, r *Resource, fn func() error) error {
	for limit := time.Millisecond; ; limit *= 2 {
		if called, err := d.tryWhileUnused(ctx, r, limit, fn); called || err != nil {
			return err
		}
		time.Sleep(time.Millisecond) // A longer gap would let a fast producer queue more than the next pause can finish.
	}
}

// tryWhileUnused pauses new work on r, and calls fn if the older work finishes within limit.
func (d *Device) tryWhileUnused(ctx context.Context, r *Resource, limit time.Duration, fn func() error) (called bool, err error) {
	resumed := make(chan struct{})
	if !r.pause.CompareAndSwap(nil, &resumed) {
		return false, awaitResumption(ctx, r.pause.Load())
	}
	defer close(resumed)
	defer r.pause.Store(nil)
	limited, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	err = d.waitForAll(limited, r, &r.reading)
	switch {
	case err == nil:
		return true, fn()
	case errors.Is(err, context.DeadlineExceeded):
		return false, ctx.Err()
	}
	return false, err
}

// admitUnlessPausedLocked is admitLocked, unless the operation must first wait for the pause that it returns.
func (s *Stream) admitUnlessPausedLocked(c *Capture, op *Operation, accesses []Access) (pause *chan struct{}, err error) {
	op.countPeerReads(accesses, 1)
	if c == nil {
		pause = pauseOf(accesses)
	}
	if pause == nil {
		err = s.admitLocked(c, op, accesses)
	}
	if pause != nil || err != nil {
		op.countPeerReads(accesses, -1)
	}
	return pause, err
}

// countPeerReads adds n to the reads that are under way on the accesses' resources, if op is a peer copy.
//
// A pause takes the locks of its own device's streams, and so waits for each operation that is past the check and not yet
// in its stream's count. It does not know a peer's streams, so a peer copy counts as a read for that time.
func (op *Operation) countPeerReads(accesses []Access, n int32) {
	if op.Kind == damage.Peer {
		for i := range accesses {
			accesses[i].Resource.reading.Add(n)
		}
	}
}

// pauseOf returns the pause of one of the accesses' resources, or nil if none has one or if a write will be refused anyway.
func pauseOf(accesses []Access) *chan struct{} {
	for i := range accesses {
		if pause := accesses[i].Resource.pause.Load(); pause != nil && refuseWrites(accesses, false) == nil {
			return pause
		}
	}
	return nil
}

// awaitResumption blocks until pause has ended. A nil pause has ended already.
func awaitResumption(ctx context.Context, pause *chan struct{}) error {
	if pause == nil {
		return nil
	}
	select {
	case <-*pause:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}
