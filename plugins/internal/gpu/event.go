package gpu

import (
	"cmp"
	"context"
	"time"
	"unsafe"

	"github.com/backplane/backplane/plugins/internal/gpu/driverapi"
	"github.com/backplane/backplane/sdk"
)

// NewEvent creates an event. The drivers allow no timing on an event that other processes can open.
func (d *device) NewEvent(opts sdk.EventOptions) (e sdk.Event, err error) {
	var flags uintptr
	if opts.Shareable {
		flags = driverapi.EventNoTiming | driverapi.EventInterprocess
	} else if !opts.Timing {
		flags = driverapi.EventNoTiming
	}
	err = d.Call(&d.API.EventCreate, uintptr(unsafe.Pointer(&e)), flags)
	return e, err
}

func (d *device) DestroyEvent(e sdk.Event) error {
	d.outcomes().ForgetEvent(e)
	return d.Call(&d.API.EventDestroy, uintptr(e))
}

// RecordEvent records e after the work that s has now.
//
// In the usual case RecordEvent calls the driver itself, and not through Enqueue. After a call into the driver the
// processor mispredicts every return, so each Go frame around that call costs about 15 ns.
func (d *device) RecordEvent(e sdk.Event, s sdk.Stream) error {
	if o := d.outcomes(); o.Needed() {
		o.Record(e, d.key(s))
	}
	if f := &d.API.EventRecord; d.Carries(f, native(s)) {
		if code := f.Addr.FastInt(uintptr(e), native(s)); !driverapi.WantsContext(code) {
			return d.Driver.ErrorOf(f, code)
		}
	}
	return d.Enqueue(&d.API.EventRecord, native(s), uintptr(e), native(s))
}

// WaitEvent makes the later work of s wait for e on the device. It does not block.
func (d *device) WaitEvent(s sdk.Stream, e sdk.Event) error {
	d.outcomes().Wait(d.key(s), e)
	return d.Enqueue(&d.API.StreamWaitEvent, native(s), native(s), uintptr(e), 0)
}

// QueryEvent reports whether e is complete, and if so returns the failure of any collective before it. Like
// RecordEvent, it calls the driver itself in the usual case.
func (d *device) QueryEvent(e sdk.Event) (bool, error) {
	f := &d.API.EventQuery
	if d.Carries(f, uintptr(e)) && !d.outcomes().Needed() {
		code := f.Addr.Swapping(d.API.ExchangeCaptureMode.Addr, driverapi.CaptureRelaxed, uintptr(e))
		if code == 0 || code == driverapi.CodeNotReady {
			return code == 0, nil
		}
	}
	done, err := d.Query(f, uintptr(e)) // This slower way binds the driver context if need be, and explains an error.
	if done {
		err = d.outcomes().OfEvent(e)
	}
	return done, err
}

// SyncEvent blocks until e is complete. The driver's own wait cannot be interrupted, so it is used only if ctx can
// never end.
func (d *device) SyncEvent(ctx context.Context, e sdk.Event) error {
	if ctx.Done() == nil {
		return cmp.Or(d.Wait(&d.API.EventSync, uintptr(e)), d.outcomes().OfEvent(e))
	}
	return driverapi.Poll(ctx, func() (bool, error) { return d.QueryEvent(e) })
}

func (d *device) Elapsed(start, end sdk.Event) (time.Duration, error) {
	var ms float32
	err := d.Call(&d.API.EventElapsed, uintptr(unsafe.Pointer(&ms)), uintptr(start), uintptr(end))
	return time.Duration(float64(ms) * float64(time.Millisecond)), err
}
