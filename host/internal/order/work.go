package order

import (
	"cmp"
	"context"
	"runtime/debug"

	"github.com/backplane/backplane/host/internal/damage"
	"github.com/backplane/backplane/sdk"
)

// Callback queues a call of fn. A panic in fn is a failure of queued work.
func (s *Stream) Callback(ctx context.Context, fn func()) error {
	return s.Submit(ctx, Operation{Uncapturable: "a callback"}, nil, func() error {
		// The program may take the callback as its sign that the work before is done. A fence there lets the host find out
		// at once whether that work failed.
		shown := s.followed // The callback also shows that the streams which s follows have come that far.
		var before Position
		if s.usedMemory {
			if err := s.checkpointLocked(0); err != nil {
				return err
			}
			s.usedMemory, before = false, s.End()
		}
		callback := s.mayFailLocked()
		s.willWaitLocked()
		return s.Device.Driver.Callback(s.Handle, func() {
			defer func() {
				if p := recover(); p != nil {
					callback.fail(sdk.Errorf(sdk.ErrWorkFailed, "a callback panicked: %v\n%s", p, debug.Stack()))
				}
			}()
			before.signal()
			for _, p := range shown {
				p.signal()
			}
			fn()
		})
	})
}

// MarkUsed says that work which the host cannot see may use a on s, at any time from now on.
func (s *Stream) MarkUsed(ctx context.Context, a Access) error {
	a.assumed = true
	return s.Submit(ctx, Operation{Kind: damage.Mark}, []Access{a}, func() error {
		if s.capture.Load() == nil {
			a.Resource.AddUse(Position{s, Unbounded}, false)
		}
		return s.takeNoSlotLocked()
	})
}

// takeNoSlotLocked is the call that Submit makes for an operation which gives the backend nothing.
func (s *Stream) takeNoSlotLocked() error {
	if s.capture.Load() == nil {
		s.window.slotless++
	}
	return nil
}

// CountWork counts the work that other code has just queued on s as one operation, which uses a.
func (s *Stream) CountWork(ctx context.Context, a Access) error {
	return s.Submit(ctx, Operation{}, []Access{a}, s.takeNoSlotLocked)
}

// SliceCopy is the name under which a capture refuses a copy from or to a Go slice.
const SliceCopy = "a copy of a Go slice"

// Write has the backend copy src to dst, whose bytes are those of a. That call blocks, so it cannot run under the
// stream's lock. It is counted both before and after instead, so that no wait in between is taken to cover it. The
// caller has entered the device.
func (s *Stream) Write(ctx context.Context, a Access, dst sdk.Region, src []byte) error {
	d := s.Device
	if err := s.beforeBlockingCopy(ctx, a, func() {}); err != nil {
		return err
	}
	t, err := d.addUnfinished(&s.lane, a.uses(damage.Overwrites)...)
	if err != nil {
		return err
	}
	_, err = s.claim(ctx, func() error { return d.Driver.Write(ctx, s.Handle, dst, src) })
	end := s.CountUnseenWork() // The backend may still have the write queued.
	a.Resource.AddUse(end, true)
	d.finish(t, end.Seq, err)
	return cmp.Or(err, d.Instance.Err())
}

// Read has the backend copy src, whose bytes are those of a, to dst. It blocks, and reports a failure as a wait for the
// stream does. The caller has entered the device.
func (s *Stream) Read(ctx context.Context, a Access, dst []byte, src sdk.Region) error {
	var counted int32
	defer func() { a.Resource.reading.Add(-counted) }()
	if err := s.beforeBlockingCopy(ctx, a, func() { counted = 1; a.Resource.reading.Add(1) }); err != nil {
		return err
	}
	return s.report(s.claim(ctx, func() error { return s.Device.Driver.Read(ctx, s.Handle, dst, src) }))
}

// beforeBlockingCopy puts the access of a blocking copy through Submit's checks. If the driver's queue is bounded, it
// also waits for the stream's earlier work. It calls admitted under the stream's lock, once the checks have passed.
func (s *Stream) beforeBlockingCopy(ctx context.Context, a Access, admitted func()) error {
	err := s.Submit(ctx, Operation{Uncapturable: SliceCopy}, []Access{a}, func() error { admitted(); return nil })
	if err != nil || s.Device.queueDepth == 0 {
		return err
	}
	// The backend's own wait would leave an event in the driver's queue each time that a caller gives it up.
	if err := s.WaitUpTo(ctx, Unbounded); !IsWorkFailure(err) {
		return err
	}
	return nil
}
