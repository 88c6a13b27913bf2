package driverapi

import (
	"runtime"
	"unsafe"
)

type Caller struct {
	Driver              *Driver
	API                 *API
	DriverContext       uintptr
	device              int32
	streamsCarryContext bool
}

func (d *Driver) NewCaller(ordinal int, device int32, streamsCarryContext bool) (c Caller, err error) {
	c = Caller{Driver: d, API: &d.API, DriverContext: uintptr(ordinal), device: device, streamsCarryContext: streamsCarryContext}
	if Have(&d.API.RetainContext) {
		err = d.Call(&d.API.RetainContext, uintptr(unsafe.Pointer(&c.DriverContext)), uintptr(device))
	}
	return c, err
}

func (c *Caller) ReleaseDriverContext() error {
	if !Have(&c.API.ReleaseContext) {
		return nil
	}
	return c.Driver.Call(&c.API.ReleaseContext, uintptr(c.device))
}

func (c *Caller) Bind() (previous uintptr, err error) {
	f := GetFrame()
	code := c.API.GetContext.Fast(f.Result(0))
	previous = uintptr(f.Out[0])
	f.Release()
	if code != 0 {
		return 0, c.Driver.ErrorOf(&c.API.GetContext, code)
	}
	if previous != c.DriverContext {
		err = c.Driver.ErrorOf(&c.API.SetContext, c.API.SetContext.Fast(c.DriverContext))
	}
	return previous, err
}

func (c *Caller) Unbind(previous uintptr) {
	if previous != c.DriverContext {
		c.API.SetContext.Fast(previous) // It was current a moment ago, so this cannot fail.
	}
}

func (c *Caller) Unobtrusively(fn func()) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	f := GetFrame()
	defer f.Release()
	f.Out[0] = CaptureRelaxed
	if c.API.ExchangeCaptureMode.Fast(f.Result(0)) == 0 {
		defer c.API.ExchangeCaptureMode.Fast(f.Result(0))
	}
	fn()
}

// bound calls f with the device's context current, and leaves the thread as it was.
func (c *Caller) bound(f *Fn, args ...uintptr) (int32, error) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	previous, err := c.Bind()
	if err != nil {
		return 0, err
	}
	code := f.Fast(args...)
	if code != 0 && Have(&c.API.ClearError) {
		c.API.ClearError.Fast() // Or the next library to ask would take it for its own.
	}
	c.Unbind(previous)
	return code, nil
}

func (c *Caller) Check(f *Fn, code int32, err error) error {
	if code == 0 {
		return err
	}
	return c.Driver.ErrorOf(f, code)
}

// call is for functions that use the current context. They are made in relaxed
// mode, since most would otherwise ruin another library's capture.
//
//go:uintptrescapes
func (c *Caller) Call(f *Fn, args ...uintptr) (err error) {
	c.Unobtrusively(func() {
		code, bindErr := c.bound(f, args...)
		err = c.Check(f, code, bindErr)
	})
	return err
}

// current runs another library's code with the device current, and in relaxed mode.
func (c *Caller) WithCurrent(fn func() error) (err error) {
	c.Unobtrusively(func() {
		var previous uintptr
		previous, err = c.Bind()
		if err != nil {
			return
		}
		defer c.Unbind(previous)
		err = fn()
		if err != nil && Have(&c.API.ClearError) {
			c.API.ClearError.Fast()
		}
	})
	return err
}

// carries reports whether f can be called as it is, and finds the context in the
// stream or event that it names.
func (c *Caller) Carries(f *Fn, named uintptr) bool {
	return c.streamsCarryContext && named > StreamPerThread && f.Via == nil && f.Addr != 0
}

// direct is for the hot functions, which name a stream or an event of the device.
func (c *Caller) Direct(f *Fn, named uintptr, args ...uintptr) (int32, error) {
	if c.Carries(f, named) {
		if code := f.Addr.FastInt(args...); !WantsContext(code) {
			return code, nil
		}
	}
	return c.bound(f, args...)
}

// directKeeping is direct for pointers that are converted in the argument list.
//
//go:uintptrescapes
func (c *Caller) DirectKeeping(f *Fn, named uintptr, args ...uintptr) (int32, error) {
	return c.Direct(f, named, args...)
}

func (c *Caller) Enqueue(f *Fn, stream uintptr, args ...uintptr) error {
	code, err := c.Direct(f, stream, args...)
	return c.Check(f, code, err)
}

// watch is direct for a query or a wait. Unless it is made in relaxed mode, either
// ruins a global capture on any stream of any thread.
func (c *Caller) watch(f *Fn, named uintptr) (code int32, err error) {
	if c.Carries(f, named) {
		code = f.Addr.Swapping(c.API.ExchangeCaptureMode.Addr, CaptureRelaxed, named)
		if !WantsContext(code) {
			return code, nil
		}
	}
	c.Unobtrusively(func() { code, err = c.bound(f, named) })
	return code, err
}

func (c *Caller) Wait(f *Fn, named uintptr) error {
	code, err := c.watch(f, named)
	return c.Check(f, code, err)
}

func (c *Caller) Query(f *Fn, h uintptr) (bool, error) {
	code, err := c.watch(f, h)
	if code == CodeNotReady {
		return false, nil
	}
	err = c.Check(f, code, err)
	return err == nil, err
}
