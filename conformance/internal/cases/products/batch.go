package products

import (
	"github.com/backplane/backplane/conformance/internal/harness"
	"github.com/backplane/backplane/sdk"
)

// A backend may fold a batch into one product with more rows or more columns, if the layouts of all three operands allow it.
// A condition that it forgets shows only in one combination, so the suite tries them all.

// batchLayouts has the ways in which the matrices of a batch can lie. Each sets the strides for count matrices that have so many
// lines of that length. The last shares one matrix, which only an input can.
var batchLayouts = []func(m *sdk.Matrix, count, lines, length int64){
	func(m *sdk.Matrix, _, lines, length int64) { m.Stride, m.BatchStride = length, lines*length },
	func(m *sdk.Matrix, _, lines, length int64) { m.Stride, m.BatchStride = length+1, lines*(length+1) },
	func(m *sdk.Matrix, _, lines, length int64) { m.Stride, m.BatchStride = length, lines*length+3 },
	func(m *sdk.Matrix, count, _, length int64) { m.Stride, m.BatchStride = count*length, length },
	func(m *sdk.Matrix, _, _, length int64) { m.Stride, m.BatchStride = length, 0 },
}

// checkBatchLayouts runs a small batch for each layout of C, and each layout and order of A and of B.
func checkBatchLayouts(t *harness.Trial, s sdk.Stream) {
	kinds, values := len(batchLayouts), integers(t, 3, 1)
	order := t.Rand.Perm((kinds - 1) * 2 * kinds * 2 * kinds)
	for i := range t.Rounds(6, len(order)) {
		n := order[i]
		g := dense(inputTypes[i%3], harness.Pick[int64](t, 3, 4, 4), harness.Pick[int64](t, 4, 4, 5), 4)
		g.Batch, g.Beta = harness.Pick[int64](t, 2, 3), float32(i/3%2)
		for _, input := range []struct {
			*sdk.Matrix
			sides [2]int64
		}{{&g.A, [2]int64{g.M, g.K}}, {&g.B, [2]int64{g.K, g.N}}} {
			input.ColumnMajor = uint32(n % 2)
			batchLayouts[n/2%kinds](input.Matrix, g.Batch, input.sides[n%2], input.sides[1-n%2])
			n /= 2 * kinds
		}
		batchLayouts[n](&g.C, g.Batch, g.M, g.N)
		checkProduct(t, s, g, values, values, values)
	}
}
