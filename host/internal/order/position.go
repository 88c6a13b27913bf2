package order

import (
	"math"
	"sync/atomic"
)

// position is an operation on a stream, by its number.
type Position struct {
	Stream *Stream
	Seq    uint64
}

// unbounded is the position of foreign work, which may be queued at any time.
const Unbounded = math.MaxUint64

// finished reports whether the work up to p is over, so that what it used can be reused.
func (p Position) Finished() bool { return p.Stream == nil || p.Seq <= p.Stream.finished.Load() }

// needsNoWait is finished for a caller that would otherwise wait. The race checker must see a
// wait unless the program has made one already.
func (p Position) needsNoWait() bool {
	s := p.Stream
	if s == nil || s.timeline == nil {
		return p.Finished()
	}
	return p.Seq <= s.awaited.Load() || (s.finished.Load() == Unbounded && s.Device.checker.IsOver(s.timeline))
}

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
