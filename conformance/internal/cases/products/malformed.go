package products

import (
	"fmt"
	"slices"

	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/conformance/internal/harness"
	"github.com/backplane/backplane/conformance/internal/sample"
	"github.com/backplane/backplane/dlpack"
	"github.com/backplane/backplane/sdk"
)

// request is a product with its regions, which are C, A and B in that order.
type request struct {
	sdk.Gemm
	regions [3]sdk.Region
}

// mistake is one way to spoil a valid product. Its code is zero if it breaks two rules, so that either error will do.
type mistake struct {
	name string
	code sdk.Code
	make func(r *request)
}

// wholeMistakes concern the product as a whole.
var wholeMistakes = []mistake{
	{"an empty batch", sdk.ErrInvalidArgument, func(r *request) { r.Batch = 0 }},
	{"a negative batch", sdk.ErrInvalidArgument, func(r *request) { r.Batch = -1 }},
	{"no rows", sdk.ErrInvalidArgument, func(r *request) { r.M = 0 }},
	{"no columns", sdk.ErrInvalidArgument, func(r *request) { r.N = 0 }},
	{"a negative K", sdk.ErrInvalidArgument, func(r *request) { r.K = -1 }},
	{"a matrix too many", sdk.ErrOutOfRange, func(r *request) { r.Batch++ }},
	{"a batch past 32 bits", sdk.ErrOutOfRange, func(r *request) { r.Batch += 1 << 32 }},
	{"a row too many", 0, func(r *request) { r.M++ }},
	{"a K past 32 bits", 0, func(r *request) { r.K += 1 << 32 }},
	{"integers", sdk.ErrInvalidArgument, func(r *request) {
		r.A.DType.Code, r.B.DType.Code, r.C.DType.Code = dlpack.CodeInt, dlpack.CodeInt, dlpack.CodeInt
	}},
	{"two types of input", sdk.ErrInvalidArgument, func(r *request) { r.B.DType = otherHalf(r.A.DType) }},
	{"a B in float32 and an A that is not", sdk.ErrInvalidArgument, func(r *request) {
		r.Batch, r.A.DType, r.B.DType, r.C.DType = 1, dlpack.Float16, dlpack.Float32, dlpack.Float32
	}},
	{"float64", sdk.ErrInvalidArgument, func(r *request) {
		r.Batch, r.A.DType, r.B.DType, r.C.DType = 1, dlpack.Float64, dlpack.Float64, dlpack.Float64
	}},
	{"a C of another type", sdk.ErrInvalidArgument, func(r *request) { r.C.DType = otherHalf(r.A.DType) }},
	{"elements with two lanes", 0, func(r *request) { r.A.DType.Lanes, r.B.DType.Lanes, r.C.DType.Lanes = 2, 2, 2 }},
	{"a column-major C", sdk.ErrInvalidArgument, func(r *request) { r.C.ColumnMajor, r.C.Stride = 1, r.M }},
	{"one C for the whole batch", sdk.ErrInvalidArgument, func(r *request) { r.C.BatchStride = 0 }},
	{"matrices of C that share an element", sdk.ErrInvalidArgument, func(r *request) { r.C.BatchStride-- }},
	{"matrices of C side by side in short rows", sdk.ErrInvalidArgument, func(r *request) { r.C.BatchStride, r.C.Stride = r.N, 2*r.N-1 }},
}

// otherHalf returns a float of 16 bits that is not the given type.
func otherHalf(dtype dlpack.DType) dlpack.DType {
	return map[bool]dlpack.DType{true: dlpack.Bfloat16, false: dlpack.Float16}[dtype == dlpack.Float16]
}

// operandMistakes returns the mistakes in the operand with that index.
func operandMistakes(i int) []mistake {
	name := []string{"C", "A", "B"}[i]
	matrix := func(r *request) *sdk.Matrix { return []*sdk.Matrix{&r.C, &r.A, &r.B}[i] }
	mistakes := []mistake{
		{"lines of " + name + " that overlap", sdk.ErrInvalidArgument, func(r *request) { matrix(r).Stride-- }},
		{"no stride of " + name, sdk.ErrInvalidArgument, func(r *request) { matrix(r).Stride = 0 }},
		{"two lanes in " + name, 0, func(r *request) { r.Batch, matrix(r).DType.Lanes = 1, 2 }},
		{"a negative stride of " + name, sdk.ErrInvalidArgument, func(r *request) { matrix(r).Stride *= -1 }},
		{"a negative batch stride of " + name, sdk.ErrInvalidArgument, func(r *request) { matrix(r).BatchStride *= -1 }},
		{"an unknown order of " + name, sdk.ErrInvalidArgument, func(r *request) { matrix(r).ColumnMajor += 2 }},
		{"a misaligned " + name, sdk.ErrInvalidArgument, func(r *request) { r.regions[i].Offset += matrix(r).DType.Size() / 2 }},
		{"a region of " + name + " that lacks a byte", sdk.ErrOutOfRange, func(r *request) { r.regions[i].Size-- }},
		{"no region for " + name, sdk.ErrOutOfRange, func(r *request) { r.regions[i] = sdk.Region{} }},
	}
	// Each of these wraps round to the valid stride, in 32 bits or when it is multiplied by a count or an element's size.
	for _, excess := range []int64{1 << 32, 1 << 61, 1 << 62} {
		mistakes = append(mistakes,
			mistake{fmt.Sprintf("%#x more in the stride of %s", excess, name), 0, func(r *request) { matrix(r).Stride += excess }},
			mistake{fmt.Sprintf("%#x more in the batch stride of %s", excess, name), sdk.ErrOutOfRange,
				func(r *request) { matrix(r).BatchStride += excess }})
	}
	mistakes = append(mistakes, mistake{"two strides of " + name + " whose reaches overflow together", 0, func(r *request) {
		matrix(r).Stride += 1 << 59
		matrix(r).BatchStride += 1 << 59
	}})
	if i > 0 {
		mistakes = append(mistakes,
			mistake{"a C that is " + name, sdk.ErrInvalidArgument, func(r *request) { r.regions[0].Offset = r.regions[i].Offset }},
			mistake{"a C that has " + name + " inside", sdk.ErrInvalidArgument,
				func(r *request) { r.regions[0] = r.regions[i].Slice(-4, r.regions[i].Size+r.regions[0].Size) }},
			mistake{"a C that starts in " + name, sdk.ErrInvalidArgument,
				func(r *request) { r.regions[0].Offset = (r.regions[i].Offset + r.regions[i].Size - 1) &^ 3 }},
			mistake{"a C that ends in " + name, sdk.ErrInvalidArgument,
				func(r *request) { r.regions[0].Offset = r.regions[i].Offset - (r.regions[0].Size-1)&^3 }})
	}
	return mistakes
}

// tightLayouts turn a dense batch into one that only just keeps the rules in another way.
var tightLayouts = []func(g *sdk.Gemm){
	func(g *sdk.Gemm) { g.C.DType = dlpack.Float32 },
	func(g *sdk.Gemm) { g.C.Stride, g.C.BatchStride = g.N+3, (g.M-1)*(g.N+3)+g.N },
	func(g *sdk.Gemm) { g.C.BatchStride, g.C.Stride = g.N+1, (g.Batch-1)*(g.N+1)+g.N },
	func(g *sdk.Gemm) { g.A.BatchStride, g.B.BatchStride = 0, 0 },
}

// fitted returns the request for g whose regions, which lie in all, have no byte to spare.
func fitted(g sdk.Gemm, all sdk.Region) request {
	a, b, c := operands(g)
	return request{g, [3]sdk.Region{all.Slice(0, c.size()), all.Slice(sample.Small, a.size()), all.Slice(2*sample.Small, b.size())}}
}

// checkMalformed makes each mistake in products of each type and order.
func checkMalformed(t *harness.Trial, s sdk.Stream) {
	all := t.Arena(s, 4*sample.Small, 1)
	for i := range t.Rounds(2, 6) {
		// The sides differ, so a check that takes one for another shows. Four steps of 2^62 are no step at all.
		valid := request{Gemm: dense(inputTypes[i%3], 5, 9, 13)}
		if i%2 == 1 {
			valid.A.ColumnMajor, valid.A.Stride, valid.B.ColumnMajor, valid.B.Stride = 1, valid.M, 1, valid.K
		}
		valid.Batch, valid.A.BatchStride, valid.B.BatchStride, valid.C.BatchStride = 5, 5*13, 13*9, 5*9
		valid = fitted(valid.Gemm, all.Region)
		// A backend may take a shortcut for one of these before it has checked the product.
		special := []func(*sdk.Gemm){
			func(g *sdk.Gemm) { g.Batch = 1 }, func(g *sdk.Gemm) { g.M = 1 }, func(g *sdk.Gemm) { g.N = 1 }, func(g *sdk.Gemm) { g.K = 0 },
			func(g *sdk.Gemm) { g.Alpha, g.Beta = 0, 1 }, func(g *sdk.Gemm) { g.Alpha = 0 },
		}[i]
		for n, m := range slices.Concat(wholeMistakes, operandMistakes(0), operandMistakes(1), operandMistakes(2)) {
			r, op := valid, []sdk.QueuedOp[sdk.Gemm]{sdk.OpGemm, sdk.OpGemmInto}[i/2%2]
			// The valid product comes first, since a backend may skip its checks for a product like the last.
			check.OK(harness.Enqueue(t, s, op, r.Gemm, 0, r.regions[:]...))
			t.Store(s, r.regions[0], all.Mirror[:r.regions[0].Size])
			m.make(&r)
			what := fmt.Sprintf("%v of %v with %s", op.Operation, valid.A.DType, m.name)
			t.ExpectRefused(s, what, harness.Enqueue(t, s, op, r.Gemm, 0, r.regions[:]...), m.code)
			if (n+i)%12 == 0 {
				t.ExpectHarmless(s, what, func() error { return harness.Enqueue(t, s, op, r.Gemm, 0, r.regions[:]...) })
			}
			others := []request{valid}
			special(&others[0].Gemm)
			for _, tighten := range tightLayouts {
				g := valid.Gemm
				tighten(&g)
				others = append(others, fitted(g, all.Region))
			}
			for _, r := range others {
				m.make(&r)
				if r.Check(r.regions[0], r.regions[1], r.regions[2]) != nil {
					t.ExpectMalformed(s, fmt.Sprintf("%s, as %+v,", what, r.Gemm), harness.Enqueue(t, s, sdk.OpGemm, r.Gemm, 0, r.regions[:]...))
				}
			}
			t.Expect(s, "the memory after "+what, all.Region, all.Mirror)
		}
	}
	checkProduct(t, s, dense(dlpack.Float32, 5, 5, 5), constant(1), constant(2), constant(0))
}
