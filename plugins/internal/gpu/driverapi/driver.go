package driverapi

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"unsafe"

	"github.com/backplane/backplane/internal/sys/ffi"
	"github.com/backplane/backplane/sdk"
)

// A library that only stands in for the vendor's says so through this symbol.
const emulationSymbol = "backplane_emulation"

type Vendor struct {
	EnvLibrary string
	Libraries  func() []string
	Advice     string
	Symbols    func(api *API) []Symbol
	Describe   func(api *API, code int32) string
}

type Driver struct {
	API         API
	Library     *ffi.Library
	Version     int
	Emulation   string
	DeviceCount int32
	vendor      *Vendor
}

func Load(v *Vendor, path string) (_ *Driver, err error) {
	d := &Driver{vendor: v}
	d.Library, d.DeviceCount, err = d.find(path)
	if err != nil {
		return nil, err
	}
	if emulation := d.Library.Lookup(emulationSymbol); emulation != 0 {
		d.Emulation = ffi.String(emulation.Call())
	}
	var version int32
	if err := d.Call(&d.API.Version, uintptr(unsafe.Pointer(&version))); err != nil {
		return nil, err
	}
	d.Version = int(version)
	return d, nil
}

// findDriver loads and initializes the driver, and returns how many devices it has.
func (d *Driver) find(path string) (*ffi.Library, int32, error) {
	v := d.vendor
	names, explain := []string{path}, "the given library does not load: %s"
	if path == "" {
		names, explain = []string{os.Getenv(v.EnvLibrary)}, v.EnvLibrary+" does not load: %s"
	}
	if names[0] == "" {
		names, explain = v.Libraries(), "%s. "+v.Advice+", or set "+v.EnvLibrary
	}
	var failures Failures
	var code int32
	for _, name := range names {
		lib, err := d.open(name)
		if err != nil {
			failures.Add(err)
			continue
		}
		var count int32
		count, code, err = d.initialize(lib.Path())
		if err == nil {
			return lib, count, nil
		}
		// These say that the library is the wrong one. Any other answer is about the machine.
		if code != codeStubLibrary && code != codeDriverMismatch && code != codeCompatUnsupported {
			return nil, 0, &sdk.Error{Code: sdk.ErrUnavailable, VendorCode: int64(code), Err: err}
		}
		failures.Add(err)
	}
	return nil, 0, &sdk.Error{Code: sdk.ErrUnavailable, VendorCode: int64(code), Err: fmt.Errorf(explain, &failures)}
}

func (d *Driver) open(name string) (*ffi.Library, error) {
	lib, err := ffi.Open(name)
	if err != nil {
		return nil, err
	}
	if missing := Resolve(lib, d.vendor.Symbols(&d.API)); len(missing) > 0 {
		return nil, fmt.Errorf("%s lacks %s; it is too old, or another library", lib.Path(), strings.Join(missing[:min(len(missing), 3)], ", "))
	}
	return lib, nil
}

func (d *Driver) initialize(path string) (count, code int32, err error) {
	// HIP's versions disagree on what hipInit says of a machine with no device.
	initialized, counted := d.API.Init.Call(0), d.API.DeviceCount.Call(uintptr(unsafe.Pointer(&count)))
	code = cmp.Or(initialized, counted)
	switch {
	case initialized == codeNoDevice || counted == codeNoDevice || (code == 0 && count == 0):
		return 0, codeNoDevice, fmt.Errorf("%s finds no device. Check that one is installed and visible to this process", path)
	case code == codeStubLibrary:
		// A stub cannot even name its own error.
		return 0, code, fmt.Errorf("%s is a toolkit's stub, which is only for linking, and no driver", path)
	case code != 0:
		return 0, code, fmt.Errorf("%s does not initialize: %s", path, d.vendor.Describe(&d.API, code))
	}
	return count, 0, nil
}

func (d *Driver) ErrorOf(f *Fn, code int32) error {
	if code == 0 {
		return nil
	}
	return &sdk.Error{Code: portable(code), VendorCode: int64(code), Err: fmt.Errorf("%s: %s", f.Name, d.vendor.Describe(&d.API, code))}
}

// call is for functions that need no context.
//
//go:uintptrescapes
func (d *Driver) Call(f *Fn, args ...uintptr) error { return d.ErrorOf(f, f.Fast(args...)) }

func (d *Driver) Folder() string { return filepath.Dir(d.Library.Path()) }
