package products

import (
	"fmt"
	"math"
	"slices"

	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/conformance/internal/feature"
	"github.com/backplane/backplane/conformance/internal/harness"
	"github.com/backplane/backplane/conformance/internal/sample"
	"github.com/backplane/backplane/dlpack"
	"github.com/backplane/backplane/sdk"
)

// prepare lets the backend load its library for products, and returns the name that the backend gives it.
func prepare(t *harness.Trial) string {
	name := check.Get(harness.Ask(t, sdk.OpPrepareBLAS, struct{}{}, 0))
	check.That(name != "", "the backend does not say what computes its products")
	return name
}

// upload puts each operand into device memory, and returns their regions and the whole memories. The operands either
// have a memory each, with NaNs on both sides, or touch one another in a single memory.
func upload(t *harness.Trial, s sdk.Stream, g sdk.Gemm, data [3][]byte) (regions [3]sdk.Region, wholes []harness.Arena) {
	groups := harness.Pick(t, [][]int{{0}, {1}, {2}}, [][]int{{0}, {1}, {2}}, [][]int{{1, 0, 2}})
	for _, group := range groups {
		all := sample.Repeat(g.A.DType.Size()*harness.Pick[int64](t, 0, 0, 1, 3, 64), 0xFF)
		for _, i := range group {
			if i == 0 { // C may have wider elements than the inputs.
				all = append(all, sample.Repeat(int64(len(all))%g.C.DType.Size(), 0xFF)...)
			}
			// A region may be longer than its matrices.
			slack := sample.Repeat(harness.Pick[int64](t, 0, 0, 0, 4, 256), 0xFF)
			regions[i] = sdk.Region{Offset: int64(len(all)), Size: int64(len(data[i]) + len(slack))}
			all = slices.Concat(all, data[i], slack)
		}
		all = append(all, sample.Repeat(16, 0xFF)...)
		whole := harness.Arena{Region: t.MemoryWith(s, all), Mirror: all}
		for _, i := range group {
			regions[i] = map[bool]sdk.Region{true: whole.Slice(regions[i].Offset, regions[i].Size)}[regions[i].Size > 0]
		}
		wholes = append(wholes, whole)
	}
	return regions, wholes
}

// checkProduct runs the product g, whose operands have elements from the three sources, and compares the result with
// the model's. It also checks that nothing else has changed. If beta is zero, C starts as NaNs, so that reading it shows.
// A nil source of B makes B the very memory of A.
func checkProduct(t *harness.Trial, s sdk.Stream, g sdk.Gemm, ofA, ofB, ofC source) {
	t.Apart(fmt.Sprintf("the product %+v", g), func(t *harness.Trial) {
		op := sdk.OpGemm
		if g.Beta == 0 {
			op, ofC = harness.Pick(t, sdk.OpGemm, sdk.OpGemmInto), constant(float32(math.NaN()))
		}
		a, b, c := operands(g)
		data := [3][]byte{c.filled(ofC), a.filled(ofA)}
		if ofB != nil {
			data[2] = b.filled(ofB)
		} else {
			data[1] = row(a.DType, max(a.size(), b.size())/a.DType.Size()).filled(ofA)
		}
		regions, wholes := upload(t, s, g, data)
		if ofB == nil {
			regions[2], data[2] = regions[1], data[1]
		}
		queue := func() { check.OK(harness.Enqueue(t, s, op, g, 0, regions[:]...)) }
		want := multiply(g, data[0], data[1], data[2])
		expect := func() {
			after := t.Contents(s, wholes[0].Region)
			got := after[regions[0].Offset-wholes[0].Offset:]
			for n, at := range c.elements {
				if v := sample.FloatAt(got[at:], c.DType); !isNearest(c.DType, v, want[n]) {
					check.Failf("matrix %d has %v in row %d, column %d, not %v", n/int(g.N*g.M), v, n/int(g.N)%int(g.M), n%int(g.N), want[n])
				}
				copy(got[at:], data[0][at:at+c.DType.Size()])
			}
			check.Same("the memory around the elements of C", after, wholes[0].Mirror)
			for _, input := range wholes[1:] {
				t.Expect(s, "the memory of an input", input.Region, input.Mirror)
			}
		}
		queue()
		expect()
		// A backend may compute in another way in a capture, where it cannot allocate scratch memory.
		if t.Has(sdk.CapCapture) && g.Batch*g.M*g.N*max(g.K, 1) <= mostCapturedTerms {
			t.Store(s, wholes[0].Region, wholes[0].Mirror)
			t.RunAsGraph(s, queue)
			check.During("in a graph", expect)
		}
	})
}

// mostCapturedTerms bounds the products that checkProduct runs a second time, in a graph.
const mostCapturedTerms = 1 << 15

// smallProduct returns a random product whose sides are at most 70.
func smallProduct(t *harness.Trial, dtype dlpack.DType) sdk.Gemm {
	side := func() int64 { return harness.Pick[int64](t, 1, 2, 4, 7, 16, 33, 70) }
	return randomLayout(t, dtype, harness.Pick[int64](t, 1, 1, 2, 3), side(), side(), harness.Pick[int64](t, 0, 1, 2, 5, 16, 17, 40, 64))
}

// checkRounding checks that a result of 16 bits is rounded once, however long its sum is, and with factors in float32.
func checkRounding(t *harness.Trial, s sdk.Stream) {
	lengths := []int64{2, 600, 9, 70, 300, 1100, 2100, 4200, 9000, 17_000, 40_000, 66_000}
	for i := range t.Rounds(4, 2*len(lengths)) {
		dtype, k := inputTypes[1+i%2], lengths[i/2]
		g := randomLayout(t, dtype, 1, 6, 6, k)
		g.C.DType, g.Alpha = dtype, 1.0/64
		wide := integers(t, min(120, int(math.Sqrt(float64(1<<23/k)))), 1)
		checkProduct(t, s, g, wide, wide, integers(t, 120, 1))
	}
	// A batch, a vector, a wide result and a result in float32 may each go to another kernel, which must not sum in 16 bits.
	shapes := [][3]int64{{3, 6, 6}, {1, 1, 9}, {1, 9, 1}, {1, 1, 1}, {40, 1, 1}, {1, 32, 32}}
	for i := range t.Rounds(2, 4*len(shapes)) {
		shape, wide := shapes[i/4], integers(t, 120, 1)
		g := randomLayout(t, inputTypes[1+i%2], shape[0], shape[1], shape[2], 40)
		g.Alpha = 1.0 / 64
		g.C.DType = []dlpack.DType{g.A.DType, dlpack.Float32}[i/2%2]
		checkProduct(t, s, g, wide, wide, wide)
	}
	for _, dtype := range inputTypes[1:] {
		for i := range t.Rounds(1, len(pathShapes)) {
			g := denseBatch(dtype, pathShapes[i], 4)
			g.Alpha, g.Beta = 1+1.0/4096, -1 // Only what is left of alpha after the point shows in the result.
			checkProduct(t, s, g, constant(8), constant(2), constant(64))
			g.Alpha, g.Beta = -1, 1+1.0/4096
			checkProduct(t, s, g, constant(8), constant(2), constant(64))
		}
		for _, k := range []int64{0, 8} { // With no terms, or no alpha, the product only scales C. That rounds too.
			g := dense(dtype, 8, 8, 8)
			g.K, g.Alpha, g.Beta = k, float32(1-k/8), 1+2731.0/8192
			checkProduct(t, s, g, constant(1), constant(1), integers(t, 120, 1))
		}
	}
	g := dense(dlpack.Float16, 1, 4, 1)
	g.Beta = 1 // These lie on both sides of the largest sum that is still finite.
	ends := []float32{15, 17, 0, 16}
	checkProduct(t, s, g, constant(1), constant(65504), func() float32 { ends = append(ends[1:], ends[0]); return ends[0] })
	g = dense(dlpack.Float32, 4, 4, 4)
	g.Alpha, g.Beta = 0x1p-30, 0x1p-30
	checkProduct(t, s, g, integers(t, 3, 1), integers(t, 3, 1), integers(t, 99, 1))
}

// checkOddFactors checks factors that are not finite, and a C that is not finite where the product adds nothing to it. The
// inputs are positive, so the result is the same wherever a library applies alpha.
func checkOddFactors(t *harness.Trial, s sdk.Stream) {
	nan, infinity, few := float32(math.NaN()), float32(math.Inf(1)), positive(t, 3)
	for _, dtype := range inputTypes {
		for _, factors := range [][2]float32{{nan, 0}, {-infinity, 1}, {1, nan}, {1, infinity}, {0, nan}} {
			g := dense(dtype, 8, 8, 8)
			g.Alpha, g.Beta = factors[0], factors[1]
			checkProduct(t, s, g, few, few, integers(t, 2, 1))
		}
		for _, k := range []int64{0, 8} {
			g := dense(dtype, 8, 8, 8)
			g.K, g.Alpha, g.Beta = k, float32(1-k/8), -2
			checkProduct(t, s, g, few, few, func() float32 { return harness.Pick(t, nan, infinity, 1) })
		}
	}
}

// checkMantissas checks that every bit of an input counts. Each sum has one term that is not zero, so it is exact.
func checkMantissas(t *harness.Trial, s sdk.Stream) {
	for i := range t.Rounds(6, 36) {
		side := harness.Pick[int64](t, 1, 5, 32, 130)
		g := randomLayout(t, inputTypes[i%3], harness.Pick[int64](t, 1, 3), side, side, side)
		g.Alpha, g.Beta, g.A.BatchStride, g.B.BatchStride = 1, 0, side*g.A.Stride, side*g.B.Stride
		var n int64
		identity := func() float32 {
			n++
			return map[bool]float32{true: 1}[(n-1)%side == (n-1)/side%side]
		}
		sources := [2]source{identity, identity}
		sources[i/3%2] = func() float32 { return math.Float32frombits(0x3F800000 | t.Rand.Uint32()&0x807FFFFF) }
		checkProduct(t, s, g, sources[0], sources[1], constant(0))
	}
}

// rule returns a case of the extension, which gets a stream and runs after the backend has been prepared.
func rule(id, text string, run func(t *harness.Trial, s sdk.Stream)) harness.Case {
	return harness.Rule("backend.blas."+id, harness.Core, text, func(t *harness.Trial) {
		prepare(t)
		run(t, t.Stream())
	}).With(feature.Products)
}

// largeShapes has the batch, M, N and K of products that have one side past a limit of a GPU's grid, or all three past a
// library's blocks.
var largeShapes = [][4]int64{
	{1<<16 + 1, 2, 1, 2}, {1, 1<<16 + 1, 2, 3}, {1, 2, 1<<16 + 1, 3}, {1, 2, 3, 1<<16 + 1}, {1, 257, 257, 257}, {1, 256, 128, 256},
	{70, 17, 16, 33},
	{300, 5, 4, 3}, {1, 1, 1025, 1025}, {1, 1025, 1, 1025}, {2, 1025, 1025, 2}, {1, 1<<20 + 17, 1, 1}, {1, 32, 32, 4099},
}

// Cases checks the results of products.
var Cases = []harness.Case{
	rule("products",
		"A product of any type, layout, batch and factors is right, reads C only if beta is not zero, and writes only its elements.",
		func(t *harness.Trial, s sdk.Stream) {
			for i := range t.Rounds(9, 400) {
				g, values := smallProduct(t, inputTypes[i%3]), integers(t, harness.Pick(t, 3, 15), 1) // The larger ones need rounding.
				switch t.Rand.IntN(12) {
				case 0:
					g.Alpha = 0
				case 1: // A stride counts for nothing where there is no second matrix.
					g.Batch, g.A.BatchStride, g.B.BatchStride, g.C.BatchStride = 1, 1<<40, 0, harness.Pick[int64](t, 0, 1<<40)
				case 2:
					g.Beta = harness.Pick(t, float32(math.Copysign(0, -1)), -1, 2)
				case 3: // Nor does it where there is no second row.
					g.M, g.Batch, g.A.ColumnMajor, g.A.Stride, g.C.Stride = 1, 1, 0, 1<<32+1, harness.Pick(t, g.N, 1<<32+1)
				}
				checkProduct(t, s, g, values, values, values)
			}
		}),
	rule("batches", "A batch is right in every combination of layouts, of which only a few can be taken for one large product.",
		checkBatchLayouts),
	rule("sizes", "A product is right at sides around each power of two, and with a long batch or one long side.",
		func(t *harness.Trial, s sdk.Stream) {
			const most = 1 << 21
			side := func() int64 { return 1<<(2+t.Rand.IntN(9)) + harness.Pick[int64](t, -1, 0, 0, 1) }
			values := integers(t, 3, 1)
			for i := range t.Rounds(3, 4*3*len(largeShapes)) {
				shape := [4]int64{most + 1, 1, 1, 1}
				if i%4 == 3 {
					shape = largeShapes[i/4%len(largeShapes)]
					if t.Info.Accelerator && t.Emulation() != "" { // A simulator takes minutes over so many blocks of threads.
						shape[0], shape[1], shape[2] = min(shape[0], 70), min(shape[1], 1025), min(shape[2], 1025)
					}
				} else {
					for shape[0]*shape[1]*shape[2]*shape[3] > most {
						shape = [4]int64{harness.Pick[int64](t, 1, 1, 2, 9), side(), side(), side()}
					}
				}
				checkProduct(t, s, randomLayout(t, inputTypes[t.Rand.IntN(3)], shape[0], shape[1], shape[2], shape[3]), values, values, values)
			}
		}),
	rule("precision", "A product keeps its sums and its factors in float32, and does not round float32 operands.",
		func(t *harness.Trial, s sdk.Stream) {
			ones, signs, few := constant(1), integers(t, 1, 1), integers(t, 3, 1)
			for _, dtype := range inputTypes {
				for _, shape := range [][3]int64{{8, 8, 4096}, {1, 8, 4096}, {8, 1, 4096}} { // A float16 stops counting at 2,048.
					checkProduct(t, s, dense(dtype, shape[0], shape[1], shape[2]), ones, ones, ones)
				}
				g := smallProduct(t, dtype)
				g.C.DType, g.Alpha, g.Beta = dlpack.Float32, 1+1.0/4096, 1+1.0/2048
				checkProduct(t, s, g, few, few, integers(t, 1, 1))
				g.Alpha, g.Beta = 1, 1
				checkProduct(t, s, g, few, few, integers(t, 1<<22, 1))
			}
			checkRounding(t, s)
			checkMantissas(t, s)
			// TF32 has ten bits after the point, and these elements have up to thirteen.
			for i := range t.Rounds(2, 6) {
				side := []int64{64, 256, 3}[i/2]
				wide := [2]source{signs, signs}
				wide[i%2] = integers(t, 1<<14, 1)
				checkProduct(t, s, dense(dlpack.Float32, side, side, side), wide[0], wide[1], signs)
			}
		}),
	rule("range", "A product keeps the whole range of floats of 16 bits, in its inputs, its sums and its result.",
		func(t *harness.Trial, s sdk.Stream) {
			for _, c := range []struct {
				dtype             dlpack.DType
				a, b, alpha, oldC float32
			}{
				{dlpack.Float16, 0x1p10, 0x1p10, 0x1p-18, 1},         // The sums are beyond a float16, and the result is not.
				{dlpack.Float16, 0x1p-22, 0x1p12, 1, 0x1p-10},        // A is subnormal.
				{dlpack.Float16, 0x1p12, 0x1p-24, 1, 0x1p-10},        // B is subnormal.
				{dlpack.Float16, 0x1p-12, 0x1p-12, 1, 0x1p-22},       // C is subnormal.
				{dlpack.Float16, 0x1p-12, 0x1p-12, 0.375, 0x1p-22},   // A subnormal result needs rounding.
				{dlpack.Float16, 0x1p-12, 0x1p-12, 0x1p-24, 0},       // The result is far below the least float16.
				{dlpack.Float16, 0x1p6, 0x1p6, 1, 1},                 // Some of the result is infinite.
				{dlpack.Float16, 0x1p14, 0x1p-14, 0x1p6, 1},          // Alpha times A is beyond a float16.
				{dlpack.Bfloat16, 0x1p60, 0x1p-100, 0x1p30, 0.25},    // The inputs are beyond a float16.
				{dlpack.Bfloat16, 0x1p-100, 0x1p60, 0x1p100, 0x1p60}, // So are alpha and C.
				{dlpack.Float32, 0x1p60, 0x1p-100, 0x1p30, 0x1p-10},
			} {
				for _, result := range slices.Compact([]dlpack.DType{c.dtype, dlpack.Float32}) {
					for i := range t.Rounds(1, len(pathShapes)) {
						g := denseBatch(c.dtype, pathShapes[i], 16)
						g.Alpha, g.Beta, g.C.DType = c.alpha, 1, result
						checkProduct(t, s, g, integers(t, 3, c.a), integers(t, 3, c.b), integers(t, 3, c.oldC))
					}
				}
			}
		}),
	rule("halves", "A product does not write the elements between the rows of C, which another stream may be writing.", checkHalves),
	rule("not-finite", "NaN and infinity pass through a product as IEEE 754 says, also where they meet a zero.",
		func(t *harness.Trial, s sdk.Stream) {
			for i := range t.Rounds(6, 60) {
				g, sources := smallProduct(t, inputTypes[i%3]), [3]source{integers(t, 1, 1), integers(t, 1, 1), integers(t, 1, 1)}
				if i%20 == 19 { // A large product may have code of its own.
					g = dense(inputTypes[i%3], 130, 130, 130)
				}
				if i%5 == 4 {
					sources[i/5%2] = constant(0)
				}
				finite := sources[i/3%3]
				sources[i/3%3] = func() float32 {
					if t.Rand.Int64N(2*g.K+2) > 0 {
						return finite()
					}
					// Careless rounding turns a NaN whose bits are all set into a zero, and one with few into an infinity.
					return math.Float32frombits(harness.Pick[uint32](t, 0x7FC00000, 0x7FFFFFFF, 0xFFFFFFFF, 0x7F800001, 0x7F800000, 0xFF800000))
				}
				checkProduct(t, s, g, sources[0], sources[1], sources[2])
			}
			checkOddFactors(t, s)
		}),
	rule("one-input", "A and B may be the same memory, read in the same order or in the other.", func(t *harness.Trial, s sdk.Stream) {
		for i := range t.Rounds(4, 90) {
			side := harness.Pick[int64](t, 3, 16, 65)
			g := dense(inputTypes[i%3], side, side, side)
			g.A.ColumnMajor, g.B.ColumnMajor, g.Beta = uint32(i&1), uint32(i>>1&1), float32(i/12%2)
			if i >= 24 { // The two read the memory in shapes of their own.
				g = smallProduct(t, inputTypes[i%3])
				g.M = min(g.M, g.N)
				g.N = harness.Pick(t, g.M, g.N)
				if i%2 == 0 {
					g.B.ColumnMajor, g.A.ColumnMajor, g.A.Stride = 1, 0, max(g.K, 1)
					g.B.Stride = g.A.Stride + harness.Pick[int64](t, 0, 0, 1)
				}
			}
			checkProduct(t, s, g, integers(t, 3, 1), nil, integers(t, 3, 1))
		}
	}),
	rule("sequences", "Products in a row are each right, when one repeats another, lies beside it, or has its result as an input.",
		checkSequences),
	rule("order", "A product keeps the order of its stream, and can be captured.", func(t *harness.Trial, s sdk.Stream) {
		g := dense(dlpack.Float32, 32, 32, 32)
		a, _, c := operands(g)
		ones, out := t.MemoryWith(s, a.filled(constant(1))), t.Memory(c.size())
		t.CheckQueued(s, out, c.filled(constant(32)), func() { check.OK(harness.Enqueue(t, s, sdk.OpGemmInto, g, 0, out, ones, ones)) })
	}),
	rule("prepared-again", "The backend can be prepared again, on several threads at once and while a product is queued.",
		func(t *harness.Trial, s sdk.Stream) {
			name, j := prepare(t), jobs(t, s, t.Memory(sample.Small))[0]
			j.Queue(s)
			t.Set(s, j.Dst, 0)
			open := t.Gate(s)
			j.Queue(s)
			harness.WhileHeld(open, func() {
				check.Together(4, func(int) { check.That(prepare(t) == name, "the backend first said %q, and then something else", name) })
			})
			harness.ExpectValues[float32](t, s, "the result", j.Dst, j.Want)
		}),
	rule("malformed", "A product that is malformed or leaves its regions is refused with the error for that, and writes nothing.",
		checkMalformed),
}
