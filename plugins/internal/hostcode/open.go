// Package hostcode loads and runs modules whose code is for the host's own processor.
//
// Most of the package is for library calls. A library call is a host function that a program launches like a kernel,
// typically to call a vendor's library on a stream. Its module is either Go code that is compiled into the backend, or
// a C shared library. [Load] loads both kinds. The CPU backend also uses [Open] for its kernels in C.
package hostcode

import (
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/backplane/backplane/internal/base/handle"
	"github.com/backplane/backplane/internal/sys/ffi"
	"github.com/backplane/backplane/internal/sys/filecheck"
	"github.com/backplane/backplane/internal/sys/scarce"
	"github.com/backplane/backplane/plugins/internal/image"
	"github.com/backplane/backplane/sdk"
)

// Open loads a shared library from its bytes. The caller closes the library.
//
// Open prefers to write the bytes to a temporary file, which a debugger can open too. In a hardened container the
// temporary folder may be missing, read-only or mounted noexec, and Open then loads the library from memory.
func Open(code []byte) (*ffi.Library, error) {
	if err := image.CheckELF(code); err != nil {
		return nil, err
	}
	// The file has a new name each time. Given a name that it has seen, the dynamic loader would return the earlier
	// library.
	if f, err := os.CreateTemp("", "backplane-kernels-*.so"); err == nil {
		defer os.Remove(f.Name())
		_, err = f.Write(code)
		if errors.Join(err, f.Close()) == nil && filecheck.Library(f.Name()) == nil {
			return openLibrary(f.Name())
		}
	}
	return loadFromMemory(code)
}

// loadFromMemory loads a shared library through a file that exists only in memory.
func loadFromMemory(code []byte) (*ffi.Library, error) {
	fd, err := unix.MemfdCreate("backplane-kernels.so", unix.MFD_CLOEXEC)
	if err != nil {
		return nil, scarce.Error(err)
	}
	f := os.NewFile(uintptr(fd), "kernels")
	defer f.Close()
	if _, err = f.Write(code); err != nil {
		return nil, scarce.Error(err)
	}
	// The numbers of descriptors are reused, and the dynamic loader must never see one path twice. So each load spells
	// its path differently, with a serial number written in binary as "/" and "./".
	serial := strings.NewReplacer("0", "/", "1", "./").Replace(strconv.FormatUint(handle.Next(), 2))
	return openLibrary(fmt.Sprintf("/proc/self/fd/%s%d", serial, fd))
}

// openLibrary loads the library at path. Its error leaves out the path, which means nothing to the user.
func openLibrary(path string) (*ffi.Library, error) {
	library, err := ffi.Open(path)
	if err != nil {
		return nil, sdk.Errorf(sdk.ErrCompile, "%s", strings.ReplaceAll(err.Error(), path, "the library"))
	}
	return library, nil
}
