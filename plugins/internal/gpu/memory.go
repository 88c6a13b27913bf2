package gpu

import (
	"context"
	"runtime"
	"unsafe"

	"github.com/backplane/backplane/internal/sys/ffi"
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
	if err := d.call(&d.api.MemAlloc, uintptr(unsafe.Pointer(&addr)), uintptr(size)); err != nil {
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
		return d.call(&d.api.HostUnregister, base(m))
	case borrowedMemory:
		return nil
	case virtualMemory:
		return d.freeVirtual(base(m))
	case growingMemory:
		return d.freeGrowing(base(m))
	case ipcMemory:
		return d.call(&d.api.IPCCloseMemory, base(m))
	}
	d.shared.Remove(base(m))
	return d.call(&d.api.MemFree, base(m))
}

func (d *device) MemoryInfo() (free, total int64, err error) {
	err = d.call(&d.api.MemInfo, uintptr(unsafe.Pointer(&free)), uintptr(unsafe.Pointer(&total)))
	return free, total, err
}

func (d *device) Pin(pages []byte) (sdk.Memory, error) {
	addr := ffi.Address(pages)
	if err := d.call(&d.api.HostRegister, addr, uintptr(len(pages)), hostPortable|hostMapped); err != nil {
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

func (d *device) memcpy(s sdk.Stream, dst, src sdk.Region) error {
	f, stream := &d.api.Memcpy, native(s)
	return d.inPieces(func(offset, size int64) error {
		to, from := address(dst)+uintptr(offset), address(src)+uintptr(offset)
		if f.arity == 4 {
			return d.enqueue(f, stream, to, from, uintptr(size), stream)
		}
		return d.enqueue(f, stream, to, from, uintptr(size), copyAnyDirection, stream)
	}, dst, src)
}

// pageable returns a Go slice as a region. The caller keeps the slice alive.
func pageable(b []byte) sdk.Region {
	return sdk.Region{Memory: sdk.Memory(ffi.Address(b)), Size: int64(len(b))}
}

func (d *device) Copy(s sdk.Stream, dst, src sdk.Region) error {
	if d.readOnly(dst.Memory) {
		return d.copyByKernel(s, dst, src)
	}
	return d.memcpy(s, dst, src)
}

func (d *device) Write(ctx context.Context, s sdk.Stream, dst sdk.Region, src []byte) error {
	defer runtime.KeepAlive(src)
	return d.copyPageable(ctx, s, dst, pageable(src))
}

func (d *device) Read(ctx context.Context, s sdk.Stream, dst []byte, src sdk.Region) error {
	defer runtime.KeepAlive(dst)
	return d.copyPageable(ctx, s, pageable(dst), src)
}

// copyPageable waits for the stream first: the copy itself cannot be interrupted.
// It stays on s, since the blocking copies run on the legacy stream, which does
// not wait for ours.
func (d *device) copyPageable(ctx context.Context, s sdk.Stream, dst, src sdk.Region) error {
	// Another thread may have queued a gate meanwhile. The driver would wait for that inside the
	// copy, holding a lock that every other call needs.
	for idle := false; !idle; {
		err := d.SyncStream(ctx, s)
		if idle = d.gates.closed.Len() == 0; err == nil && !idle {
			idle, err = d.QueryStream(s)
		}
		if err != nil {
			return err
		}
	}
	if err := d.memcpy(s, dst, src); err != nil {
		return err
	}
	return d.SyncStream(context.WithoutCancel(ctx), s)
}

func (d *device) Fill(s sdk.Stream, dst sdk.Region, pattern uint32, width int) error {
	if d.readOnly(dst.Memory) {
		return d.fillByKernel(s, dst, pattern, width)
	}
	f := &d.api.Memset32
	switch width {
	case 1:
		f, pattern = &d.api.Memset8, pattern&0xFF
	case 2:
		f, pattern = &d.api.Memset16, pattern&0xFFFF
	}
	return d.inPieces(func(offset, size int64) error {
		return d.enqueue(f, native(s), address(dst)+uintptr(offset), uintptr(pattern), uintptr(size)/uintptr(width), native(s))
	}, dst)
}
