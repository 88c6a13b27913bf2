package host

import (
	"cmp"
	"context"
	"sync/atomic"

	"github.com/backplane/backplane/host/internal/order"
	"github.com/backplane/backplane/sdk"
)

// Stream is a reference to a queue of work that runs in order. Different streams run independently of each other, and
// the default stream is no exception.
type Stream struct {
	dev    *Device
	core   *order.Stream
	closed atomic.Bool
	// shared is set on the device's own handle of its default stream, which nobody can close.
	shared bool
	// streamless is set on the handle that the host makes for a call which names no stream. Work that is queued through such
	// a handle never joins a capture.
	streamless bool
}

// uncapturable returns the name under which a capture refuses work that is queued through this handle, or "" if a
// capture takes such work.
func (s *Stream) uncapturable() string {
	if s.streamless {
		return order.Streamless
	}
	return ""
}

// StreamOptions qualifies a stream. Nil means the zero value.
type StreamOptions struct {
	// Priority is clamped to [Device.PriorityRange]. Higher is more urgent.
	Priority int
}

// DefaultStream returns the device's default stream. The device owns it, so closing it does nothing. It is an ordinary
// stream, and not the vendor's legacy default stream, which would wait for all others.
func (d *Device) DefaultStream() *Stream { return d.defaultStream }

// PriorityRange returns the least and the most urgent priority. Both are zero
// without [sdk.CapPriorities].
func (d *Device) PriorityRange() (lowest, highest int) { return d.core.Lowest, d.core.Highest }

func (d *Device) clamp(opts *StreamOptions) int {
	if opts == nil {
		return 0
	}
	return min(max(opts.Priority, d.core.Lowest), d.core.Highest)
}

// NewStream returns a new stream that no other caller gets. The caller closes it.
func (d *Device) NewStream(opts *StreamOptions) (*Stream, error) {
	return d.stream("new stream", 0, func() (*order.Stream, error) { return d.core.NewStream(d.clamp(opts)) })
}

// PooledStream returns the next of a few streams that all callers share, which is cheaper than making a new stream. The
// caller closes the result.
func (d *Device) PooledStream(opts *StreamOptions) (*Stream, error) {
	return d.stream("pooled stream", 0, func() (*order.Stream, error) { return d.core.PooledStream(d.clamp(opts)) })
}

// WrapStream returns a Stream for a stream that another library has made on this device. native is the vendor's handle.
// Backplane never destroys that stream, and the caller must close the result before the library does. WrapStream needs
// [sdk.CapNative].
func (d *Device) WrapStream(native uintptr) (*Stream, error) {
	return d.stream("wrap stream", sdk.CapNative, func() (*order.Stream, error) { return d.core.WrapStream(native) })
}

func (d *Device) stream(op string, needs sdk.Capabilities, get func() (*order.Stream, error)) (s *Stream, err error) {
	err = d.with(op, needs, func() error {
		got, err := get()
		if err == nil {
			s = &Stream{dev: d, core: got}
		}
		return err
	})
	return s, err
}

// Device returns the stream's device.
func (s *Stream) Device() *Device { return s.dev }

// ID returns a number that is the same for all references to one stream, and differs between streams.
func (s *Stream) ID() uint64 { return s.core.ID }

// Priority returns the stream's priority, which lies within [Device.PriorityRange].
func (s *Stream) Priority() int { return s.core.Priority }

// Native returns the vendor's handle for the stream, which is valid while the stream has a reference. It needs
// [sdk.CapNative]. Other code can capture the stream through that handle, so from then on every call on the stream asks
// the driver whether it is capturing.
func (s *Stream) Native() (native uintptr, err error) {
	err = s.with("native stream", func() error {
		if err := s.dev.need(sdk.CapNative); err != nil {
			return err
		}
		native = s.core.Expose()
		return nil
	})
	return native, err
}

// Retain returns another reference to the stream. The caller closes it.
func (s *Stream) Retain() (*Stream, error) {
	if !s.retain() {
		return nil, s.dev.fail("retain stream", errStreamClosed)
	}
	return &Stream{dev: s.dev, core: s.core}, nil
}

var errStreamClosed = order.ErrClosed("stream")

func (s *Stream) retain() bool { return !s.closed.Load() && s.core.TryRetain() }

// Close gives up this reference, and does not block. Work that is queued already still runs. If that work fails, the
// next [Device.Synchronize] reports the failure. Closing the last reference ends any capture that began on the stream.
func (s *Stream) Close() error {
	if s == nil || s.core == nil {
		return errNil("stream")
	}
	if s.shared {
		return nil
	}
	if s.closed.Swap(true) {
		return s.dev.fail("close stream", errStreamClosed)
	}
	s.core.Release()
	return nil
}

// checkOpen returns an error if this handle is closed. A call that only submits work needs no more than that. If the
// stream is closed just afterwards, the work is either refused or comes before the stream's last fence.
func (s *Stream) checkOpen() error {
	if s.closed.Load() {
		return cmp.Or(s.dev.core.Instance.Err(), errStreamClosed)
	}
	return nil
}

// enter keeps the stream and its device open until exit. It is for a call that does more than submit work.
func (s *Stream) enter() error {
	if err := s.dev.core.Enter(); err != nil {
		return err
	}
	if !s.shared && !s.retain() {
		s.dev.core.Exit()
		return errStreamClosed
	}
	return nil
}

func (s *Stream) exit() {
	if !s.shared {
		s.core.Release()
	}
	s.dev.core.Exit()
}

// with calls fn between enter and exit. op names the call in errors.
func (s *Stream) with(op string, fn func() error) error {
	if err := s.enter(); err != nil {
		return s.dev.fail(op, err)
	}
	defer s.exit()
	return s.dev.fail(op, fn())
}

// Query reports whether all the work that was queued on s has finished, and does not block. If it has, the error is the
// failure of any work since the stream last reported one.
func (s *Stream) Query() (done bool, err error) {
	err = s.with("query stream", func() (err error) {
		done, err = s.core.Query()
		return err
	})
	return done, err
}

// Synchronize blocks until the work that was queued on s so far has finished. It returns the failure of any work since
// the stream last reported one.
//
// If an earlier wait has seen that work finish, Synchronize calls no driver. With a context that cannot end, it uses
// the vendor's own wait, which wakes soonest.
func (s *Stream) Synchronize(ctx context.Context) error {
	if s.core.IsIdle() && !s.closed.Load() && s.dev.core.Instance.Alive() {
		return nil
	}
	return s.with("synchronize stream", func() error { return s.core.Synchronize(ctx) })
}

// Wait makes later work on s wait for the latest record of e, which may belong to any device. If e was recorded in a
// capture, s joins that capture.
//
// Wait does not block, with one exception: if e belongs to another backend and the device of s lacks [sdk.CapGates], it
// blocks until e is complete.
func (s *Stream) Wait(e *Event) error {
	return s.with("wait for event", func() error {
		if e == nil || e.dev == nil {
			return errNil("event")
		}
		return s.core.FollowEvent(s.dev.lifetime, &e.core)
	})
}

// WaitStream makes later work on s wait for the work that was queued on other so far. It does what [Stream.Wait] does,
// with an event of its own.
func (s *Stream) WaitStream(other *Stream) error {
	const op = "wait for stream"
	return s.with(op, func() error {
		if other == nil || other.core == nil {
			return errNil("stream")
		}
		if err := other.enter(); err != nil {
			return other.dev.fail(op, err)
		}
		defer other.exit()
		return s.core.FollowStream(s.dev.lifetime, other.core)
	})
}

// Callback queues a call of fn on the host. Later work on s waits until fn returns, and the callbacks of other streams
// may wait too. fn must not call the device. A panic in fn counts as a failure of queued work. Callback needs
// [sdk.CapCallbacks], and cannot be captured.
func (s *Stream) Callback(fn func()) error {
	err := cmp.Or(s.dev.need(sdk.CapCallbacks), s.checkOpen())
	if err == nil && fn == nil {
		err = errNil("function")
	}
	if err == nil {
		err = s.core.Callback(s.dev.lifetime, fn)
	}
	return s.dev.fail("callback", err)
}
