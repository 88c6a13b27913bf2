package gpu

import (
	"cmp"
	"context"
	_ "embed" // For the kernel.
	"errors"
	"sync"
	"unsafe"

	"github.com/backplane/backplane/dlpack"
	"github.com/backplane/backplane/internal/base/plain"
	"github.com/backplane/backplane/plugins/internal/gpu/vendorblas"
	"github.com/backplane/backplane/sdk"
)

// GemmSource is the backend's own tiled kernel for matrix products, in CUDA C for both vendors.
//
//go:embed gemm.cu
var GemmSource []byte

// products has what computes a device's matrix products. That is the vendor's library if there is one, and the tiled
// kernel for whatever the library cannot do. Each is loaded when it is first needed.
type products struct {
	// mu guards library, module and kernel. It is held while they are loaded, and while a product is queued, because
	// the library's handle has one current stream.
	mu      sync.Mutex
	library *vendorblas.Handle
	module  sdk.Module
	kernel  sdk.Kernel

	workspaces vendorblas.Workspaces
}

// prepareBLAS handles [sdk.OpPrepareBLAS]. It loads what will compute the products, and returns the name of that.
func (d *device) prepareBLAS(context.Context, *sdk.Call, struct{}) (string, error) {
	p := &d.products
	p.mu.Lock()
	defer p.mu.Unlock()
	if err := d.loadProductsLocked(); err != nil {
		return "", err
	}
	if p.library != nil {
		return p.library.Name, nil
	}
	return "tiled kernel", nil
}

// loadProductsLocked loads the vendor's library, or the tiled kernel if there is no library. It does nothing if either
// is loaded.
func (d *device) loadProductsLocked() (err error) {
	p := &d.products
	if p.library != nil || p.kernel != 0 {
		return nil
	}
	p.library, err = d.backend.vendor.BLAS.Open(d.backend.blasPath, &d.Caller)
	if err != nil || p.library != nil {
		return err
	}
	return d.loadTiledLocked()
}

// loadTiledLocked loads the tiled kernel, unless it is loaded. On a machine with no compiler it uses the vendor's PTX,
// if there is one.
func (d *device) loadTiledLocked() error {
	p := &d.products
	if p.kernel != 0 {
		return nil
	}
	m, err := d.loadSource(sdk.Source{Format: sdk.FormatCUDA, Code: GemmSource})
	if ptx := d.backend.vendor.GemmPTX; errors.Is(err, sdk.ErrUnavailable) && ptx != nil {
		m, err = d.loadImage(ptx)
	}
	if err != nil {
		return err
	}
	k, err := d.Kernel(m, "bp_gemm", []sdk.Param{sdk.Struct(int(unsafe.Sizeof(tiledProduct{})))})
	if err != nil {
		return cmp.Or(err, d.UnloadModule(m))
	}
	p.module, p.kernel = m, k
	return nil
}

func (d *device) closeProducts() (err error) {
	p := &d.products
	if p.library != nil {
		err = cmp.Or(d.WithCurrent(p.library.Close), p.workspaces.Close(&d.Caller))
	}
	if p.module != 0 {
		err = cmp.Or(err, d.UnloadModule(p.module))
	}
	return err
}

// tiledProduct is the tiled kernel's only argument. It has the layout of Product in gemm.cu.
type tiledProduct struct {
	A, B, C        tiledMatrix
	Batch, M, N, K int64
	Alpha, Beta    float32
}

// tiledMatrix has the layout of Matrix in gemm.cu.
type tiledMatrix struct {
	Data                                 uint64
	Type, BatchStep, RowStep, ColumnStep int64
}

// tiledTypes has the tiled kernel's number for each type of element.
var tiledTypes = map[dlpack.DType]int64{dlpack.Float32: 0, dlpack.Float16: 1, dlpack.Bfloat16: 2}

func tiled(m sdk.Matrix, r sdk.Region) tiledMatrix {
	row, column := m.Steps()
	return tiledMatrix{uint64(address(r)), tiledTypes[m.DType], m.BatchStride, row, column}
}

// gemm handles [sdk.OpGemm] and [sdk.OpGemmInto]: it queues one matrix product.
func (d *device) gemm(call *sdk.Call, g sdk.Gemm) error {
	c, a, b := call.Regions[0], call.Regions[1], call.Regions[2]
	if err := g.Check(c, a, b); err != nil {
		return err
	}
	if g.Beta == 0 {
		g.Beta = 0 // cuBLAS reads C if Beta is a negative zero.
	}
	p := &d.products
	p.mu.Lock()
	defer p.mu.Unlock()
	if err := d.loadProductsLocked(); err != nil { // The caller need not have used OpPrepareBLAS.
		return err
	}
	// If K is zero there is nothing to sum, but C must still be scaled by Beta. cuBLAS does not promise that, and some
	// versions leave C as it was, so the tiled kernel takes that case. It also takes what is too large for the library.
	if p.library != nil && g.K > 0 && vendorblas.Fits(&g) {
		workspace, err := p.workspaces.For(d, &d.Caller, call.Stream)
		if err != nil {
			return err
		}
		return d.WithCurrent(func() error {
			return p.library.Gemm(native(call.Stream), workspace, &g, address(c), address(a), address(b))
		})
	}
	if err := d.loadTiledLocked(); err != nil {
		return err
	}
	const tile, threads, maxBlocks = 64, 256, 1 << 20 // tile and threads must match gemm.cu.
	blocks := min(g.Batch*roundUp(g.M, tile)/tile*roundUp(g.N, tile)/tile, maxBlocks)
	product := tiledProduct{tiled(g.A, a), tiled(g.B, b), tiled(g.C, c), g.Batch, g.M, g.N, g.K, g.Alpha, g.Beta}
	grid, block := sdk.Dim{X: uint32(blocks), Y: 1, Z: 1}, sdk.Dim{X: threads, Y: 1, Z: 1}
	return d.launch(call.Stream, &sdk.ExtendedLaunch{
		Launch:  sdk.Launch{Kernel: p.kernel, Grid: grid, Block: block, Args: make([]sdk.Arg, 1)},
		Structs: [][]byte{plain.Bytes(&product)},
	})
}
