package hip

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"

	"github.com/backplane/backplane/internal/base/handle"
	"github.com/backplane/backplane/plugins/internal/gpu/driverapi"
	"github.com/backplane/backplane/sdk"
)

// events has those of all devices, since a stream may wait for a peer's.
var events handle.Table[sdk.Event, *event]

type event struct {
	handle sdk.Event
	device *device
	latest record
}

// record is one use of an event. Its stream is nil before the first.
type record struct {
	stream *stream
	// number orders the records of a device.
	number uint64
	// finished is set once it was seen to be, with no failure before it. The runtime is then not asked again.
	finished bool
	// capture and clock are set if it was made in a capture that began here.
	capture *capture
	clock   clock
}

func (d *device) NewEvent(opts sdk.EventOptions) (sdk.Event, error) {
	return d.adopt(d.Device.NewEvent(opts))
}

func (d *device) OpenEvent(token []byte) (sdk.Event, error) {
	return d.adopt(d.Device.OpenEvent(token))
}

func (d *device) adopt(h sdk.Event, err error) (sdk.Event, error) {
	if err == nil {
		events.Put(h, &event{handle: h, device: d})
	}
	return h, err
}

// pin returns an event and its latest record, whose stream does not start capturing until unpin.
func pin(h sdk.Event) (*event, record, error) {
	e, ok := events.Get(h)
	if !ok {
		return nil, record{}, sdk.Errorf(sdk.ErrInvalidArgument, "no event has the handle %d", h)
	}
	for r := e.snapshot(); r.stream != nil; r = e.snapshot() {
		r.stream.steady.RLock()
		if now := e.snapshot(); now.stream == r.stream {
			return e, now, nil
		}
		r.unpin() // It was moved meanwhile.
	}
	return e, record{}, nil
}

func (r record) unpin() {
	if r.stream != nil {
		r.stream.steady.RUnlock()
	}
}

func (e *event) snapshot() record {
	e.device.mu.Lock()
	defer e.device.mu.Unlock()
	return e.latest
}

func (e *event) unlinkLocked() {
	if s := e.latest.stream; s != nil {
		delete(s.events, e)
	}
}

func (d *device) DestroyEvent(h sdk.Event) error {
	e, r, err := pin(h)
	if err != nil {
		return err
	}
	defer r.unpin()
	events.Remove(h) // First, since the runtime may give the same handle to the next event.
	err = d.Device.DestroyEvent(h)
	d.mu.Lock()
	defer d.mu.Unlock()
	e.unlinkLocked()
	return err
}

func (d *device) RecordEvent(h sdk.Event, s sdk.Stream) error {
	e, r, err := pin(h)
	if err != nil {
		return err
	}
	defer r.unpin()
	return d.record(e, s)
}

func (d *device) record(e *event, h sdk.Stream) error {
	if err := d.Device.RecordEvent(e.handle, h); err != nil {
		return err
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	s := d.streamLocked(h)
	e.unlinkLocked()
	d.records++
	e.latest, s.events[e] = record{stream: s, number: d.records, capture: s.capture, clock: maps.Clone(s.clock)}, struct{}{}
	return nil
}

func (d *device) QueryEvent(h sdk.Event) (bool, error) {
	e, r, err := pin(h)
	if err != nil {
		return false, err
	}
	defer r.unpin()
	switch {
	case r.finished:
		return true, nil
	case r.capture != nil:
		return false, sdk.Errorf(sdk.ErrCapture, "the event was recorded in a capture, so it marks no real work")
	case d.isCapturing(r.stream):
		// That capture began elsewhere, so there was no chance to vacate the stream.
		return false, sdk.Errorf(sdk.ErrCapture, "another library is capturing the event's stream, and on HIP a query would ruin that")
	}
	return e.query(r)
}

func (e *event) query(r record) (bool, error) {
	done, err := e.device.Device.QueryEvent(e.handle)
	e.device.mu.Lock()
	defer e.device.mu.Unlock()
	// An event of another process has no record here, and may be recorded again unseen.
	if done && err == nil && r.stream != nil && e.latest.number == r.number {
		e.latest.finished = true
	}
	return done, err
}

// SyncEvent always polls. The runtime's own wait holds the event's lock, and so would
// block every query of it, and every stream that wants to wait for it.
func (d *device) SyncEvent(ctx context.Context, h sdk.Event) error {
	return driverapi.Poll(ctx, func() (bool, error) { return d.QueryEvent(h) })
}

func (d *device) WaitEvent(s sdk.Stream, h sdk.Event) error {
	return d.wait(s, h, func() error { return d.Device.WaitEvent(s, h) })
}

func (d *device) WaitPeerEvent(s sdk.Stream, peer int, h sdk.Event) error {
	return d.wait(s, h, func() error { return d.Device.WaitPeerEvent(s, peer, h) })
}

// wait makes call, the runtime's wait of s for h, unless that has nothing to wait for.
func (d *device) wait(s sdk.Stream, h sdk.Event, call func() error) error {
	e, r, err := pin(h)
	if err != nil {
		return err
	}
	if !r.finished && (r.capture != nil || e.device.isCapturing(r.stream)) {
		r.unpin()
		return d.join(d.streamOf(s), r, call)
	}
	defer r.unpin()
	switch {
	case r.finished:
		return nil
	case d.captures.Load() == 0 || d.captureOf(d.streamOf(s)) == nil:
		return call()
	}
	// The runtime would leave this wait out of the graph, and say nothing.
	if done, err := e.query(r); done || err != nil {
		return err
	}
	return sdk.Errorf(sdk.ErrCapture, "a capturing stream cannot wait for unfinished work outside its capture")
}

// vacate leaves s with no event that the runtime must still be asked about. Once s is
// capturing, a query of such an event would ruin the capture, and a wait would be refused.
// Those that have not finished are recorded again, on an extra stream that waits for them.
// The caller holds s.steady for writing.
func (d *device) vacate(s *stream) error {
	if d.isCapturing(s) {
		return nil
	}
	var extra sdk.Stream
	for _, e := range d.outstanding(s) {
		done, err := e.query(e.snapshot())
		if done || errors.Is(err, sdk.ErrCapture) { // It was recorded in another library's capture.
			continue
		}
		if err == nil && extra == 0 {
			// Each priority has hardware queues of its own, so at the lowest this wait stalls the fewest.
			lowest, _, _ := d.PriorityRange() // Without priorities it is zero.
			extra, err = d.NewStream(sdk.StreamOptions{Priority: lowest})
			if err == nil {
				defer d.DestroyStream(extra) //nolint:errcheck // Retiring a stream of our own cannot fail.
			}
		}
		if err == nil {
			err = d.Device.WaitEvent(extra, e.handle)
		}
		if err == nil {
			err = d.record(e, extra)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// outstanding returns the events of s that mark real work and may be unfinished, in stream order.
func (d *device) outstanding(s *stream) []*event {
	d.mu.Lock()
	defer d.mu.Unlock()
	all := slices.SortedFunc(maps.Keys(s.events), func(a, b *event) int { return cmp.Compare(a.latest.number, b.latest.number) })
	return slices.DeleteFunc(all, func(e *event) bool { return e.latest.finished || e.latest.capture != nil })
}
