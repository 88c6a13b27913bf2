package sdk

import (
	"context"
	"fmt"
	"math"

	"github.com/backplane/backplane/dlpack"
)

type (
	// Module is the handle of loaded code.
	Module uint64
	// Kernel is the handle of a function in a module, valid until that is unloaded.
	Kernel uint64
)

// Format names a kind of code. A vendor may define its own.
type Format string

// The formats of the built-in backends.
const (
	FormatCUDA          Format = "cuda"      // CUDA C source.
	FormatPTX           Format = "ptx"       // PTX text.
	FormatCubin         Format = "cubin"     // An NVIDIA cubin or fat binary.
	FormatCodeObject    Format = "hsaco"     // An AMD code object.
	FormatStableHLO     Format = "stablehlo" // StableHLO, as text or portable bytecode.
	FormatGo            Format = "go"        // Source.Funcs; it cannot leave the process.
	FormatBuiltin       Format = "builtin"   // The name of a module compiled into the backend.
	FormatSharedLibrary Format = "so"        // The bytes of a C shared library.

	// These two have library calls, which ignore a launch's geometry.
	FormatHostBuiltin Format = "host-builtin" // The name of a [HostModule] compiled into the backend.
	FormatHostLibrary Format = "host-so"      // The bytes of a C shared library, after backplane_host.h.
)

// Source is a module in one format.
type Source struct {
	Format Format
	Code   []byte
	// Options go to the compiler, if there is one.
	Options []string
	// Headers are found by #include, by name. They need [ExtCompiler].
	Headers map[string][]byte
	// Names are C++ expressions for kernels and variables, such as "scale<float, 4>" or "&ns::table".
	// Each is instantiated, and is then found under exactly that text. They need [ExtCompiler].
	Names []string
	// Funcs holds the kernels of [FormatGo], by name.
	Funcs map[string]KernelFunc
}

// Access says what a kernel does with a buffer. It is zero for a scalar.
type Access uint8

// The values are part of the C ABI and the gRPC contract.
const (
	Reads  Access = 1
	Writes Access = 2
)

// Param is one parameter of a kernel: a scalar, or a buffer of elements.
type Param struct {
	DType  dlpack.DType
	Access Access
}

// In is a buffer that the kernel only reads.
func In(t dlpack.DType) Param { return Param{t, Reads} }

// Out is a buffer that the kernel writes and does not read. The host takes it for overwritten, so if failed
// work has damaged the buffer, it can be read again afterwards.
func Out(t dlpack.DType) Param { return Param{t, Writes} }

// InOut is a buffer that the kernel reads and writes.
func InOut(t dlpack.DType) Param { return Param{t, Reads | Writes} }

// Value is a scalar of at most eight bytes.
func Value(t dlpack.DType) Param { return Param{DType: t} }

// Struct is a struct or an array of size bytes, passed by value. Over eight bytes it needs [ExtLaunch].
func Struct(size int) Param {
	if size < 1 || size > math.MaxUint16 {
		return Param{} // No kernel takes this.
	}
	return Param{DType: dlpack.DType{Code: dlpack.CodeUint, Bits: 8, Lanes: uint16(size)}}
}

// IsStruct reports whether the parameter is a struct that is too large for [Arg.Bits].
func (p Param) IsStruct() bool { return p.DType.Lanes > 8 && p == Struct(int(p.DType.Lanes)) }

// Size returns the bytes of the parameter, which for a buffer is a pointer.
func (p Param) Size() int64 {
	if p.IsBuffer() {
		return 8
	}
	return p.DType.Size()
}

// IsBuffer reports whether the parameter is a buffer.
func (p Param) IsBuffer() bool { return p.Access != 0 }

func (p Param) String() string {
	if p.IsBuffer() {
		return fmt.Sprintf("buffer of %v", p.DType)
	}
	if p.IsStruct() {
		return fmt.Sprintf("struct of %d bytes", p.Size())
	}
	return p.DType.String()
}

const (
	// MaxParams is the most parameters that a kernel may have.
	MaxParams = 64
	// MaxParameterBytes is the most bytes that they may have together. [PropMaxParameterBytes] may be less.
	MaxParameterBytes = 32764
)

// Arg is one argument of a launch.
type Arg struct {
	// Region is a buffer. It is zero for an empty one, a null pointer and a scalar.
	Region Region
	// Bits holds a scalar in its low bytes.
	Bits uint64
}

// Dim is a size in three dimensions, each at least one.
type Dim struct {
	X, Y, Z uint32
}

// Count returns the product of the dimensions.
func (d Dim) Count() int { return int(d.X) * int(d.Y) * int(d.Z) }

// Launch is one run of a kernel. Without [CapGrids] the geometry is ignored.
type Launch struct {
	Kernel      Kernel
	Grid, Block Dim
	SharedBytes uint32
	Args        []Arg
	// Ticket lets the backend say that this launch failed.
	Ticket Ticket
}

// Launcher runs kernels.
type Launcher interface {
	// LoadModule compiles and loads src, and blocks meanwhile. Code that does not
	// compile gives [ErrCompile], with the compiler's log.
	LoadModule(ctx context.Context, src Source) (Module, error)
	// UnloadModule releases m and its kernels.
	UnloadModule(m Module) error
	// Kernel finds a function, or returns [ErrNotFound]. Where the code can be
	// seen to disagree with params, it returns [ErrInvalidArgument].
	Kernel(m Module, name string, params []Param) (Kernel, error)
	// Launch queues l on s.
	Launch(s Stream, l *Launch) error
	// Probes returns the kernels that the conformance suite runs, in a format
	// other than [FormatGo]. docs/vendors.md lists them.
	Probes() (Source, error)
}
