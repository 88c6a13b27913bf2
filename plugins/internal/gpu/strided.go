package gpu

import (
	"cmp"
	_ "embed" // For the kernel.
	"slices"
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

// copier has those kernels on one device.
type copier struct {
	// Once loaded is set, the fields below do not change.
	loaded atomic.Bool
	// mu guards them until then, and is held while the module is compiled.
	mu                sync.Mutex
	module            sdk.Module
	copy, fill, relay sdk.Kernel
}

// preloadCopier runs as the device opens, since loading code later may wait for running kernels.
func (d *device) preloadCopier() {
	if code := d.backend.vendor.StridedBinary; code != nil {
		_ = d.loadCopier(code) // If the driver does not take it, it is compiled when it is needed.
	}
}

func (d *device) compileCopier() error {
	if d.copier.loaded.Load() {
		return nil
	}
	d.copier.mu.Lock()
	defer d.copier.mu.Unlock()
	if d.copier.loaded.Load() {
		return nil
	}
	made, err := d.compile(sdk.Source{Format: sdk.FormatCUDA, Code: StridedSource})
	if err != nil {
		return err
	}
	return d.loadCopier(made.Image)
}

func (d *device) loadCopier(code []byte) error {
	m, err := d.loadImage(code)
	if err != nil {
		return err
	}
	for name, k := range map[string]*sdk.Kernel{"bp_copy_strided": &d.copier.copy, "bp_fill": &d.copier.fill, "bp_relay": &d.copier.relay} {
		if err := d.call(&d.api.ModuleFunction, uintptr(unsafe.Pointer(k)), uintptr(m), uintptr(unsafe.Pointer(ffi.CString(name)))); err != nil {
			return cmp.Or(err, d.UnloadModule(m))
		}
	}
	d.copier.module = m
	d.copier.loaded.Store(true)
	return nil
}

func (d *device) unloadCopier() error {
	if d.copier.module == 0 {
		return nil
	}
	return d.UnloadModule(d.copier.module)
}

func (d *device) copyStrided(call *sdk.Call, c sdk.StridedCopy) error {
	dst, src := call.Regions[0], call.Regions[1]
	if err := c.Check(dst, src); err != nil {
		return err
	}
	return d.launchCopy(call.Stream, dst, src, &c)
}

func (d *device) launchCopy(s sdk.Stream, dst, src sdk.Region, c *sdk.StridedCopy) error {
	if err := d.compileCopier(); err != nil { // The caller may have left out the operation that prepares.
		return err
	}
	const run = 8 // It is RUN in the kernel.
	dims := kernelDimensions(c)
	runs := c.Count() / dims[1].size * ((dims[1].size + run - 1) / run)
	args := append(make([]sdk.Arg, 0, 5+3*sdk.MaxCopyDims),
		sdk.Arg{Region: dst.Slice(c.Dst.First, c.Width)}, sdk.Arg{Region: src.Slice(c.Src.First, c.Width)},
		sdk.Arg{Bits: uint64(runs)}, sdk.Arg{Bits: uint64(c.Width)}, sdk.Arg{Bits: uint64(len(dims))})
	for _, dim := range dims {
		args = append(args, sdk.Arg{Bits: uint64(dim.size)}, sdk.Arg{Bits: uint64(dim.to)}, sdk.Arg{Bits: uint64(dim.from)})
	}
	return d.launchOver(s, d.copier.copy, runs, args[:cap(args)])
}

// launchOver launches a kernel whose threads loop over count items.
func (d *device) launchOver(s sdk.Stream, k sdk.Kernel, count int64, args []sdk.Arg) error {
	const block, maxBlocks = 256, 1 << 20
	blocks := min((count+block-1)/block, maxBlocks)
	return d.Launch(s, &sdk.Launch{Kernel: k, Grid: sdk.Dim{X: uint32(blocks), Y: 1, Z: 1}, Block: sdk.Dim{X: block, Y: 1, Z: 1}, Args: args})
}

type dimension struct{ size, to, from int64 }

// kernelDimensions returns at least two: the innermost, and then the others by how dense the source is.
func kernelDimensions(c *sdk.StridedCopy) []dimension {
	dims := make([]dimension, 0, sdk.MaxCopyDims)
	for i := c.Dims - 1; i >= 0; i-- {
		dims = append(dims, dimension{c.Shape[i], c.Dst.Step[i], c.Src.Step[i]})
	}
	if len(dims) == 1 {
		return append(dims, dimension{size: 1})
	}
	slices.SortFunc(dims[1:], func(a, b dimension) int { return cmp.Compare(max(a.from, -a.from), max(b.from, -b.from)) })
	return dims
}
