package blas

import (
	"context"
	"slices"

	"github.com/backplane/backplane/host"
	"github.com/backplane/backplane/sdk"
)

// Library is a device's matrix product. It is safe for concurrent use, and the device owns what it loaded.
type Library struct {
	device *host.Device
	name   string
}

// Open readies the device for products. It blocks while a vendor's library loads or a kernel compiles,
// which may wait for the device's queued work. A device without products gives [sdk.ErrUnsupported].
func Open(ctx context.Context, d *host.Device) (*Library, error) {
	name, err := host.Call(ctx, d, sdk.OpPrepareBLAS, struct{}{})
	if err != nil {
		return nil, err
	}
	return &Library{d, name}, nil
}

// Name says what computes the products, such as "cuBLAS 13.1.0" or "tiled kernel".
func (l *Library) Name() string { return l.name }

// Transpose says whether an operand's last two dimensions are swapped before it is multiplied.
type Transpose bool

// The names are those of BLAS.
const (
	NoTrans Transpose = false
	Trans   Transpose = true
)

// Gemm queues c = alpha·a·b + beta·c on s. If beta is zero, c is not read, and if alpha is zero, a and b are not.
// It does not block, except that on a GPU the first product of a shape may load a kernel, which may wait for all queued work.
//
// Each tensor is a matrix, or has a batch as its first of three dimensions. An a or a b with no batch, or
// a batch of one, serves every matrix of c. Their strides may be any in which rows or columns are
// contiguous, so a view of a part needs no copy. a and b are both float32, float16 or bfloat16, and c is
// the same or float32. Sums are in float32. c must not overlap a or b.
func (l *Library) Gemm(s *host.Stream, transA, transB Transpose, alpha float32, a, b *host.Tensor, beta float32, c *host.Tensor) error {
	g, swapped, err := l.plan(s, transA, transB, a, b, c)
	if err != nil {
		e := sdk.AsError(err)
		e.Op, e.Device = "gemm", l.device.String()
		return e
	}
	if min(g.Batch, g.M, g.N) == 0 {
		return nil
	}
	if swapped {
		a, b = b, a
	}
	g.Alpha, g.Beta = alpha, beta
	op := sdk.OpGemm
	if beta == 0 && c.Layout().IsContiguous() {
		op = sdk.OpGemmInto
	}
	if alpha == 0 { // A product with no terms reads neither a nor b on any backend.
		g.K = 0
		return host.Enqueue(s, op, g, bytesOf(c), bytesOf(a).Span(0, 0), bytesOf(b).Span(0, 0))
	}
	return host.Enqueue(s, op, g, bytesOf(c), bytesOf(a), bytesOf(b))
}

// bytesOf returns the memory of a tensor with no negative stride, which starts at its first element.
func bytesOf(t *host.Tensor) *host.Buffer {
	b, _ := t.Buffer()
	return b
}

// plan checks a product. If swapped is set, the result is that of the transposes, with b before a.
func (l *Library) plan(s *host.Stream, transA, transB Transpose, a, b, c *host.Tensor) (g sdk.Gemm, swapped bool, err error) {
	switch {
	case s == nil || slices.Contains([]*host.Tensor{a, b, c}, nil):
		return g, false, sdk.Errorf(sdk.ErrInvalidArgument, "the stream or a tensor is nil")
	case s.Device() != l.device:
		return g, false, sdk.Errorf(sdk.ErrWrongDevice, "the stream belongs to %v", s.Device())
	case c.Overlaps(a) || c.Overlaps(b):
		return g, false, sdk.Errorf(sdk.ErrInvalidArgument, "c overlaps a or b")
	}
	var all [3]operand
	for i, t := range [...]*host.Tensor{a, b, c} {
		if all[i], err = operandOf(string(rune('a'+i)), t.Layout(), [...]Transpose{transA, transB, NoTrans}[i]); err != nil {
			return g, false, err
		}
	}
	x, y, z := all[0], all[1], all[2]
	serves := func(o operand) bool { return o.batch == z.batch || o.batch == 1 }
	if x.columns != y.rows || z.rows != x.rows || z.columns != y.columns || !serves(x) || !serves(y) {
		return g, false, sdk.Errorf(sdk.ErrInvalidArgument, "%v times %v is not %v", x, y, z)
	}
	if min(z.batch, z.rows, z.columns) == 0 {
		return g, false, nil
	}
	// Backends take only a row-major c, and the transpose of one that is column-major is that.
	swapped = !z.rowMajor()
	if swapped {
		x, y, z = y.transposed(), x.transposed(), z.transposed()
	}
	g = sdk.Gemm{Batch: z.batch, M: z.rows, N: z.columns, K: x.columns, A: x.matrix(), B: y.matrix(), C: z.matrix()}
	if swapped {
		a, b = b, a
	}
	// The regions stand for three that are apart, so that a plugin process refuses nothing later.
	region := func(m sdk.Memory, t *host.Tensor) sdk.Region { return sdk.Region{Memory: m, Size: bytesOf(t).Size()} }
	return g, swapped, g.Check(region(1, c), region(2, a), region(3, b))
}
