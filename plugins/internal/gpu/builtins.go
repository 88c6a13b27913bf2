package gpu

import (
	"cmp"
	_ "embed" // For the kernels.
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/backplane/backplane/internal/sys/ffi"
	"github.com/backplane/backplane/sdk"
)

// StridedSource has the kernels of strided copies, of fills and of the relay between groups in CUDA C, for both vendors.
//
//go:embed strided.cu
var StridedSource []byte

// builtins has those kernels on one device.
type builtins struct {
	// Once loaded is set, the fields below do not change.
	loaded atomic.Bool
	// mu guards them until then, and is held while the module is compiled.
	mu                sync.Mutex
	module            sdk.Module
	copy, fill, relay sdk.Kernel
}

// preloadBuiltins runs as the device opens, since loading code later may wait for running kernels.
func (d *device) preloadBuiltins() {
	if code := d.backend.vendor.StridedBinary; code != nil {
		_ = d.loadBuiltinsFrom(code) // If the driver does not take it, it is compiled when it is needed.
	}
}

func (d *device) LoadBuiltins() error {
	if d.builtins.loaded.Load() {
		return nil
	}
	d.builtins.mu.Lock()
	defer d.builtins.mu.Unlock()
	if d.builtins.loaded.Load() {
		return nil
	}
	made, err := d.compile(sdk.Source{Format: sdk.FormatCUDA, Code: StridedSource})
	if err != nil {
		return err
	}
	return d.loadBuiltinsFrom(made.Image)
}

func (d *device) loadBuiltinsFrom(code []byte) error {
	m, err := d.loadImage(code)
	if err != nil {
		return err
	}
	kernels := map[string]*sdk.Kernel{"bp_copy_strided": &d.builtins.copy, "bp_fill": &d.builtins.fill, "bp_relay": &d.builtins.relay}
	for name, k := range kernels {
		if err := d.Call(&d.API.ModuleFunction, uintptr(unsafe.Pointer(k)), uintptr(m), uintptr(unsafe.Pointer(ffi.CString(name)))); err != nil {
			return cmp.Or(err, d.UnloadModule(m))
		}
	}
	d.builtins.module = m
	d.builtins.loaded.Store(true)
	return nil
}

func (d *device) unloadBuiltins() error {
	if d.builtins.module == 0 {
		return nil
	}
	return d.UnloadModule(d.builtins.module)
}

// launchOver launches a kernel whose threads loop over count items.
func (d *device) launchOver(s sdk.Stream, k sdk.Kernel, count int64, args []sdk.Arg) error {
	const block, maxBlocks = 256, 1 << 20
	blocks := min((count+block-1)/block, maxBlocks)
	return d.Launch(s, &sdk.Launch{Kernel: k, Grid: sdk.Dim{X: uint32(blocks), Y: 1, Z: 1}, Block: sdk.Dim{X: block, Y: 1, Z: 1}, Args: args})
}

func (d *device) LaunchRelay(s sdk.Stream, count int64, args []sdk.Arg) error {
	return d.launchOver(s, d.builtins.relay, count, args)
}
