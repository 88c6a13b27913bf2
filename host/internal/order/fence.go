package order

import (
	"context"
	"sync/atomic"

	"github.com/backplane/backplane/internal/base/lock"
	"github.com/backplane/backplane/internal/base/ref"
	"github.com/backplane/backplane/sdk"
)

// Fence is one record of one of the backend's events. It is recorded again only while it has a
// single holder, so it keeps its meaning for whoever waits for it.
type Fence struct {
	dev    *Device
	handle sdk.Event
	object *ref.Object
	refs   ref.Count
	// reusable is set if it was made with no options.
	reusable bool

	// position is that of the record itself.
	Position
	// capture is set if the record was captured, and so stands for no real work.
	capture *Capture
	// failures is the stream's log at the time of the record.
	failures *failureLog
	// passed is set once it was seen to complete with no failure. Under the race checker, only
	// the program's own waits count.
	passed atomic.Bool
	// failure is set once it was seen to complete with one, and the journal has been told.
	failure atomic.Pointer[error]
}

const maxUnusedFences = 256

// fenceCache keeps unused fences, since making an event costs several records.
type fenceCache struct {
	// mu guards spare.
	mu     lock.Mutex[lock.Leaf]
	unused []*Fence
}

func (c *fenceCache) take() (f *Fence) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if n := len(c.unused); n > 0 {
		f, c.unused = c.unused[n-1], c.unused[:n-1]
	}
	return f
}

func (c *fenceCache) put(f *Fence) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !f.reusable || len(c.unused) == maxUnusedFences {
		return false
	}
	f.Position, f.capture, f.failures = Position{}, nil, nil
	f.refs.Reset()
	c.unused = append(c.unused, f)
	return true
}

func (d *Device) newFence(opts sdk.EventOptions) (*Fence, error) {
	reusable := opts == sdk.EventOptions{}
	if reusable {
		if f := d.fences.take(); f != nil {
			return f, nil
		}
	}
	h, err := d.Driver.NewEvent(opts)
	if err != nil {
		return nil, err
	}
	f := d.adoptFence(h)
	f.reusable = reusable
	return f, nil
}

func (d *Device) adoptFence(h sdk.Event) *Fence {
	return &Fence{dev: d, handle: h, object: d.Objects.Add(func() error { return d.Driver.DestroyEvent(h) })}
}

// retain returns f, which may be nil, with one more reference.
func (f *Fence) retain() *Fence {
	if f != nil {
		f.refs.Retain()
	}
	return f
}

// Release gives up a reference. f may be nil.
func (f *Fence) Release() {
	if f != nil && f.refs.Release() && !f.dev.fences.put(f) {
		f.object.Close()
	}
}

// recordLocked makes *slot a fence for the work so far. c is the capture that s is in. If it
// fails, *slot is unchanged.
func (s *Stream) recordLocked(slot **Fence, opts sdk.EventOptions, c *Capture) (err error) {
	f := *slot
	if f == nil || !f.refs.Sole() {
		if f, err = s.Device.newFence(opts); err != nil {
			return err
		}
	}
	if c == nil {
		err = s.Device.Driver.RecordEvent(f.handle, s.Handle)
	} else {
		err = s.QueuerLocked().RecordEvent(f.handle, s.Handle)
	}
	if err != nil {
		if f != *slot {
			f.Release()
		}
		return err
	}
	if c == nil {
		s.submitted.Add(1)
	}
	f.Position, f.capture, f.failures = s.End(), c, s.failures.Load()
	if f.passed.Load() { // Looking first spares an atomic store, which is slow.
		f.passed.Store(false)
	}
	if f.failure.Load() != nil {
		f.failure.Store(nil)
	}
	if c == nil && s.claims.Load() > 0 {
		s.witness(f)
	}
	if f != *slot {
		(*slot).Release()
		*slot = f
	}
	return nil
}

// tailIsCurrentLocked reports whether the tail stands for all the stream's work.
func (s *Stream) tailIsCurrentLocked() bool {
	return s.frozen || (s.tail != nil && s.tail.Seq == s.submitted.Load() && !s.exposed.Load())
}

// fenceTailLocked makes the tail current. However many callers ask, it takes one place in the
// driver's queue until more work is submitted.
func (s *Stream) fenceTailLocked() error {
	const what = "waiting for earlier work"
	if s.tailIsCurrentLocked() {
		return nil
	}
	if err := s.RefuseCapture(what); err != nil {
		return err
	}
	if err := s.recordLocked(&s.tail, sdk.EventOptions{}, nil); err != nil {
		return err
	}
	// A foreign owner may have begun to capture meanwhile, and the record with it.
	err := s.RefuseCapture(what)
	if err != nil {
		s.tail.Release()
		s.tail = nil
	}
	return err
}

// Tail returns a fence for the work submitted so far, which the caller releases. It is nil if
// that is known to have finished. In a capture that began here, it is for the work before that.
// It blocks only if the queue is so full that even the reserve is used up.
func (s *Stream) Tail(ctx context.Context) (*Fence, error) {
	if s.IsIdle() {
		return nil, nil
	}
	for {
		s.mu.Lock()
		f, full, err := s.tailLocked()
		s.mu.Unlock()
		if !full {
			return f, err
		}
		if err := s.waitForRoom(ctx); err != nil {
			return nil, err
		}
	}
}

func (s *Stream) tailLocked() (f *Fence, full bool, err error) {
	if !s.tailIsCurrentLocked() && s.isFullLocked() {
		return nil, true, nil
	}
	if err := s.fenceTailLocked(); err != nil {
		return nil, false, err
	}
	return s.tail.retain(), false, nil
}
