package order

import (
	"cmp"
	"context"

	"github.com/backplane/backplane/host/internal/damage"
	"github.com/backplane/backplane/internal/driver"
	"github.com/backplane/backplane/sdk"
)

// observer says on whose behalf the host asks how far a stream has come.
type observer bool

const (
	// program is a call of the program. The program's later work is ordered after whatever that call has seen finish.
	program observer = false
	// housekeeping is the host itself. The race checker does not hear of its waits.
	housekeeping observer = true
)

func (d *Device) driverFor(who observer) *driver.Device {
	if who == housekeeping {
		return &d.unchecked
	}
	return &d.Driver
}

var errCapturedEvent = sdk.Errorf(sdk.ErrCapture, "the event was recorded in a capture, so it marks no real work")

// queryAs reports whether f is complete. If it is, the error is the failure of any work before f.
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

// poll reports whether f is complete, on the host's own behalf. The journal hears of any failure before f.
func (f *Fence) poll() bool {
	done, _ := unobtrusively(f.dev, func() (bool, error) { return f.queryAs(housekeeping) }) // The stream reports its failure itself.
	return done
}

// Wait blocks until f is complete, and returns the failure of any work before f. The stream's own next wait reports
// that failure too. The caller has entered the device.
func (f *Fence) Wait(ctx context.Context) error { return f.waitAs(ctx, program) }

// WaitEagerly is Wait without taking turns with the stream's other waiters, which saves the time of waking each in
// turn. It takes a thread, so it is for a caller that bounds its own number of waiters.
func (f *Fence) WaitEagerly(ctx context.Context) error {
	return f.complete(program, f.dev.Driver.SyncEvent(ctx, f.handle))
}

func (f *Fence) waitAs(ctx context.Context, who observer) error {
	if f.capture != nil {
		return errCapturedEvent
	}
	return f.complete(who, f.waitInBackend(ctx, who))
}

// complete ends a wait for f, to which the backend has answered err. After a success it raises the stream's finished
// count. After a failure it tells the journal, and returns the failure.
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

// requirePassed is how a capturing stream follows a fence from outside its capture. A graph cannot wait for real work,
// so the fence must have passed already.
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
