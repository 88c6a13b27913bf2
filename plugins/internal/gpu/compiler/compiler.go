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

// compiler is a loaded compiler that is set up for one device.
type Compiler struct {
	api API
	// Its Target is empty if the device's architecture is unknown.
	toolkit codecache.Toolkit
}

// compiled is what the compiler made of a source. Its fields are exported for the cache's encoding.
type Result struct {
	Image []byte
	Log   string
	// Symbols has the mangled form of each of the source's names.
	Symbols map[string]string
}

// The value follows after an equals sign or a space, or as the next option.
var targetOption = regexp.MustCompile(`^\s*(-arch|--gpu-architecture|--offload-arch)([=\s]|$)`)

// compileOnce is compile, unless the cache has the result.
func (c *Compiler) Compile(cache *codecache.Cache, src sdk.Source) (made Result, err error) {
	if cache == nil || c.toolkit.Target == "" { // With no target, the compiler goes by whichever device is current.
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
	// A header that was edited meanwhile may or may not have been seen.
	var entry bytes.Buffer
	if after, _ := codecache.KeyOf(c.toolkit, src); after == key && gob.NewEncoder(&entry).Encode(made) == nil {
		cache.Put(key, entry.Bytes())
	}
	return made, nil
}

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
		options = append(options, "-I"+folder) // They come last, so that the program's own headers win.
	}
	code := c.api.Compile.Call(program, uintptr(len(options)), uintptr(unsafe.Pointer(ffi.CStrings(options))))
	log, _ := fetch(program, &c.api.LogSize, &c.api.Log) // The code alone must do without it.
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

// image returns a compiled program's binary, or else its PTX.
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

func compilerError(f *driverapi.Fn, code int32, log []byte) error {
	err := fmt.Errorf("%s returned %d\n%s", f.Name, code, bytes.TrimRight(log, "\x00\n"))
	return &sdk.Error{Code: sdk.ErrCompile, VendorCode: int64(code), Err: err}
}
