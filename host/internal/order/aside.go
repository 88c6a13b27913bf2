package order

import (
	"context"
	"errors"
	"slices"

	"github.com/backplane/backplane/host/internal/damage"
	"github.com/backplane/backplane/sdk"
)

// The methods here serve the calls that name no stream, such as Resize. Those usually queue their work on the
// stream that wrote the memory last. That stream may be capturing for another goroutine, and then the work must
// stay out of the capture.

// Streamless is what a capture calls such work when it refuses it.
const Streamless = "work that names no stream"

// OnProducer calls work with a stream that follows all work on the span, and is in no capture. work queues only
// what a capture refuses, and may be called a second time if the first stream has begun to capture meanwhile. The
// caller has entered the device.
func (s Span) OnProducer(ctx context.Context, work func(*Stream) error) error {
	st := s.Storage
	on := func(stream *Stream) error {
		defer stream.Release()
		if err := stream.RefuseCapture(Streamless); err != nil {
			return err
		}
		if err := stream.FollowAll(ctx, st); err != nil {
			return err
		}
		return work(stream)
	}
	producer, err := st.Producer(ctx)
	if err != nil {
		return err
	}
	if s.WrittenInCapture() {
		producer.Release()
		return sdk.Errorf(sdk.ErrCapture, "a capture in progress writes the memory, so its data is not there yet")
	}
	if err := on(producer); !errors.Is(err, sdk.ErrCapture) {
		return err
	}
	aside, err := st.Device().newAside()
	if err != nil {
		return err
	}
	return on(aside)
}

// WrittenInCapture reports whether a capture in progress has work that writes the span.
func (s Span) WrittenInCapture() bool {
	producer := s.Storage.producer.Load()
	if producer == nil || !producer.TryRetain() {
		return false
	}
	defer producer.Release()
	c, _ := producer.capturing() // A failure shows in the next call on the stream.
	return c != nil && slices.ContainsFunc(s.uses(damage.Writes), c.script.Touches)
}

// newAside returns a new stream that the program does not know, which the caller releases. One that all callers
// shared would make each of them wait for the others' gates.
func (d *Device) newAside() (*Stream, error) {
	s, err := d.NewStream(0)
	if err == nil {
		s.aside = true
	}
	return s, err
}

// Producer returns the stream of the last write, or else the one that allocated it. If that is
// gone, it returns another, made to wait for it: the default stream, unless that is capturing. The caller releases
// the result, and has entered the device.
func (st *Storage) Producer(ctx context.Context) (s *Stream, err error) {
	last := st.producer.Load()
	if last != nil && last.TryRetain() {
		return last, nil
	}
	d := st.Device()
	if last == nil {
		d.Default.Retain()
		return d.Default, nil
	}
	if err = d.Default.follow(ctx, position{last, unbounded}); err == nil {
		d.Default.Retain()
		return d.Default, nil
	}
	if !errors.Is(err, sdk.ErrCapture) {
		return nil, err
	}
	if s, err = d.newAside(); err != nil {
		return nil, err
	}
	if err := s.follow(ctx, position{last, unbounded}); err != nil {
		s.Release()
		return nil, err
	}
	return s, nil
}

// ReadyEverywhere makes the first use of st on any other stream come after the work that s has been given so far.
// st was allocated on s, and nobody else has it yet. The caller has entered the device.
func (st *Storage) ReadyEverywhere(ctx context.Context, s *Stream) error {
	switch {
	case st.block != nil:
		st.inherited.seq = s.submitted.Load()
	case s.aside:
		return st.Wait(ctx) // The program cannot order its streams after one that it does not know.
	}
	return nil
}
