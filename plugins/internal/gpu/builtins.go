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

// StridedSource has the backend's built-in kernels, in CUDA C for both vendors: the strided copy, the fill, and the
// relay of package collectives.
//
//go:embed strided.cu
var StridedSource []byte

// builtins has the kernels of [StridedSource] on one device.
type builtins struct {
	// loaded is set once the module and its kernels are ready. After that they do not change, and are read without mu.
	loaded atomic.Bool
	// mu guards the module and its kernels until loaded is set, and is held while the module is compiled.
	mu                sync.Mutex
	module            sdk.Module
	copy, fill, relay sdk.Kernel
}

// preloadBuiltins loads the vendor's ready-made binary of the kernels, if there is one. It runs while the device opens,
// because loading code later may wait for kernels that are running.
func (d *device) preloadBuiltins() {
	if code := d.backend.vendor.StridedBinary; code != nil {
		_ = d.loadBuiltinsFrom(code) // If the driver refuses the binary, the source is compiled when it is needed.
	}
}

// LoadBuiltins compiles and loads the kernels, unless they are already loaded. It blocks while the compiler runs.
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

// loadBuiltinsFrom loads the kernels from compiled code, and sets loaded.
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

// launchOver launches a kernel whose threads share count items between them. The grid is limited in size, so the kernel
// must loop.
func (d *device) launchOver(s sdk.Stream, k sdk.Kernel, count int64, args []sdk.Arg) error {
	const block, maxBlocks = 256, 1 << 20
	blocks := min((count+block-1)/block, maxBlocks)
	return d.Launch(s, &sdk.Launch{Kernel: k, Grid: sdk.Dim{X: uint32(blocks), Y: 1, Z: 1}, Block: sdk.Dim{X: block, Y: 1, Z: 1}, Args: args})
}

// LaunchRelay implements [collectives.GPU].
func (d *device) LaunchRelay(s sdk.Stream, count int64, args []sdk.Arg) error {
	return d.launchOver(s, d.builtins.relay, count, args)
}
