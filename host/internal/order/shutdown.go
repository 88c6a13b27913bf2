package order

import "context"

// Stop is the first step in shutting the device down. It refuses new calls, and opens the gates that would keep work
// from finishing.
func (d *Device) Stop() error {
	if _, last := d.calls.Close(); last {
		close(d.idle)
	}
	return d.Fail("close", d.openGates())
}

// Drain is the second step in shutting the device down. It blocks until the calls and the work that began before Stop
// are over.
func (d *Device) Drain(ctx context.Context) error {
	select {
	case <-d.idle:
	case <-ctx.Done():
		return ctx.Err()
	}
	streams := d.Streams()
	for _, s := range streams {
		s.AbandonCapture() // It takes the stream's lock, which waits out a submission in progress.
	}
	if err := d.openGates(); err != nil { // Such a submission may have closed one.
		return d.Fail("close", err)
	}
	for _, s := range streams {
		s.drain(ctx)
	}
	return ctx.Err()
}

// drain blocks until the stream's work is over. It ignores a failure of that work: closing does not report those, and
// the other streams must be drained all the same.
func (s *Stream) drain(ctx context.Context) {
	var end *Fence
	s.mu.Lock()
	if s.submitted.Load() > s.finished.Load() && s.fenceTailLocked() == nil {
		end = s.tail.retain()
	}
	s.mu.Unlock()
	if end != nil {
		defer end.Release()
		_ = end.waitAs(ctx, housekeeping)
	}
}

// Destroy is the last step in shutting the device down. It runs every release that was waiting for work, and destroys
// what the backend has made. Memory that was lent to another library stays until it is returned.
func (d *Device) Destroy() {
	if d.trace != nil {
		d.trace.Stop()
	}
	d.releaseForeignGraphs()
	d.reclaimer.flush()
	for busy := true; busy; {
		busy, _ = d.disposer.wait(context.Background()) // Only its context makes it fail.
	}
	d.Objects.Close()
}
