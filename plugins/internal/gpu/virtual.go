package gpu

import (
	"cmp"
	"time"
	"unsafe"

	"github.com/backplane/backplane/plugins/internal/gpu/driverapi"
	"github.com/backplane/backplane/sdk"
)

// piece is one mapping, at address, in the range of addresses that begins at start.
type piece struct {
	start, address uintptr
	sharedMemory
}

// granularity returns what the size of memory with those properties is a multiple of.
func (d *device) granularity(prop *driverapi.AllocationProp) (unit int64, err error) {
	err = d.Call(&d.API.MemGranularity, uintptr(unsafe.Pointer(&unit)), uintptr(unsafe.Pointer(prop)), driverapi.GranularityMinimum)
	return unit, err
}

func roundUp(size, unit int64) int64 { return (size + unit - 1) / unit * unit }

func (d *device) allocVirtual(size int64) (sdk.Memory, error) {
	prop := &driverapi.AllocationProp{
		Type: driverapi.AllocationPinned, HandleTypes: driverapi.HandleIsFile, Location: driverapi.OnDevice(d.handle),
	}
	unit, err := d.granularity(prop)
	if err != nil {
		return 0, err
	}
	m := sharedMemory{size: roundUp(size, unit)}
	if err := d.Call(&d.API.MemCreate, uintptr(unsafe.Pointer(&m.physical)), uintptr(m.size), uintptr(unsafe.Pointer(prop)), 0); err != nil {
		return 0, err
	}
	return d.mapVirtual(m)
}

// mapVirtual takes over m's physical memory.
func (d *device) mapVirtual(m sharedMemory) (sdk.Memory, error) {
	var addr uintptr
	size := uintptr(m.size)
	if err := d.Call(&d.API.AddressReserve, uintptr(unsafe.Pointer(&addr)), size, 0, 0, 0); err != nil {
		return 0, cmp.Or(err, d.Call(&d.API.MemRelease, m.physical))
	}
	m.access = new(access)
	if err := d.mapAt(piece{addr, addr, m}); err != nil {
		return 0, cmp.Or(err, d.Call(&d.API.AddressFree, addr, size))
	}
	d.shared.Put(addr, m)
	return sdk.Memory(addr) | virtualMemory, nil
}

// mapAt puts p at its addresses, which are reserved. If it fails, it releases p's physical memory.
func (d *device) mapAt(p piece) error {
	if err := d.Call(&d.API.MemMap, p.address, uintptr(p.size), 0, p.physical, 0); err != nil {
		return cmp.Or(err, d.Call(&d.API.MemRelease, p.physical))
	}
	if err := cmp.Or(d.grantEarly(p), d.setAccess(p, d.handle, p.access.protection)); err != nil {
		return cmp.Or(err, d.unmapAt(p.address, p.sharedMemory))
	}
	if delay := d.backend.vendor.MappingDelay; delay != nil {
		time.Sleep(delay(d.architecture()))
	}
	return nil
}

func (d *device) unmapAt(addr uintptr, m sharedMemory) error {
	return cmp.Or(d.Call(&d.API.MemUnmap, addr, uintptr(m.size)), d.Call(&d.API.MemRelease, m.physical))
}

func (d *device) freeVirtual(addr uintptr) (err error) {
	m, _ := d.shared.Remove(addr)
	if m.physical != 0 { // Or else it was placed elsewhere.
		err = d.unmapAt(addr, m)
	}
	return cmp.Or(err, d.Call(&d.API.AddressFree, addr, uintptr(m.size)))
}
