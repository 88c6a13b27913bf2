package gpu

import (
	"cmp"
	"context"
	"slices"
	"unsafe"

	"github.com/backplane/backplane/plugins/internal/gpu/driverapi"
	"github.com/backplane/backplane/sdk"
)

// Kernel finds a kernel of m, which is valid until the module is unloaded. Where the driver knows the sizes of the
// kernel's parameters, they are checked against params.
func (d *device) Kernel(m sdk.Module, name string, params []sdk.Param) (k sdk.Kernel, err error) {
	if m&onHost != 0 {
		return d.hostFunc(m, name, params)
	}
	err = d.Call(&d.API.ModuleFunction, uintptr(unsafe.Pointer(&k)), uintptr(m), uintptr(unsafe.Pointer(d.symbol(m, name))))
	if isAbsent(err) {
		return 0, sdk.Errorf(sdk.ErrNotFound, `the module has no kernel %q; in CUDA C it must be extern "C", or among the source's names`, name)
	}
	if err == nil && driverapi.Have(&d.API.ParamInfo) {
		err = d.checkParams(k, name, params)
	}
	if err == nil {
		err = d.allowAllSharedMemory(k)
	}
	return k, err
}

func (d *device) kernelAttribute(k sdk.Kernel, attribute uintptr) (value int32, err error) {
	err = d.Call(&d.API.FuncAttribute, uintptr(unsafe.Pointer(&value)), attribute, uintptr(k))
	return value, err
}

// allowAllSharedMemory lets a kernel use all the shared memory that the device has for one block. By default, CUDA
// limits a kernel's static and dynamic shared memory together to 48 KiB.
//
// The limit is raised once, when the kernel is looked up. It belongs to the kernel and not to a launch, so if each
// launch set its own, one stream could lower it just before another stream's launch.
func (d *device) allowAllSharedMemory(k sdk.Kernel) error {
	most := d.backend.attribute(d.handle, d.backend.vendor.Attributes.MaxSharedOptIn, 0)
	if most == 0 || !driverapi.Have(&d.API.FuncAttribute, &d.API.FuncSetAttribute) {
		return nil
	}
	static, err := d.kernelAttribute(k, driverapi.FuncStaticShared)
	if err != nil {
		return err
	}
	return d.Call(&d.API.FuncSetAttribute, uintptr(k), driverapi.FuncMaxShared, uintptr(most-static))
}

// checkParams returns an error unless the sizes of the kernel's parameters are those that params declares.
func (d *device) checkParams(k sdk.Kernel, name string, params []sdk.Param) error {
	var actual, declared []int64
	for {
		var offset, size int64
		err := d.Call(&d.API.ParamInfo, uintptr(k), uintptr(len(actual)), uintptr(unsafe.Pointer(&offset)), uintptr(unsafe.Pointer(&size)))
		// The driver does not say how many parameters there are. It calls the first index past the end an invalid
		// value.
		if err != nil && sdk.AsError(err).VendorCode == driverapi.CodeInvalidValue {
			break
		} else if err != nil {
			return err
		}
		actual = append(actual, size)
	}
	for _, p := range params {
		declared = append(declared, p.Size())
	}
	if !slices.Equal(actual, declared) {
		return sdk.Errorf(sdk.ErrInvalidArgument, "%s has parameters of %v bytes, and the signature %v has %v", name, actual, params, declared)
	}
	return nil
}

// occupancy returns how many blocks of that shape one compute unit can run at once.
func (d *device) occupancy(k sdk.Kernel, shape sdk.BlockShape) (int64, error) {
	var blocks int32
	err := d.Call(&d.API.Occupancy, uintptr(unsafe.Pointer(&blocks)), uintptr(k), uintptr(shape.Threads), uintptr(shape.SharedBytes))
	return int64(blocks), err
}

// describeKernel handles [sdk.OpDescribeKernel].
func (d *device) describeKernel(_ context.Context, c *sdk.Call, shape sdk.BlockShape) (info sdk.KernelInfo, err error) {
	k := sdk.Kernel(c.Handles[0])
	if k&onHost != 0 {
		return info, errHostCode
	}
	for attribute, field := range map[uintptr]*int64{
		driverapi.FuncRegisters: &info.Registers, driverapi.FuncLocalBytes: &info.LocalBytes,
		driverapi.FuncMaxThreads: &info.MaxBlockThreads, driverapi.FuncStaticShared: &info.StaticSharedBytes,
	} {
		value, failure := d.kernelAttribute(k, attribute)
		*field, err = int64(value), cmp.Or(err, failure)
	}
	most, _ := d.properties.Int(sdk.PropMaxSharedBytes)
	info.MaxSharedBytes = max(most-info.StaticSharedBytes, 0)
	// If the kernel cannot have a block of that many threads, BlocksPerUnit stays zero.
	if err == nil && shape.Threads > 0 && shape.Threads <= info.MaxBlockThreads {
		info.BlocksPerUnit, err = d.occupancy(k, shape)
	}
	return info, err
}
