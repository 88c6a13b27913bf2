package order

import (
	"context"
	"errors"
	"slices"

	"github.com/backplane/backplane/host/internal/damage"
	"github.com/backplane/backplane/sdk"
)

// This file serves the calls that name no stream, such as Resize. Such a call usually queues its work on the producer,
// which is the stream that wrote the memory last. But the producer may be capturing for another goroutine, and the
// call's work must stay out of that capture. The call then gets a stream of its own, called an aside.

// Streamless is the name under which a capture refuses the work of such a call.
const Streamless = "work that names no stream"

// OnProducer calls work with a stream that follows all the work on the resource of a, and that is in no capture.
// Everything that work queues must be uncapturable. If the first stream begins to capture meanwhile, it then refuses
// the work, and OnProducer calls work a second time with another stream. The caller has entered the device.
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

// WrittenInCapture reports whether a capture in progress has work that writes the bytes of a.
func (a Access) WrittenInCapture() bool {
	producer := a.Resource.producer.Load()
	if producer == nil || !producer.TryRetain() {
		return false
	}
	defer producer.Release()
	c, _ := producer.capturing() // A failure shows in the next call on the stream.
	return c != nil && slices.ContainsFunc(a.uses(damage.Writes), c.Script.Touches)
}

// newAside returns a new stream that the program does not know, which the caller releases. Each call gets its own,
// because on a shared stream one caller would have to wait for another caller's gate.
func (d *Device) newAside() (*Stream, error) {
	s, err := d.NewStream(0)
	if err == nil {
		s.aside = true
	}
	return s, err
}

// ProducerOf returns the stream that wrote r last, or else the stream that r was allocated on. If that stream has been
// closed, ProducerOf returns another that follows it: the default stream, or a new one if the default stream is
// capturing. The caller releases the result, and has entered the device.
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
