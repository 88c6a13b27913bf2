package order

import (
	"errors"
	"math"
	"sort"
	"sync/atomic"

	"github.com/backplane/backplane/sdk"
)

// Position is an operation on a stream, by its number. The first operation has the number one. The zero Position stands
// for no work.
type Position struct {
	Stream *Stream
	Seq    uint64
}

// Unbounded is the number of work that other code may queue at any time. Such a position counts as finished only once
// its stream is closed and idle. A fence or a wait for it covers the work that the stream has at that moment.
const Unbounded = math.MaxUint64

// Finished reports whether the work up to p is known to be over, so that the memory it used can be reused. It calls no
// driver.
func (p Position) Finished() bool { return p.Stream == nil || p.Seq <= p.Stream.finished.Load() }

// needsNoWait is Finished for a caller that would otherwise wait. Under the race checker, only the program's own waits
// count as order. So there, a caller must still wait for work that only housekeeping has seen finish.
func (p Position) needsNoWait() bool {
	s := p.Stream
	if s == nil || s.timeline == nil {
		return p.Finished()
	}
	return p.Seq <= s.awaited.Load() || (s.finished.Load() == Unbounded && s.Device.checker.IsOver(s.timeline))
}

// raise sets count to at least to.
func raise(count *atomic.Uint64, to uint64) {
	for old := count.Load(); old < to && !count.CompareAndSwap(old, to); {
		old = count.Load()
	}
}

// End returns the position of the latest operation that was submitted to s.
func (s *Stream) End() Position { return Position{s, s.submitted.Load()} }

// NextLocked returns the position of the operation that is being submitted. It is for the call that Submit makes.
func (s *Stream) NextLocked() Position { return Position{s, s.submitted.Load() + 1} }

// Finished returns how many of the stream's operations are known to have finished.
func (s *Stream) Finished() uint64 { return s.finished.Load() }

// covers reports whether whoever comes after p also comes after other.
func (p Position) covers(other Position) bool { return p.Stream == other.Stream && p.Seq >= other.Seq }

// tryFence returns a fence that covers the real work up to p, which the caller releases. It returns nil if it would
// have to wait for the stream's lock or for room in the queue. The caller has entered the device.
func (p Position) tryFence() *Fence {
	s := p.Stream
	if !s.mu.TryLock() {
		return nil
	}
	defer s.mu.Unlock()
	return p.fenceLocked()
}

// fenceLocked is tryFence for a caller that has the stream's lock.
func (p Position) fenceLocked() *Fence {
	s := p.Stream
	checkpoints := s.window.checkpoints // The earliest fence that will do is the first to pass.
	if i := sort.Search(len(checkpoints), func(i int) bool { return checkpoints[i].Seq >= p.Seq }); i < len(checkpoints) {
		return checkpoints[i].retain()
	}
	if s.tail != nil && s.tail.Seq >= p.Seq {
		return s.tail.retain()
	}
	f, _, err := s.tailLocked()
	if !errors.Is(err, sdk.ErrCapture) {
		s.Device.Log("record", err)
	}
	return f
}

// poll reports whether the stream has passed p. If it has, the journal hears of any failure up to there.
func (p Position) poll() (passed bool) {
	d := p.Stream.Device
	if d.Enter() != nil {
		return false
	}
	defer d.Exit()
	p.Stream.mu.Lock()
	f := p.fenceLocked()
	p.Stream.mu.Unlock()
	defer f.Release()
	return f != nil && f.poll()
}
