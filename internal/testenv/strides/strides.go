// Package strides is a test of strided copies that every backend runs, on a real GPU too.
package strides

import (
	"bytes"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/backplane/backplane/dlpack"
	"github.com/backplane/backplane/host"
	"github.com/backplane/backplane/internal/testenv"
	"github.com/backplane/backplane/sdk"
)

var dtypes = []dlpack.DType{dlpack.Uint8, dlpack.Float16, dlpack.Float32, dlpack.Int64, dlpack.Complex128,
	{Code: dlpack.CodeUint, Bits: 8, Lanes: 3}}

// side is a tensor somewhere in a buffer of random bytes.
type side struct {
	layout dlpack.Layout
	first  int64
	data   []byte
	buffer *host.Buffer
	tensor *host.Tensor
}

// newSide permutes, spreads and reverses the dimensions. A source may also repeat its elements.
func newSide(t *testing.T, rng *rand.Rand, s *host.Stream, dtype dlpack.DType, shape []int64, source bool) *side {
	x := &side{layout: dlpack.Layout{DType: dtype, Shape: shape, Strides: make([]int64, len(shape))}}
	order, step := rng.Perm(len(shape)), int64(1)
	if rng.IntN(3) == 0 { // Row-major order, so that dimensions merge.
		slices.Sort(order)
		slices.Reverse(order)
	}
	for _, i := range order {
		x.layout.Strides[i] = step * []int64{1, 1, 1, 1, -1, 1, 1, 0}[rng.IntN(map[bool]int{true: 8, false: 7}[source])]
		step *= max(shape[i], 1) + []int64{0, 0, 1}[rng.IntN(3)]
	}
	lo, hi, _ := x.layout.Extent()
	x.first = -lo + dtype.Size()*rng.Int64N(5)
	x.data = make([]byte, x.first+hi+rng.Int64N(9))
	for i := range x.data {
		x.data[i] = byte(rng.Uint32())
	}
	x.buffer = testenv.Must(s.Alloc(int64(len(x.data))))
	testenv.OK(t, s.Upload(t.Context(), x.buffer, x.data))
	x.tensor = testenv.Must(x.buffer.View(x.first, x.layout))
	return x
}

// element returns the bytes of the nth element in row-major order.
func (x *side) element(n int64) []byte {
	at, size := x.first, x.layout.DType.Size()
	for i := len(x.layout.Shape) - 1; i >= 0; i-- {
		at, n = at+n%x.layout.Shape[i]*x.layout.Strides[i]*size, n/x.layout.Shape[i]
	}
	return x.data[at : at+size]
}

// Check copies between random layouts, and compares every byte of the destination's buffer with
// a copy made one element at a time. It uses each way in turn: queued behind a gate, replayed from
// a graph, and through CopyTo.
func Check(t *testing.T, d *host.Device, rounds int) {
	t.Helper()
	ctx, s := t.Context(), testenv.Must(d.NewStream(nil))
	defer s.Close()
	for round := range rounds {
		rng := rand.New(rand.NewPCG(uint64(round), 1))
		shape := make([]int64, rng.IntN(5))
		for i := range shape {
			shape[i] = []int64{1, 2, 3, 4, 7, 8, 16}[rng.IntN(7)]
		}
		switch round {
		case 0:
			shape = []int64{1031, 517} // More than one block or thread has.
		case 1:
			shape = []int64{2, 2, 2, 2, 3, 2, 2, 2, 2, 2, 2} // More than one operation takes.
		case 2:
			shape = []int64{3, 0, 2}
		}
		dtype := dtypes[(round+2)%len(dtypes)]
		dst, src := newSide(t, rng, s, dtype, shape, false), newSide(t, rng, s, dtype, shape, true)
		var rowMajor []byte
		for n := range src.layout.Len() {
			copy(dst.element(n), src.element(n))
			rowMajor = append(rowMajor, src.element(n)...)
		}

		run := func() error { return s.CopyTensor(ctx, dst.tensor, src.tensor) }
		if round%2 == 1 && d.Has(sdk.CapCapture) {
			g := testenv.Must(s.Capture(run))
			run = func() error { defer g.Close(); return s.Replay(g) }
		}
		release := func() error { return nil }
		if round > 0 { // The first may have to compile.
			release = testenv.Must(s.Hold()).Release
		}
		testenv.OK(t, run())
		clone := testenv.Must(src.tensor.CopyTo(ctx, s))
		got := make([]byte, len(dst.data))
		testenv.OK(t, release(), s.Download(ctx, got, dst.buffer))
		if !bytes.Equal(got, dst.data) || !bytes.Equal(testenv.Must(clone.ToBytes(ctx)), rowMajor) {
			t.Fatalf("%v, round %d: the copy of %+v to %+v is wrong", d, round, src.layout, dst.layout)
		}
		testenv.OK(t, clone.Close(), dst.tensor.Close(), dst.buffer.Close(), src.tensor.Close(), src.buffer.Close())
	}
}
