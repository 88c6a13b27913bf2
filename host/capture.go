package host

import (
	"errors"
	"sync"

	"github.com/backplane/backplane/sdk"
)

// capture collects what the work captured on a stream uses, for its graph to keep.
type capture struct {
	dev *Device
	// origin is where a capture of our own began.
	origin *queue
	// foreign is the vendor's number for a capture that other code began.
	foreign uint64

	mu    sync.Mutex
	ended bool
	// members are the other streams in the capture, retained. For a foreign one
	// they are the streams on which it was seen.
	members []*queue
	kept    map[*resource]access
}

func (c *capture) keep(q *queue, accesses []access) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, a := range accesses {
		r := a.resource
		before, known := c.kept[r]
		if !known {
			r.refs.Add(1)
		}
		c.kept[r] = access{r, a.holder, a.writes || before.writes}
		if a.writes {
			r.setProducer(q)
		}
	}
}

// take hands over the references that the capture holds.
func (c *capture) take() []access {
	c.mu.Lock()
	defer c.mu.Unlock()
	accesses := make([]access, 0, len(c.kept))
	for _, a := range c.kept {
		accesses = append(accesses, a)
	}
	clear(c.kept)
	return accesses
}

func releaseAll(accesses []access) {
	for _, a := range accesses {
		a.holder.release()
	}
}

// mayCapture is false if q is sure not to be in a capture. It calls no driver.
func (q *queue) mayCapture() bool { return q.exposed.Load() || q.capture.Load() != nil }

// capturing returns the capture that q is in, or nil.
func (q *queue) capturing() (*capture, error) {
	c := q.capture.Load()
	if (c != nil && c.foreign == 0) || !q.exposed.Load() {
		return c, nil
	}
	return q.foreignCapture()
}

func (q *queue) refuseCapture(what string) error {
	c, err := q.capturing()
	if c != nil {
		return errCapturing(what)
	}
	return err
}

// IsCapturing reports whether work queued on s is being captured, by Backplane
// or by the stream's owner.
func (s *Stream) IsCapturing() (bool, error) {
	const op = "is capturing"
	if err := s.enter(); err != nil {
		return false, s.q.dev.fail(op, err)
	}
	defer s.exit()
	c, err := s.q.capturing()
	return c != nil, s.q.dev.fail(op, err)
}

// BeginCapture makes s record copies, fills and launches instead of
// running them, until [Stream.EndCapture]. Other streams join by waiting for an
// event recorded in the capture, and s must wait for them before it ends. A call
// that cannot be captured is refused and leaves the capture valid. It needs
// [sdk.CapCapture].
func (s *Stream) BeginCapture() error { return s.q.dev.fail("begin capture", s.beginCapture()) }

func (s *Stream) beginCapture() error {
	q, d := s.q, s.q.dev
	if err := d.need(sdk.CapCapture); err != nil {
		return err
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	switch c, err := q.ready(s); {
	case err != nil:
		return err
	case c != nil:
		return errCapturing("beginning a capture")
	}
	c := &capture{dev: d, origin: q, kept: map[*resource]access{}}
	d.captures.Add(1)
	err := q.enterCapture(c, func() error { return d.drv.BeginCapture(q.handle) })
	if err != nil {
		d.captures.Add(-1)
	}
	return err
}

// enterCapture needs q's lock. It first marks the end of the real work, which
// cannot be done once the stream is capturing.
func (q *queue) enterCapture(c *capture, begin func() error) error {
	before, err := q.tailLocked()
	if err == nil {
		err = begin()
	}
	if err != nil {
		before.release()
		return err
	}
	q.frozen = before
	q.capture.Store(c)
	return nil
}

func (q *queue) leaveCapture() {
	q.frozen.release()
	q.frozen = nil
	q.capture.Store(nil)
}

// join is a wait for the captured record m. It needs q's lock; current is the
// capture that q is in.
func (q *queue) join(current *capture, m *mark) error {
	c, d := m.capture, q.dev
	wait := func() error { return d.drv.WaitEvent(q.handle, m.handle) }
	if c.foreign != 0 {
		d.anyCapture() // Notices if it has ended.
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case c.ended:
		return sdk.Errorf(sdk.ErrCapture, "the event was recorded in a capture that has ended")
	case c.dev != d:
		return sdk.Errorf(sdk.ErrCapture, "a capture cannot span devices")
	case current == c:
		return wait()
	case current != nil:
		return sdk.Errorf(sdk.ErrCapture, "a wait cannot merge two captures")
	case c.foreign != 0:
		q.exposed.Store(true)
		return wait()
	}
	err := q.enterCapture(c, wait)
	if err == nil {
		q.refs.Add(1)
		c.members = append(c.members, q)
	}
	return err
}

// EndCapture ends the capture that began on s and returns its graph, which the
// caller closes. If it fails, the capture is over all the same, and every stream
// and buffer is usable.
func (s *Stream) EndCapture() (*Graph, error) {
	const op = "end capture"
	if err := s.enter(); err != nil {
		return nil, s.q.dev.fail(op, err)
	}
	defer s.exit()
	g, err := s.q.endCapture()
	return g, s.q.dev.fail(op, err)
}

func (q *queue) endCapture() (*Graph, error) {
	d := q.dev
	q.mu.Lock()
	c := q.capture.Load()
	if c == nil || c.origin != q {
		q.mu.Unlock()
		return nil, errNoCapture
	}
	c.mu.Lock()
	c.ended = true
	members := c.members
	c.mu.Unlock()
	// No member may queue work between the backend's end and its own.
	for _, member := range members {
		member.mu.Lock()
	}
	h, err := d.drv.EndCapture(q.handle)
	for _, member := range append(members, q) {
		member.leaveCapture()
		member.mu.Unlock()
	}
	d.captures.Add(-1)
	for _, member := range members {
		member.release()
	}
	if err != nil {
		releaseAll(c.take())
		return nil, err
	}
	return d.newGraph(h, c.take()), nil
}

var errNoCapture = sdk.Errorf(sdk.ErrCapture, "no capture began on this stream")

func (q *queue) abandonCapture() {
	if g, err := q.endCapture(); err == nil {
		g.plan.release()
	} else if !errors.Is(err, sdk.ErrCapture) {
		q.dev.note("end capture", err)
	}
}

// Capture returns the graph of the work that fn queues, which the caller closes.
// The capture is ended and discarded if fn fails or panics.
func (s *Stream) Capture(fn func() error) (*Graph, error) {
	if fn == nil {
		return nil, s.q.dev.fail("capture", errNil("function"))
	}
	if err := s.BeginCapture(); err != nil {
		return nil, err
	}
	finished := false
	defer func() {
		if !finished && s.enter() == nil {
			s.q.abandonCapture()
			s.exit()
		}
	}()
	if err := fn(); err != nil {
		return nil, err
	}
	finished = true
	return s.EndCapture()
}
