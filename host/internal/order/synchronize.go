package order

import (
	"cmp"
	"context"
)

// Synchronize blocks until the work queued so far on all streams has finished, and what waited
// for it is released. It reports one stream's failure. The caller has entered the device.
func (d *Device) Synchronize(ctx context.Context) error {
	// A fault of the whole device shows only if the backend is asked about something.
	d.Default.CountUnseenWork()
	// The ends are fixed first, or waiting for one stream would let work pile up on the next.
	ends := map[*Stream]streamEnd{}
	defer func() {
		for _, end := range ends {
			end.fence.Release()
		}
	}()
	for _, s := range d.Streams() {
		ends[s] = s.end(ctx)
	}
	err := d.CatchUp(ctx)
	// That may have ended a loan, whose memory now waits for a later position.
	for _, p := range d.Awaited() {
		if old, ok := ends[p.Stream]; ok && p.Seq > old.seq && p.Seq != Unbounded {
			old.fence.Release()
			ends[p.Stream] = p.Stream.end(ctx)
		}
	}
	for s, end := range ends {
		if end.fence != nil {
			end.err = end.fence.Wait(ctx)
		}
		// A stream reports a failure once, so none is asked whose answer would be dropped.
		if err == nil && IsWorkFailure(end.err) {
			end.err = s.takeFailure(ctx, end.fence, end.err)
		}
		err = cmp.Or(err, end.err)
	}
	if err = cmp.Or(err, d.CatchUp(ctx)); err != nil {
		return err
	}
	return d.takeOrphan()
}

// maxOrphans bounds the failures of closed streams that wait for a report. The rest stay with their data alone.
const maxOrphans = 64

// takeOrphan returns the oldest failure of a closed stream that nobody has been told of, if any.
func (d *Device) takeOrphan() (failure error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if len(d.orphans) > 0 {
		failure, d.orphans = d.orphans[0], d.orphans[1:]
	}
	return failure
}

// streamEnd is a fence that covers a stream's first seq operations, if they need one.
type streamEnd struct {
	seq   uint64
	fence *Fence
	err   error
}

// end leaves a capture alone. The end of a capturing stream is that of its real work, from before the capture.
func (s *Stream) end(ctx context.Context) (end streamEnd) {
	end.seq = s.submitted.Load()
	end.fence, end.err = s.Tail(ctx)
	return end
}
