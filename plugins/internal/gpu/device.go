package gpu

// Invariant: an address given to the driver is a pointer converted in the
// argument list of a go:uintptrescapes function, or lies in a pooled frame.

import (
	"cmp"
	"errors"
	"runtime"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/backplane/backplane/internal/base/handle"
	"github.com/backplane/backplane/sdk"
)

type device struct {
	backend    *backend
	api        *API
	ordinal    int
	handle     int32
	caps       sdk.Capabilities
	properties sdk.Properties
	// context is the primary context, which other libraries use too.
	context uintptr
	unbound bool

	compiler func() (*compiler, error)
	// compiled has the modules that came as source.
	compiled handle.Table[sdk.Module, compiled]
	peers    peers
	gates    gates
	paper    paper
	// liveGroups counts the device's groups that the library still has.
	liveGroups atomic.Int32
	copier     copier
	products   products
	host       hostCalls
	captured   capturedGroups
	// shared describes the memory that other processes can open, by address.
	shared handle.Table[uintptr, sharedMemory]
	// growing has the memory that can grow, by address.
	growing handle.Table[uintptr, *growing]
}

// frame is heap memory for the arguments and results of a hot call.
type frame struct {
	out      [2]uint64
	values   [sdk.MaxParams]uint64
	pointers [sdk.MaxParams + 1]uintptr
}

var frames = sync.Pool{New: func() any { return new(frame) }}

func getFrame() *frame {
	f := frames.Get().(*frame) // The pool holds nothing else.
	f.out = [2]uint64{}
	return f
}

func (f *frame) result(i int) uintptr { return uintptr(unsafe.Pointer(&f.out[i])) }

func (d *device) open() error {
	if have(&d.api.RetainContext) {
		if err := d.backend.call(&d.api.RetainContext, uintptr(unsafe.Pointer(&d.context)), uintptr(d.handle)); err != nil {
			return err
		}
	}
	d.preloadCopier()
	if !d.caps.Has(sdk.CapGates) {
		return nil
	}
	// Getting memory for gates may wait for the device, so it must not be left
	// until a gate is holding it.
	// A driver may refuse what it has declared. That is for Hold to report.
	if err := d.growGates(); err != nil && !errors.Is(err, sdk.ErrUnsupported) {
		return cmp.Or(err, d.Close())
	}
	return nil
}

func (d *device) Close() error {
	d.backend.open.Remove(uint64(d.ordinal))
	d.closeGroups()
	err := cmp.Or(d.freeGates(), d.paper.close(), d.unloadCopier(), d.closeProducts())
	if have(&d.api.ReleaseContext) {
		err = cmp.Or(err, d.backend.call(&d.api.ReleaseContext, uintptr(d.handle)))
	}
	return err
}

func (d *device) Bind() (previous uintptr, err error) {
	f := getFrame()
	code := d.api.GetContext.fast(f.result(0))
	previous = uintptr(f.out[0])
	frames.Put(f)
	if code != 0 {
		return 0, d.backend.fail(&d.api.GetContext, code)
	}
	if previous != d.context {
		err = d.backend.fail(&d.api.SetContext, d.api.SetContext.fast(d.context))
	}
	return previous, err
}

func (d *device) Unbind(previous uintptr) {
	if previous != d.context {
		d.api.SetContext.fast(previous) // It was current a moment ago, so this cannot fail.
	}
}

// bound calls f with the device's context current, and leaves the thread as it was.
func (d *device) bound(f *Fn, args ...uintptr) (int32, error) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	previous, err := d.Bind()
	if err != nil {
		return 0, err
	}
	code := f.fast(args...)
	if code != 0 && have(&d.api.ClearError) {
		d.api.ClearError.fast() // Or the next library to ask would take it for its own.
	}
	d.Unbind(previous)
	return code, nil
}

func (d *device) check(f *Fn, code int32, err error) error {
	if code == 0 {
		return err
	}
	return d.backend.fail(f, code)
}

// call is for functions that use the current context. They are made in relaxed
// mode, since most would otherwise ruin another library's capture.
//
//go:uintptrescapes
func (d *device) call(f *Fn, args ...uintptr) (err error) {
	d.Unobtrusively(func() {
		code, bindErr := d.bound(f, args...)
		err = d.check(f, code, bindErr)
	})
	return err
}

// current runs another library's code with the device current, and in relaxed mode.
func (d *device) current(fn func() error) (err error) {
	d.Unobtrusively(func() {
		var previous uintptr
		if previous, err = d.Bind(); err != nil {
			return
		}
		defer d.Unbind(previous)
		if err = fn(); err != nil && have(&d.api.ClearError) {
			d.api.ClearError.fast()
		}
	})
	return err
}

// carries reports whether f can be called as it is, and finds the context in the
// stream or event that it names.
func (d *device) carries(f *Fn, named uintptr) bool {
	return d.unbound && named > streamPerThread && f.Via == nil && f.addr != 0
}

// direct is for the hot functions, which name a stream or an event of the device.
func (d *device) direct(f *Fn, named uintptr, args ...uintptr) (int32, error) {
	if d.carries(f, named) {
		if code := f.addr.FastInt(args...); !wantsContext(code) {
			return code, nil
		}
	}
	return d.bound(f, args...)
}

// wantsContext reports whether the driver may have objected to the thread's context.
// The call has then done nothing, and can be made again. Without a context, a copy that spans two
// mappings is an invalid value.
func wantsContext(code int32) bool {
	return code == codeInvalidContext || code == codeInvalidHandle || code == codeInvalidValue
}

// watch is direct for a query or a wait. Unless it is made in relaxed mode, either
// ruins a global capture on any stream of any thread.
func (d *device) watch(f *Fn, named uintptr) (code int32, err error) {
	if d.carries(f, named) {
		if code = f.addr.Swapping(d.api.ExchangeCaptureMode.addr, captureRelaxed, named); !wantsContext(code) {
			return code, nil
		}
	}
	d.Unobtrusively(func() { code, err = d.bound(f, named) })
	return code, err
}

func (d *device) wait(f *Fn, named uintptr) error {
	code, err := d.watch(f, named)
	return d.check(f, code, err)
}

func (d *device) enqueue(f *Fn, stream uintptr, args ...uintptr) error {
	code, err := d.direct(f, stream, args...)
	return d.check(f, code, err)
}
