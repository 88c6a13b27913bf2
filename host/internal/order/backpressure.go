package order

import (
	"cmp"
	"context"
	"slices"

	"github.com/backplane/backplane/internal/base/interrupt"
	"github.com/backplane/backplane/sdk"
)

// A driver has a queue of bounded size for each stream. When that queue is full, the next call blocks inside the
// driver, with the driver's own locks held. That stops other streams too, and no deadline can interrupt it. So the host
// never lets the queue fill. Now and then it records a fence, called a checkpoint. A caller that is too far ahead of
// the device waits for the oldest checkpoint, and holds no lock meanwhile.
const (
	// checkpointsPerQueue is how many checkpoints a full queue holds.
	checkpointsPerQueue = 4
	// reserve is how many slots the program's work leaves free, for the fences that the host itself needs.
	reserve  = 8
	minDepth = 4 * reserve
)

// window is the part of a stream's work that may still be in the driver's queue. It counts slots of that queue. Most
// operations take one slot, but some are only counted by the host and take none, and a product or a large payload takes
// more. The stream's mutex guards the window.
type window struct {
	// slotless counts the submitted operations that took no slot.
	slotless uint64
	// extra counts the slots that operations took beyond their first.
	extra uint64
	// start is how many slots are known to be free again, because their work has finished or failed.
	start uint64
	// checkpoints are the fences that were recorded after start, the oldest first.
	checkpoints []checkpoint
	// free is how many slots the stream may have taken in all before the host looks at the window again.
	free uint64
}

// checkpoint is a fence, with the number of slots that the stream had taken when the fence was recorded.
type checkpoint struct {
	*Fence
	slots uint64
}

// usableDepth returns how many unfinished operations one stream may have, or zero if the backend sets no bound.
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

// dropUpTo frees the slots of the checkpoints that have passed, now that the stream has passed the operation seq.
func (w *window) dropUpTo(seq uint64) {
	passed := 0
	for ; passed < len(w.checkpoints) && w.checkpoints[passed].Seq <= seq; passed++ {
		w.start = max(w.start, w.checkpoints[passed].slots)
		w.checkpoints[passed].Release()
	}
	w.checkpoints = slices.Delete(w.checkpoints, 0, passed)
	w.start = max(w.start, seq-min(seq, w.slotless)) // Of the first seq operations, at most slotless took no slot.
}

// slotsLocked returns how many slots the stream has taken since it was made.
func (s *Stream) slotsLocked() uint64 { return s.submitted.Load() + s.window.extra - s.window.slotless }

// hasRoomLocked reports whether the driver's queue has a slot for one more of the program's operations.
func (s *Stream) hasRoomLocked() bool {
	return s.slotsLocked() < s.window.free || s.moveWindowLocked()
}

// moveWindowLocked records a checkpoint if one is due, and reports whether the queue has room.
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

// watchBacklogLocked has the reclaimer find out how far the stream has come, if the program has not waited for a long
// time. Otherwise the journal would have to keep every operation of a program that never waits.
func (s *Stream) watchBacklogLocked() {
	if s.submitted.Load() >= s.finished.Load()+backlogInterval && s.fenceTailLocked() == nil {
		s.Device.reclaimer.addWatcher(watcher{Position: s.tail.Position, fence: s.tail.retain(), then: &countdown{task: func() {}}})
	}
}

// latest returns how many slots the stream had taken at its newest checkpoint.
func (w *window) latest() uint64 {
	if n := len(w.checkpoints); n > 0 {
		return w.checkpoints[n-1].slots
	}
	return w.start
}

// checkpointLocked records a checkpoint, if the stream has taken at least since slots after the newest one.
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

// isFullLocked reports whether even the slots that are reserved for the host's fences are taken.
func (s *Stream) isFullLocked() bool {
	return !s.hasRoomLocked() && s.slotsLocked() >= s.window.start+s.Device.queueDepth
}

// waitForRoom blocks until the oldest checkpoint has passed, which frees the slots before it. The caller holds no lock.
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
		return nil // Another caller has waited for all the checkpoints.
	}
	defer oldest.Release()
	err := interrupt.Wait(ctx, func(ctx context.Context) error { return oldest.waitAs(ctx, housekeeping) })
	if err != nil && !IsWorkFailure(err) {
		return cmp.Or(d.Instance.Err(), err)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.window.dropUpTo(oldest.Seq)
	return nil
}
