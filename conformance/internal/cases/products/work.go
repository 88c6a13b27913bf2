package products

import (
	"fmt"
	"slices"

	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/conformance/internal/feature"
	"github.com/backplane/backplane/conformance/internal/harness"
	"github.com/backplane/backplane/conformance/internal/sample"
	"github.com/backplane/backplane/dlpack"
	"github.com/backplane/backplane/internal/driver"
	"github.com/backplane/backplane/sdk"
)

// Work has the products with which package variants checks the rules of all queued work.
var Work = harness.Work{Name: "blas", Noun: "Matrix products", Features: []string{feature.Products}, LoadsLazily: true, Jobs: jobs,
	Steps: steps}

// shapesFor returns products whose results fill size bytes. The second has inputs that a backend may have to convert and
// transpose first. For the size of a small buffer there are more, each of a kind that may need scratch memory or have a
// shortcut: a batch, a long sum, a result of 16 bits that is added to, and a sum of no terms.
func shapesFor(t *harness.Trial, size int64) []sdk.Gemm {
	elements, half := size/4, harness.Pick(t, dlpack.Float16, dlpack.Bfloat16)
	n := min(elements&-elements, 64)
	converted := dense(half, elements/n, n, 4)
	converted.C.DType, converted.B.ColumnMajor, converted.B.Stride = dlpack.Float32, 1, 4
	converted.A.ColumnMajor, converted.A.Stride, converted.Alpha = 1, converted.M+1, 2
	shapes := []sdk.Gemm{dense(dlpack.Float32, elements/n, n, 4), converted}
	if size != sample.Small {
		return shapes
	}
	batched, long, added, empty := dense(dlpack.Float32, 8, 16, 8), dense(dlpack.Float32, 32, 32, 288), dense(half, 32, 64, 2),
		dense(half, 32, 64, 0)
	batched.Batch, batched.A.BatchStride, batched.B.BatchStride, batched.C.BatchStride = 8, 64, 128, 128
	batched.A.DType, batched.B.DType, long.Alpha = half, half, 2
	added.Beta, empty.Beta, empty.A.Stride = 1, 2, 1
	return append(shapes, batched, long, added, empty)
}

// jobs returns a job for each of [shapesFor].
func jobs(t *harness.Trial, s sdk.Stream, dst sdk.Region) (jobs []harness.Job) {
	if dst.Size%4 != 0 {
		return nil
	}
	prepare(t)
	for _, g := range shapesFor(t, dst.Size) {
		a, b, c := operands(g)
		most := map[bool]int{true: 99, false: 9}[g.C.DType == dlpack.Float32]
		left, right, want := a.filled(positive(t, most)), b.filled(positive(t, most)), c.filled(positive(t, most))
		j := harness.Job{Name: fmt.Sprintf("a product of %d×%d×%d×%d %v", g.Batch, g.M, g.N, g.K, g.A.DType), Dst: dst, Want: want}
		j.Calls = driver.ProductSlots
		var x, y, old sdk.Region
		if g.K > 0 {
			x, y = t.MemoryWith(s, left), t.MemoryWith(s, right)
			j.Inputs = []sdk.Region{x, y}
		}
		op := sdk.OpGemmInto
		if g.Beta != 0 {
			op, old = sdk.OpGemm, t.MemoryWith(s, want)
			j.Calls++
			j.Inputs = append(j.Inputs, old)
		}
		apply(g, want, left, right)
		j.Queue = func(s sdk.Stream) {
			if g.Beta != 0 {
				check.OK(t.Copy(s, dst, old))
			}
			check.OK(harness.Enqueue(t, s, op, g, 0, dst, x, y))
		}
		jobs = append(jobs, j)
	}
	return jobs
}

// vary returns g with one thing changed, or with none. A backend that keeps a plan under too short a key takes the two
// for the same product.
func vary(t *harness.Trial, g sdk.Gemm) sdk.Gemm {
	input := harness.Pick(t, &g.A, &g.B)
	harness.Pick(t,
		func() {},
		func() { g.Alpha = 3 - g.Alpha },
		func() { g.Beta = 1 - g.Beta },
		func() { side := harness.Pick(t, &g.Batch, &g.M, &g.N, &g.K); *side = max(*side-1, 1) },
		func() { g.K = harness.Pick[int64](t, 0, 1, 8, 8) },
		func() { input.ColumnMajor = 1 - input.ColumnMajor },
		func() { harness.Pick(t, input, &g.C).Stride = harness.Pick[int64](t, 8, 9, 12) },
		func() { input.BatchStride = harness.Pick[int64](t, 0, 96, 100) },
		func() { g.C.BatchStride = harness.Pick[int64](t, 96, 100) },
		func() { g.C.DType = harness.Pick(t, g.A.DType, dlpack.Float32) },
		func() {
			g.A.DType = harness.Pick(t, inputTypes...)
			g.B.DType, g.C.DType = g.A.DType, harness.Pick(t, g.A.DType, dlpack.Float32)
		},
	)()
	return g
}

// steps returns the products of random programs. Each resembles the one before. An operand is either a part of a pool of
// small numbers, or is first copied from there into a buffer, so that one address holds other numbers each time.
func steps(t *harness.Trial, s sdk.Stream) func([]harness.Arena) harness.Step {
	prepare(t)
	pools := map[dlpack.DType]harness.Arena{}
	for _, dtype := range inputTypes {
		data := row(dtype, 1024).filled(positive(t, 3))
		pools[dtype] = harness.Arena{Region: t.MemoryWith(s, data), Mirror: data}
	}
	var latest sdk.Gemm
	return func(buffers []harness.Arena) harness.Step {
		if latest.Batch == 0 || t.Rand.IntN(8) == 0 {
			latest = dense(harness.Pick(t, inputTypes...), 8, 8, 8)
			latest.Batch, latest.A.BatchStride, latest.B.BatchStride, latest.C.BatchStride = 2, 96, 96, 96
		}
		latest = vary(t, latest)
		g := latest
		a, b, c := operands(g)
		var parts [3]harness.Arena
		var copies [][2]harness.Arena
		for i, m := range []batch{c, a, b} {
			if m.size() == 0 {
				continue
			}
			numbers := pools[m.DType].Part(4*t.Rand.Int64N(100), m.size())
			parts[i] = numbers
			if i == 0 || t.Rand.IntN(2) == 0 {
				parts[i] = harness.Pick(t, buffers...).Part(int64(i)*sample.Small, m.size())
				if i > 0 || g.Beta != 0 {
					copies = append(copies, [2]harness.Arena{parts[i], numbers})
				}
			}
		}
		return harness.Step{
			Name: fmt.Sprintf("make %d copies and the product %v", len(copies), g),
			Queue: func(s sdk.Stream) {
				for _, pair := range copies {
					check.OK(t.Copy(s, pair[0].Region, pair[1].Region))
				}
				check.OK(harness.Enqueue(t, s, sdk.OpGemm, g, 0, parts[0].Region, parts[1].Region, parts[2].Region))
			},
			Mirror: func() {
				for _, pair := range copies {
					copy(pair[0].Mirror, pair[1].Mirror)
				}
				apply(g, parts[0].Mirror, parts[1].Mirror, parts[2].Mirror)
			},
		}
	}
}

// CheckFarApart checks products in which the lines or the matrices of one operand lie all over r, which may have gibibytes.
// It touches nothing in between. There are two, or else five, whose stride fits in 31 bits while their sum does not.
func CheckFarApart(t *harness.Trial, s sdk.Stream, r sdk.Region) {
	prepare(t)
	for round := range 36 {
		dtype, count, operand, how := inputTypes[round%2], []int64{2, 5}[round/2%2], round/4%3, round/12
		if how == 1 && operand == 0 {
			continue // C has only one order.
		}
		// The operand is spread by its rows, by its columns, or by its matrices.
		g := dense(dtype, count, count, count)
		if how == 2 {
			g.Batch, g.A.BatchStride, g.B.BatchStride, g.C.BatchStride = count, count*count, count*count, count*count
		}
		[]*sdk.Matrix{&g.C, &g.A, &g.B}[operand].ColumnMajor = uint32(how % 2)
		a, b, c := operands(g)
		data := [3][]byte{c.filled(constant(0)), a.filled(positive(t, 9)), b.filled(positive(t, 9))}
		spread, want := g, slices.Clone(data[0])
		apply(g, want, data[1], data[2])
		matrix, far, part := []*sdk.Matrix{&spread.C, &spread.A, &spread.B}[operand], (r.Size-sample.Small)/(count-1)/64*64, c.size()/count
		if how == 2 {
			matrix.BatchStride = far / dtype.Size()
		} else {
			matrix.Stride = far / dtype.Size()
		}
		t.Apart(fmt.Sprintf("the product %+v", spread), func(t *harness.Trial) {
			regions := sample.List(3, func(i int) sdk.Region { return t.MemoryWith(s, data[i]) })
			regions[operand] = r
			for i := range count {
				t.Store(s, r.Slice(i*far, part), data[operand][i*part:][:part])
			}
			check.OK(harness.Enqueue(t, s, sdk.OpGemmInto, spread, 0, regions...))
			for i := range count {
				t.Expect(s, fmt.Sprintf("part %d of the result", i), regions[0].Slice(i*map[bool]int64{true: far, false: part}[operand == 0], part),
					want[i*part:][:part])
			}
		})
	}
}
