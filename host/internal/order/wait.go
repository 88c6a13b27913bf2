package order

import (
	"cmp"
	"context"
	"errors"

	"github.com/backplane/backplane/host/internal/damage"
	"github.com/backplane/backplane/internal/base/blame"
	"github.com/backplane/backplane/internal/driver"
	"github.com/backplane/backplane/sdk"
)

// observer says on whose behalf the host asks how far a stream is.
type observer bool

const (
	// program is a caller, whose later work is then ordered after what it has seen finish.
	program observer = false
	// housekeeping is the host itself. The race checker does not hear of it.
	housekeeping observer = true
)

func (d *Device) driverFor(who observer) *driver.Device {
	if who == housekeeping {
		return &d.unchecked
	}
	return &d.Driver
}

var errCapturedEvent = sdk.Errorf(sdk.ErrCapture, "the event was recorded in a capture, so it marks no real work")

// queryAs reports whether f is complete, and then the failure of any work before it.
func (f *Fence) queryAs(who observer) (bool, error) {
	if f.capture != nil {
		return false, errCapturedEvent
	}
	if f.passed.Load() {
		return true, nil
	}
	done, err := f.dev.driverFor(who).QueryEvent(f.handle)
	if done {
		err = f.complete(who, err)
	}
	return done, err
}

// poll reports whether f is complete, on the host's own behalf. The journal hears of any failure before it.
func (f *Fence) poll() bool {
	done, _ := unobtrusively(f.dev, func() (bool, error) { return f.queryAs(housekeeping) }) // The stream reports its failure itself.
	return done
}

// poll lets the journal hear of a failure up to p, if the stream has come that far, and reports whether it has.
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

// Wait blocks until f is complete, and returns the failure of any work before it. That stays
// for the stream's own next wait to report too. The caller has entered the device.
func (f *Fence) Wait(ctx context.Context) error { return f.waitAs(ctx, program) }

// WaitEagerly is Wait without taking turns with other waiters, which saves the time of waking
// each in turn. It is for a caller that bounds its own number of threads.
func (f *Fence) WaitEagerly(ctx context.Context) error {
	return f.complete(program, f.dev.Driver.SyncEvent(ctx, f.handle))
}

func (f *Fence) waitAs(ctx context.Context, who observer) error {
	if f.capture != nil {
		return errCapturedEvent
	}
	return f.complete(who, f.waitInBackend(ctx, who))
}

// complete ends a wait for f, to which the backend answered err. It returns the failure of any work before f.
func (f *Fence) complete(who observer, err error) error {
	if (err == nil && f.passed.Load()) || (err != nil && !IsWorkFailure(err)) {
		return err
	}
	s, own := f.Stream, f.failures.firstAfterWait(f.Seq, err)
	if err != nil || own.err != nil {
		first := cmp.Or(err, own.err)
		if f.failure.Load() == nil {
			s.judge(damage.Failure{After: s.finished.Load(), Seen: f.Seq, UpTo: f.Seq, Backend: err, Host: own.err, HostSeq: own.seq})
			f.failure.Store(&first)
		}
		return first
	}
	if err := f.Stream.markFinished(f.Seq, who); err != nil {
		return err
	}
	if who == program || f.dev.checker == nil {
		f.passed.Store(true)
	}
	return nil
}

// failed returns the failure that a wait for f has seen, if any. f may be nil.
func (f *Fence) failed() error {
	if f == nil || f.failure.Load() == nil {
		return nil
	}
	return *f.failure.Load()
}

// firstAfterWait is firstUpTo for a wait to which the backend answered err. An error other than these may be
// that of the wait itself, and then the stream has not passed seq.
func (l *failureLog) firstAfterWait(seq uint64, err error) failure {
	if err == nil || errors.Is(err, sdk.ErrWorkFailed) || blame.Of(err) != nil {
		return l.firstUpTo(seq)
	}
	return failure{}
}

// markFinished counts the work up to seq as finished. Losing a device opens its gates, so what
// finishes after that may have run too early, and does not count.
func (s *Stream) markFinished(seq uint64, who observer) error {
	if err := s.Device.Instance.Err(); err != nil && errors.Is(err, sdk.ErrDeviceLost) {
		return err
	}
	raise(&s.finished, seq)
	if s.timeline != nil && who == program {
		raise(&s.awaited, seq)
	}
	return nil
}

// IsIdle reports whether all the stream's work is known to have finished, with nothing to
// report. It calls no driver.
func (s *Stream) IsIdle() bool {
	return s.End().needsNoWait() && !s.MayCapture()
}

// noWait has ended, and so is for a call that must not block. Such a call gives up where the stream's queue is full.
var noWait = func() context.Context {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	return ctx
}()

// Query reports whether all the stream's work has finished, and then any failure that was not
// reported yet. The caller has entered the device.
func (s *Stream) Query() (bool, error) {
	if err := s.RefuseCapture("a query"); err != nil {
		return false, err
	}
	var done bool
	seq, err := s.claim(noWait, func() (err error) {
		done, err = s.Device.Driver.QueryStream(s.Handle)
		return err
	})
	if !done && (err == nil || errors.Is(err, context.Canceled)) {
		return false, nil
	}
	return done, s.report(seq, err)
}

// Synchronize blocks until the work submitted so far has finished, and returns any failure that
// was not reported yet. The caller has entered the device, and holds a reference.
func (s *Stream) Synchronize(ctx context.Context) error {
	if err := s.RefuseCapture("synchronizing"); err != nil {
		return err
	}
	if err := s.synchronize(ctx); err != nil {
		return err
	}
	return s.Device.awaitClaims(ctx, s)
}

func (s *Stream) synchronize(ctx context.Context) error {
	if waited, err := s.tryWaitDirectly(ctx); waited {
		return err
	}
	end, err := s.Tail(ctx)
	if end == nil {
		return err
	}
	defer end.Release()
	return s.reportUpTo(ctx, end, end.waitInBackend(ctx, program))
}

func (s *Stream) syncInBackend(ctx context.Context) error {
	return s.report(s.claim(ctx, func() error { return s.Device.Driver.SyncStream(ctx, s.Handle) }))
}

// reportUpTo is report for a wait for the fence end, to which the backend answered err.
func (s *Stream) reportUpTo(ctx context.Context, end *Fence, err error) error {
	if IsWorkFailure(err) {
		_ = end.complete(program, err) // The journal must hear of the failure even if another caller takes it.
		// Only a wait for the stream itself makes the backend forget it. That also covers work which
		// was submitted after end.
		return s.syncInBackend(ctx)
	}
	return s.report(end.Seq, err)
}

// takeFailure is reportUpTo for a failure that a wait for end has returned, so it may block. It
// returns nil if somebody else has been told. A capturing stream cannot be asked, and keeps its failure.
func (s *Stream) takeFailure(ctx context.Context, end *Fence, failure error) error {
	if end == nil {
		return failure
	}
	if !s.TryRetain() {
		if s.aside || s.reported.Swap(true) {
			return nil
		}
		return failure
	}
	defer s.Release()
	if s.RefuseCapture("synchronizing") != nil {
		return failure
	}
	if err := s.reportUpTo(ctx, end, end.waitInBackend(ctx, program)); !errors.Is(err, sdk.ErrCapture) {
		return err
	}
	return failure
}

// report ends a wait for the stream itself, which began when seq operations had been submitted,
// and to which the backend answered err. It returns the failure that the caller is to be told
// of, which later waits then are not.
func (s *Stream) report(seq uint64, err error) error {
	if err != nil && !IsWorkFailure(err) {
		return err
	}
	if own := s.failures.Load().firstAfterWait(seq, err); own.err != nil {
		s.judge(damage.Failure{After: own.seq, Seen: seq, UpTo: seq, Host: own.err, HostSeq: own.seq})
		err = cmp.Or(err, s.takeHostFailure(seq))
	}
	if err != nil {
		s.CountUnseenWork() // The tail would give this failure again, so the next wait needs a new one.
		return err
	}
	return s.markFinished(seq, program)
}

// waitUpTo blocks until the operation seq has finished. Like a wait for a fence, it leaves a
// failure for the stream's own next wait. The caller has entered the device.
func (s *Stream) WaitUpTo(ctx context.Context, seq uint64) error {
	if (Position{s, seq}).needsNoWait() {
		return nil
	}
	end, err := s.Tail(ctx)
	if end != nil {
		defer end.Release()
		return end.Wait(ctx)
	}
	if err == nil && s.timeline != nil {
		s.Device.checker.WaitedFor(s.timeline)
		raise(&s.awaited, s.finished.Load())
	}
	return err
}
