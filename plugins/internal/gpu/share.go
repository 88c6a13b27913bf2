package gpu

import (
	"cmp"
	"os"
	"runtime"
	"syscall"
	"time"
	"unsafe"

	"github.com/ebitengine/purego"

	"github.com/backplane/backplane/sdk"
)

// sharedMemory is an allocation that another process can open.
type sharedMemory struct {
	size int64
	// physical is the handle of descriptor-backed memory, or zero.
	physical uintptr
	// access is set for descriptor-backed memory.
	access *access
}

// ipcHandle is passed by value, which takes purego's reflection.
type ipcHandle struct {
	Words [ipcHandleSize / 8]uint64
}

func (h *ipcHandle) bytes() []byte { return unsafe.Slice((*byte)(unsafe.Pointer(h)), ipcHandleSize) }

func (b *backend) hasDurableMemory(device int32) bool {
	return b.canGrow(device) && !b.traits.NoFileHandles && have(&b.api.MemExport, &b.api.MemImport) && b.supports(device, b.vendor.Attributes.FileHandles)
}

func (d *device) location() Location { return Location{locationDevice, d.handle} }

// granularity returns what the size of memory with those properties is a multiple of.
func (d *device) granularity(prop *AllocationProp) (unit int64, err error) {
	err = d.call(&d.api.MemGranularity, uintptr(unsafe.Pointer(&unit)), uintptr(unsafe.Pointer(prop)), granularityMinimum)
	return unit, err
}

func roundUp(size, unit int64) int64 { return (size + unit - 1) / unit * unit }

func (d *device) allocVirtual(size int64) (sdk.Memory, error) {
	prop := &AllocationProp{Type: allocationPinned, HandleTypes: handleIsFile, Location: d.location()}
	unit, err := d.granularity(prop)
	if err != nil {
		return 0, err
	}
	m := sharedMemory{size: roundUp(size, unit)}
	if err := d.call(&d.api.MemCreate, uintptr(unsafe.Pointer(&m.physical)), uintptr(m.size), uintptr(unsafe.Pointer(prop)), 0); err != nil {
		return 0, err
	}
	return d.mapVirtual(m)
}

// mapVirtual takes over m's physical memory.
func (d *device) mapVirtual(m sharedMemory) (sdk.Memory, error) {
	var addr uintptr
	size := uintptr(m.size)
	if err := d.call(&d.api.AddressReserve, uintptr(unsafe.Pointer(&addr)), size, 0, 0, 0); err != nil {
		return 0, cmp.Or(err, d.call(&d.api.MemRelease, m.physical))
	}
	m.access = new(access)
	if err := d.mapAt(piece{addr, addr, m}); err != nil {
		return 0, cmp.Or(err, d.call(&d.api.AddressFree, addr, size))
	}
	d.shared.Put(addr, m)
	return sdk.Memory(addr) | virtualMemory, nil
}

// mapAt puts p at its addresses, which are reserved. If it fails, it releases p's physical memory.
func (d *device) mapAt(p piece) error {
	if err := d.call(&d.api.MemMap, p.address, uintptr(p.size), 0, p.physical, 0); err != nil {
		return cmp.Or(err, d.call(&d.api.MemRelease, p.physical))
	}
	if err := cmp.Or(d.grantEarly(p), d.setAccess(p, d.handle, p.access.protection)); err != nil {
		return cmp.Or(err, d.unmapAt(p.address, p.sharedMemory))
	}
	if delay := d.backend.vendor.MappingDelay; delay != nil {
		architecture, _ := d.properties.Text(sdk.PropArchitecture)
		time.Sleep(delay(architecture))
	}
	return nil
}

func (d *device) unmapAt(addr uintptr, m sharedMemory) error {
	return cmp.Or(d.call(&d.api.MemUnmap, addr, uintptr(m.size)), d.call(&d.api.MemRelease, m.physical))
}

func (d *device) freeVirtual(addr uintptr) (err error) {
	m, _ := d.shared.Remove(addr)
	if m.physical != 0 { // Or else it was placed elsewhere.
		err = d.unmapAt(addr, m)
	}
	return cmp.Or(err, d.call(&d.api.AddressFree, addr, uintptr(m.size)))
}

func (d *device) ShareMemory(memory sdk.Memory) (sdk.SharedMemory, error) {
	if memory&kindMask == growingMemory {
		return sdk.SharedMemory{}, sdk.Errorf(sdk.ErrUnsupported, "memory that grows is in pieces, and cannot be mapped in another process; share a copy of it")
	}
	m, ok := d.shared.Get(base(memory))
	if !ok {
		return sdk.SharedMemory{}, sdk.Errorf(sdk.ErrInvalidArgument, "the memory was not allocated as shareable")
	}
	if m.physical == 0 {
		h := new(ipcHandle)
		err := d.call(&d.api.IPCGetMemory, uintptr(unsafe.Pointer(h)), base(memory))
		return sdk.SharedMemory{Token: h.bytes(), Size: m.size}, err
	}
	// A child that inherited the descriptor would keep the memory.
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	var fd int32
	if err := d.call(&d.api.MemExport, uintptr(unsafe.Pointer(&fd)), m.physical, handleIsFile, 0); err != nil {
		return sdk.SharedMemory{}, err
	}
	syscall.CloseOnExec(int(fd))
	return sdk.SharedMemory{File: os.NewFile(uintptr(fd), "device memory"), Size: m.size}, nil
}

func (d *device) OpenMemory(shared sdk.SharedMemory) (sdk.Memory, error) {
	if shared.File == nil {
		addr, err := d.openIPC(&d.api.IPCOpenMemory, shared.Token)
		if err != nil {
			return 0, err
		}
		return sdk.Memory(addr) | ipcMemory, nil
	}
	defer runtime.KeepAlive(shared.File)
	m, fd := sharedMemory{size: shared.Size}, int32(shared.File.Fd())
	var err error
	if d.backend.traits.FileByPointer {
		err = d.call(&d.api.MemImport, uintptr(unsafe.Pointer(&m.physical)), uintptr(unsafe.Pointer(&fd)), handleIsFile)
	} else {
		err = d.call(&d.api.MemImport, uintptr(unsafe.Pointer(&m.physical)), uintptr(fd), handleIsFile)
	}
	if err != nil {
		return 0, err
	}
	return d.mapVirtual(m)
}

func (d *device) ShareEvent(e sdk.Event) ([]byte, error) {
	h := new(ipcHandle)
	return h.bytes(), d.call(&d.api.IPCGetEvent, uintptr(unsafe.Pointer(h)), uintptr(e))
}

func (d *device) OpenEvent(token []byte) (sdk.Event, error) {
	e, err := d.openIPC(&d.api.IPCOpenEvent, token)
	return sdk.Event(e), err
}

func (d *device) openIPC(f *Fn, token []byte) (opened uintptr, err error) {
	if !have(f) {
		return 0, d.backend.fail(f, codeNotSupported)
	}
	if len(token) != ipcHandleSize {
		return 0, sdk.Errorf(sdk.ErrInvalidArgument, "a token has %d bytes, not %d", ipcHandleSize, len(token))
	}
	var h ipcHandle
	copy(h.bytes(), token)
	// The call for events has no flags, and ignores the register.
	var open func(*uintptr, ipcHandle, uint32) int32
	purego.RegisterFunc(&open, uintptr(f.addr))
	byValue := Fn{addr: f.addr, name: f.name, Via: func([MaxArgs]uintptr) int32 { return open(&opened, h, ipcLazyPeerAccess) }}
	err = d.call(&byValue)
	return opened, err
}
