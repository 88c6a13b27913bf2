package gpu

import (
	"cmp"
	"context"
	"errors"
	"unsafe"

	"github.com/backplane/backplane/internal/sys/ffi"
	"github.com/backplane/backplane/plugins/internal/gpu/driverapi"
	"github.com/backplane/backplane/sdk"
)

// A stream's handle is the driver's own handle. foreignStream is a bit that is set in it if other code owns the stream,
// which must then not be destroyed here.
const foreignStream = 1 << 63

// native returns the driver's handle of a stream.
func native(s sdk.Stream) uintptr { return uintptr(s &^ foreignStream) }

// NewStream creates a stream that does not synchronize with the legacy default stream.
func (d *device) NewStream(opts sdk.StreamOptions) (s sdk.Stream, err error) {
	if opts.Priority == 0 || !d.caps.Has(sdk.CapPriorities) {
		err = d.Call(&d.API.StreamCreate, uintptr(unsafe.Pointer(&s)), driverapi.StreamNonBlocking)
	} else {
		// The SDK gives a more urgent stream a higher number, and the drivers give it a lower one.
		err = d.Call(&d.API.StreamCreatePriority, uintptr(unsafe.Pointer(&s)), driverapi.StreamNonBlocking, uintptr(-opts.Priority))
	}
	return s, err
}

func (d *device) PriorityRange() (lowest, highest int, err error) {
	var least, greatest int32
	err = d.Call(&d.API.PriorityRange, uintptr(unsafe.Pointer(&least)), uintptr(unsafe.Pointer(&greatest)))
	return int(-least), int(-greatest), err
}

// DestroyStream destroys a stream of the backend's own. A stream that other code owns is left alone.
func (d *device) DestroyStream(s sdk.Stream) error {
	if s&foreignStream != 0 {
		return nil
	}
	d.outcomes().ForgetStream(d.key(s))
	return d.Call(&d.API.StreamDestroy, uintptr(s))
}

// Native implements [collectives.GPU].
func (*device) Native(s sdk.Stream) uintptr { return native(s) }

func (*device) NativeStream(s sdk.Stream) (uintptr, error) { return native(s), nil }

// ImportStream returns the driver's handle of s, which the producer of a tensor can make wait for its own work.
func (*device) ImportStream(s sdk.Stream) (uintptr, bool, error) { return native(s), true, nil }

// WrapStream returns a handle for a stream that other code owns. Zero stands for the legacy default stream. Where the
// driver can tell, a stream of another driver context is refused.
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

// QueryStream reports whether all the work of s has finished. If so, it also returns the failure of any collective
// among that work.
func (d *device) QueryStream(s sdk.Stream) (bool, error) {
	before := d.outcomes().Before(d.key(s))
	done, err := d.Query(&d.API.StreamQuery, native(s))
	if done {
		err = d.outcomes().Take(d.key(s), before)
	}
	return done, err
}

// SyncStream blocks until the work that s has now has finished. The driver's own wait cannot be interrupted, so it is
// used only if ctx can never end.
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

// PollStream does the work of SyncStream on d by polling, so that the wait stops when ctx ends. It uses only d's own
// methods, so a vendor's layer over the device can use it too.
func PollStream(ctx context.Context, d sdk.Device, s sdk.Stream) error {
	if done, err := driverapi.Spin(func() (bool, error) { return d.QueryStream(s) }); done || err != nil {
		return err
	}
	// A longer wait goes by an event. To go on polling the stream itself would also wait for work that others queue
	// later.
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
		// A stream forgets a failure only when the stream itself is queried. That query's result comes first, since it
		// also has the failures of later work, which nothing else would report.
		return cmp.Or(driverapi.Poll(ctx, func() (bool, error) { return d.QueryStream(s) }), err)
	}
	return err
}

// Callback queues fn, which runs on one of the driver's threads when the stream reaches it.
func (d *device) Callback(s sdk.Stream, fn func()) error {
	entry, arg := ffi.OneShot(fn)
	err := d.Call(&d.API.HostFunc, native(s), entry, arg)
	if err != nil {
		ffi.Cancel(arg)
	}
	return err
}
