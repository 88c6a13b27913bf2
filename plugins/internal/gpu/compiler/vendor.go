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

// Vendor says how to find, bind and set up one vendor's compiler.
type Vendor struct {
	// Name is what the vendor calls the compiler.
	Name string
	// EnvLibrary is the environment variable in which a user can name the library. If the variable is set, there is no
	// search.
	EnvLibrary string
	// Libraries returns the candidates for a search, in the order to try. Each is a path, or a name for the dynamic
	// loader. folder and version are those of the driver.
	Libraries func(folder string, version int) []string
	// Symbols returns a symbol for each function of api that the vendor has.
	Symbols func(api *API) []driverapi.Symbol
	// Target returns the option that compiles for a device's architecture. It fails if this compiler cannot build for
	// that device.
	Target func(api *API, architecture string) (option string, err error)
	// Prepare makes the library at path ready to compile, and returns the folders of the vendor's headers that go with
	// it.
	Prepare func(api *API, path string) (includes []string)
}

// API has the compiler's functions, which are named after NVRTC's.
type API struct {
	Create, Destroy, Compile, LogSize, Log, BinarySize, Binary driverapi.Fn
	AddName, LoweredName                                       driverapi.Fn
	// Only NVRTC has these. For a device that NVRTC does not know it can make PTX, which the driver then finishes.
	Version, ArchCount, Archs, PTXSize, PTX driverapi.Fn
}

// Find returns the first compiler that can build for architecture, which may be empty if it is unknown.
//
// If path or the vendor's environment variable names a library, only that library is tried. Otherwise Find looks first
// in the driver's own library, where ROCm 5 keeps hiprtc, and then at the vendor's candidates.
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

// adopt binds the compiler's functions in a library that is already loaded, and sets the compiler up for architecture.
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

// Compile compiles src with the compiler at path, and needs no device, driver or cache. Tests use it to try the real
// compilers on a machine with no GPU. The target is architecture, unless the source's options name one. The result is a
// binary, or PTX if the target is virtual.
func (v *Vendor) Compile(path, architecture string, src sdk.Source) ([]byte, error) {
	loaded, err := v.open(path, architecture)
	if err != nil {
		return nil, &sdk.Error{Code: sdk.ErrUnavailable, Err: err}
	}
	made, err := loaded.compile(src)
	return made.Image, err
}
