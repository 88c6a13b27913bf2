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
func (d *Device) OnProducer(ctx context.Context, a Access, work func(*Stream) error) error {
	on := func(stream *Stream) error {
		defer stream.Release()
		if err := stream.RefuseCapture(Streamless); err != nil {
			return err
		}
		if err := stream.FollowAll(ctx, a.Resource); err != nil {
			return err
		}
		return work(stream)
	}
	producer, err := d.ProducerOf(ctx, a.Resource)
	if err != nil {
		return err
	}
	if a.WrittenInCapture() {
		producer.Release()
		return sdk.Errorf(sdk.ErrCapture, "a capture in progress writes the memory, so its data is not there yet")
	}
	if err := on(producer); !errors.Is(err, sdk.ErrCapture) {
		return err
	}
	aside, err := d.newAside()
	if err != nil {
		return err
	}
	return on(aside)
}

// WrittenInCapture reports whether a capture in progress has work that writes the span.
func (a Access) WrittenInCapture() bool {
	producer := a.Resource.producer.Load()
	if producer == nil || !producer.TryRetain() {
		return false
	}
	defer producer.Release()
	c, _ := producer.capturing() // A failure shows in the next call on the stream.
	return c != nil && slices.ContainsFunc(a.uses(damage.Writes), c.Script.Touches)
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
func (d *Device) ProducerOf(ctx context.Context, r *Resource) (s *Stream, err error) {
	last := r.producer.Load()
	if last != nil && last.TryRetain() {
		return last, nil
	}
	if last == nil {
		d.Default.Retain()
		return d.Default, nil
	}
	if err = d.Default.Follow(ctx, Position{last, Unbounded}); err == nil {
		d.Default.Retain()
		return d.Default, nil
	}
	if !errors.Is(err, sdk.ErrCapture) {
		return nil, err
	}
	if s, err = d.newAside(); err != nil {
		return nil, err
	}
	if err := s.Follow(ctx, Position{last, Unbounded}); err != nil {
		s.Release()
		return nil, err
	}
	return s, nil
}

// IsAside reports whether the host made the stream for such a call, so that the program does not know it.
func (s *Stream) IsAside() bool { return s.aside }
