package products

import (
	"fmt"
	"math"

	"github.com/backplane/backplane/conformance/internal/harness"
	"github.com/backplane/backplane/conformance/internal/sample"
	"github.com/backplane/backplane/dlpack"
	"github.com/backplane/backplane/sdk"
)

// inputTypes are the types of a product's inputs.
var inputTypes = []dlpack.DType{dlpack.Float32, dlpack.Float16, dlpack.Bfloat16}

// source gives the elements of a matrix, one at each call.
type source func() float32

// constant returns a source of elements that are all v.
func constant(v float32) source { return func() float32 { return v } }

// integers returns a source of whole numbers from -most to most, each multiplied by scale.
func integers(t *harness.Trial, most int, scale float32) source {
	return func() float32 { return float32(t.Rand.IntN(2*most+1)-most) * scale }
}

// positive returns a source of whole numbers from 1 to most. Their products are never zero, which has two signs, so a
// result can be compared byte by byte.
func positive(t *harness.Trial, most int) source {
	return func() float32 { return float32(1 + t.Rand.IntN(most)) }
}

// batch is the layout and the size of one operand of a product.
type batch struct {
	sdk.Matrix
	count, rows, columns int64
}

// row returns a batch that is just so many elements, one after another.
func row(dtype dlpack.DType, count int64) batch {
	return batch{sdk.Matrix{DType: dtype, Stride: count}, 1, 1, count}
}

// operands returns the batches of A, B and C.
func operands(g sdk.Gemm) (a, b, c batch) {
	return batch{g.A, g.Batch, g.M, g.K}, batch{g.B, g.Batch, g.K, g.N}, batch{g.C, g.Batch, g.M, g.N}
}

// size returns how many bytes the batch spans.
func (m batch) size() int64 {
	if m.rows == 0 || m.columns == 0 {
		return 0
	}
	down, across := m.Steps()
	return ((m.count-1)*m.BatchStride + (m.rows-1)*down + (m.columns-1)*across + 1) * m.DType.Size()
}

// elements yields the number of each element, row by row, and its offset in bytes.
func (m batch) elements(yield func(n int, offset int64) bool) {
	down, across := m.Steps()
	n, width := 0, m.DType.Size()
	for i := range m.count {
		for line := range m.rows {
			for column := range m.columns {
				if !yield(n, (i*m.BatchStride+line*down+column*across)*width) {
					return
				}
				n++
			}
		}
	}
}

// filled returns the bytes of the batch with elements from next. The bytes between the elements make NaNs, so a product
// that reads one of them shows it in its result.
func (m batch) filled(next source) []byte {
	data := sample.Repeat(m.size(), 0xFF)
	for _, at := range m.elements {
		sample.PutFloat(data[at:], m.DType, next())
	}
	return data
}

// values returns the elements of the batch that data holds, row by row.
func (m batch) values(data []byte) []float32 {
	values := make([]float32, m.count*m.rows*m.columns)
	for n, at := range m.elements {
		values[n] = sample.FloatAt(data[at:], m.DType)
	}
	return values
}

// multiply returns the elements of the product's result, row by row, before they are rounded to the type of C.
func multiply(g sdk.Gemm, cData, aData, bData []byte) []float32 {
	a, b, c := operands(g)
	left, right, result, sums := a.values(aData), b.values(bData), c.values(cData), make([]float32, g.N)
	for line := range g.Batch * g.M {
		clear(sums)
		for k := range g.K {
			factor := left[line*g.K+k]
			for column, v := range right[(line/g.M*g.K+k)*g.N:][:g.N] {
				sums[column] += factor * v
			}
		}
		for column, sum := range sums {
			element := &result[line*g.N+int64(column)]
			if g.Beta == 0 {
				*element = 0
			}
			*element = g.Alpha*sum + g.Beta**element
		}
	}
	return result
}

// apply does on the host what the product does on the device.
func apply(g sdk.Gemm, cData, aData, bData []byte) {
	_, _, c := operands(g)
	result := multiply(g, cData, aData, bData)
	for n, at := range c.elements {
		sample.PutFloat(cData[at:], c.DType, result[n])
	}
}

// isNearest reports whether got is a value of the type that is nearest to want. Of two such values either will do.
func isNearest(dtype dlpack.DType, got, want float32) bool {
	var room [4]byte
	sample.PutFloat(room[:], dtype, want)
	rounded := float64(sample.FloatAt(room[:], dtype))
	if math.IsNaN(rounded) || math.IsInf(rounded, 0) {
		return fmt.Sprint(float64(got)) == fmt.Sprint(rounded)
	}
	return math.Abs(float64(got)-float64(want)) <= math.Abs(rounded-float64(want))
}

// randomMatrix returns a layout that may have gaps. An input may also be column-major, serve the whole batch, or
// overlap the next matrix.
func randomMatrix(t *harness.Trial, dtype dlpack.DType, lines, length int64, input bool) sdk.Matrix {
	m := sdk.Matrix{DType: dtype}
	if input && t.Rand.IntN(2) == 0 {
		m.ColumnMajor, lines, length = 1, length, lines
	}
	m.Stride = max(length, 1) + harness.Pick[int64](t, 0, 0, 1, 8)
	m.BatchStride = harness.Pick(t, lines*m.Stride, lines*m.Stride, lines*m.Stride+3, max((lines-1)*m.Stride+length, 0))
	if input {
		m.BatchStride = harness.Pick(t, m.BatchStride, m.BatchStride, m.BatchStride, m.BatchStride, 0, 0, m.Stride, max(m.Stride/2, 1))
	}
	return m
}

// randomLayout returns a product of those sizes and that type of inputs, with random factors and layouts.
func randomLayout(t *harness.Trial, dtype dlpack.DType, count, m, n, k int64) sdk.Gemm {
	g := sdk.Gemm{Batch: count, M: m, N: n, K: k}
	g.Alpha, g.Beta = harness.Pick[float32](t, 1, 1, 2, -0.5), harness.Pick[float32](t, 0, 0, 1, -0.5)
	g.A, g.B = randomMatrix(t, dtype, m, k, true), randomMatrix(t, dtype, k, n, true)
	g.C = randomMatrix(t, harness.Pick(t, dtype, dlpack.Float32), m, n, false)
	if t.Rand.IntN(5) == 0 { // Side by side, as the heads of attention are.
		g.C.BatchStride = n + harness.Pick[int64](t, 0, 0, 1)
		g.C.Stride = (count-1)*g.C.BatchStride + n + harness.Pick[int64](t, 0, 0, 3)
	}
	return g
}

// dense returns the plain product of an m×k and a k×n matrix, both row-major and without gaps.
func dense(dtype dlpack.DType, m, n, k int64) sdk.Gemm {
	return sdk.Gemm{
		Batch: 1, M: m, N: n, K: k, Alpha: 1,
		A: sdk.Matrix{DType: dtype, Stride: k}, B: sdk.Matrix{DType: dtype, Stride: n}, C: sdk.Matrix{DType: dtype, Stride: n},
	}
}

// pathShapes has the batch, M and N of products for each of which a backend is likely to have separate code: a matrix, a row,
// a column and a batch.
var pathShapes = [][3]int64{{1, 9, 16}, {1, 1, 16}, {1, 9, 1}, {3, 4, 4}}

// denseBatch is [dense] for one of [pathShapes], whose matrices follow one another without gaps.
func denseBatch(dtype dlpack.DType, shape [3]int64, k int64) sdk.Gemm {
	g := dense(dtype, shape[1], shape[2], k)
	g.Batch, g.A.BatchStride, g.B.BatchStride, g.C.BatchStride = shape[0], g.M*k, k*g.N, g.M*g.N
	return g
}
