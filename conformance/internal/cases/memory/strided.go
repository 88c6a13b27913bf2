package memory

import (
	"fmt"
	"slices"

	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/conformance/internal/feature"
	"github.com/backplane/backplane/conformance/internal/harness"
	"github.com/backplane/backplane/sdk"
)

// randomStrides lays out c's shape with its dimensions permuted, spread and reversed at random, and returns the layout
// and the bytes that it takes. A source may also repeat its elements.
func randomStrides(t *harness.Trial, c *sdk.StridedCopy, source bool) (side sdk.Strides, size int64) {
	order := t.Rand.Perm(int(c.Dims))
	plain := t.Rand.IntN(3) == 0 // A backend is likely to have a path for rows that are contiguous.
	if plain {
		slices.SortFunc(order, func(a, b int) int { return b - a })
	}
	size = c.Width
	for _, i := range order {
		side.Step[i] = size * harness.Pick[int64](t, 1, 1, 1, 1, -1, map[bool]int64{true: 0, false: 1}[source])
		if plain && t.Rand.IntN(4) > 0 {
			side.Step[i] = size
		}
		side.First += max(-side.Step[i], 0) * (c.Shape[i] - 1)
		size *= c.Shape[i] + harness.Pick[int64](t, 0, 0, 1)
	}
	gap := c.Width * harness.Pick[int64](t, 0, 0, 1, 3)
	side.First += gap
	return side, size + gap
}

// randomStridedCopy returns a valid copy, and the sizes of the regions that it needs.
func randomStridedCopy(t *harness.Trial) (c sdk.StridedCopy, dstSize, srcSize int64) {
	c.Width, c.Dims = harness.Pick[int64](t, 1, 2, 4, 8, 16), harness.Pick[int64](t, 1, 2, 2, 3, 3, 4, 5, 6, 7, sdk.MaxCopyDims)
	lengths := map[int64][]int64{1: {1, 5, 300, 70_001}, 2: {1, 3, 32, 33, 260}, 3: {1, 2, 7, 17}, 4: {1, 2, 3, 5}}[c.Dims]
	if lengths == nil {
		lengths = []int64{1, 2, 2}
	}
	for i := range c.Dims {
		c.Shape[i] = harness.Pick(t, lengths...)
	}
	if c.Dims <= 3 && t.Rand.IntN(20) == 0 { // A GPU's grid has less room in its outer dimensions.
		c.Width, c.Shape = 2, [sdk.MaxCopyDims]int64{2, 2, 2}
		c.Shape[t.Rand.Int64N(c.Dims)] = 66_000
	}
	c.Dst, dstSize = randomStrides(t, &c, false)
	c.Src, srcSize = randomStrides(t, &c, true)
	return c, dstSize, srcSize
}

// applyStrided does on the host what c does on the device.
func applyStrided(c *sdk.StridedCopy, dst, src []byte) {
	for n := range c.Count() {
		to, from := c.Dst.First, c.Src.First
		for i := range c.Dims {
			to, from, n = to+n%c.Shape[i]*c.Dst.Step[i], from+n%c.Shape[i]*c.Src.Step[i], n/c.Shape[i]
		}
		copy(dst[to:to+c.Width], src[from:])
	}
}

// Strided checks the extension for strided copies.
var Strided = []harness.Case{
	// Each round queues two copies that differ in one thing at most, and neither can start before both are queued. A
	// backend that caches a copy's plan under too short a key, or shares it between calls, gets one of them wrong.
	harness.Rule("backend.strided.layouts", harness.Core,
		"A strided copy of any width, shape and steps moves its elements, and leaves the bytes between them alone.", func(t *harness.Trial) {
			t.OpenWindow(4 << 20)
			s := t.Stream()
			t.PrepareStrided()
			const half = 4 << 20
			dst, other := t.Arena(s, 2*half, 1), t.Arena(s, 2*half, 2)
			for range t.Rounds(8, 200) {
				c, dstSize, srcSize := randomStridedCopy(t)
				src := harness.Pick(t, other, other, other, dst)
				// The regions have extra room, so that a second copy can differ in one thing alone.
				to, from, extra := c.Width*t.Rand.Int64N(1<<14), half+c.Width*t.Rand.Int64N(1<<14), 2*c.Width
				variations := []func(){
					func() {}, func() { c.Src.First += c.Width }, func() { c.Dst.First += c.Width }, func() { c.Src.Step[t.Rand.Int64N(c.Dims)] = 0 },
					func() { i := t.Rand.Int64N(c.Dims); c.Shape[i] = (c.Shape[i] + 1) / 2 }, func() { from += c.Width }, func() { to += c.Width },
				}
				t.Apart("after a copy that is nearly the same", func(t *harness.Trial) {
					queue := func() {
						for _, vary := range []func(){variations[0], harness.Pick(t, variations...)} {
							vary()
							check.OK(t.CopyStrided(s, dst.Slice(to, dstSize+extra), src.Slice(from, srcSize+extra), c))
							applyStrided(&c, dst.Mirror[to:], src.Mirror[from:])
						}
					}
					t.HeldOrCaptured(s, queue)
					check.During(fmt.Sprintf("%+v", c), func() { t.ExpectAround(s, dst, to, dstSize+extra) })
				})
			}
		}).With(feature.StridedCopies),
	harness.Rule("backend.strided.malformed", harness.Core,
		"A strided copy that is malformed or leaves its regions is refused, and writes nothing.", func(t *harness.Trial) {
			s := t.Stream()
			t.PrepareStrided()
			dst, src := t.Arena(s, small, 1), t.Arena(s, small, 2)
			for name, edit := range map[string]func(*sdk.StridedCopy){
				"no dimensions":               func(c *sdk.StridedCopy) { c.Dims = 0 },
				"nine dimensions":             func(c *sdk.StridedCopy) { c.Dims = 9 },
				"elements of three bytes":     func(c *sdk.StridedCopy) { c.Width = 3 },
				"a negative length":           func(c *sdk.StridedCopy) { c.Shape[0] = -1 },
				"an element too many":         func(c *sdk.StridedCopy) { c.Shape[0]++ },
				"a destination that is late":  func(c *sdk.StridedCopy) { c.Dst.First = 4 },
				"a source that runs backward": func(c *sdk.StridedCopy) { c.Src.Step[0] = -4 },
				"a step that overflows":       func(c *sdk.StridedCopy) { c.Shape[0], c.Dst.Step[0] = 5, 1<<62 },
			} {
				c := sdk.StridedCopy{Width: 4, Dims: 1}
				c.Shape[0], c.Dst.Step[0], c.Src.Step[0] = 16, 4, 4
				edit(&c)
				t.ExpectMalformed(s, "a copy with "+name, t.CopyStrided(s, dst.Slice(1024, 64), src.Slice(1024, 64), c))
				t.Expect(s, "the destination of a copy with "+name, dst.Region, dst.Mirror)
			}
		}).With(feature.StridedCopies),
}
