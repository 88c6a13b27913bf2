// Package compiler compiles CUDA C at run time with a vendor's library: NVIDIA's NVRTC or AMD's hiprtc.
//
// [Vendor.Find] loads a compiler that can build for one device. [Compiler.Compile] then turns a source into code that
// the driver can load, or takes that code from the cache on disk.
package compiler

import (
	"bytes"
	"encoding/gob"
	"fmt"
	"regexp"
	"slices"
	"unsafe"

	"github.com/backplane/backplane/internal/sys/ffi"
	"github.com/backplane/backplane/plugins/internal/codecache"
	"github.com/backplane/backplane/plugins/internal/gpu/driverapi"
	"github.com/backplane/backplane/plugins/internal/image"
	"github.com/backplane/backplane/sdk"
)

// Compiler is a vendor's compiler that has been loaded, and set up for one device's architecture.
type Compiler struct {
	api API
	// toolkit has the compiler's file, its folders of headers and the option that names the target. The target is empty
	// if the device's architecture is unknown.
	toolkit codecache.Toolkit
}

// Result is what the compiler made of one source. The cache stores it in gob's encoding, which goes by the fields'
// names.
type Result struct {
	// Image is the code for the driver: a binary, or PTX.
	Image []byte
	// Log has the compiler's warnings.
	Log string
	// Symbols has the mangled name for each of the C++ names in [sdk.Source.Names].
	Symbols map[string]string
}

// targetOption matches an option by which a source names its own target. The option's value follows after an equals
// sign or a space, or as the next option.
var targetOption = regexp.MustCompile(`^\s*(-arch|--gpu-architecture|--offload-arch)([=\s]|$)`)

// Compile returns the code for src from the cache, or else compiles src and stores the result there. It blocks while
// the compiler runs. cache may be nil.
//
// A compiler that has no target builds for whichever device is current, so it does not use the cache.
func (c *Compiler) Compile(cache *codecache.Cache, src sdk.Source) (made Result, err error) {
	if cache == nil || c.toolkit.Target == "" {
		return c.compile(src)
	}
	key, known := codecache.KeyOf(c.toolkit, src)
	if known && gob.NewDecoder(bytes.NewReader(cache.Get(key))).Decode(&made) == nil {
		return made, nil
	}
	made, err = c.compile(src)
	if err != nil || !known {
		return made, err
	}
	// If a header was edited during the compilation, the compiler may have read either version. So the result is stored
	// only if the key is still the same.
	var entry bytes.Buffer
	if after, _ := codecache.KeyOf(c.toolkit, src); after == key && gob.NewEncoder(&entry).Encode(made) == nil {
		cache.Put(key, entry.Bytes())
	}
	return made, nil
}

// compile runs the compiler on src. It adds the device's target, unless the source's options name one.
func (c *Compiler) compile(src sdk.Source) (made Result, err error) {
	program, err := c.newProgram(src)
	if err != nil {
		return made, err
	}
	defer func() { c.api.Destroy.Call(uintptr(unsafe.Pointer(&program))) }()
	for _, name := range src.Names {
		if code := c.api.AddName.Call(program, uintptr(unsafe.Pointer(ffi.CString(name)))); code != 0 {
			return made, compilerError(&c.api.AddName, code, []byte(name))
		}
	}
	options := slices.Clone(src.Options)
	if c.toolkit.Target != "" && !slices.ContainsFunc(options, targetOption.MatchString) {
		options = append(options, c.toolkit.Target)
	}
	for _, folder := range c.toolkit.Includes {
		options = append(options, "-I"+folder) // The vendor's folders come last, so that the program's own headers win.
	}
	code := c.api.Compile.Call(program, uintptr(len(options)), uintptr(unsafe.Pointer(ffi.CStrings(options))))
	log, _ := fetch(program, &c.api.LogSize, &c.api.Log) // If the log cannot be read, the result code has to do.
	if code != 0 {
		return made, compilerError(&c.api.Compile, code, log)
	}
	made.Log, made.Symbols = string(bytes.TrimRight(log, "\x00\n")), map[string]string{}
	for _, name := range src.Names {
		var symbol uintptr
		if code := c.api.LoweredName.Call(program, uintptr(unsafe.Pointer(ffi.CString(name))), uintptr(unsafe.Pointer(&symbol))); code != 0 {
			return made, compilerError(&c.api.LoweredName, code, []byte(name))
		}
		made.Symbols[name] = ffi.String(symbol)
	}
	made.Image, err = c.image(program, src)
	return made, err
}

// newProgram gives the source's code and headers to the compiler. The caller destroys the program that it returns.
func (c *Compiler) newProgram(src sdk.Source) (program uintptr, err error) {
	var names, texts []string
	for name, text := range src.Headers {
		names, texts = append(names, name), append(texts, string(image.Text(text)))
	}
	code := c.api.Create.Call(uintptr(unsafe.Pointer(&program)), uintptr(unsafe.Pointer(ffi.CString(string(image.Text(src.Code))))),
		uintptr(unsafe.Pointer(ffi.CString("module.cu"))),
		uintptr(len(names)), uintptr(unsafe.Pointer(ffi.CStrings(texts))), uintptr(unsafe.Pointer(ffi.CStrings(names))))
	if code != 0 {
		return 0, compilerError(&c.api.Create, code, nil)
	}
	return program, nil
}

// image returns a compiled program's binary. A program that was compiled for a virtual target has none, and gives its
// PTX.
func (c *Compiler) image(program uintptr, src sdk.Source) ([]byte, error) {
	binary, err := fetch(program, &c.api.BinarySize, &c.api.Binary)
	if len(binary) > 0 || err != nil {
		return binary, err
	}
	if ptx, err := fetch(program, &c.api.PTXSize, &c.api.PTX); err == nil && len(ptx) > 1 {
		return bytes.TrimRight(ptx, "\x00"), nil
	}
	return nil, sdk.Errorf(sdk.ErrCompile, "the options %q make no code that can be loaded", src.Options)
}

// fetch copies one of a program's outputs, using the compiler's pair of functions for its size and its contents.
func fetch(program uintptr, sizeOf, get *driverapi.Fn) ([]byte, error) {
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

// compilerError returns the error for a call to f that failed with code. log says what was wrong, and may be empty.
func compilerError(f *driverapi.Fn, code int32, log []byte) error {
	err := fmt.Errorf("%s returned %d\n%s", f.Name, code, bytes.TrimRight(log, "\x00\n"))
	return &sdk.Error{Code: sdk.ErrCompile, VendorCode: int64(code), Err: err}
}
