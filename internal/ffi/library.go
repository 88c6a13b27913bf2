// Package ffi opens shared libraries and calls their functions without cgo.
package ffi

import (
	"errors"
	"fmt"
	"runtime"
	"strings"
	"unsafe"

	"github.com/ebitengine/purego"
)

// Library is a loaded shared library. Vendor libraries start threads and
// register exit handlers, so most stay loaded for the life of the process.
type Library struct {
	handle uintptr
	name   string
}

// Open loads the first of names that the dynamic loader accepts. The error
// gives the loader's reason for each.
func Open(names ...string) (*Library, error) {
	runtime.LockOSThread() // The loader keeps its error by thread.
	defer runtime.UnlockOSThread()
	var reasons []string
	for _, name := range names {
		h, err := purego.Dlopen(name, purego.RTLD_NOW|purego.RTLD_LOCAL)
		if err == nil {
			return &Library{handle: h, name: name}, nil
		}
		reasons = append(reasons, err.Error())
	}
	return nil, errors.New(strings.Join(reasons, "; "))
}

// Lookup returns the named function, or zero if the library lacks it.
func (l *Library) Lookup(symbol string) Func {
	p, err := purego.Dlsym(l.handle, symbol)
	if err != nil {
		return 0
	}
	return Func(p)
}

// Path returns the file that the loader really opened.
func (l *Library) Path() string {
	const rtldDILinkmap = 2
	dlinfo, err := purego.Dlsym(purego.RTLD_DEFAULT, "dlinfo")
	if err != nil {
		return l.name
	}
	var entry *struct {
		base uintptr
		name uintptr
	}
	if Func(dlinfo).Int(l.handle, rtldDILinkmap, uintptr(unsafe.Pointer(&entry))) != 0 || entry == nil {
		return l.name
	}
	return String(entry.name)
}

// Close unloads the library. None of its functions may be running.
func (l *Library) Close() error {
	runtime.LockOSThread() // The loader keeps its error by thread.
	defer runtime.UnlockOSThread()
	if err := purego.Dlclose(l.handle); err != nil {
		return fmt.Errorf("unload %s: %w", l.name, err)
	}
	return nil
}
