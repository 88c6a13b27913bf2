package gpu

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"unsafe"

	"github.com/backplane/backplane/internal/ffi"
	"github.com/backplane/backplane/sdk"
)

// Compiler describes a vendor's run-time compiler for CUDA C.
type Compiler struct {
	// EnvLibrary names the variable that overrides Libraries.
	EnvLibrary string
	// Libraries are tried beside the driver's library too.
	Libraries func() []string
	Symbols   func(api *CompilerAPI) []Symbol
}

// CompilerAPI holds the compiler's calls, named after NVRTC's.
type CompilerAPI struct {
	Create, Destroy, Compile, LogSize, Log, BinarySize, Binary Fn
	// NVRTC alone has these. It is told its target, and can make PTX for the driver
	// to finish on a device that is newer than itself.
	ArchCount, Archs, PTXSize, PTX Fn
}

type compiler struct {
	CompilerAPI
}

// load looks in the driver's own library first, where ROCm 5 keeps hiprtc.
func (c *Compiler) load(driver *ffi.Library) (*compiler, error) {
	loaded := new(compiler)
	symbols := c.Symbols(&loaded.CompilerAPI)
	names := []string{os.Getenv(c.EnvLibrary)}
	if names[0] == "" {
		if driver != nil && len(resolve(driver, symbols)) == 0 {
			return loaded, nil
		}
		names = c.Libraries()
		for _, name := range slices.Backward(slices.Clone(names)) {
			if driver != nil && !filepath.IsAbs(name) {
				names = slices.Insert(names, 0, filepath.Join(filepath.Dir(driver.Path()), name))
			}
		}
	}
	lib, err := ffi.Open(names...)
	if err != nil {
		return nil, sdk.Errorf(sdk.ErrUnavailable, "CUDA C needs the vendor's run-time compiler; install it or set %s: %w", c.EnvLibrary, err)
	}
	if missing := resolve(lib, symbols); len(missing) > 0 {
		return nil, sdk.Errorf(sdk.ErrUnavailable, "%s lacks %s", lib.Path(), strings.Join(missing, ", "))
	}
	return loaded, nil
}

// Compile compiles src, whose options name the target, with no device or driver.
// The result is PTX if the target is a virtual architecture.
func (c *Compiler) Compile(src sdk.Source) ([]byte, error) {
	loaded, err := c.load(nil)
	if err != nil {
		return nil, err
	}
	return loaded.compileFor(0, src)
}

// compileFor compiles for the compute capability arch, unless that is zero or the
// options name a target.
func (c *compiler) compileFor(arch int32, src sdk.Source) ([]byte, error) {
	options := src.Options
	mentioned := func(word string) bool {
		return slices.ContainsFunc(options, func(option string) bool { return strings.Contains(option, word) })
	}
	if arch != 0 && !mentioned("-arch") {
		options = append(slices.Clip(options), c.target(arch))
	}
	var program uintptr
	code := c.Create.Call(uintptr(unsafe.Pointer(&program)), uintptr(unsafe.Pointer(ffi.CString(string(src.Code)))),
		uintptr(unsafe.Pointer(ffi.CString("module.cu"))), 0, 0, 0)
	if code != 0 {
		return nil, compilerError(&c.Create, code, nil)
	}
	defer func() { c.Destroy.Call(uintptr(unsafe.Pointer(&program))) }()

	argv := make([]*byte, len(options)+1)
	for i, option := range options {
		argv[i] = ffi.CString(option)
	}
	if code := c.Compile.Call(program, uintptr(len(options)), uintptr(unsafe.Pointer(&argv[0]))); code != 0 {
		log, _ := fetch(program, &c.LogSize, &c.Log) // The code alone must do without it.
		return nil, compilerError(&c.Compile, code, log)
	}
	if mentioned("compute_") {
		ptx, err := fetch(program, &c.PTXSize, &c.PTX)
		return bytes.TrimRight(ptx, "\x00"), err
	}
	return fetch(program, &c.BinarySize, &c.Binary)
}

func (c *compiler) target(arch int32) string {
	var count int32
	var known [256]int32
	if c.ArchCount.Call(uintptr(unsafe.Pointer(&count))) == 0 && count > 0 && int(count) <= len(known) &&
		c.Archs.Call(uintptr(unsafe.Pointer(&known))) == 0 && arch > known[count-1] {
		return fmt.Sprintf("--gpu-architecture=compute_%d", known[count-1])
	}
	return fmt.Sprintf("--gpu-architecture=sm_%d", arch)
}

func fetch(program uintptr, sizeOf, get *Fn) ([]byte, error) {
	var size uintptr
	if code := sizeOf.Call(program, uintptr(unsafe.Pointer(&size))); code != 0 {
		return nil, compilerError(sizeOf, code, nil)
	}
	out := make([]byte, size+1)
	if code := get.Call(program, uintptr(unsafe.Pointer(&out[0]))); code != 0 {
		return nil, compilerError(get, code, nil)
	}
	return out[:size], nil
}

func compilerError(f *Fn, code int32, log []byte) error {
	err := fmt.Errorf("%s returned %d\n%s", f.name, code, bytes.TrimRight(log, "\x00\n"))
	return &sdk.Error{Code: sdk.ErrCompile, VendorCode: int64(code), Err: err}
}
