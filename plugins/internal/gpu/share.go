package gpu

import (
	"os"
	"runtime"
	"syscall"
	"unsafe"

	"github.com/ebitengine/purego"

	"github.com/backplane/backplane/plugins/internal/gpu/driverapi"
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
	Words [driverapi.IPCHandleSize / 8]uint64
}

func (h *ipcHandle) bytes() []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(h)), driverapi.IPCHandleSize)
}

func (d *device) ShareMemory(memory sdk.Memory) (sdk.SharedMemory, error) {
	if memory&kindMask == growingMemory {
		return sdk.SharedMemory{}, sdk.Errorf(sdk.ErrUnsupported,
			"memory that grows is in pieces, and cannot be mapped in another process; share a copy of it")
	}
	m, ok := d.shared.Get(base(memory))
	if !ok {
		return sdk.SharedMemory{}, sdk.Errorf(sdk.ErrInvalidArgument, "the memory was not allocated as shareable")
	}
	if m.physical == 0 {
		h := new(ipcHandle)
		err := d.Call(&d.API.IPCGetMemory, uintptr(unsafe.Pointer(h)), base(memory))
		return sdk.SharedMemory{Token: h.bytes(), Size: m.size}, err
	}
	// A child that inherited the descriptor would keep the memory.
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	var fd int32
	if err := d.Call(&d.API.MemExport, uintptr(unsafe.Pointer(&fd)), m.physical, driverapi.HandleIsFile, 0); err != nil {
		return sdk.SharedMemory{}, err
	}
	syscall.CloseOnExec(int(fd))
	return sdk.SharedMemory{File: os.NewFile(uintptr(fd), "device memory"), Size: m.size}, nil
}

func (d *device) OpenMemory(shared sdk.SharedMemory) (sdk.Memory, error) {
	if shared.File == nil {
		addr, err := d.openIPC(&d.API.IPCOpenMemory, shared.Token)
		if err != nil {
			return 0, err
		}
		return sdk.Memory(addr) | ipcMemory, nil
	}
	defer runtime.KeepAlive(shared.File)
	m, fd := sharedMemory{size: shared.Size}, int32(shared.File.Fd())
	var err error
	if d.backend.traits.FileByPointer {
		err = d.Call(&d.API.MemImport, uintptr(unsafe.Pointer(&m.physical)), uintptr(unsafe.Pointer(&fd)), driverapi.HandleIsFile)
	} else {
		err = d.Call(&d.API.MemImport, uintptr(unsafe.Pointer(&m.physical)), uintptr(fd), driverapi.HandleIsFile)
	}
	if err != nil {
		return 0, err
	}
	return d.mapVirtual(m)
}

func (d *device) ShareEvent(e sdk.Event) ([]byte, error) {
	h := new(ipcHandle)
	return h.bytes(), d.Call(&d.API.IPCGetEvent, uintptr(unsafe.Pointer(h)), uintptr(e))
}

func (d *device) OpenEvent(token []byte) (sdk.Event, error) {
	e, err := d.openIPC(&d.API.IPCOpenEvent, token)
	return sdk.Event(e), err
}

func (d *device) openIPC(f *driverapi.Fn, token []byte) (opened uintptr, err error) {
	if !driverapi.Have(f) {
		return 0, d.Driver.ErrorOf(f, driverapi.CodeNotSupported)
	}
	if len(token) != driverapi.IPCHandleSize {
		return 0, sdk.Errorf(sdk.ErrInvalidArgument, "a token has %d bytes, not %d", driverapi.IPCHandleSize, len(token))
	}
	var h ipcHandle
	copy(h.bytes(), token)
	// The call for events has no flags, and ignores the register.
	var open func(*uintptr, ipcHandle, uint32) int32
	purego.RegisterFunc(&open, uintptr(f.Addr))
	byValue := driverapi.Fn{Addr: f.Addr, Name: f.Name}
	byValue.Via = func([driverapi.MaxArgs]uintptr) int32 { return open(&opened, h, driverapi.IPCLazyPeerAccess) }
	err = d.Call(&byValue)
	return opened, err
}
