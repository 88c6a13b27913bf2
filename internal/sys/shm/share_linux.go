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

// New maps size bytes of a new memory file. The file is sealed, since a peer
// that shrank it would make this process fault.
func New(size int64) (*Mapping, error) {
	fd, err := unix.MemfdCreate("backplane", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return nil, fmt.Errorf("create a memory file: %w", err)
	}
	f := os.NewFile(uintptr(fd), "backplane")
	if err = f.Truncate(size); err == nil {
		_, err = unix.FcntlInt(f.Fd(), unix.F_ADD_SEALS, unix.F_SEAL_SHRINK)
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("size a memory file to %d bytes: %w", size, err), f.Close())
	}
	return Adopt(f, size)
}

// Adopt maps the first size bytes of f. It takes f over, also when it fails.
func Adopt(f *os.File, size int64) (*Mapping, error) {
	b, err := mapFile(f, size)
	if err != nil {
		return nil, errors.Join(err, f.Close())
	}
	m := &Mapping{Bytes: b, File: f}
	shared.Put(ffi.Address(b), m)
	return m, nil
}

func mapFile(f *os.File, size int64) ([]byte, error) {
	info, err := f.Stat()
	if err != nil {
		return nil, err
	}
	if size <= 0 || info.Size() < size {
		return nil, fmt.Errorf("cannot map %d bytes of a file of %d", size, info.Size())
	}
	return mapPages(int(f.Fd()), size, unix.MAP_SHARED)
}

// Dup returns a second descriptor for f, which the caller closes.
func Dup(f *os.File) (*os.File, error) {
	fd, err := unix.FcntlInt(f.Fd(), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("duplicate a descriptor: %w", err)
	}
	return os.NewFile(uintptr(fd), f.Name()), nil
}

// ForPinning maps size bytes that a backend can pin, even if that backend is in a plugin process.
func ForPinning(size int64) (*Mapping, error) { return New(size) }

func preferHugePages(pages []byte) {
	const hugePage = 2 << 20
	if len(pages) >= hugePage {
		_ = unix.Madvise(pages, unix.MADV_HUGEPAGE) // It is only a hint.
	}
}

// SparseAt is [Sparse] at that address.
func SparseAt(address uintptr, size int64) (*Mapping, error) {
	// The address is only a hint, since not every kernel can refuse to replace what is there.
	const flags = unix.MAP_PRIVATE | unix.MAP_ANON | unix.MAP_NORESERVE
	at, _, errno := unix.Syscall6(unix.SYS_MMAP, address, uintptr(size), readWrite, flags, ^uintptr(0), 0)
	if errno != 0 {
		return nil, fmt.Errorf("map %d bytes: %w", size, errno)
	}
	m := &Mapping{Bytes: ffi.Bytes(at, size)}
	if at != address {
		return nil, errors.Join(ErrTaken, m.Close())
	}
	return m, nil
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

// AddFile puts a new memory file behind a mapping that has none, and keeps its addresses. It closes the mapping if it fails.
func (m *Mapping) AddFile() error {
	filed, err := New(int64(len(m.Bytes)))
	if err != nil {
		return errors.Join(err, m.Close())
	}
	m.File, err = Dup(filed.File)
	if err == nil {
		err = Replace(m.Bytes, m.File, true)
	}
	if err = errors.Join(err, filed.Close()); err != nil {
		return errors.Join(err, m.Close())
	}
	shared.Put(ffi.Address(m.Bytes), m)
	return nil
}
