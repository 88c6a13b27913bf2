package compiler

import (
	"cmp"
	"fmt"
	"os"
	"strings"

	"github.com/backplane/backplane/internal/sys/ffi"
	"github.com/backplane/backplane/plugins/internal/gpu/driverapi"
	"github.com/backplane/backplane/sdk"
)

// Compiler describes a vendor's run-time compiler for CUDA C.
type Vendor struct {
	// Name is what the vendor calls it.
	Name string
	// EnvLibrary names the variable that overrides Libraries.
	EnvLibrary string
	// Libraries lists names for the dynamic loader, and paths, in the order to try. folder
	// holds the driver, and version is the driver's.
	Libraries func(folder string, version int) []string
	Symbols   func(api *API) []driverapi.Symbol
	// Target returns the option that compiles for a device's architecture, or why there is none.
	Target func(api *API, architecture string) (option string, err error)
	// Prepare readies the library at path for compiling, and returns the folders of its headers.
	Prepare func(api *API, path string) (includes []string)
}

// API holds the compiler's calls, named after NVRTC's.
type API struct {
	Create, Destroy, Compile, LogSize, Log, BinarySize, Binary driverapi.Fn
	AddName, LoweredName                                       driverapi.Fn
	// NVRTC alone has these. It can make PTX for the driver to finish, on a device that
	// it does not know.
	Version, ArchCount, Archs, PTXSize, PTX driverapi.Fn
}

// find returns the first compiler that can build for architecture. Unless a path is given, it
// looks in the driver's own library first, where ROCm 5 keeps hiprtc.
func (v *Vendor) Find(path string, d *driverapi.Driver, architecture string) (*Compiler, error) {
	names := []string{cmp.Or(path, os.Getenv(v.EnvLibrary))}
	if names[0] == "" {
		if loaded, err := v.adopt(d.Library, architecture); err == nil {
			return loaded, nil
		}
		names = v.Libraries(d.Folder(), d.Version)
	}
	var failures driverapi.Failures
	for _, name := range names {
		loaded, err := v.open(name, architecture)
		if err == nil {
			return loaded, nil
		}
		failures.Add(err)
	}
	return nil, sdk.Errorf(sdk.ErrUnavailable, "CUDA C needs the vendor's run-time compiler, %s; install it or set %s: %s",
		v.Name, v.EnvLibrary, &failures)
}

func (v *Vendor) open(name, architecture string) (*Compiler, error) {
	lib, err := ffi.Open(name)
	if err != nil {
		return nil, err
	}
	return v.adopt(lib, architecture)
}

func (v *Vendor) adopt(lib *ffi.Library, architecture string) (_ *Compiler, err error) {
	loaded := new(Compiler)
	if missing := driverapi.Resolve(lib, v.Symbols(&loaded.api)); len(missing) > 0 {
		return nil, fmt.Errorf("%s lacks %s", lib.Path(), strings.Join(missing, ", "))
	}
	if architecture != "" {
		loaded.toolkit.Target, err = v.Target(&loaded.api, architecture)
		if err != nil {
			return nil, fmt.Errorf("%s: %w", lib.Path(), err)
		}
	}
	loaded.toolkit.Library, loaded.toolkit.Includes = lib.Path(), v.Prepare(&loaded.api, lib.Path())
	return loaded, nil
}

// Compile compiles src with the compiler at path, and no device or driver. The target is
// architecture, unless the options name one. The result is PTX for a virtual target.
func (v *Vendor) Compile(path, architecture string, src sdk.Source) ([]byte, error) {
	loaded, err := v.open(path, architecture)
	if err != nil {
		return nil, &sdk.Error{Code: sdk.ErrUnavailable, Err: err}
	}
	made, err := loaded.compile(src)
	return made.Image, err
}
