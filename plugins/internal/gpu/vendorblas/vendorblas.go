package vendorblas

import (
	"cmp"
	"fmt"
	"math"
	"os"
	"strings"
	"unsafe"

	"github.com/backplane/backplane/dlpack"
	"github.com/backplane/backplane/internal/sys/ffi"
	"github.com/backplane/backplane/plugins/internal/gpu/driverapi"
	"github.com/backplane/backplane/sdk"
)

// BLAS describes a vendor's library of matrix products that has cuBLAS's calls.
type Vendor struct {
	Name string
	// EnvLibrary and Libraries are as for a [Compiler].
	EnvLibrary string
	Libraries  func(folder string, version int) []string
	Symbols    func(api *API) []driverapi.Symbol
	// Preload loads what the library at path needs, and the dynamic loader may not find.
	Preload func(path string)
}

// API holds the library's calls, named after cuBLAS's.
type API struct {
	Create, Destroy, Property, SetStream, SetMathMode, Gemm, StatusText driverapi.Fn
}

// cuBLAS's numbers, which tests check by [Constants].
const (
	outOfMemory  = 3
	invalidValue = 7
	unsupported  = 15
	compute32F   = 68
	anyAlgorithm = -1
	// fullReductions keeps partial sums in float32 too.
	fullReductions = 16
)

var types = map[dlpack.DType]uintptr{dlpack.Float32: 0, dlpack.Float16: 2, dlpack.Bfloat16: 14}

// Constants lists every number that is taken from cuBLAS's header, by name.
var Constants = map[string]int{
	"CUBLAS_STATUS_ALLOC_FAILED": outOfMemory, "CUBLAS_STATUS_INVALID_VALUE": invalidValue, "CUBLAS_STATUS_NOT_SUPPORTED": unsupported,
	"CUBLAS_COMPUTE_32F": compute32F, "CUBLAS_GEMM_DEFAULT": anyAlgorithm, "CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION": fullReductions,
	"CUDA_R_32F": int(types[dlpack.Float32]), "CUDA_R_16F": int(types[dlpack.Float16]), "CUDA_R_16BF": int(types[dlpack.Bfloat16]),
	"CUBLAS_OP_N": 0, "CUBLAS_OP_T": 1, "MAJOR_VERSION": 0, "MINOR_VERSION": 1, "PATCH_LEVEL": 2,
}

// Handle is the library's state for one device. Its methods need that device to be current.
type Handle struct {
	Name   string
	api    API
	handle uintptr
}

// openBLAS returns nil if no library works, unless the program has named one. Like the compiler,
// it looks in the driver's own library first.
func (v *Vendor) Open(path string, calls *driverapi.Caller) (*Handle, error) {
	if v == nil {
		return nil, nil
	}
	if path := cmp.Or(path, os.Getenv(v.EnvLibrary)); path != "" {
		h, err := v.openAt(path, calls)
		if err != nil {
			return nil, sdk.Errorf(sdk.ErrUnavailable, `the %s that %s or the option "blas" names does not work: %w`, v.Name, v.EnvLibrary, err)
		}
		return h, nil
	}
	d := calls.Driver
	for _, path := range append([]string{d.Library.Path()}, v.Libraries(d.Folder(), d.Version)...) {
		// Falling back for lack of memory would hide a slow product behind a passing shortage.
		if h, err := v.openAt(path, calls); err == nil || sdk.AsError(err).Code == sdk.ErrOutOfMemory {
			return h, err
		}
	}
	return nil, nil
}

func (v *Vendor) openAt(path string, calls *driverapi.Caller) (*Handle, error) {
	h := new(Handle)
	v.Preload(path)
	lib, err := ffi.Open(path)
	if err != nil {
		return nil, err
	}
	if missing := driverapi.Resolve(lib, v.Symbols(&h.api)); len(missing) > 0 {
		return nil, fmt.Errorf("%s lacks %s", lib.Path(), strings.Join(missing, ", "))
	}
	var version [3]int32
	for i := range version {
		h.api.Property.Call(uintptr(i), uintptr(unsafe.Pointer(&version[i])))
	}
	h.Name = fmt.Sprintf("%s %d.%d.%d", v.Name, version[0], version[1], version[2])
	if err := calls.WithCurrent(h.create); err != nil {
		return nil, err
	}
	return h, nil
}

func (h *Handle) create() error {
	if err := h.call(&h.api.Create, uintptr(unsafe.Pointer(&h.handle))); err != nil {
		return err
	}
	if err := h.call(&h.api.SetMathMode, h.handle, fullReductions); err != nil {
		return cmp.Or(err, h.Close())
	}
	return nil
}

func (h *Handle) Close() error { return h.call(&h.api.Destroy, h.handle) }

// call takes any number of arguments, where the driver's faster way takes a dozen.
//
//go:uintptrescapes
func (h *Handle) call(f *driverapi.Fn, args ...uintptr) error {
	if len(args) != f.Arity {
		panic(fmt.Sprintf("%s takes %d arguments and was given %d", f.Name, f.Arity, len(args)))
	}
	status := int32(f.Addr.Fast(args...))
	if status == 0 {
		return nil
	}
	codes := map[int32]sdk.Code{outOfMemory: sdk.ErrOutOfMemory, invalidValue: sdk.ErrInvalidArgument, unsupported: sdk.ErrUnsupported}
	err := fmt.Errorf("%s returned %d", f.Name, status)
	if driverapi.Have(&h.api.StatusText) {
		err = fmt.Errorf("%w: %s", err, h.api.StatusText.Text(uintptr(status)))
	}
	return &sdk.Error{Code: cmp.Or(codes[status], sdk.ErrWorkFailed), VendorCode: int64(status), Err: err}
}

// gemm leaves the workspace to the library. One of our own would be shared by the graphs that were
// captured on a stream, and those may be replayed at the same time.
func (h *Handle) Gemm(stream uintptr, g *sdk.Gemm, c, a, b uintptr) error {
	if max(g.Batch, g.M, g.N, g.K, g.A.Stride, g.B.Stride, g.C.Stride) > math.MaxInt32 {
		return sdk.Errorf(sdk.ErrUnsupported, "%s takes no size or stride of 2^31 or more", h.Name)
	}
	if err := h.call(&h.api.SetStream, h.handle, stream); err != nil {
		return err
	}
	// The library is column-major, and sees a row-major matrix as its transpose. So it computes Cᵀ = Bᵀ·Aᵀ.
	algorithm := anyAlgorithm
	return h.call(&h.api.Gemm, h.handle, uintptr(g.B.ColumnMajor), uintptr(g.A.ColumnMajor), uintptr(g.N), uintptr(g.M), uintptr(g.K),
		uintptr(unsafe.Pointer(&g.Alpha)),
		b, types[g.B.DType], uintptr(g.B.Stride), uintptr(g.B.BatchStride),
		a, types[g.A.DType], uintptr(g.A.Stride), uintptr(g.A.BatchStride),
		uintptr(unsafe.Pointer(&g.Beta)),
		c, types[g.C.DType], uintptr(g.C.Stride), uintptr(g.C.BatchStride),
		uintptr(g.Batch), compute32F, uintptr(algorithm))
}
