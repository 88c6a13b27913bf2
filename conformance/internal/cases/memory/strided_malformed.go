package memory

import (
	"fmt"
	"math"

	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/conformance/internal/harness"
	"github.com/backplane/backplane/sdk"
)

// stridedRequest is a strided copy with its regions, which are the destination and the source.
type stridedRequest struct {
	sdk.StridedCopy
	regions [2]sdk.Region
}

// side returns the strides of the region with that index.
func (r *stridedRequest) side(i int) *sdk.Strides { return []*sdk.Strides{&r.Dst, &r.Src}[i] }

// stridedMistake is one way to spoil a valid copy. Its code is zero if it breaks two rules, so that either error will do.
type stridedMistake struct {
	name string
	code sdk.Code
	make func(r *stridedRequest)
}

// stridedMistakes returns the mistakes that can be made in a copy which fits its regions exactly. Those that concern one
// dimension are made in the given one, which has five elements.
func stridedMistakes(dim int64) []stridedMistake {
	const invalid, outside = sdk.ErrInvalidArgument, sdk.ErrOutOfRange
	type request = stridedRequest
	still := func(r *request) { r.Dst.Step, r.Src.Step = [sdk.MaxCopyDims]int64{}, [sdk.MaxCopyDims]int64{} }
	mistakes := []stridedMistake{
		{"no dimensions", invalid, func(r *request) { r.Dims = 0 }},
		{"a negative count of dimensions", invalid, func(r *request) { r.Dims = -1 }},
		{"nine dimensions", invalid, func(r *request) { r.Dims = 9 }},
		{"a count of dimensions past 32 bits", invalid, func(r *request) { r.Dims += 1 << 32 }},
		{"a length of zero", invalid, func(r *request) { r.Shape[dim] = 0 }},
		{"a negative length", invalid, func(r *request) { r.Shape[dim] = -1 }},
		{"an element too many", outside, func(r *request) { r.Shape[dim]++ }},
		{"a length past 32 bits", outside, func(r *request) { r.Shape[dim] += 1 << 32 }},
		{"more than 2^62 bytes", invalid, func(r *request) { still(r); r.Shape[dim] = 1<<62/r.Width + 1 }},
		{"a count of elements that overflows", invalid, func(r *request) { still(r); r.Dims, r.Shape[0], r.Shape[1] = 2, 1<<32, 1<<32 }},
	}
	for _, width := range []int64{0, -4, 3, 12, 32, 1<<32 + 4} { // One element at the start of its regions breaks no other rule.
		mistakes = append(mistakes, stridedMistake{fmt.Sprint("elements of ", width, " bytes"), map[bool]sdk.Code{true: invalid}[width <= 32],
			func(r *request) {
				r.StridedCopy = sdk.StridedCopy{Width: width, Dims: 1, Shape: [sdk.MaxCopyDims]int64{1}}
				r.regions[0].Size, r.regions[1].Size = 32, 32
			}})
	}
	for i, name := range []string{"destination", "source"} {
		add := func(what string, code sdk.Code, change func(r *request, side *sdk.Strides)) {
			mistakes = append(mistakes, stridedMistake{"a " + name + " " + what, code, func(r *request) { change(r, r.side(i)) }})
		}
		add("that starts an element late", outside, func(r *request, side *sdk.Strides) { side.First += r.Width })
		add("that starts an element early", outside, func(r *request, side *sdk.Strides) { side.First -= r.Width })
		add("that starts far away", outside, func(_ *request, side *sdk.Strides) { side.First += math.MaxInt64 &^ (1<<20 - 1) })
		add("that runs the other way", outside, func(_ *request, side *sdk.Strides) { side.Step[dim] *= -1 })
		add("whose region lacks a byte", outside, func(r *request, _ *sdk.Strides) { r.regions[i].Size-- })
		add("with no region", outside, func(r *request, _ *sdk.Strides) { r.regions[i] = sdk.Region{} })
		for _, excess := range []int64{1 << 32, 1 << 62, -1 << 62} { // Four such steps wrap round to the valid reach.
			add(fmt.Sprintf("with %#x more in a step", excess), outside, func(_ *request, side *sdk.Strides) { side.Step[dim] += excess })
		}
		add("whose reaches together overflow", outside, func(r *request, side *sdk.Strides) {
			r.StridedCopy = sdk.StridedCopy{Width: r.Width, Dims: 4, Shape: [sdk.MaxCopyDims]int64{2, 2, 2, 2}}
			side.Step = [sdk.MaxCopyDims]int64{1 << 62, 1 << 62, 1 << 62, 1 << 62}
		})
		add("with a misaligned step for a single element", invalid, func(r *request, side *sdk.Strides) {
			r.Shape[dim] = 1
			side.Step[dim] += r.Width / 2
		})
		add("with the lowest step", outside, func(_ *request, side *sdk.Strides) { side.Step[dim] = math.MinInt64 })
		add("whose start is misaligned", invalid, func(r *request, side *sdk.Strides) { side.First += r.Width / 2; r.regions[i].Size += 16 })
		add("whose region is misaligned", invalid, func(r *request, _ *sdk.Strides) { r.regions[i].Offset += r.Width / 2 })
		add("whose region and start are misaligned, and add up to an aligned address", invalid, func(r *request, side *sdk.Strides) {
			r.regions[i].Offset -= r.Width / 2
			r.regions[i].Size += 16
			side.First += r.Width / 2
		})
		add("whose step is misaligned", invalid, func(r *request, side *sdk.Strides) {
			side.Step[dim] -= side.Step[dim] / max(side.Step[dim], -side.Step[dim]) * r.Width / 2
		})
	}
	return mistakes
}

// checkMalformedStrided makes each mistake in copies of one, two, three and eight dimensions, some of which run backward.
func checkMalformedStrided(t *harness.Trial) {
	s := t.Stream()
	t.PrepareStrided()
	const start = 96 << 6 // It is a multiple of every width that is tried.
	dst, src := t.Arena(s, 4*start, 1), t.Arena(s, 4*start, 2)
	for round := range t.Rounds(3, 12) {
		valid := stridedRequest{StridedCopy: sdk.StridedCopy{Width: 2 << (round / 3), Dims: []int64{1, 2, 3, sdk.MaxCopyDims}[round%4]}}
		dim := []int64{valid.Dims - 1, 0, valid.Dims / 2}[round/4]
		for i := range valid.Dims {
			valid.Shape[i] = 1 + i%2
		}
		valid.Shape[dim] = 5
		for i, whole := range []harness.Arena{dst, src} {
			side, size := valid.side(i), valid.Width
			for j := valid.Dims - 1; j >= 0; j-- {
				side.Step[j] = size * harness.Pick[int64](t, 1, -1)
				side.First += max(-side.Step[j], 0) * (valid.Shape[j] - 1)
				size *= valid.Shape[j]
			}
			valid.regions[i] = whole.Slice(start, size)
		}
		for i, m := range stridedMistakes(dim) {
			// The valid copy comes first, since a backend may skip its checks for a copy like the last.
			check.OK(t.CopyStrided(s, valid.regions[0], valid.regions[1], valid.StridedCopy))
			t.Store(s, valid.regions[0], dst.Mirror[start:][:valid.regions[0].Size])
			r := valid
			m.make(&r)
			what := fmt.Sprintf("a copy with %s, made from %s,", m.name, describe(valid.StridedCopy))
			t.ExpectRefused(s, what, t.CopyStrided(s, r.regions[0], r.regions[1], r.StridedCopy), m.code)
			if (i+round)%12 == 0 {
				t.ExpectHarmless(s, what, func() error { return t.CopyStrided(s, r.regions[0], r.regions[1], r.StridedCopy) })
			}
			// A backend may take a shortcut for a repeated or a transposed source before it has checked the copy.
			r = valid
			if other := (dim + 1) % valid.Dims; round%2 == 0 {
				r.Src.Step[other] = 0
			} else {
				r.Src.Step[other], r.Src.Step[dim] = r.Src.Step[dim], r.Src.Step[other]
			}
			if r.Src.Step[dim] != 0 {
				m.make(&r)
			}
			if r.Check(r.regions[0], r.regions[1]) != nil {
				t.ExpectMalformed(s, what+" with other steps of the source,", t.CopyStrided(s, r.regions[0], r.regions[1], r.StridedCopy))
			}
			t.Expect(s, "the destination of "+what, dst.Region, dst.Mirror)
		}
		check.OK(t.CopyStrided(s, valid.regions[0], valid.regions[1], valid.StridedCopy))
		applyStrided(&valid.StridedCopy, dst.Mirror[start:], src.Mirror[start:])
		t.Expect(s, "the destination of "+describe(valid.StridedCopy), dst.Region, dst.Mirror)
	}
}
