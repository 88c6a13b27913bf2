package order

import (
	"cmp"
	"maps"
	"slices"
	"sync/atomic"

	"github.com/backplane/backplane/host/internal/damage"
	"github.com/backplane/backplane/host/internal/tape"
	"github.com/backplane/backplane/internal/base/lock"
	"github.com/backplane/backplane/sdk"
)

// Capture is work that one or more streams record instead of running it. The capture keeps every resource that the work
// uses, until a graph takes those references over.
//
// Usually the host begins a capture, for package graph. A foreign capture is one that another library has begun on a
// stream whose handle it has. The host's work on that stream then goes into the other library's graph.
type Capture struct {
	// Root is the stream where the capture began. Root, Tape and recorder are nil for a foreign capture.
	Root *Stream
	// Tape remembers the captured calls, in case they have to be captured again with other addresses.
	Tape *tape.Tape
	// Script lists which bytes the captured work reads and writes.
	Script *damage.Script

	dev      *Device
	recorder Recorder
	// foreign is the vendor's number for a capture that other code began. It is zero for a capture that the host began.
	foreign uint64
	ended   atomic.Bool

	// mu guards the fields below, and keeps a capture that the host began from ending while a stream joins it.
	mu lock.Mutex[lock.Capture]
	// kept has the resources that the captured work uses, with a reference to each.
	kept map[*Resource]Access
	// members are the streams that have joined the capture, with a reference to each. For a foreign capture they are
	// the streams on which the host has seen it, with no references, and the device's mutex guards them.
	members []*Stream
}

// Recorder is how the layer that began a capture takes part in it. Package graph has the only implementation.
type Recorder interface {
	// Substitute returns the access that the graph should keep for a captured operation's access a. It takes no lock.
	Substitute(a Access) Access
	// Ended is called once, with no lock held, when the capture is over or has failed to begin.
	Ended()
}

// keep makes the graph keep the resources that a captured operation on s uses.
func (c *Capture) keep(s *Stream, accesses []Access) {
	if len(accesses) == 0 {
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, a := range accesses {
		if a.writes() {
			a.Resource.SetProducer(s)
		}
		if c.recorder != nil {
			a = c.recorder.Substitute(a)
		}
		c.keepLocked(a)
	}
}

// Keep makes the graph keep one more resource.
func (c *Capture) Keep(a Access) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.keepLocked(a)
}

func (c *Capture) keepLocked(a Access) {
	before, known := c.kept[a.Resource]
	if !known {
		a.Resource.Retain()
	}
	c.kept[a.Resource] = a.with(before)
}

// discard releases everything that the capture keeps. It is for a capture that no graph takes over.
func (c *Capture) discard() {
	c.Script.Close()
	ReleaseAll(c.take())
}

// take returns the accesses that the capture keeps. The caller gets the reference to each.
func (c *Capture) take() []Access {
	c.mu.Lock()
	defer c.mu.Unlock()
	defer clear(c.kept)
	return slices.Collect(maps.Values(c.kept))
}

// NewCapture returns a capture that is to begin on root.
func NewCapture(root *Stream, recorder Recorder) *Capture {
	d := root.Device
	return &Capture{Root: root, Tape: tape.New(&d.Driver), Script: new(damage.Script), dev: d, recorder: recorder,
		kept: map[*Resource]Access{}}
}

// Begin makes the root stream record its work instead of running it.
func (c *Capture) Begin() error {
	err := c.begin()
	if err != nil {
		c.recorder.Ended()
	}
	return err
}

func (c *Capture) begin() error {
	d, s := c.dev, c.Root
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

// End ends the capture, even if it fails to make a graph. It returns the backend's graph, and the accesses that the
// caller now has to keep for that graph. The caller has entered the device.
//
// moves says which buffers have left the address that the captured work has for them. If there are any, End throws the
// backend's first graph away, and captures the tape again with the new addresses. If refusal is not nil, End makes no
// graph and returns refusal.
func (c *Capture) End(moves []tape.Move, refusal error) (graph sdk.Graph, kept []Access, err error) {
	d, s := c.dev, c.Root
	s.mu.Lock()
	if !c.Has(s) {
		s.mu.Unlock()
		return 0, nil, ErrNoCapture
	}
	c.mu.Lock()
	c.ended.Store(true)
	members := c.members
	if len(moves) > 0 && !c.repeatableLocked() {
		refusal = cmp.Or(refusal, errCannotMove)
	}
	c.mu.Unlock()
	// Until the host has marked each member as out of the capture, no member may be given work.
	for _, member := range members {
		member.mu.Lock()
	}
	graph, err = d.Driver.EndCapture(s.Handle)
	if first := graph; err == nil && (refusal != nil || len(moves) > 0) {
		defer d.DisposeAfter(nil, d.Objects.Add(func() error { return d.Driver.DestroyGraph(first) }).Close)
		err = refusal
		if err == nil {
			graph, err = c.Tape.Recapture(s.Handle, moves)
		}
	}
	c.Tape.Clear()
	for _, member := range append(members, s) {
		member.frozen = false
		member.capture.Store(nil)
		member.mu.Unlock()
	}
	d.captures.Add(-1)
	for _, member := range members {
		member.Release()
	}
	c.recorder.Ended()
	if err != nil {
		c.discard()
		return 0, nil, err
	}
	return graph, c.take(), nil
}

var (
	// ErrNoCapture is the error for ending a capture on a stream where none began.
	ErrNoCapture  = sdk.Errorf(sdk.ErrCapture, "no capture began on this stream")
	errAbandoned  = sdk.Errorf(sdk.ErrCapture, "the capture was abandoned")
	errCannotMove = sdk.Errorf(sdk.ErrCapture,
		"a buffer that was allocated in the capture is still in use, and shares its memory with a temporary. "+
			"It cannot be moved, because another library got the handle of a stream during the capture. "+
			"Take the handle, or allocate the buffer, before the capture")
)

// Has reports whether s is in the capture.
func (c *Capture) Has(s *Stream) bool { return s.capture.Load() == c }

// Repeatable reports whether the tape has all of the captured work. It may not if other code can queue work on one
// of the capture's streams.
func (c *Capture) Repeatable() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.repeatableLocked()
}

func (c *Capture) repeatableLocked() bool {
	return !c.Root.exposed.Load() && !slices.ContainsFunc(c.members, func(s *Stream) bool { return s.exposed.Load() })
}
