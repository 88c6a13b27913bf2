package order

import (
	"cmp"
	"context"
	"slices"

	"github.com/backplane/backplane/sdk"
)

// A driver whose queue is full blocks the next call while it holds its own locks, which stops
// other streams and every deadline. So the host never lets it fill: it records a checkpoint now
// and then, and a producer that is too far ahead waits for the oldest, holding no lock.
const (
	checkpointsPerQueue = 4
	// reserve is the room that producers leave for the host's own fences.
	reserve  = 8
	minDepth = 4 * reserve
)

// window is the part of a stream's work that may still be in the driver's queue. It counts in
// places, which are the submitted operations that really took one. The stream's mutex guards it.
type window struct {
	// placeless counts the other operations.
	slotless uint64
	// start is how many places are known to be free again, whether or not their work failed.
	start uint64
	// checkpoints are the fences after start, the oldest first.
	checkpoints []checkpoint
	// free is how many places may be taken in all before the next look.
	free uint64
}

type checkpoint struct {
	*Fence
	slots uint64
}

func (d *Device) usableDepth() uint64 {
	depth, _ := d.Info.Properties.Int(sdk.PropQueueDepth)
	if depth <= 0 {
		return 0
	}
	if d.trace != nil {
		depth /= 3 // The trace records an event before and after each operation.
	}
	return uint64(max(depth, minDepth))
}

// dropUpTo notes that the stream has passed the operation seq.
func (w *window) dropUpTo(seq uint64) {
	passed := 0
	for ; passed < len(w.checkpoints) && w.checkpoints[passed].Seq <= seq; passed++ {
		w.start = max(w.start, w.checkpoints[passed].slots)
		w.checkpoints[passed].Release()
	}
	w.checkpoints = slices.Delete(w.checkpoints, 0, passed)
	w.start = max(w.start, seq-min(seq, w.slotless)) // At most that many of them took no place.
}

func (s *Stream) slotsLocked() uint64 { return s.submitted.Load() - s.window.slotless }

func (s *Stream) hasRoomLocked() bool {
	return s.slotsLocked() < s.window.free || s.moveWindowLocked()
}

// moveWindowLocked records a checkpoint if one is due, and reports whether there is room.
func (s *Stream) moveWindowLocked() bool {
	w, depth := &s.window, s.Device.queueDepth
	if depth == 0 {
		s.watchBacklogLocked()
		w.free = s.slotsLocked() + backlogInterval
		return true
	}
	interval := depth / checkpointsPerQueue
	if s.checkpointLocked(interval) != nil {
		return true // The operation itself will meet whatever is wrong, and report it.
	}
	w.free = min(w.latest()+interval, w.start+depth-reserve)
	return s.slotsLocked() < w.free
}

// backlogInterval is how many operations a stream without a bounded queue takes between two looks at its backlog.
const backlogInterval = 8192

// watchBacklogLocked has the reclaimer find out how far the stream is, if the program has not waited for long.
// Otherwise the journal would keep every operation of a program that never waits.
func (s *Stream) watchBacklogLocked() {
	if s.submitted.Load() >= s.finished.Load()+backlogInterval && s.fenceTailLocked() == nil {
		s.Device.reclaimer.addWatcher(watcher{Position: s.tail.Position, fence: s.tail.retain(), then: newCountdown(func() {})})
	}
}

func (w *window) latest() uint64 {
	if n := len(w.checkpoints); n > 0 {
		return w.checkpoints[n-1].slots
	}
	return w.start
}

// checkpointLocked records one if at least that many places were taken since the last.
func (s *Stream) checkpointLocked(since uint64) error {
	w := &s.window
	w.dropUpTo(s.finished.Load())
	if s.slotsLocked() < w.latest()+since {
		return nil
	}
	if err := s.fenceTailLocked(); err != nil {
		return err
	}
	w.checkpoints = append(w.checkpoints, checkpoint{s.tail.retain(), s.slotsLocked()})
	return nil
}

// isFullLocked reports whether even the reserve is used up.
func (s *Stream) isFullLocked() bool {
	return !s.hasRoomLocked() && s.slotsLocked() >= s.window.start+s.Device.queueDepth
}

// waitForRoom blocks until the oldest checkpoint has passed.
func (s *Stream) waitForRoom(ctx context.Context) error {
	d := s.Device
	if err := d.Enter(); err != nil {
		return err
	}
	defer d.Exit()
	var oldest *Fence
	s.mu.Lock()
	if len(s.window.checkpoints) > 0 {
		oldest = s.window.checkpoints[0].retain()
	}
	s.mu.Unlock()
	if oldest == nil {
		return nil // Another producer has waited for them all.
	}
	defer oldest.Release()
	if err := oldest.waitAs(ctx, housekeeping); err != nil && !IsWorkFailure(err) {
		return cmp.Or(d.Instance.Err(), err)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.window.dropUpTo(oldest.Seq)
	return nil
}
