package order

import (
	"cmp"
	"errors"
	"maps"
	"slices"
	"sync/atomic"

	"github.com/backplane/backplane/host/internal/damage"
	"github.com/backplane/backplane/host/internal/tape"
	"github.com/backplane/backplane/internal/base/lock"
	"github.com/backplane/backplane/sdk"
)

// capture collects what the work captured on some streams uses, for its graph to keep.
type capture struct {
	dev *Device
	// origin is where a capture of our own began.
	origin *Stream
	// foreign is the vendor's number for a capture that other code began, or zero.
	foreign uint64
	// script lists what the captured work uses.
	script *damage.Script
	// tape and ownPool are nil for a foreign capture. sharedPool is nil unless the program has named one.
	tape                *tape.Tape
	ownPool, sharedPool *GraphPool
	ended               atomic.Bool

	// mu guards the fields below and the capture's temporaries, and keeps a capture of our own from ending while a stream joins.
	mu lock.Mutex[lock.Capture]
	// kept has a reference to each resource.
	kept map[*resource]Access
	// members are the streams that joined, each with a reference. For a foreign capture they are
	// the streams on which it was seen, with none, and the device's mutex guards them.
	members []*Stream
	// tentative has the temporaries in that state. No more are added once ending is set.
	tentative map[*Temporary]struct{}
	ending    bool
	// held has the blocks that temporaries have left, and that no other may have in this capture.
	held []tentative
	// moves has the temporaries that have settled somewhere else.
	moves []tape.Move
}

// keep makes the graph keep what a captured operation on s uses.
func (c *capture) keep(s *Stream, accesses []Access) {
	if len(accesses) == 0 {
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, a := range accesses {
		if a.writes() {
			a.resource.setProducer(s)
		}
		if st := a.Storage; st != nil && st.lease.capture == c {
			a = Span{Storage: st.lease.backing}.Access(a.mode) // The temporary may be gone before the graph is.
		}
		c.keepLocked(a)
	}
}

func (c *capture) keepLocked(a Access) {
	before, known := c.kept[a.resource]
	if !known {
		a.resource.Retain()
	}
	c.kept[a.resource] = a.with(before)
}

// discard lets go of all that the capture keeps, when there is no graph to take it over.
func (c *capture) discard() {
	c.script.Close()
	releaseAll(c.take())
}

// take hands over the references that the capture holds.
func (c *capture) take() []Access {
	c.mu.Lock()
	defer c.mu.Unlock()
	defer clear(c.kept)
	return slices.Collect(maps.Values(c.kept))
}

// MayCapture is false if s is sure not to be in a capture. It calls no driver.
func (s *Stream) MayCapture() bool { return s.exposed.Load() || s.capture.Load() != nil }

// capturing returns the capture that s is in, or nil.
func (s *Stream) capturing() (*capture, error) {
	c := s.capture.Load()
	if (c != nil && c.foreign == 0) || !s.exposed.Load() {
		return c, nil
	}
	return s.foreignCapture()
}

// IsCapturing reports whether s is in a capture, whoever began it.
func (s *Stream) IsCapturing() (bool, error) {
	c, err := s.capturing()
	return c != nil, err
}

// RefuseCapture returns an error that names what, if s is in a capture.
func (s *Stream) RefuseCapture(what string) error {
	c, err := s.capturing()
	if c != nil {
		return errCapturing(what)
	}
	return err
}

// BeginCapture makes s record its work in place of running it. pool may be nil.
func (s *Stream) BeginCapture(pool *GraphPool) error {
	d := s.Device
	if pool != nil {
		if err := pool.beginCapture(); err != nil {
			return err
		}
	}
	c := &capture{
		dev: d, origin: s, script: new(damage.Script), tape: tape.New(&d.Driver), ownPool: &GraphPool{heap: &d.Memory}, sharedPool: pool,
		kept: map[*resource]Access{}, tentative: map[*Temporary]struct{}{},
	}
	err := s.beginCapture(c)
	if err != nil {
		c.endTemporaries()
	}
	return err
}

func (s *Stream) beginCapture(c *capture) error {
	d := s.Device
	defer s.excludeClaims()()
	s.mu.Lock()
	defer s.mu.Unlock()
	current, err := s.checkOpenLocked()
	if err != nil {
		return err
	}
	if current != nil {
		return errCapturing("beginning a capture")
	}
	d.captures.Add(1)
	err = s.enterCaptureLocked(c, func() error { return d.Driver.BeginCapture(s.Handle) })
	if err != nil {
		d.captures.Add(-1)
	}
	return err
}

// enterCaptureLocked first fences the end of the real work, which cannot be done once begin has
// made the stream capture.
func (s *Stream) enterCaptureLocked(c *capture, begin func() error) error {
	if err := s.fenceTailLocked(); err != nil {
		return err
	}
	if err := begin(); err != nil {
		return err
	}
	s.frozen = true
	s.capture.Store(c)
	return nil
}

// joinLocked is a wait for the captured record f. current is the capture that s is in.
func (s *Stream) joinLocked(current *capture, f *Fence) error {
	c, d := f.capture, s.Device
	wait := func() error {
		if c.tape != nil {
			return c.tape.WaitEvent(s.Handle, f.handle)
		}
		return d.Driver.WaitEvent(s.Handle, f.handle)
	}
	if c.foreign != 0 {
		d.AnyCapture() // It notices if c has ended.
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case c.ended.Load():
		return sdk.Errorf(sdk.ErrCapture, "the event was recorded in a capture that has ended")
	case c.dev != d:
		return sdk.Errorf(sdk.ErrCapture, "a capture cannot span devices")
	case current == c:
		return wait()
	case current != nil:
		return sdk.Errorf(sdk.ErrCapture, "a wait cannot merge two captures")
	case c.foreign != 0:
		s.exposed.Store(true)
		return wait()
	}
	err := s.enterCaptureLocked(c, wait)
	if err == nil {
		s.Retain()
		c.members = append(c.members, s)
	}
	return err
}

// EndCapture ends the capture that began on s, also if it fails. The caller closes the graph,
// and has entered the device.
func (s *Stream) EndCapture() (*Graph, error) {
	c := s.capture.Load()
	if c == nil || c.origin != s {
		return nil, errNoCapture
	}
	return s.endCapture(c.settleTemporaries())
}

// endCapture is EndCapture once the temporaries are settled. If refusal is not nil, it makes no graph and returns that.
func (s *Stream) endCapture(refusal error) (*Graph, error) {
	d := s.Device
	s.mu.Lock()
	c := s.capture.Load()
	if c == nil || c.origin != s {
		s.mu.Unlock()
		return nil, errNoCapture
	}
	c.mu.Lock()
	c.ended.Store(true)
	members, moves := c.members, c.moves
	if len(moves) > 0 && !c.repeatableLocked() {
		refusal = cmp.Or(refusal, errCannotMove)
	}
	c.mu.Unlock()
	// No member may queue work between the backend's end and its own.
	for _, member := range members {
		member.mu.Lock()
	}
	h, err := d.Driver.EndCapture(s.Handle)
	if first := h; err == nil && (refusal != nil || len(moves) > 0) {
		defer d.disposeAfter(nil, d.Objects.Add(func() error { return d.Driver.DestroyGraph(first) }).Close)
		if err = refusal; err == nil {
			h, err = c.tape.Recapture(s.Handle, moves)
		}
	}
	c.tape.Clear()
	for _, member := range append(members, s) {
		member.frozen = false
		member.capture.Store(nil)
		member.mu.Unlock()
	}
	d.captures.Add(-1)
	for _, member := range members {
		member.Release()
	}
	c.endTemporaries()
	if err != nil {
		c.discard()
		return nil, err
	}
	return c.newGraph(h), nil
}

var (
	errNoCapture  = sdk.Errorf(sdk.ErrCapture, "no capture began on this stream")
	errAbandoned  = sdk.Errorf(sdk.ErrCapture, "the capture was abandoned")
	errCannotMove = sdk.Errorf(sdk.ErrCapture, "a buffer that was allocated in the capture is still in use, and shares its memory with a temporary. "+
		"It cannot be moved, because another library got the handle of a stream during the capture. Take the handle, or allocate the buffer, before the capture")
)

// AbandonCapture ends and discards the capture that began on s, if there is one.
func (s *Stream) AbandonCapture() {
	if _, err := s.endCapture(errAbandoned); !errors.Is(err, sdk.ErrCapture) {
		s.Device.Note("end capture", err)
	}
}
