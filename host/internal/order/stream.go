package order

import (
	"errors"
	"math"
	"sync/atomic"

	"github.com/backplane/backplane/host/internal/alloc"
	"github.com/backplane/backplane/host/internal/damage"
	"github.com/backplane/backplane/internal/base/handle"
	"github.com/backplane/backplane/internal/base/lock"
	"github.com/backplane/backplane/internal/base/ref"
	"github.com/backplane/backplane/internal/layer/race"
	"github.com/backplane/backplane/sdk"
)

// Stream is a stream of the backend, which any number of handles share.
//
// When its last reference goes it is retired: the end of its work is fenced, and the backend's
// stream is destroyed. When that work has finished, the device forgets it.
type Stream struct {
	Device   *Device
	ID       uint64
	Handle   sdk.Stream
	Priority int

	native uintptr
	object *ref.Object
	refs   ref.Count
	// cache has the free blocks that were last used here. The device heap's mutex guards it.
	cache alloc.Pool[*Segment]

	// submitted counts the operations, records among them. It changes only under mu.
	submitted atomic.Uint64
	// finished is the count up to which the work is known to be over, with no failure to report.
	finished atomic.Uint64
	// These two are for the race checker, and unused without it. awaited is the part of finished
	// that the program itself has waited for.
	timeline *race.Timeline
	awaited  atomic.Uint64

	// exposed is set once other code may queue work on the stream, or capture it.
	exposed atomic.Bool
	capture atomic.Pointer[capture]
	// failures is nil until the stream has an operation that can fail unknown to the backend.
	failures atomic.Pointer[failureLog]
	waiters  waitQueue
	// lane is the stream's part in the device's journal.
	lane damage.Lane
	// claims counts those that are open.
	claims atomic.Int32
	// beginningCaptures counts the calls of BeginCapture that are under way.
	beginningCaptures atomic.Int32
	// reported is set once the program has heard of a failure that the stream had when it was closed.
	reported atomic.Bool
	// aside is set if the program does not know the stream. What fails there is reported with its data alone.
	aside bool
	// progress is nil unless the device has a deadline for it.
	progress *progress

	// mu guards the fields below, and is held across each call that queues work.
	mu      lock.Mutex[lock.Stream]
	retired bool
	// tail is the latest fence that the host recorded for its own purposes, or nil. No other can
	// be recorded while the stream is frozen: in a capture that began here, and once retired.
	tail   *Fence
	frozen bool
	window window
	// usedMemory is set if an operation has used memory since the last callback.
	usedMemory bool
	// followed has the latest positions of a few other streams that this one waits for.
	followed [4]position
	launches launches
	// launch is reused, so that launching allocates nothing.
	launch sdk.Launch
	// ticket and uses are those of the operation that is being submitted.
	ticket ticket
	uses   []damage.Use
}

// position is an operation on a stream, by its number.
type position struct {
	stream *Stream
	seq    uint64
}

// unbounded is the position of foreign work, which may be queued at any time.
const unbounded = math.MaxUint64

// finished reports whether the work up to p is over, so that what it used can be reused.
func (p position) finished() bool { return p.stream == nil || p.seq <= p.stream.finished.Load() }

// needsNoWait is finished for a caller that would otherwise wait. The race checker must see a
// wait unless the program has made one already.
func (p position) needsNoWait() bool {
	s := p.stream
	if s == nil || s.timeline == nil {
		return p.finished()
	}
	return p.seq <= s.awaited.Load() || (s.finished.Load() == unbounded && s.Device.checker.IsOver(s.timeline))
}

func raise(count *atomic.Uint64, to uint64) {
	for old := count.Load(); old < to && !count.CompareAndSwap(old, to); {
		old = count.Load()
	}
}

// NewStream returns a stream, which the caller releases. The caller has entered the device.
func (d *Device) NewStream(priority int) (*Stream, error) {
	h, err := d.Driver.NewStream(sdk.StreamOptions{Priority: priority})
	if err != nil {
		return nil, err
	}
	s, err := d.adoptStream(h)
	if err != nil {
		return nil, err
	}
	s.Priority = priority
	d.mu.Lock()
	defer d.mu.Unlock()
	d.registerLocked(s)
	return s, nil
}

func (d *Device) adoptStream(h sdk.Stream) (s *Stream, err error) {
	s = &Stream{Device: d, ID: handle.Next(), Handle: h, object: d.Objects.Add(func() error { return d.Driver.DestroyStream(h) })}
	s.lane.Finished = &s.finished
	if d.Progress > 0 {
		s.progress = new(progress)
	}
	if d.checker != nil {
		s.timeline = d.checker.Timeline(h)
	}
	if d.Has(sdk.CapNative) {
		if s.native, err = d.Driver.NativeStream(h); err != nil {
			s.object.Close()
			return nil, err
		}
	}
	return s, nil
}

func (d *Device) registerLocked(s *Stream) {
	d.streams[s] = struct{}{}
	if d.Has(sdk.CapNative) {
		d.natives[s.native] = s
	}
}

// WrapStream returns the one Stream of a vendor's handle, which the caller releases. The caller
// has entered the device.
func (d *Device) WrapStream(native uintptr) (*Stream, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if s := d.natives[native]; s != nil && s.TryRetain() {
		return s, nil
	}
	h, err := d.Driver.WrapStream(native)
	if err != nil {
		return nil, err
	}
	s, err := d.adoptStream(h)
	if err != nil {
		return nil, err
	}
	// A default stream has several spellings.
	if same := d.natives[s.native]; same != nil && same.TryRetain() {
		s.object.Close()
		return same, nil
	}
	s.exposed.Store(true)
	d.registerLocked(s)
	return s, nil
}

// Expose returns the vendor's handle. From now on, other code may use the stream unseen.
func (s *Stream) Expose() uintptr {
	s.exposed.Store(true)
	return s.native
}

// Is reports whether native is the vendor's handle of s.
func (s *Stream) Is(native uintptr) bool { return s.Device.Has(sdk.CapNative) && s.native == native }

// Retain adds a reference for a caller that has one.
func (s *Stream) Retain() { s.refs.Retain() }

// TryRetain adds a reference, unless the last is gone.
func (s *Stream) TryRetain() bool { return s.refs.TryRetain() }

// Release gives up a reference. It does not wait for the stream's work.
func (s *Stream) Release() {
	if s.refs.Release() {
		s.close()
	}
}

func (s *Stream) close() {
	d := s.Device
	if d.Enter() != nil {
		return // The device destroys it.
	}
	defer d.Exit()
	s.AbandonCapture()
	if !s.retire() {
		d.reclaimer.retireLater(s)
	}
}

// retire returns false if the end of the work cannot be fenced yet, as in a foreign capture.
func (s *Stream) retire() bool {
	d := s.Device
	unfinished, err := s.freezeForGood()
	if err != nil {
		if errors.Is(err, sdk.ErrDeviceLost) {
			d.Note("close stream", err)
		}
		return false
	}
	d.mu.Lock()
	if d.natives[s.native] == s {
		delete(d.natives, s.native)
	}
	d.mu.Unlock()
	s.object.Close()
	if unfinished {
		d.reclaimer.watch(position{s, unbounded}, newCountdown(s.forget))
	} else {
		s.forget()
	}
	return true
}

func (s *Stream) freezeForGood() (unfinished bool, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	unfinished = s.exposed.Load() || s.submitted.Load() > s.finished.Load()
	if unfinished {
		err = s.fenceTailLocked()
	}
	s.retired, s.frozen = err == nil, err == nil
	return unfinished, err
}

// forget runs when a retired stream's work has finished.
func (s *Stream) forget() {
	d := s.Device
	if d.Instance.Err() != nil {
		return // The device is gone, so the work may not have finished. Durable memory must count as torn.
	}
	s.finished.Store(unbounded)
	s.mu.Lock()
	failure := s.tail.failed()
	s.tail.Release()
	s.window.dropUpTo(s.submitted.Load())
	s.tail, s.followed = nil, [len(s.followed)]position{}
	s.mu.Unlock()
	if s.progress != nil {
		s.progress.dropUpTo(unbounded)
	}
	position{s, unbounded}.dropSignalsUpTo()
	d.Memory.inherit(s)
	d.mu.Lock()
	defer d.mu.Unlock()
	delete(d.streams, s)
	if failure != nil && !s.aside && !s.reported.Swap(true) && len(d.orphans) < maxOrphans {
		d.orphans = append(d.orphans, failure)
	}
}
