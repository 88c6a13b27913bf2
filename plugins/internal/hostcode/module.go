package hostcode

import (
	"cmp"
	"fmt"
	"maps"
	"runtime/debug"
	"slices"
	"sync"

	"github.com/backplane/backplane/internal/base/plain"
	"github.com/backplane/backplane/sdk"
)

// Formats are the formats of a module of library calls.
var Formats = []sdk.Format{sdk.FormatHostBuiltin, sdk.FormatHostLibrary}

// Module is a module of library calls that is loaded for one device.
type Module struct {
	// find returns the function with that name, or nil if the module lacks it.
	find func(name string) sdk.HostFunc
	// close releases the module's state. It is nil if there is nothing to release.
	close func() error
	// mu is held across each call of one of the module's functions, and so guards whatever state the user's code keeps.
	mu sync.Mutex
}

// Load loads src, whose format is one of [Formats], for the device with that ordinal. builtins has the modules that are
// compiled into the backend, by name. On a GPU, the device's driver context must be current. The caller closes the
// module.
func Load(src sdk.Source, builtins map[string]sdk.HostModule, ordinal int) (*Module, error) {
	if src.Format == sdk.FormatHostLibrary {
		return loadLibrary(src.Code, ordinal)
	}
	open := builtins[string(src.Code)]
	if open == nil {
		return nil, sdk.Errorf(sdk.ErrCompile, "no host module %.40q was compiled into the backend; it has %v",
			src.Code, slices.Sorted(maps.Keys(builtins)))
	}
	var opened sdk.HostFuncs
	err := protect(sdk.ErrCompile, "opening "+string(src.Code), func() (err error) {
		opened, err = open(ordinal)
		return err
	})
	if err != nil {
		return nil, err
	}
	funcs := maps.Clone(opened.Funcs)
	return &Module{find: func(name string) sdk.HostFunc { return funcs[name] }, close: opened.Close}, nil
}

// protect runs fn, which is a user's code, and starts any error with what. A panic becomes an error with the given
// code. So does an error that has no SDK code of its own.
func protect(code sdk.Code, what string, fn func() error) (err error) {
	defer func() {
		if p := recover(); p != nil {
			err = sdk.Errorf(code, "%s: panic: %v\n%s", what, p, debug.Stack())
		}
	}()
	if err = fn(); err == nil {
		return nil
	}
	e := sdk.AsError(err)
	e.Err = fmt.Errorf("%s: %w", what, cmp.Or(e.Err, error(e.Code)))
	if e.Code == sdk.ErrInternal {
		e.Code = code
	}
	return e
}

// Close releases the module's state. On a GPU, the device's driver context must be current.
func (m *Module) Close() error {
	if m.close == nil {
		return nil
	}
	return protect(sdk.ErrInternal, "closing a host module", m.close)
}

// Func is one function of a module, with the signature that the program declared for it.
type Func struct {
	module *Module
	name   string
	run    sdk.HostFunc
	params []sdk.Param
}

// Func looks up the function with that name. The result is valid until the module is closed.
func (m *Module) Func(name string, params []sdk.Param) (*Func, error) {
	run := m.find(name)
	if run == nil {
		return nil, sdk.Errorf(sdk.ErrNotFound, "the module has no function %q", name)
	}
	return &Func{m, name, run, slices.Clone(params)}, nil
}

// Locator returns the address by which a library call knows a region that is not empty.
type Locator func(sdk.Region) (uintptr, error)

// Prepare turns the arguments of a launch into those of a library call. The result refers to the slices in structs, and
// copies everything else, so it can be kept after the launch has returned.
func (f *Func) Prepare(stream uintptr, args []sdk.Arg, structs [][]byte, locate Locator) (_ *sdk.HostCall, err error) {
	c := &sdk.HostCall{Stream: stream, Args: make([]sdk.HostArg, len(args))}
	for i, p := range f.params {
		switch a := &c.Args[i]; {
		case p.IsStruct():
			a.Value = structs[i]
		case !p.IsBuffer():
			a.Value = plain.Bytes(new(args[i].Bits))[:p.Size()]
		case args[i].Region.Memory != 0:
			a.Size = args[i].Region.Size
			a.Address, err = locate(args[i].Region)
			if err != nil {
				return nil, err
			}
		}
	}
	return c, nil
}

// Call runs the function, and blocks until it returns. Only one function of a module runs at a time, so Call may first
// wait for another.
func (f *Func) Call(c *sdk.HostCall) error {
	f.module.mu.Lock()
	defer f.module.mu.Unlock()
	return protect(sdk.ErrWorkFailed, "the library call "+f.name, func() error { return f.run(c) })
}
