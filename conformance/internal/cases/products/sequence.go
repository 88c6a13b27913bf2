package products

import (
	"fmt"

	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/conformance/internal/harness"
	"github.com/backplane/backplane/dlpack"
	"github.com/backplane/backplane/sdk"
)

// link is one product of a sequence. Its operands are the cells with those numbers.
type link struct {
	sdk.Gemm
	c, a, b int64
}

// successors has the ways in which a product follows from the one before. A backend may drop a product that repeats, fuse
// neighbours into a batch or a taller product, or run two at once that it takes to be independent.
var successors = []struct {
	name   string
	change func(l *link)
}{
	{"repeats it", func(*link) {}},
	{"is its neighbour", func(l *link) { l.c, l.a, l.b = l.c+1, l.a+1, l.b+1 }},
	{"is its neighbour with the same B", func(l *link) { l.c, l.a = l.c+1, l.a+1 }},
	{"is its neighbour with another alpha", func(l *link) { l.c, l.a, l.b, l.Alpha = l.c+1, l.a+1, l.b+1, 2 }},
	{"is its neighbour with another beta", func(l *link) { l.c, l.a, l.b, l.Beta = l.c+1, l.a+1, l.b+1, 1-l.Beta }},
	{"is its neighbour with another order", func(l *link) { l.c, l.a, l.b, l.B.ColumnMajor = l.c+1, l.a+1, l.b+1, 1 }},
	{"is its neighbour only in C", func(l *link) { l.c, l.a, l.b = l.c+1, l.a+2, l.b-1 }},
	{"adds other inputs to its C", func(l *link) { l.a, l.b, l.Beta = l.a+1, l.b+1, 1 }},
	{"overwrites a part of its C", func(l *link) { l.a, l.M, l.Beta = l.a+1, l.M-1, 0 }},
	{"has its C as A", func(l *link) { l.c, l.a = l.c+1, l.c }},
	{"has its C as B", func(l *link) { l.c, l.b = l.c+1, l.c }},
	{"overwrites its A", func(l *link) { l.c, l.a = l.a, l.a+1 }},
	{"overwrites its B", func(l *link) { l.c, l.b = l.b, l.b+1 }},
}

// checkSequences queues a product, a successor, and the first product again, with nothing in between. All are of float32 and of
// small positive numbers, so each result is exact and can be the next one's input.
func checkSequences(t *harness.Trial, s sdk.Stream) {
	const side, cells = 8, 12
	const cellSize = 4 * side * side
	memory := t.Memory(cells * cellSize)
	for i := range t.Rounds(2, 4*len(successors)) {
		successor, isCaptured := successors[i/4], i/2%2 == 1
		first := link{Gemm: dense(dlpack.Float32, side, side, side), c: 0, a: 4, b: 8}
		first.Beta = float32(i % 2)
		second := first
		successor.change(&second)
		all := harness.Arena{Region: memory, Mirror: row(dlpack.Float32, memory.Size/4).filled(positive(t, 3))}
		cell := func(n int64) harness.Arena { return all.Part(n*cellSize, cellSize) }
		links := []link{first, second, first}
		queue := func() {
			for _, l := range links {
				op := map[bool]sdk.QueuedOp[sdk.Gemm]{true: sdk.OpGemmInto, false: sdk.OpGemm}[l.Beta == 0]
				check.OK(harness.Enqueue(t, s, op, l.Gemm, 0, cell(l.c).Region, cell(l.a).Region, cell(l.b).Region))
			}
		}
		if first.Beta == 0 && second.c == first.c {
			links = links[:2] // The third product would overwrite all that the second has done.
		}
		t.Apart(fmt.Sprintf("a product with a beta of %v, and one that %s; captured: %t", first.Beta, successor.name, isCaptured),
			func(t *harness.Trial) {
				if t.Info.Accelerator { // A library may load code for a product, which it cannot do behind a gate.
					queue()
				}
				t.Store(s, memory, all.Mirror)
				if isCaptured && t.Has(sdk.CapCapture) {
					t.RunAsGraph(s, queue)
				} else {
					open := t.Gate(s)
					queue()
					open()
				}
				for _, l := range links {
					apply(l.Gemm, cell(l.c).Mirror, cell(l.a).Mirror, cell(l.b).Mirror)
				}
				harness.ExpectValues[float32](t, s, "the memory", memory, all.Mirror)
			})
	}
}
