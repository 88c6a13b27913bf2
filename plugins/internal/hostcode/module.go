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

// Formats are those of library calls.
var Formats = []sdk.Format{sdk.FormatHostBuiltin, sdk.FormatHostLibrary}

// Module is a module of library calls on one device.
type Module struct {
	// find returns nil for a function that the module lacks.
	find  func(name string) sdk.HostFunc
	close func() error
	// mu guards the module's own state, whatever that is, and is held across each call.
	mu sync.Mutex
}

// Load loads src, which has one of [Formats], on a device that is current. The caller closes it.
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

// protect runs a user's code. A panic, and an error with no code of its own, get the one given.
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

// Close releases the module's state, with its device current.
func (m *Module) Close() error {
	if m.close == nil {
		return nil
	}
	return protect(sdk.ErrInternal, "closing a host module", m.close)
}

// Func is a function of a module, with its signature.
type Func struct {
	module *Module
	name   string
	run    sdk.HostFunc
	params []sdk.Param
}

// Func finds a function, which is valid until the module is closed.
func (m *Module) Func(name string, params []sdk.Param) (*Func, error) {
	run := m.find(name)
	if run == nil {
		return nil, sdk.Errorf(sdk.ErrNotFound, "the module has no function %q", name)
	}
	return &Func{m, name, run, slices.Clone(params)}, nil
}

// Locator gives the address of a region that is not empty.
type Locator func(sdk.Region) (uintptr, error)

// Prepare returns the call for a launch, which shares only structs with it. locate gives the
// address of a region that is not empty.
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

// Call runs the function, after any other of its module has returned.
func (f *Func) Call(c *sdk.HostCall) error {
	f.module.mu.Lock()
	defer f.module.mu.Unlock()
	return protect(sdk.ErrWorkFailed, "the library call "+f.name, func() error { return f.run(c) })
}
