package sdk

import (
	"math/bits"

	"github.com/backplane/backplane/dlpack"
)

// ExtBLAS is the extension for matrix products. Programs use it through package blas.
var ExtBLAS = Extension{Name: "backplane.blas", Version: 1}

var (
	// OpPrepareBLAS loads or compiles the code that computes products, and returns the name of that code, such as
	// "cuBLAS 13.1". The host calls it before the first product, and may call it again.
	OpPrepareBLAS = NewBlockingOp[struct{}, string](ExtBLAS, "prepare")
	// OpGemm computes the [Gemm] of its operands, which are C, A and B in that order.
	OpGemm = NewQueuedOp[Gemm](ExtBLAS, "gemm", OperandInOut, OperandIn, OperandIn)
	// OpGemmInto is OpGemm where Beta is zero. It is an operation of its own only to tell the host that C is not read,
	// so a backend gives both operations the same handler.
	OpGemmInto = NewQueuedOp[Gemm](ExtBLAS, "gemm-into", OperandOut, OperandIn, OperandIn)
)

// Gemm is the payload of a matrix product. It asks for C = Alpha·A·B + Beta·C for each of Batch triples of matrices,
// where A is M by K and B is K by N. Sums are in float32 or better, and the result is rounded once, to the nearest. If
// Beta is zero, C is not read, so a NaN in C does not survive. Otherwise NaN and infinity follow IEEE 754, so zero times
// NaN is NaN, but a zero Alpha may leave A and B unread. A vendor's library may load code for the first product of a
// kind, and wait for the device meanwhile. A value below the least normal float32 may count as zero, as on XLA's CPU.
type Gemm struct {
	// K may be zero. Batch, M and N are at least one.
	Batch, M, N, K int64
	// A and B have the same type: float32, float16 or bfloat16. C has that type or float32, and is row-major.
	A, B, C     Matrix
	Alpha, Beta float32
}

// Matrix says how a batch of matrices lies in its region. The first matrix starts where the region does. Strides are
// in elements.
type Matrix struct {
	DType dlpack.DType
	// ColumnMajor is 1 if the elements of a column are adjacent, and 0 if those of a row are.
	ColumnMajor uint32
	// Stride is the distance from one row to the next, or with ColumnMajor from one column to the next. It is at least
	// one, and at least the length of such a row or column.
	Stride int64
	// BatchStride is the distance from one matrix to the next. Zero uses the same A or B for the whole batch.
	BatchStride int64
}

// Steps returns the strides from one row to the next, and from one column to the next.
func (m Matrix) Steps() (row, column int64) {
	if m.ColumnMajor != 0 {
		return 1, m.Stride
	}
	return m.Stride, 1
}

// Check returns an error for a product that is malformed, reaches outside its regions, or writes memory that it reads
// as A or B. A backend calls Check before it computes anything, since a program can send any payload.
func (g *Gemm) Check(c, a, b Region) error {
	t := g.A.DType
	switch {
	case min(g.Batch, g.M, g.N) < 1 || g.K < 0:
		return Errorf(ErrInvalidArgument, "a product cannot have a batch of %d and the sizes M=%d, N=%d, K=%d", g.Batch, g.M, g.N, g.K)
	case t != dlpack.Float32 && t != dlpack.Float16 && t != dlpack.Bfloat16, g.B.DType != t, g.C.DType != t && g.C.DType != dlpack.Float32:
		return Errorf(ErrInvalidArgument, "A is %v, B %v and C %v; A and B must both be float32, float16 or bfloat16, and C the same or float32",
			t, g.B.DType, g.C.DType)
	case g.C.ColumnMajor != 0:
		return Errorf(ErrInvalidArgument, "C must be row-major")
	case overlap(c, a) || overlap(c, b):
		return Errorf(ErrInvalidArgument, "C overlaps A or B")
	}
	if err := g.A.check("A", a, g.Batch, g.M, g.K); err != nil {
		return err
	}
	if err := g.B.check("B", b, g.Batch, g.K, g.N); err != nil {
		return err
	}
	if err := g.C.check("C", c, g.Batch, g.M, g.N); err != nil {
		return err
	}
	// The matrices of C lie one after another, or side by side in longer rows.
	apart := g.C.BatchStride >= (g.M-1)*g.C.Stride+g.N || (g.C.BatchStride >= g.N && g.C.Stride >= (g.Batch-1)*g.C.BatchStride+g.N)
	if g.Batch > 1 && !apart {
		return Errorf(ErrInvalidArgument, "with the strides %d and %d, the matrices of C share memory", g.C.BatchStride, g.C.Stride)
	}
	return nil
}

func overlap(a, b Region) bool {
	return a.Memory == b.Memory && a.Offset < b.Offset+b.Size && b.Offset < a.Offset+a.Size
}

// check returns an error unless batch matrices, each of lines rows by length columns, fit in r with the strides of m.
func (m Matrix) check(name string, r Region, batch, lines, length int64) error {
	if m.ColumnMajor != 0 {
		lines, length = length, lines
	}
	width := m.DType.Size()
	if m.ColumnMajor > 1 || m.Stride < max(length, 1) || m.BatchStride < 0 || r.Offset%width != 0 {
		return Errorf(ErrInvalidArgument, "%s cannot have lines of %d elements with the strides %d and %d, from byte %d",
			name, length, m.BatchStride, m.Stride, r.Offset)
	}
	if lines == 0 || length == 0 {
		return nil
	}
	// room is how many elements are left after the first line. Each stride uses some, and its product may overflow.
	room := r.Size/width - length
	for _, reach := range [...][2]int64{{lines - 1, m.Stride}, {batch - 1, m.BatchStride}} {
		high, low := bits.Mul64(uint64(reach[0]), uint64(reach[1]))
		if room < 0 || high != 0 || low > uint64(room) {
			return Errorf(ErrOutOfRange, "%s does not fit its region of %d bytes", name, r.Size)
		}
		room -= int64(low)
	}
	return nil
}
