package order

import (
	"cmp"
	"context"

	"github.com/backplane/backplane/host/internal/damage"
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

// requirePassed is for a capturing stream, which cannot wait for real work.
func (f *Fence) requirePassed() error {
	done, err := unobtrusively(f.dev, func() (bool, error) { return f.queryAs(program) })
	if !done && err == nil {
		return sdk.Errorf(sdk.ErrCapture, "a capturing stream cannot wait for unfinished work outside its capture")
	}
	if IsWorkFailure(err) {
		return nil // It stays with its data, and with its own stream. The capture may have nothing to do with either.
	}
	return f.dev.Fail("wait", err)
}
