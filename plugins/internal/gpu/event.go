package gpu

import (
	"cmp"
	"context"
	"time"
	"unsafe"

	"github.com/backplane/backplane/plugins/internal/gpu/driverapi"
	"github.com/backplane/backplane/sdk"
)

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

// RecordEvent and QueryEvent make the usual call themselves. After a call into the driver the
// processor mispredicts every return, so each frame around it costs about 15 ns.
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

func (d *device) WaitEvent(s sdk.Stream, e sdk.Event) error {
	d.outcomes().Wait(d.key(s), e)
	return d.Enqueue(&d.API.StreamWaitEvent, native(s), native(s), uintptr(e), 0)
}

func (d *device) QueryEvent(e sdk.Event) (bool, error) {
	f := &d.API.EventQuery
	if d.Carries(f, uintptr(e)) && !d.outcomes().Needed() {
		code := f.Addr.Swapping(d.API.ExchangeCaptureMode.Addr, driverapi.CaptureRelaxed, uintptr(e))
		if code == 0 || code == driverapi.CodeNotReady {
			return code == 0, nil
		}
	}
	done, err := d.Query(f, uintptr(e)) // It explains what is wrong.
	if done {
		err = d.outcomes().OfEvent(e)
	}
	return done, err
}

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
