package gpu

import (
	"errors"
	"fmt"
	"unsafe"

	"github.com/backplane/backplane/plugins/internal/gpu/driverapi"
	"github.com/backplane/backplane/sdk"
)

// Launch queues a kernel on s, or makes a library call. Launches with attributes or struct arguments take the way in
// launchex.go.
//
// This path is tuned by hand, and allocates nothing for a kernel. The arguments go into a pooled frame, which is free
// again as soon as the driver's call returns, because the driver copies them.
func (d *device) Launch(s sdk.Stream, l *sdk.Launch) error {
	if l.Kernel&onHost != 0 {
		return d.callHost(s, l, nil)
	}
	var params uintptr
	if len(l.Args) > 0 {
		f := driverapi.GetFrame()
		defer f.Release()
		params = marshal(f, l.Args)
	}
	code, err := d.Direct(&d.API.Launch, native(s), uintptr(l.Kernel),
		uintptr(l.Grid.X), uintptr(l.Grid.Y), uintptr(l.Grid.Z), uintptr(l.Block.X), uintptr(l.Block.Y), uintptr(l.Block.Z),
		uintptr(l.SharedBytes), native(s), params, 0)
	if code != 0 {
		return d.launchError(&d.API.Launch, l, code)
	}
	return err
}

// marshal stores a launch's arguments in f, in the form that the driver takes: an array with a pointer to each
// argument's value. It returns the address of that array. The value of a buffer is its address on the device.
func marshal(f *driverapi.Frame, args []sdk.Arg) uintptr {
	for i := range args {
		a := &args[i]
		f.Values[i], f.Pointers[i] = a.Bits, uintptr(unsafe.Pointer(&f.Values[i]))
		if a.Region.Memory != 0 {
			f.Values[i] = uint64(address(a.Region))
		}
	}
	f.Pointers[len(args)] = 0 // A Via is not told the number of arguments, and looks for this zero.
	return uintptr(unsafe.Pointer(&f.Pointers))
}

// launchError returns the error for a launch that f refused with code. The driver says only that some value is invalid,
// so the message gains the launch's geometry and any limit of the kernel that it exceeds.
func (d *device) launchError(f *driverapi.Fn, l *sdk.Launch, code int32) error {
	e := sdk.AsError(d.Driver.ErrorOf(f, code))
	threads, err := d.kernelAttribute(l.Kernel, driverapi.FuncMaxThreads)
	if code == driverapi.CodeLaunchFailed && d.backend.traits.RefusesAsFailure && !errors.Is(err, sdk.ErrDeviceLost) {
		e.Code = sdk.ErrInvalidArgument // If the device were really lost, asking for the attribute would have failed too.
	}
	if e.Code != sdk.ErrInvalidArgument {
		return e
	}
	e.Err = fmt.Errorf("%w, for grid %v, block %v and %d bytes of shared memory", e.Err, l.Grid, l.Block, l.SharedBytes)
	if err == nil && l.Block.Count() > int(threads) {
		e.Err = fmt.Errorf("%w; the kernel's launch bounds and registers allow %d threads a block", e.Err, threads)
	}
	if most, err := d.kernelAttribute(l.Kernel, driverapi.FuncMaxShared); err == nil && l.SharedBytes > uint32(most) {
		e.Err = fmt.Errorf("%w; the kernel can have %d bytes", e.Err, most)
	}
	return e
}
