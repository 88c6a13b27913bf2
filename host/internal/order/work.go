package order

import (
	"cmp"
	"context"
	"runtime/debug"

	"github.com/backplane/backplane/host/internal/damage"
	"github.com/backplane/backplane/sdk"
)

// The methods here each queue one operation. The caller holds a reference to every span's storage.

// Copy queues a copy between spans of the same size. uncapturable is as for [Stream.Submit].
func (s *Stream) Copy(ctx context.Context, dst, src Span, uncapturable string) error {
	return s.Submit(ctx, []Access{dst.Access(damage.Overwrites), src.Access(damage.Reads)}, uncapturable, func() error {
		if dst.Size == 0 {
			return nil
		}
		return s.queuer().Copy(s.Handle, dst.Region(), src.Region())
	})
}

// CopyPeer queues a copy from another device of the same instance.
func (s *Stream) CopyPeer(ctx context.Context, dst, src Span) error {
	op := operation{uncapturable: "a peer copy", kind: damage.Peer}
	return s.submit(ctx, &op, []Access{dst.Access(damage.Overwrites), src.Access(damage.Reads)}, func() error {
		return s.Device.Driver.CopyPeer(s.Handle, dst.Region(), src.Storage.Device().Ordinal, src.Region())
	})
}

// Fill queues repeating the low width bytes of pattern over dst.
func (s *Stream) Fill(ctx context.Context, dst Span, pattern uint32, width int) error {
	return s.Submit(ctx, []Access{dst.Access(damage.Overwrites)}, Capturable, func() error {
		if dst.Size == 0 {
			return nil
		}
		return s.queuer().Fill(s.Handle, dst.Region(), pattern, width)
	})
}

// Callback queues fn. A panic in it is a failure of queued work.
func (s *Stream) Callback(ctx context.Context, fn func()) error {
	return s.Submit(ctx, nil, "a callback", func() error {
		// The program may take the callback as its sign that the work before is done. A fence there lets the host find out
		// at once whether that work failed.
		signals := s.usedMemory
		if signals {
			if err := s.checkpointLocked(0); err != nil {
				return err
			}
			s.usedMemory = false
		}
		before := position{s, s.submitted.Load()}
		callback := s.mayFailLocked()
		s.willWaitLocked()
		return s.Device.Driver.Callback(s.Handle, func() {
			defer func() {
				if p := recover(); p != nil {
					callback.fail(sdk.Errorf(sdk.ErrWorkFailed, "a callback panicked: %v\n%s", p, debug.Stack()))
				}
			}()
			if signals {
				before.signal()
			}
			fn()
		})
	})
}

// MarkUsed says that work which the host cannot see will use a on s, at any time from now on.
func (s *Stream) MarkUsed(ctx context.Context, a Access) error {
	a.assumed = true
	return s.submit(ctx, &operation{kind: damage.Mark}, []Access{a}, func() error {
		if s.capture.Load() == nil {
			a.resource.note(position{s, unbounded}, false)
		}
		return s.takeNoPlaceLocked()
	})
}

// takeNoPlaceLocked is the call of an operation that gives the backend nothing.
func (s *Stream) takeNoPlaceLocked() error {
	if s.capture.Load() == nil {
		s.window.placeless++
	}
	return nil
}

// CountWork counts work that other code has queued on s as one operation, which uses a.
func (s *Stream) CountWork(ctx context.Context, a Access) error {
	return s.Submit(ctx, []Access{a}, Capturable, s.takeNoPlaceLocked)
}

// SliceCopy is what a capture calls the copies that it refuses.
const SliceCopy = "a copy of a Go slice"

// Write lets the backend copy src to dst. That blocks, so it runs outside the stream's lock,
// and is counted before and after. The caller has entered the device.
func (s *Stream) Write(ctx context.Context, dst Span, src []byte) error {
	d := s.Device
	if err := s.beforeBlockingCopy(ctx, dst.Access(damage.Writes)); err != nil {
		return err
	}
	t, err := d.addUnfinished(&s.lane, dst.uses(damage.Overwrites)...)
	if err != nil {
		return err
	}
	_, err = s.claim(ctx, func() error { return d.Driver.Write(ctx, s.Handle, dst.Region(), src) })
	end := s.countUnseenWork() // The backend may still have the write queued.
	dst.Storage.note(end, true)
	d.finish(t, end.seq, err)
	return cmp.Or(err, d.Instance.Err())
}

// Read is Write in the other direction. It is a wait for the stream too.
func (s *Stream) Read(ctx context.Context, dst []byte, src Span) error {
	if err := s.beforeBlockingCopy(ctx, src.Access(damage.Reads)); err != nil {
		return err
	}
	return s.report(s.claim(ctx, func() error { return s.Device.Driver.Read(ctx, s.Handle, dst, src.Region()) }))
}

func (s *Stream) beforeBlockingCopy(ctx context.Context, a Access) error {
	err := s.Submit(ctx, []Access{a}, SliceCopy, func() error { return nil })
	if err != nil || s.Device.queueDepth == 0 {
		return err
	}
	// The backend's own wait would leave an event in the queue each time that it is given up.
	if err := s.waitUpTo(ctx, unbounded); !IsWorkFailure(err) {
		return err
	}
	return nil
}
