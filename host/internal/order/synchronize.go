package order

import (
	"cmp"
	"context"
)

// Synchronize blocks until the work that all streams have been given so far has finished, and until what was waiting
// for that work is released. It reports the failure of one stream, and leaves any others for later waits. The caller
// has entered the device.
func (d *Device) Synchronize(ctx context.Context) error {
	// A fault of the whole device shows only if the backend is asked about something, so one stream must look busy.
	d.Default.CountUnseenWork()
	// All ends are fixed before the first wait. Otherwise other goroutines could keep adding work to the later streams.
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
	// Catching up may have ended a loan to another library. That memory now waits for the library's work, which has a
	// later position than the ends above.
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
		// A stream reports a failure only once, so only the failure that this call returns is taken from its stream.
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

// maxOrphans bounds how many failures of closed streams wait for a report. Any further one shows only when its data is
// read.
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

// streamEnd is how far Synchronize has to wait for one stream. fence covers the stream's first seq operations, and is
// nil if those have finished.
type streamEnd struct {
	seq   uint64
	fence *Fence
	err   error
}

// end returns the end of the stream's work so far. For a capturing stream, that is the end of the real work before the
// capture.
func (s *Stream) end(ctx context.Context) (end streamEnd) {
	end.seq = s.submitted.Load()
	end.fence, end.err = s.Tail(ctx)
	return end
}
