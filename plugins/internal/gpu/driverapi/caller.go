package driverapi

import (
	"runtime"
	"unsafe"
)

// Caller makes the driver's calls for one device. It is safe for concurrent use, and leaves each thread as it found it,
// because other libraries in the process use the driver on the same threads.
//
// Which method to use depends on the driver's function:
//
//   - [Caller.Enqueue] and [Caller.Direct] are for the frequent functions that queue work on a stream.
//   - [Caller.Query] and [Caller.Wait] are for asking about a stream or an event.
//   - [Caller.Call] is for everything else. It is the slowest, and always safe.
type Caller struct {
	Driver *Driver
	// API points at Driver.API.
	API *API
	// DriverContext is the device's primary context, which other libraries in the process share. On a driver that has
	// no such contexts, it is the device's number.
	DriverContext uintptr
	// device is the driver's handle of the device.
	device int32
	// streamsCarryContext is set if the driver finds the driver context in the stream or event that a call names.
	streamsCarryContext bool
}

// NewCaller retains the primary context of the device with that ordinal and driver's handle. The Caller's owner gives
// it up with [Caller.ReleaseDriverContext]. If streamsCarryContext is set, calls that name a stream or an event skip
// binding the driver context.
func (d *Driver) NewCaller(ordinal int, device int32, streamsCarryContext bool) (c Caller, err error) {
	c = Caller{Driver: d, API: &d.API, DriverContext: uintptr(ordinal), device: device, streamsCarryContext: streamsCarryContext}
	if Have(&d.API.RetainContext) {
		err = d.Call(&d.API.RetainContext, uintptr(unsafe.Pointer(&c.DriverContext)), uintptr(device))
	}
	return c, err
}

// ReleaseDriverContext gives up the primary context that [Driver.NewCaller] retained.
func (c *Caller) ReleaseDriverContext() error {
	if !Have(&c.API.ReleaseContext) {
		return nil
	}
	return c.Driver.Call(&c.API.ReleaseContext, uintptr(c.device))
}

// Bind makes the device's driver context current on this thread, and returns the one that was current before. The
// goroutine must stay locked to its thread until it has passed that result to [Caller.Unbind].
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

// Unbind restores the driver context that was current before [Caller.Bind].
func (c *Caller) Unbind(previous uintptr) {
	if previous != c.DriverContext {
		c.API.SetContext.Fast(previous) // That driver context was current a moment ago, so this cannot fail.
	}
}

// Unobtrusively runs fn on one thread, with that thread in the driver's relaxed capture mode. While another library has
// a global capture in progress, most calls in any other mode would ruin that capture, whichever thread makes them.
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

// bound calls f with the device's driver context current, and returns f's result code. The error is set only if the
// driver context could not be bound, and f was then not called.
func (c *Caller) bound(f *Fn, args ...uintptr) (int32, error) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	previous, err := c.Bind()
	if err != nil {
		return 0, err
	}
	code := f.Fast(args...)
	if code != 0 && Have(&c.API.ClearError) {
		c.API.ClearError.Fast() // Otherwise the next library to ask for the thread's last error would take it for its own.
	}
	c.Unbind(previous)
	return code, nil
}

// Check makes one error of the two results of [Caller.Direct]: the code that f returned, and the failure to bind.
func (c *Caller) Check(f *Fn, code int32, err error) error {
	if code == 0 {
		return err
	}
	return c.Driver.ErrorOf(f, code)
}

// Call calls f with the device's driver context current, and in relaxed capture mode so that it cannot ruin another
// library's capture. It keeps alive the pointers that are converted in its argument list.
//
//go:uintptrescapes
func (c *Caller) Call(f *Fn, args ...uintptr) (err error) {
	c.Unobtrusively(func() {
		code, bindErr := c.bound(f, args...)
		err = c.Check(f, code, bindErr)
	})
	return err
}

// WithCurrent runs fn with the device's driver context current, and in relaxed capture mode. It is for code that calls
// the driver by itself, such as cuBLAS, NCCL or a user's library call.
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

// Carries reports whether f can be called straight at its address, with no driver context bound. named is the stream or
// event that the call names, from which the driver then takes the driver context. The default streams have small
// numbers for handles, the same on every device, so they carry none.
func (c *Caller) Carries(f *Fn, named uintptr) bool {
	return c.streamsCarryContext && named > StreamPerThread && f.Via == nil && f.Addr != 0
}

// Direct calls a function that names one of the device's streams or events, and binds the driver context only if the
// driver needs that. named is the stream or event, and args are all of f's arguments. Direct returns f's result code,
// or an error if the driver context could not be bound. It keeps no pointer alive.
func (c *Caller) Direct(f *Fn, named uintptr, args ...uintptr) (int32, error) {
	if c.Carries(f, named) {
		if code := f.Addr.FastInt(args...); !WantsContext(code) {
			return code, nil
		}
	}
	return c.bound(f, args...)
}

// DirectKeeping is like [Caller.Direct], but keeps alive the pointers that are converted in its argument list.
//
//go:uintptrescapes
func (c *Caller) DirectKeeping(f *Fn, named uintptr, args ...uintptr) (int32, error) {
	return c.Direct(f, named, args...)
}

// Enqueue calls a function that queues work on stream, as [Caller.Direct] does, and turns its result into an error.
// args are all of f's arguments, so the stream is among them too.
func (c *Caller) Enqueue(f *Fn, stream uintptr, args ...uintptr) error {
	code, err := c.Direct(f, stream, args...)
	return c.Check(f, code, err)
}

// watch calls a function that queries or waits for the stream or event named. It differs from Direct in using relaxed
// capture mode. In any other mode, a query or a wait ruins a global capture on any stream of any thread.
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

// Wait blocks in f, the driver's own wait for a stream or an event. Nothing can interrupt it.
func (c *Caller) Wait(f *Fn, named uintptr) error {
	code, err := c.watch(f, named)
	return c.Check(f, code, err)
}

// Query calls f, the driver's query of the stream or event h, and reports whether the work has finished. It does not
// wait.
func (c *Caller) Query(f *Fn, h uintptr) (bool, error) {
	code, err := c.watch(f, h)
	if code == CodeNotReady {
		return false, nil
	}
	err = c.Check(f, code, err)
	return err == nil, err
}
