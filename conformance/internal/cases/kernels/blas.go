package kernels

import (
	"encoding/binary"
	"fmt"
	"math"

	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/conformance/internal/feature"
	"github.com/backplane/backplane/conformance/internal/harness"
	"github.com/backplane/backplane/conformance/internal/sample"
	"github.com/backplane/backplane/dlpack"
	"github.com/backplane/backplane/internal/base/half"
	"github.com/backplane/backplane/sdk"
)

// The types of a product's inputs, and the formats of those that have 16 bits.
var (
	productTypes = []dlpack.DType{dlpack.Float32, dlpack.Float16, dlpack.Bfloat16}
	halves       = map[dlpack.DType]half.Format{dlpack.Float16: half.Float16, dlpack.Bfloat16: half.Bfloat16}
)

// putFloat stores v at the start of b, rounded to the type t.
func putFloat(b []byte, t dlpack.DType, v float32) {
	if t == dlpack.Float32 {
		binary.LittleEndian.PutUint32(b, math.Float32bits(v))
	} else {
		binary.LittleEndian.PutUint16(b, halves[t].Narrow(v))
	}
}

// floatAt returns the value of type t at the start of b.
func floatAt(b []byte, t dlpack.DType) float32 {
	if t == dlpack.Float32 {
		return math.Float32frombits(binary.LittleEndian.Uint32(b))
	}
	return halves[t].Widen(binary.LittleEndian.Uint16(b))
}

// matrices is a batch of matrices on the host, laid out as on the device. The bytes between the elements make NaNs, so
// a product that reads one of them shows it in its result.
type matrices struct {
	sdk.Matrix
	data []byte
}

// newMatrices returns a batch with the layout m, whose elements come from value.
func newMatrices(m sdk.Matrix, batch, rows, columns int64, value func() float32) matrices {
	all := matrices{Matrix: m}
	if rows > 0 && columns > 0 {
		all.data = sample.Repeat(all.offset(batch-1, rows-1, columns-1)+m.DType.Size(), 0xFF)
	}
	for n := range batch * rows * columns {
		putFloat(all.data[all.offset(n/columns/rows, n/columns%rows, n%columns):], m.DType, value())
	}
	return all
}

// offset returns where an element of the matrix with that index lies, in bytes.
func (m matrices) offset(index, row, column int64) int64 {
	down, across := m.Steps()
	return (index*m.BatchStride + row*down + column*across) * m.DType.Size()
}

// at returns an element of the matrix with that index.
func (m matrices) at(index, row, column int64) float32 {
	return floatAt(m.data[m.offset(index, row, column):], m.DType)
}

// upload puts m at a random offset in new memory, with NaNs on both sides. It returns the region of m, and the whole
// memory.
func upload(t *harness.Trial, s sdk.Stream, m matrices) (sdk.Region, harness.Arena) {
	if len(m.data) == 0 {
		return sdk.Region{}, harness.Arena{}
	}
	start, size := m.DType.Size()*harness.Pick[int64](t, 0, 0, 1, 3, 64), int64(len(m.data))
	all := sample.Repeat(start+size+16, 0xFF)
	copy(all[start:], m.data)
	whole := harness.Arena{Region: t.MemoryWith(s, all), Mirror: all}
	return whole.Slice(start, size), whole
}

// randomMatrix returns a layout that may have gaps. An input may also be column-major, or serve the whole batch.
func randomMatrix(t *harness.Trial, dtype dlpack.DType, lines, length int64, input bool) sdk.Matrix {
	m := sdk.Matrix{DType: dtype}
	if input && t.Rand.IntN(2) == 0 {
		m.ColumnMajor, lines, length = 1, length, lines
	}
	m.Stride = max(length, 1) + harness.Pick[int64](t, 0, 0, 1, 8)
	if !input || t.Rand.IntN(4) > 0 {
		m.BatchStride = lines*m.Stride + harness.Pick[int64](t, 0, 0, 3)
	}
	return m
}

// randomGemm returns a product of inputs of that type, with random sizes, factors and layouts.
func randomGemm(t *harness.Trial, dtype dlpack.DType) sdk.Gemm {
	side := func() int64 { return harness.Pick[int64](t, 1, 2, 7, 16, 33, 70) }
	g := sdk.Gemm{Batch: harness.Pick[int64](t, 1, 1, 2, 3), M: side(), N: side(), K: harness.Pick[int64](t, 0, 1, 5, 16, 17, 40, 64)}
	g.Alpha, g.Beta = harness.Pick[float32](t, 1, 2, -0.5), harness.Pick[float32](t, 0, 0, 1, -0.5)
	g.A, g.B = randomMatrix(t, dtype, g.M, g.K, true), randomMatrix(t, dtype, g.K, g.N, true)
	g.C = randomMatrix(t, harness.Pick(t, dtype, dlpack.Float32), g.M, g.N, false)
	if t.Rand.IntN(5) == 0 { // Side by side, as the heads of attention are.
		g.C.BatchStride, g.C.Stride = g.N, g.Batch*g.N
	}
	return g
}

// denseGemm returns the plain product of an m×k and a k×n matrix, both row-major and without gaps.
func denseGemm(dtype dlpack.DType, m, n, k int64) sdk.Gemm {
	return sdk.Gemm{
		Batch: 1, M: m, N: n, K: k, Alpha: 1,
		A: sdk.Matrix{DType: dtype, Stride: k}, B: sdk.Matrix{DType: dtype, Stride: n}, C: sdk.Matrix{DType: dtype, Stride: n},
	}
}

// checkProduct runs the product g, and compares the result with one that is computed on the host. It also checks that
// nothing around the elements of C has changed.
//
// The elements come from value, and their sums must be exact in float32. Every backend then has the same result, in
// whichever order it adds. If beta is zero, C starts as NaNs, so that reading it shows.
func checkProduct(t *harness.Trial, s sdk.Stream, g sdk.Gemm, value func() float32) {
	op, old := sdk.OpGemm, value
	if g.Beta == 0 {
		op, old = harness.Pick(t, sdk.OpGemm, sdk.OpGemmInto), func() float32 { return float32(math.NaN()) }
	}
	a, b, c := newMatrices(g.A, g.Batch, g.M, g.K, value), newMatrices(g.B, g.Batch, g.K, g.N, value), newMatrices(g.C, g.Batch, g.M, g.N, old)
	x, _ := upload(t, s, a)
	y, _ := upload(t, s, b)
	z, whole := upload(t, s, c)
	check.OK(harness.Enqueue(t, s, op, g, 0, z, x, y))
	after := sample.Unlike(whole.Mirror)
	t.Look(s, after, whole.Region)
	got, rounded := matrices{g.C, after[z.Offset:]}, make([]byte, 4)
	for n := range g.Batch * g.M * g.N {
		i, row, column := n/g.N/g.M, n/g.N%g.M, n%g.N
		var want float32
		for k := range g.K {
			want += a.at(i, row, k) * b.at(i, k, column)
		}
		want *= g.Alpha
		if g.Beta != 0 {
			want += g.Beta * c.at(i, row, column)
		}
		putFloat(rounded, g.C.DType, want)
		miss, least := math.Abs(float64(got.at(i, row, column)-want)), math.Abs(float64(floatAt(rounded, g.C.DType)-want))
		check.That(miss <= least, "%+v gave %v in row %d, column %d of matrix %d, not %v", g, got.at(i, row, column), row, column, i, want)
		at := c.offset(i, row, column)
		copy(got.data[at:], c.data[at:at+g.C.DType.Size()])
	}
	check.Same(fmt.Sprintf("the memory around the elements of C, after %+v,", g), after, whole.Mirror)
}

// prepareBLAS lets the backend load its library for products, and checks that the backend names it.
func prepareBLAS(t *harness.Trial) {
	check.That(check.Get(harness.Ask(t, sdk.OpPrepareBLAS, struct{}{}, 0)) != "", "the backend does not say what computes its products")
}

// constant returns a source of elements that are all v.
func constant(v float32) func() float32 { return func() float32 { return v } }

// BLAS checks the extension for the matrix product.
var BLAS = []harness.Case{
	harness.Rule("backend.blas.products", harness.Core,
		"A product of any type, layout, batch and factors is right, reads C only if beta is not zero, and writes only its elements.",
		func(t *harness.Trial) {
			s := t.Stream()
			prepareBLAS(t)
			for i := range t.Rounds(9, 300) {
				t.Apart("a random product", func(t *harness.Trial) {
					checkProduct(t, s, randomGemm(t, productTypes[i%3]), func() float32 { return float32(t.Rand.IntN(7) - 3) })
				})
			}
		}).With(feature.Products).Slowly(), // A backend may compile a program for each layout.
	harness.Rule("backend.blas.precision", harness.Core,
		"A product keeps its sums in float32, and does not round float32 inputs.", func(t *harness.Trial) {
			s := t.Stream()
			prepareBLAS(t)
			for _, dtype := range productTypes {
				checkProduct(t, s, denseGemm(dtype, 8, 8, 4096), constant(1)) // A float16 stops counting at 2,048.
			}
			// TF32 has ten bits after the point. One of A's elements has eleven, and all others are one.
			next := float32(1 + 1.0/2048)
			checkProduct(t, s, denseGemm(dlpack.Float32, 64, 64, 64), func() (v float32) { v, next = next, 1; return v })
		}).With(feature.Products),
	harness.Rule("backend.blas.order", harness.Core,
		"A product keeps the order of its stream, and can be captured.", func(t *harness.Trial) {
			s, g := t.Stream(), denseGemm(dlpack.Float32, 32, 32, 32)
			prepareBLAS(t)
			ones, c := t.MemoryWith(s, newMatrices(g.A, 1, 32, 32, constant(1)).data), t.Memory(small)
			t.CheckQueued(s, c, newMatrices(g.C, 1, 32, 32, constant(32)).data, func() {
				check.OK(harness.Enqueue(t, s, sdk.OpGemmInto, g, 0, c, ones, ones))
			})
		}).With(feature.Products),
	harness.Rule("backend.blas.malformed", harness.Core,
		"A product that is malformed or leaves its regions is refused, and writes nothing.", func(t *harness.Trial) {
			s := t.Stream()
			prepareBLAS(t)
			in, out := t.Arena(s, small, 1), t.Arena(s, small, 2)
			for name, edit := range map[string]func(*sdk.Gemm){
				"no rows":                  func(g *sdk.Gemm) { g.M = 0 },
				"a negative K":             func(g *sdk.Gemm) { g.K = -1 },
				"a row too many":           func(g *sdk.Gemm) { g.M++ },
				"rows that overlap":        func(g *sdk.Gemm) { g.C.Stride-- },
				"integers":                 func(g *sdk.Gemm) { g.A.DType, g.B.DType, g.C.DType = dlpack.Int32, dlpack.Int32, dlpack.Int32 },
				"two types of input":       func(g *sdk.Gemm) { g.B.DType = dlpack.Float16 },
				"one C for a batch of two": func(g *sdk.Gemm) { g.Batch = 2 },
				"a stride that overflows":  func(g *sdk.Gemm) { g.A.Stride = 1 << 62 },
			} {
				g := denseGemm(dlpack.Float32, 5, 5, 5)
				edit(&g)
				t.ExpectMalformed(s, "a product with "+name,
					harness.Enqueue(t, s, sdk.OpGemm, g, 0, out.Slice(1024, 100), in.Slice(0, 100), in.Slice(1024, 100)))
				t.Expect(s, "the output of a product with "+name, out.Region, out.Mirror)
			}
		}).With(feature.Products),
}
