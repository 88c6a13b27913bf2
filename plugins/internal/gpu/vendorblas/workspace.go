package vendorblas

import (
	"cmp"
	"errors"
	"maps"
	"slices"
	"sync"
	"unsafe"

	"github.com/backplane/backplane/plugins/internal/gpu/driverapi"
	"github.com/backplane/backplane/sdk"
)

// workspaceBytes is what cuBLAS asks for on an H100. With 4 MiB, some products there took more than three times as long.
const workspaceBytes = 32 << 20

// GPU is what [Workspaces] needs of a device. The methods are those of the SDK.
type GPU interface {
	CaptureID(s sdk.Stream) (uint64, error)
	OnGraphRelease(s sdk.Stream, fn func()) error
}

// Workspaces has the scratch memory of captured products. The zero value is empty, and safe for concurrent use.
//
// Left alone, cuBLAS puts allocations into the graph. The driver may then block a launch of that graph on another stream
// until the earlier launches have finished, which is never if a gate holds them. Graphs can run at the same time, and so can
// the branches of one graph, so each stream of each capture gets a workspace of its own.
type Workspaces struct {
	// mu guards taken and idle. The driver's own thread takes it when a graph goes, so it is never held during a call.
	mu    sync.Mutex
	taken map[branch]uintptr
	idle  []uintptr
}

// branch is one stream in one capture.
type branch struct {
	capture uint64
	stream  sdk.Stream
}

// For returns the address of the workspace for a product on s, which the graph keeps until it is gone. It returns zero if s is
// not capturing, or if the driver cannot tell when the graph goes. It does not wait for queued work.
func (w *Workspaces) For(gpu GPU, calls *driverapi.Caller, s sdk.Stream) (uintptr, error) {
	if !driverapi.Have(&calls.API.CaptureInfo) {
		return 0, nil
	}
	capture, err := gpu.CaptureID(s)
	if capture == 0 {
		return 0, err
	}
	b := branch{capture, s}
	w.mu.Lock()
	address := w.taken[b]
	w.mu.Unlock()
	if address != 0 {
		return address, nil
	}
	if err := gpu.OnGraphRelease(s, func() { w.release(b) }); errors.Is(err, sdk.ErrUnsupported) {
		return 0, nil
	} else if err != nil {
		return 0, err
	}
	return w.take(calls, b)
}

// take gives b an idle workspace, or else a new one.
func (w *Workspaces) take(calls *driverapi.Caller, b branch) (address uintptr, err error) {
	w.mu.Lock()
	if last := len(w.idle) - 1; last >= 0 {
		address, w.idle = w.idle[last], w.idle[:last]
	}
	w.mu.Unlock()
	if address == 0 {
		if err := calls.Call(&calls.API.MemAlloc, uintptr(unsafe.Pointer(&address)), workspaceBytes); err != nil {
			return 0, err
		}
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.taken == nil {
		w.taken = map[branch]uintptr{}
	}
	w.taken[b] = address
	return address, nil
}

// release makes the workspace of b idle. It cannot free the memory, because the driver forbids calls from its own thread.
func (w *Workspaces) release(b branch) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if address, ok := w.taken[b]; ok {
		delete(w.taken, b)
		w.idle = append(w.idle, address)
	}
}

// FreeIdle frees the workspaces of the graphs that are gone. The driver may first wait for the device's work.
func (w *Workspaces) FreeIdle(calls *driverapi.Caller) (err error) {
	w.mu.Lock()
	idle := w.idle
	w.idle = nil
	w.mu.Unlock()
	for _, address := range idle {
		err = cmp.Or(err, calls.Call(&calls.API.MemFree, address))
	}
	return err
}

// Close frees every workspace, since the driver may be late to report the last graphs.
func (w *Workspaces) Close(calls *driverapi.Caller) error {
	w.mu.Lock()
	w.idle = slices.AppendSeq(w.idle, maps.Values(w.taken))
	clear(w.taken)
	w.mu.Unlock()
	return w.FreeIdle(calls)
}
