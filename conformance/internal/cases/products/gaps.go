package products

import (
	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/conformance/internal/harness"
	"github.com/backplane/backplane/conformance/internal/sample"
	"github.com/backplane/backplane/dlpack"
	"github.com/backplane/backplane/sdk"
)

// checkHalves has s compute the left half of a matrix again and again, while another stream computes the right half in
// bands of rows, each once. A product that loads all of C and stores it back undoes some of the other stream's work.
func checkHalves(t *harness.Trial, s sdk.Stream) {
	const bands, rows, half = 16, 256, 64
	other, c := t.Stream(), t.Memory(4*rows*2*half)
	ones := t.MemoryWith(s, sample.Series(rows, func(int) float32 { return 1 }))
	// fill queues a product that sets every element of n half rows to value, from the byte at.
	fill := func(s sdk.Stream, at, n int64, value float32) {
		g := dense(dlpack.Float32, n, half, 1)
		g.Alpha, g.Beta, g.C.Stride = value, 0, 2*half
		check.OK(harness.Enqueue(t, s, sdk.OpGemmInto, g, 0, c.Slice(at, 4*(2*n-1)*half), ones, ones))
	}
	for round := range t.Rounds(2, 6) {
		left, right := float32(2*round+1), float32(2*round+2)
		check.Together(2, func(thread int) {
			for band := range int64(bands) {
				if thread == 0 {
					fill(s, 0, rows, left)
				} else {
					fill(other, band*c.Size/bands+4*half, rows/bands, right)
				}
			}
		})
		t.Sync(other)
		harness.ExpectValues[float32](t, s, "the matrix", c, sample.Series(rows*2*half, func(i int) float32 { return left + float32(i/half%2) }))
	}
}
