package shm

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/backplane/backplane/internal/sys/ffi"
)

// ErrTaken is for addresses that are in use, or that this machine does not have.
var ErrTaken = errors.New("the addresses are not free")

// SparseAt is [Sparse] at that address.
func SparseAt(address uintptr, size int64) (*Mapping, error) {
	// The address is only a hint, since not every kernel can refuse to replace what is there.
	const flags = unix.MAP_PRIVATE | unix.MAP_ANON | unix.MAP_NORESERVE
	at, _, errno := unix.Syscall6(unix.SYS_MMAP, address, uintptr(size), readWrite, flags, ^uintptr(0), 0)
	if errno != 0 {
		return nil, fmt.Errorf("map %d bytes: %w", size, errno)
	}
	m := &Mapping{Bytes: ffi.Bytes(at, size), raw: true}
	if at != address {
		return nil, errors.Join(ErrTaken, m.Close())
	}
	return m, nil
}

func protection(writable bool) int {
	if writable {
		return readWrite
	}
	return unix.PROT_READ
}

// Replace maps the start of f over pages, which are a part of a mapping. f stays the caller's.
func Replace(pages []byte, f *os.File, writable bool) error {
	defer runtime.KeepAlive(f)
	const flags = unix.MAP_SHARED | unix.MAP_FIXED
	if _, err := unix.MmapPtr(int(f.Fd()), 0, unsafe.Pointer(&pages[0]), uintptr(len(pages)), protection(writable), flags); err != nil {
		return fmt.Errorf("map %d shared bytes: %w", len(pages), err)
	}
	return nil
}

// Protect makes a write to pages fault, or allows it again.
func Protect(pages []byte, writable bool) error {
	if len(pages) == 0 {
		return nil
	}
	return os.NewSyscallError("mprotect", unix.Mprotect(pages, protection(writable)))
}

// Forbid makes any access to pages fault, until [Protect] or [Replace] allows it.
func Forbid(pages []byte) error {
	return os.NewSyscallError("mprotect", unix.Mprotect(pages, unix.PROT_NONE))
}
