package main

import (
	"context"
	_ "embed" // For the kernels.
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/backplane/backplane/dlpack"
	"github.com/backplane/backplane/host"
	"github.com/backplane/backplane/sdk"
)

//go:embed kernels.cu
var cudaSource []byte

// The sizes of blocks. Only the choice of a token, which one block makes, takes the second.
const threads, mostThreads = 256, 1024

// pairs is how many pairs of rows a block of matvec takes.
const pairs = 4

// These types are passed by value. kernels.cu has the same, and says what each kernel does.
type (
	mode    int32
	product struct {
		Outputs, Inputs int32
		Mode            mode
		Epsilon         float32
	}
	attention struct {
		Layer, Layers, Heads, KVHeads, HeadSize int32
		Amplitude                               float32
	}
)

const (
	store mode = iota
	add
	gated
)

// loadKernels offers the kernels in CUDA C, which HIP takes too, and as the Go functions of kernels_cpu.go.
// It also reports whether they can be launched as dependent.
func loadKernels(ctx context.Context, d *host.Device, m *model) (_ map[string]*host.Kernel, dependent bool, _ error) {
	// A thread reads 16 bytes of weights at once, unless the rows are no multiple of that.
	lengths := m.Hidden | m.Intermediate | m.HeadSize
	pack := min(int64(lengths&-lengths), 16/m.dtype.Size())
	module, err := d.LoadModule(ctx,
		sdk.Source{Format: sdk.FormatCUDA, Code: cudaSource, Options: []string{
			fmt.Sprint("-DWEIGHT=", m.dtype), fmt.Sprint("-DPACK=", pack), fmt.Sprint("-DHEAD=", m.HeadSize),
			fmt.Sprint("-DCHUNK=", chunk), fmt.Sprint("-DPAIRS=", pairs),
			fmt.Sprint("-DTHREADS=", threads), fmt.Sprint("-DMOST_THREADS=", mostThreads),
		}},
		sdk.Source{Format: sdk.FormatBuiltin, Code: []byte(cpuModuleName(m.dtype))})
	if err != nil {
		return nil, false, err
	}
	f32, i32, w := dlpack.Float32, dlpack.Int32, m.dtype
	shape, heads := sdk.Struct(binary.Size(product{})), sdk.Struct(binary.Size(attention{}))
	kernels := map[string]*host.Kernel{}
	for name, params := range map[string][]sdk.Param{
		"embed":  {sdk.Out(f32), sdk.In(w), sdk.In(i32), sdk.Value(i32)},
		"matvec": {sdk.InOut(f32), sdk.In(w), sdk.In(f32), sdk.In(w), shape},
		"narrow": {sdk.Out(w), sdk.In(f32), sdk.In(w), shape},
		"gate":   {sdk.Out(f32), sdk.In(f32), sdk.Value(i32)},
		"rotate": {sdk.InOut(f32), sdk.InOut(w), sdk.In(f32), sdk.In(i32), heads},
		"attend": {sdk.Out(f32), sdk.In(f32), sdk.In(w), sdk.In(i32), heads},
		"choose": {sdk.InOut(i32), sdk.In(f32), sdk.Value(i32), sdk.Value(i32)},
		"wild":   {sdk.In(w)},
	} {
		if kernels[name], err = module.Kernel(name, params...); err != nil {
			return nil, false, err
		}
	}
	if able, _ := d.Info().Properties.Int(sdk.PropDependentLaunch); able == 0 {
		return kernels, false, nil
	}
	if _, err = module.Global(ctx, "takes_turns"); errors.Is(err, sdk.ErrNotFound) {
		return kernels, false, nil
	}
	return kernels, true, err
}
