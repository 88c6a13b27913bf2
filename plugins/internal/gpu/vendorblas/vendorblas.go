// Package vendorblas computes matrix products with a GPU vendor's own library, which is cuBLAS or one with the same
// functions. Where there is no such library, package gpu uses a kernel of its own.
package vendorblas

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"unsafe"

	"github.com/backplane/backplane/dlpack"
	"github.com/backplane/backplane/plugins/internal/gpu/driverapi"
	"github.com/backplane/backplane/sdk"
)

// Vendor says how to find and bind one vendor's library.
type Vendor struct {
	driverapi.Companion
	// Symbols returns a symbol for each function of api.
	Symbols func(api *API) []driverapi.Symbol
	// Preload loads the libraries that the one at path depends on, where the dynamic loader may not find them by
	// itself.
	Preload func(path string)
}

// API has the library's functions, which are named after cuBLAS's.
type API struct {
	Create, Destroy, Property, SetStream, SetWorkspace, SetMathMode, Gemm, StatusText driverapi.Fn
}

// These numbers come from cuBLAS's header. Tests check them through [Constants].
const (
	outOfMemory  = 3
	invalidValue = 7
	unsupported  = 15
	compute32F   = 68
	anyAlgorithm = -1
	// fullReductions is the math mode in which partial sums are kept in float32 too.
	fullReductions = 16
)

// types has cuBLAS's number for each type of element.
var types = map[dlpack.DType]uintptr{dlpack.Float32: 0, dlpack.Float16: 2, dlpack.Bfloat16: 14}

// Constants lists every number that is taken from cuBLAS's header, by name.
var Constants = map[string]int{
	"CUBLAS_STATUS_ALLOC_FAILED": outOfMemory, "CUBLAS_STATUS_INVALID_VALUE": invalidValue, "CUBLAS_STATUS_NOT_SUPPORTED": unsupported,
	"CUBLAS_COMPUTE_32F": compute32F, "CUBLAS_GEMM_DEFAULT": anyAlgorithm, "CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION": fullReductions,
	"CUDA_R_32F": int(types[dlpack.Float32]), "CUDA_R_16F": int(types[dlpack.Float16]), "CUDA_R_16BF": int(types[dlpack.Bfloat16]),
	"CUBLAS_OP_N": 0, "CUBLAS_OP_T": 1, "MAJOR_VERSION": 0, "MINOR_VERSION": 1, "PATCH_LEVEL": 2,
}

// Handle is the library's state for one device. Its methods need that device's driver context to be current, and must
// not be called concurrently.
type Handle struct {
	Name   string
	api    API
	handle uintptr
}

// Open loads the library, and creates its state for the device of calls. The caller closes the handle.
//
// If path or the vendor's environment variable names a library, that library must work. Otherwise Open searches, first
// in the driver's own library, and returns nil and no error if nothing works. A nil Vendor has no library, and gives
// nil too.
func (v *Vendor) Open(path string, calls *driverapi.Caller) (*Handle, error) {
	if v == nil {
		return nil, nil
	}
	h, err := driverapi.Find(&v.Companion, path, calls.Driver, func(name string) (*Handle, error) { return v.openAt(name, calls) })
	switch {
	case err != nil && v.Named(path) != "":
		return nil, sdk.Errorf(sdk.ErrUnavailable, `the %s that %s or the option "blas" names does not work: %w`, v.Name, v.EnvLibrary, err)
	case errors.Is(err, sdk.ErrOutOfMemory):
		// To fall back on the slower kernel would turn a passing shortage into slow products for the life of the device.
		return nil, err
	}
	return h, nil
}

// openAt loads one candidate, and creates its state for the device of calls.
func (v *Vendor) openAt(path string, calls *driverapi.Caller) (*Handle, error) {
	h := new(Handle)
	v.Preload(path)
	if _, err := driverapi.Open(path, v.Symbols(&h.api), "too old"); err != nil {
		return nil, err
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

// Close destroys the library's state for the device.
func (h *Handle) Close() error { return h.call(&h.api.Destroy, h.handle) }

// call calls one of the library's functions, and keeps alive the pointers that are converted in its argument list. It
// cannot use [driverapi.Fn.Call], which takes a dozen arguments at most, since the product has more.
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

// Fits reports whether the library can take the product, since it has 32 bits for each size and for the stride of a line.
func Fits(g *sdk.Gemm) bool {
	return max(g.Batch, g.M, g.N, g.K, g.A.Stride, g.B.Stride, g.C.Stride) <= math.MaxInt32
}

// Gemm queues the product g, which [Fits], on the driver's stream, and does not wait for it. c, a and b are the matrices' addresses.
//
// workspace comes from [Workspaces.For]. If it is zero the library uses its own, which setting the stream brings back.
func (h *Handle) Gemm(stream, workspace uintptr, g *sdk.Gemm, c, a, b uintptr) error {
	if err := h.call(&h.api.SetStream, h.handle, stream); err != nil {
		return err
	}
	if workspace != 0 && driverapi.Have(&h.api.SetWorkspace) {
		if err := h.call(&h.api.SetWorkspace, h.handle, workspace, workspaceBytes); err != nil {
			return err
		}
	}
	// The library is column-major, so it sees a row-major matrix as its transpose. It is therefore asked for Cᵀ =
	// Bᵀ·Aᵀ.
	algorithm := anyAlgorithm
	return h.call(&h.api.Gemm, h.handle, uintptr(g.B.ColumnMajor), uintptr(g.A.ColumnMajor), uintptr(g.N), uintptr(g.M), uintptr(g.K),
		uintptr(unsafe.Pointer(&g.Alpha)),
		b, types[g.B.DType], uintptr(g.B.Stride), uintptr(g.B.BatchStride),
		a, types[g.A.DType], uintptr(g.A.Stride), uintptr(g.A.BatchStride),
		uintptr(unsafe.Pointer(&g.Beta)),
		c, types[g.C.DType], uintptr(g.C.Stride), uintptr(g.C.BatchStride),
		uintptr(g.Batch), compute32F, uintptr(algorithm))
}
