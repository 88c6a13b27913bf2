package collectives

import (
	"bytes"
	"encoding/binary"
	"math"
	"math/big"
	"slices"

	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/conformance/internal/harness"
	"github.com/backplane/backplane/conformance/internal/sample"
	"github.com/backplane/backplane/dlpack"
	"github.com/backplane/backplane/sdk"
)

// reductions has every reduction.
var reductions = []sdk.Reduction{sdk.ReduceSum, sdk.ReduceProduct, sdk.ReduceMax, sdk.ReduceMin, sdk.ReduceAverage}

// typesOf returns the types that the device's library can reduce, and that the suite can compute with.
func typesOf(t *harness.Trial) []dlpack.DType {
	library := check.Get(harness.Ask(t, sdk.OpPrepareCollectives, struct{}{}, 0))
	check.That(library.Name[0] != 0, "the library has no name")
	types := slices.DeleteFunc(library.Types[:], func(d dlpack.DType) bool { return !isInteger(d) && !isFloat(d) })
	check.That(len(types) > 0, "the library can reduce no integer and no float")
	return types
}

func isInteger(d dlpack.DType) bool {
	return (d.Code == dlpack.CodeInt || d.Code == dlpack.CodeUint) && d.Bits >= 8 && d.Lanes == 1
}

// mantissas has the significant bits of each float that the suite can compute with.
var mantissas = map[dlpack.DType]int{dlpack.Float16: 11, dlpack.Bfloat16: 8, dlpack.Float32: 24, dlpack.Float64: 53}

func isFloat(d dlpack.DType) bool { return mantissas[d] > 0 }

// number is an element of a reduction. A float is a whole number too, times a power of two, so that every result is exact.
type number = *big.Int

// exponentAt returns the power of two by which the floats at that index are multiplied. Some become fractions, and some leave
// the range of the next narrower type.
func exponentAt(d dlpack.DType, index int64) int {
	return [...]int{0, -4, farExponents[d], -farExponents[d]}[index%period%4]
}

// farExponents has for each float an exponent at which a product of three inputs is still finite.
var farExponents = map[dlpack.DType]int{dlpack.Float16: 1, dlpack.Bfloat16: 30, dlpack.Float32: 30, dlpack.Float64: 200}

// randomNumber returns an input of the reduction that cannot make it overflow. An integer uses its highest bits where
// the reduction allows, so that a narrower type or another sign shows. If leads is set, the input takes the room that the
// other ranks' inputs leave, so only one rank may lead.
func randomNumber(t *harness.Trial, d dlpack.DType, how sdk.Reduction, leads bool) number {
	n, bits := big.NewInt(1+t.Rand.Int64N(5)), int(d.Bits)
	if isFloat(d) {
		bits = mantissas[d]
	} else if d.Code == dlpack.CodeInt {
		bits--
	}
	random := func(bits int) uint64 { return t.Rand.Uint64() >> (64 - bits) }
	switch {
	case t.Rand.IntN(32) == 0:
		return big.NewInt(0)
	case isFloat(d) && how == sdk.ReduceAverage:
		if bits > 16 { // The bits that are left over absorb the error of a rounded reciprocal.
			n.SetUint64(random(bits - 7))
		}
		n.Mul(n, big.NewInt(6)) // Any number of ranks divides it.
	case how == sdk.ReduceProduct:
		if leads { // The other two factors are at most five.
			n.SetUint64(random(bits) / 25)
		}
	case isFloat(d): // The sum of three such numbers still fits in the mantissa.
		n.SetUint64(1 + random(bits-2))
	case how == sdk.ReduceMax || how == sdk.ReduceMin:
		n.SetUint64(random(bits))
	default:
		n.SetUint64(random(int(d.Bits) - 3))
		if leads && d.Code == dlpack.CodeUint { // The sum then has its top bit set, which a signed division gets wrong.
			n.SetBit(n, bits-1, 1)
		}
	}
	if d.Code != dlpack.CodeUint && t.Rand.IntN(2) == 0 {
		n.Neg(n)
	}
	return n
}

// reduce returns the result of a reduction of one element of each rank.
func reduce(how sdk.Reduction, inputs []number) number {
	result := new(big.Int).Set(inputs[0])
	for _, n := range inputs[1:] {
		switch {
		case how == sdk.ReduceSum || how == sdk.ReduceAverage:
			result.Add(result, n)
		case how == sdk.ReduceProduct:
			result.Mul(result, n)
		case (how == sdk.ReduceMax) == (n.Cmp(result) > 0):
			result.Set(n)
		}
	}
	if how == sdk.ReduceAverage {
		result.Quo(result, big.NewInt(int64(len(inputs)))) // It rounds toward zero.
	}
	return result
}

// encode returns n as an element of the type d. A float is multiplied by two to the power of exponent.
func encode(d dlpack.DType, n number, exponent int) []byte {
	element := make([]byte, 8)
	switch {
	case d == dlpack.Float64:
		binary.LittleEndian.PutUint64(element, math.Float64bits(math.Ldexp(float64(n.Int64()), exponent)))
	case isFloat(d):
		sample.PutFloat(element, d, float32(math.Ldexp(float64(n.Int64()), exponent)))
	case n.Sign() < 0:
		binary.LittleEndian.PutUint64(element, uint64(n.Int64()))
	default:
		binary.LittleEndian.PutUint64(element, n.Uint64())
	}
	return element[:d.Size()]
}

// period is after how many elements the data of a reduction repeat. No size of a library's chunks is a multiple of it.
const period = 251

// reductionData returns count elements for each of so many ranks, and their reduction.
func reductionData(t *harness.Trial, c sdk.Collective, ranks int, count int64) (inputs [][]byte, result []byte) {
	inputs = make([][]byte, ranks)
	for index := range min(count, period) {
		leader, exponent := t.Rand.IntN(2*ranks), exponentAt(c.DType, index)
		numbers := sample.List(ranks, func(i int) number { return randomNumber(t, c.DType, c.Reduction, i == leader) })
		for i, n := range numbers {
			inputs[i] = append(inputs[i], encode(c.DType, n, exponent)...)
		}
		if c.Reduction == sdk.ReduceProduct {
			exponent *= ranks
		}
		result = append(result, encode(c.DType, reduce(c.Reduction, numbers), exponent)...)
	}
	stretch := func(b []byte) []byte { return bytes.Repeat(b, int(count/period+1))[:count*c.DType.Size()] }
	return sample.List(ranks, func(i int) []byte { return stretch(inputs[i]) }), stretch(result)
}

// floatAt returns the float of the type d at the start of b, with all its bits.
func floatAt(b []byte, d dlpack.DType) float64 {
	if d == dlpack.Float64 {
		return math.Float64frombits(binary.LittleEndian.Uint64(b))
	}
	return float64(sample.FloatAt(b, d))
}

// expectReduced checks that whole holds its mirror, in which c's result lies at out, from its element with the index first. A
// library may average floats by multiplying each with a rounded reciprocal, so such a result only has to be near.
func (r *rank) expectReduced(c sdk.Collective, whole harness.Arena, out sdk.Region, first int64) {
	got := r.Contents(r.stream, whole.Region)
	if width, start := c.DType.Size(), out.Offset-whole.Offset; isFloat(c.DType) {
		for at := start; at < start+out.Size; at += width {
			has, want, index := floatAt(got[at:], c.DType), floatAt(whole.Mirror[at:], c.DType), (at-start)/width
			if has != want && (c.Reduction != sdk.ReduceAverage || !(math.Abs(has-want) < math.Ldexp(0.3, exponentAt(c.DType, first+index)))) {
				check.Failf("the output has %v at element %d, not %v", has, index, want)
			}
			if want == 0 || c.Reduction == sdk.ReduceAverage {
				copy(got[at:at+width], whole.Mirror[at:])
			}
		}
	}
	check.Same("the output", got, whole.Mirror)
}
