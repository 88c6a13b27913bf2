package gpu

import (
	"errors"
	"fmt"
	"unsafe"

	"github.com/backplane/backplane/plugins/internal/gpu/driverapi"
	"github.com/backplane/backplane/sdk"
)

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

// marshal returns the address of an array of pointers to the arguments' values.
func marshal(f *driverapi.Frame, args []sdk.Arg) uintptr {
	for i := range args {
		a := &args[i]
		f.Values[i], f.Pointers[i] = a.Bits, uintptr(unsafe.Pointer(&f.Values[i]))
		if a.Region.Memory != 0 {
			f.Values[i] = uint64(address(a.Region))
		}
	}
	f.Pointers[len(args)] = 0 // For a Via, which is not told the count.
	return uintptr(unsafe.Pointer(&f.Pointers))
}

// launchError adds what the driver leaves out of a refusal: the launch, and the kernel's limits.
func (d *device) launchError(f *driverapi.Fn, l *sdk.Launch, code int32) error {
	e := sdk.AsError(d.Driver.ErrorOf(f, code))
	threads, err := d.kernelAttribute(l.Kernel, driverapi.FuncMaxThreads)
	if code == driverapi.CodeLaunchFailed && d.backend.traits.RefusesAsFailure && !errors.Is(err, sdk.ErrDeviceLost) {
		e.Code = sdk.ErrInvalidArgument // A device that is really lost would have failed the question too.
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
