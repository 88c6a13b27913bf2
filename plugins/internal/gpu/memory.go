package gpu

import (
	"cmp"
	"context"
	"unsafe"

	"github.com/backplane/backplane/internal/sys/ffi"
	"github.com/backplane/backplane/plugins/internal/gpu/driverapi"
	"github.com/backplane/backplane/sdk"
)

// The host and the device share one address space, so the handle of memory is its address. The top four bits of the
// handle have the kind of memory, which says how to free it.
const (
	kindShift            = 60
	kindMask  sdk.Memory = 0xF << kindShift
	// plainMemory comes from the driver's ordinary allocator.
	plainMemory sdk.Memory = (iota - 2) << kindShift
	// pinnedMemory is the caller's pages of host memory, which the driver has pinned.
	pinnedMemory
	// borrowedMemory belongs to other code, and is not freed here.
	borrowedMemory
	// virtualMemory is one piece of physical memory that can be shared as a file descriptor. See virtual.go.
	virtualMemory
	// ipcMemory is another process's memory that was opened from one of the driver's IPC handles.
	ipcMemory
	// growingMemory is a range of addresses that is backed piece by piece. See growing.go.
	growingMemory
)

// base returns the address at which an allocation starts.
func base(m sdk.Memory) uintptr { return uintptr(m &^ kindMask) }

// address returns the address at which a region starts.
func address(r sdk.Region) uintptr { return base(r.Memory) + uintptr(r.Offset) }

// Alloc allocates memory on the device. Shareable memory is virtual memory where the device can export that, so that it
// can outlive this process. Elsewhere it is plain memory, which is shared through an IPC handle.
func (d *device) Alloc(size int64, opts sdk.AllocOptions) (sdk.Memory, error) {
	if opts.Growing {
		return d.allocGrowing(size, uintptr(opts.Address))
	}
	if size > d.totalMemory { // The driver may wait for all queued work before it refuses such a size.
		return 0, sdk.Errorf(sdk.ErrOutOfMemory, "%d bytes are more than the device's %d", size, d.totalMemory)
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

// Free gives memory back in the way that its kind needs. The driver may first wait for the device's work.
//
// The workspaces of graphs that are gone are freed here too, since no other call may wait like that.
func (d *device) Free(m sdk.Memory) error {
	if m&kindMask == borrowedMemory {
		return nil
	}
	return cmp.Or(d.free(m), d.products.workspaces.FreeIdle(&d.Caller))
}

func (d *device) free(m sdk.Memory) error {
	switch m & kindMask {
	case pinnedMemory:
		return d.Call(&d.API.HostUnregister, base(m))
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

// Pin makes pages of host memory reachable from the device. The caller still owns the pages, and Free only unpins them.
func (d *device) Pin(pages []byte) (sdk.Memory, error) {
	addr := ffi.Address(pages)
	if err := d.Call(&d.API.HostRegister, addr, uintptr(len(pages)), driverapi.PinFlags); err != nil {
		return 0, err
	}
	return sdk.Memory(addr) | pinnedMemory, nil
}

// Lend returns the address of m for other code to use. The memory never moves, so Reclaim has nothing to undo.
func (*device) Lend(_ context.Context, m sdk.Memory) (uintptr, error) { return base(m), nil }

func (*device) Reclaim(sdk.Memory) error { return nil }

// Borrow returns a handle for memory that other code owns.
func (*device) Borrow(addr uintptr, _ int64, _ sdk.AllocOptions) (sdk.Memory, error) {
	if sdk.Memory(addr)&kindMask != 0 {
		return 0, sdk.Errorf(sdk.ErrInvalidArgument, "%#x is not a device address", addr)
	}
	return sdk.Memory(addr) | borrowedMemory, nil
}

// findAddress handles [sdk.OpAddress].
func (*device) findAddress(_ context.Context, c *sdk.Call, _ struct{}) (uint64, error) {
	return uint64(address(c.Regions[0])), nil
}

// Address implements [collectives.GPU].
func (*device) Address(r sdk.Region) uintptr { return address(r) }
