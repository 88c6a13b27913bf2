package gpu

import (
	"context"
	"unsafe"

	"github.com/backplane/backplane/internal/sys/ffi"
	"github.com/backplane/backplane/plugins/internal/gpu/driverapi"
	"github.com/backplane/backplane/sdk"
)

// Host and device share one address space, so a memory handle is an address. Its
// top bits say how to free it.
const (
	kindShift              = 60
	kindMask    sdk.Memory = 0xF << kindShift
	plainMemory sdk.Memory = (iota - 2) << kindShift
	pinnedMemory
	borrowedMemory
	virtualMemory
	ipcMemory
	growingMemory
)

func base(m sdk.Memory) uintptr { return uintptr(m &^ kindMask) }

func address(r sdk.Region) uintptr { return base(r.Memory) + uintptr(r.Offset) }

func (d *device) Alloc(size int64, opts sdk.AllocOptions) (sdk.Memory, error) {
	if opts.Growing {
		return d.allocGrowing(size, uintptr(opts.Address))
	}
	if opts.Shareable && d.caps.Has(sdk.CapDurableMemory) {
		return d.allocVirtual(size)
	}
	var addr uintptr
	if err := d.Call(&d.API.MemAlloc, uintptr(unsafe.Pointer(&addr)), uintptr(size)); err != nil {
		return 0, err
	}
	if opts.Shareable {
		d.shared.Put(addr, sharedMemory{size: size})
	}
	return sdk.Memory(addr) | plainMemory, nil
}

func (d *device) Free(m sdk.Memory) error {
	switch m & kindMask {
	case pinnedMemory:
		return d.Call(&d.API.HostUnregister, base(m))
	case borrowedMemory:
		return nil
	case virtualMemory:
		return d.freeVirtual(base(m))
	case growingMemory:
		return d.freeGrowing(base(m))
	case ipcMemory:
		return d.Call(&d.API.IPCCloseMemory, base(m))
	}
	d.shared.Remove(base(m))
	return d.Call(&d.API.MemFree, base(m))
}

func (d *device) MemoryInfo() (free, total int64, err error) {
	err = d.Call(&d.API.MemInfo, uintptr(unsafe.Pointer(&free)), uintptr(unsafe.Pointer(&total)))
	return free, total, err
}

func (d *device) Pin(pages []byte) (sdk.Memory, error) {
	addr := ffi.Address(pages)
	if err := d.Call(&d.API.HostRegister, addr, uintptr(len(pages)), driverapi.PinFlags); err != nil {
		return 0, err
	}
	return sdk.Memory(addr) | pinnedMemory, nil
}

func (*device) Lend(_ context.Context, m sdk.Memory) (uintptr, error) { return base(m), nil }

func (*device) Reclaim(sdk.Memory) error { return nil }

func (*device) Borrow(addr uintptr, _ int64, _ sdk.AllocOptions) (sdk.Memory, error) {
	if sdk.Memory(addr)&kindMask != 0 {
		return 0, sdk.Errorf(sdk.ErrInvalidArgument, "%#x is not a device address", addr)
	}
	return sdk.Memory(addr) | borrowedMemory, nil
}

func (*device) findAddress(_ context.Context, c *sdk.Call, _ struct{}) (uint64, error) {
	return uint64(address(c.Regions[0])), nil
}

func (*device) Address(r sdk.Region) uintptr { return address(r) }
