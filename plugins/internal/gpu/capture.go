package gpu

import (
	"cmp"
	"math"
	"runtime"
	"unsafe"

	"github.com/backplane/backplane/internal/sys/ffi"
	"github.com/backplane/backplane/sdk"
)

// BeginCapture uses relaxed mode, the only one that another thread may end.
func (d *device) BeginCapture(s sdk.Stream) error {
	err := d.call(&d.api.BeginCapture, native(s), captureRelaxed)
	if err == nil && d.backend.outcomes.needed.Load() {
		id, _ := d.CaptureID(s) // Without a number, the capture takes no collectives.
		d.captured.begin(s, id)
	}
	return err
}

func (d *device) EndCapture(s sdk.Stream) (exec sdk.Graph, err error) {
	defer func() { d.captured.end(s, exec) }()
	var graph uintptr
	if err := d.call(&d.api.EndCapture, native(s), uintptr(unsafe.Pointer(&graph))); err != nil {
		return 0, err
	}
	err = d.call(&d.api.GraphInstantiate, uintptr(unsafe.Pointer(&exec)), graph, 0)
	if err = cmp.Or(err, d.call(&d.api.GraphDestroy, graph)); err != nil {
		return 0, err
	}
	return exec, nil
}

func (d *device) LaunchGraph(s sdk.Stream, g sdk.Graph) error {
	batches, _ := d.captured.graphs.Get(g)
	return d.watched(s, batches, func() error {
		return d.relayAround(s, batches, func() error { return d.enqueue(&d.api.GraphLaunch, native(s), uintptr(g), native(s)) })
	})
}

func (d *device) DestroyGraph(g sdk.Graph) error {
	batches, _ := d.captured.graphs.Remove(g)
	defer releaseBatches(batches)
	return d.call(&d.api.GraphExecDestroy, uintptr(g))
}

func (d *device) CaptureID(s sdk.Stream) (uint64, error) {
	f := getFrame()
	defer frames.Put(f)
	code, err := d.direct(&d.api.CaptureInfo, native(s), native(s), f.result(0), f.result(1), 0, 0, 0)
	switch {
	case code == codeCaptureImplicit:
		// The legacy stream must not be used while a stream that it waits for is capturing.
		return math.MaxUint64, nil
	case code != 0 || err != nil || f.out[0] == captureNone:
		return 0, d.check(&d.api.CaptureInfo, code, err)
	}
	// A capture that is invalid has no number, and HIP counts from zero.
	return f.out[1] + 1, nil
}

func (d *device) OnGraphRelease(s sdk.Stream, fn func()) error {
	api := d.api
	var status int32
	var graph, object uintptr
	err := d.call(&api.CaptureInfo, native(s), uintptr(unsafe.Pointer(&status)), 0, uintptr(unsafe.Pointer(&graph)), 0, 0)
	if err != nil || graph == 0 || !have(&api.UserObjectCreate, &api.UserObjectRelease, &api.GraphRetainUserObject) {
		return sdk.Errorf(sdk.ErrUnsupported, "the driver cannot attach an object to this graph")
	}
	entry, arg := ffi.OneShot(fn)
	if err := d.call(&api.UserObjectCreate, uintptr(unsafe.Pointer(&object)), arg, entry, 1, userObjectNoSync); err != nil {
		ffi.Cancel(arg)
		return err
	}
	if err := d.call(&api.GraphRetainUserObject, graph, object, 1, userObjectMove); err != nil {
		ffi.Cancel(arg)
		return cmp.Or(err, d.call(&api.UserObjectRelease, object, 1))
	}
	return nil
}

func (d *device) Unobtrusively(fn func()) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	f := getFrame()
	defer frames.Put(f)
	f.out[0] = captureRelaxed
	if d.api.ExchangeCaptureMode.fast(f.result(0)) == 0 {
		defer d.api.ExchangeCaptureMode.fast(f.result(0))
	}
	fn()
}
