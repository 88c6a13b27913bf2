package order

import "context"

// Stop implements [supervise.Device].
func (d *Device) Stop() error {
	if _, last := d.calls.Close(); last {
		close(d.idle)
	}
	return d.Fail("close", d.openGates())
}

// Drain implements [supervise.Device].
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

// drain ignores failures. They do not make closing fail, and other streams may still be running.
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

// Destroy implements [supervise.Device]. Memory that was lent out stays until it is returned.
func (d *Device) Destroy() {
	if d.trace != nil {
		d.trace.Stop()
	}
	for _, s := range d.Streams() {
		Position{s, Unbounded}.dropSignalsUpTo()
	}
	d.releaseForeignGraphs()
	d.reclaimer.flush()
	for busy := true; busy; {
		busy, _ = d.disposer.wait(context.Background()) // Only its context makes it fail.
	}
	d.Objects.Close()
}
