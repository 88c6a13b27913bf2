package gpu

import (
	"cmp"
	"context"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/backplane/backplane/sdk"
)

// The drivers' waits cannot be interrupted, so one with a context polls: flat out
// at first, then with pauses of a fiftieth of the time waited so far.
const (
	spinTime = 100 * time.Microsecond
	maxPause = 2 * time.Millisecond
)

func (d *device) NewEvent(opts sdk.EventOptions) (e sdk.Event, err error) {
	var flags uintptr
	if opts.Shareable {
		flags = eventNoTiming | eventInterprocess
	} else if !opts.Timing {
		flags = eventNoTiming
	}
	err = d.call(&d.api.EventCreate, uintptr(unsafe.Pointer(&e)), flags)
	return e, err
}

func (d *device) DestroyEvent(e sdk.Event) error {
	d.backend.outcomes.forgetEvent(e)
	return d.call(&d.api.EventDestroy, uintptr(e))
}

// RecordEvent and QueryEvent make the usual call themselves. After a call into the driver the
// processor mispredicts every return, so each frame around it costs about 15 ns.
func (d *device) RecordEvent(e sdk.Event, s sdk.Stream) error {
	if o := &d.backend.outcomes; o.needed.Load() {
		o.record(e, d.key(s))
	}
	if f := &d.api.EventRecord; d.carries(f, native(s)) {
		if code := f.addr.FastInt(uintptr(e), native(s)); !wantsContext(code) {
			return d.backend.fail(f, code)
		}
	}
	return d.enqueue(&d.api.EventRecord, native(s), uintptr(e), native(s))
}

func (d *device) WaitEvent(s sdk.Stream, e sdk.Event) error {
	d.backend.outcomes.wait(d.key(s), e)
	return d.enqueue(&d.api.StreamWaitEvent, native(s), native(s), uintptr(e), 0)
}

func (d *device) QueryEvent(e sdk.Event) (bool, error) {
	f := &d.api.EventQuery
	if d.carries(f, uintptr(e)) && !d.backend.outcomes.needed.Load() {
		if code := f.addr.Swapping(d.api.ExchangeCaptureMode.addr, captureRelaxed, uintptr(e)); code == 0 || code == codeNotReady {
			return code == 0, nil
		}
	}
	done, err := d.query(f, uintptr(e)) // It explains what is wrong.
	if done {
		err = d.backend.outcomes.ofEvent(e)
	}
	return done, err
}

func (d *device) query(f *Fn, h uintptr) (bool, error) {
	code, err := d.watch(f, h)
	if code == codeNotReady {
		return false, nil
	}
	err = d.check(f, code, err)
	return err == nil, err
}

func (d *device) SyncEvent(ctx context.Context, e sdk.Event) error {
	if ctx.Done() == nil {
		return cmp.Or(d.wait(&d.api.EventSync, uintptr(e)), d.backend.outcomes.ofEvent(e))
	}
	return Poll(ctx, func() (bool, error) { return d.QueryEvent(e) })
}

// Spin repeats query for about as long as going to sleep and waking would take.
func Spin(query func() (done bool, err error)) (done bool, err error) {
	if done, err = query(); done || err != nil {
		return done, err
	}
	for start := time.Now(); !done && err == nil && time.Since(start) < spinTime; {
		done, err = query()
	}
	return done, err
}

// Poll blocks until query is done or fails, or ctx ends.
func Poll(ctx context.Context, query func() (done bool, err error)) error {
	start := time.Now()
	done, err := Spin(query)
	for ; !done && err == nil; done, err = query() {
		if err := ctx.Err(); err != nil {
			return err
		}
		pause := min(time.Since(start)/50, maxPause)
		if pause >= time.Millisecond {
			time.Sleep(pause)
			continue
		}
		// An idle Go scheduler rounds a shorter sleep up to a millisecond.
		spec := unix.NsecToTimespec(int64(pause) + 1)
		_ = unix.Nanosleep(&spec, nil) // Waking early is harmless.
	}
	return err
}

func (d *device) Elapsed(start, end sdk.Event) (time.Duration, error) {
	var ms float32
	err := d.call(&d.api.EventElapsed, uintptr(unsafe.Pointer(&ms)), uintptr(start), uintptr(end))
	return time.Duration(float64(ms) * float64(time.Millisecond)), err
}
