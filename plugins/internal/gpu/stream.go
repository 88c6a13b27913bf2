package gpu

import (
	"context"
	"errors"
	"unsafe"

	"github.com/backplane/backplane/internal/sys/ffi"
	"github.com/backplane/backplane/plugins/internal/gpu/driverapi"
	"github.com/backplane/backplane/sdk"
)

// A stream's handle is the driver's, with this bit set if other code owns it.
const foreignStream = 1 << 63

func native(s sdk.Stream) uintptr { return uintptr(s &^ foreignStream) }

func (d *device) NewStream(opts sdk.StreamOptions) (s sdk.Stream, err error) {
	if opts.Priority == 0 || !d.caps.Has(sdk.CapPriorities) {
		err = d.Call(&d.API.StreamCreate, uintptr(unsafe.Pointer(&s)), driverapi.StreamNonBlocking)
	} else {
		// To the drivers, lower numbers are more urgent.
		err = d.Call(&d.API.StreamCreatePriority, uintptr(unsafe.Pointer(&s)), driverapi.StreamNonBlocking, uintptr(-opts.Priority))
	}
	return s, err
}

func (d *device) PriorityRange() (lowest, highest int, err error) {
	var least, greatest int32
	err = d.Call(&d.API.PriorityRange, uintptr(unsafe.Pointer(&least)), uintptr(unsafe.Pointer(&greatest)))
	return int(-least), int(-greatest), err
}

func (d *device) DestroyStream(s sdk.Stream) error {
	if s&foreignStream != 0 {
		return nil
	}
	d.outcomes().ForgetStream(d.key(s))
	return d.Call(&d.API.StreamDestroy, uintptr(s))
}

func (*device) Native(s sdk.Stream) uintptr { return native(s) }

func (*device) NativeStream(s sdk.Stream) (uintptr, error) { return native(s), nil }

func (*device) ImportStream(s sdk.Stream) (uintptr, bool, error) { return native(s), true, nil }

func (d *device) WrapStream(stream uintptr) (sdk.Stream, error) {
	const firstHandle = 4096
	switch legacy := d.backend.vendor.DefaultStream; {
	case stream == 0 || stream == legacy:
		return sdk.Stream(legacy) | foreignStream, nil
	case stream == driverapi.StreamPerThread:
		return 0, sdk.Errorf(sdk.ErrInvalidArgument, "the per-thread stream cannot be wrapped, since goroutines change threads")
	case stream < firstHandle || stream&foreignStream != 0:
		return 0, sdk.Errorf(sdk.ErrInvalidArgument, "%#x is not a stream", stream)
	case driverapi.Have(&d.API.StreamContext):
		var owner uintptr
		if err := d.Call(&d.API.StreamContext, stream, uintptr(unsafe.Pointer(&owner))); err != nil {
			return 0, err
		}
		if owner != d.DriverContext {
			return 0, sdk.Errorf(sdk.ErrWrongDevice, "stream %#x does not belong to the device's primary context", stream)
		}
	}
	return sdk.Stream(stream) | foreignStream, nil
}

func (d *device) QueryStream(s sdk.Stream) (bool, error) {
	before := d.outcomes().Before(d.key(s))
	done, err := d.Query(&d.API.StreamQuery, native(s))
	if done {
		err = d.outcomes().Take(d.key(s), before)
	}
	return done, err
}

func (d *device) SyncStream(ctx context.Context, s sdk.Stream) error {
	if ctx.Done() != nil {
		return PollStream(ctx, d, s)
	}
	before := d.outcomes().Before(d.key(s))
	if err := d.Wait(&d.API.StreamSync, native(s)); err != nil {
		return err
	}
	return d.outcomes().Take(d.key(s), before)
}

// PollStream is SyncStream for a context that can end.
func PollStream(ctx context.Context, d sdk.Device, s sdk.Stream) error {
	if done, err := driverapi.Spin(func() (bool, error) { return d.QueryStream(s) }); done || err != nil {
		return err
	}
	// Polling the stream itself would also wait for work that others queue later.
	e, err := d.NewEvent(sdk.EventOptions{})
	if err != nil {
		return err
	}
	defer d.DestroyEvent(e) //nolint:errcheck // It fails only on a lost device, which the wait reports.
	if err := d.RecordEvent(e, s); err != nil {
		return err
	}
	err = d.SyncEvent(ctx, e)
	if errors.Is(err, sdk.ErrWorkFailed) {
		// Only a look at the stream itself makes it forget the failure, which err has already.
		_ = driverapi.Poll(ctx, func() (bool, error) { return d.QueryStream(s) })
	}
	return err
}

func (d *device) Callback(s sdk.Stream, fn func()) error {
	entry, arg := ffi.OneShot(fn)
	err := d.Call(&d.API.HostFunc, native(s), entry, arg)
	if err != nil {
		ffi.Cancel(arg)
	}
	return err
}
