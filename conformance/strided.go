package conformance

import (
	"fmt"
	"slices"

	"github.com/backplane/backplane/sdk"
)

// randomStrides lays c's shape out with its dimensions permuted, spread and reversed, and
// returns the bytes that this takes. A source may also repeat its elements.
func (t *trial) randomStrides(c *sdk.StridedCopy, source bool) (side sdk.Strides, size int64) {
	order := t.rng.Perm(int(c.Dims))
	plain := t.rng.IntN(3) == 0 // A backend is likely to have a path for rows that are contiguous.
	if plain {
		slices.SortFunc(order, func(a, b int) int { return b - a })
	}
	size = c.Width
	for _, i := range order {
		side.Step[i] = size * pick[int64](t, 1, 1, 1, 1, -1, map[bool]int64{true: 0, false: 1}[source])
		if plain && t.rng.IntN(4) > 0 {
			side.Step[i] = size
		}
		side.First += max(-side.Step[i], 0) * (c.Shape[i] - 1)
		size *= c.Shape[i] + pick[int64](t, 0, 0, 1)
	}
	gap := c.Width * pick[int64](t, 0, 0, 1, 3)
	side.First += gap
	return side, size + gap
}

func (t *trial) randomStridedCopy() (c sdk.StridedCopy, dstSize, srcSize int64) {
	c.Width, c.Dims = pick[int64](t, 1, 2, 4, 8, 16), pick[int64](t, 1, 2, 2, 3, 3, 4, 5, 6, 7, sdk.MaxCopyDims)
	lengths := map[int64][]int64{1: {1, 5, 300, 70_001}, 2: {1, 3, 32, 33, 260}, 3: {1, 2, 7, 17}, 4: {1, 2, 3, 5}}[c.Dims]
	if lengths == nil {
		lengths = []int64{1, 2, 2}
	}
	for i := range c.Dims {
		c.Shape[i] = pick(t, lengths...)
	}
	if c.Dims <= 3 && t.rng.IntN(20) == 0 { // A GPU's grid has less room in its outer dimensions.
		c.Width, c.Shape = 2, [sdk.MaxCopyDims]int64{2, 2, 2}
		c.Shape[t.rng.Int64N(c.Dims)] = 66_000
	}
	c.Dst, dstSize = t.randomStrides(&c, false)
	c.Src, srcSize = t.randomStrides(&c, true)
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

var stridedCases = []Case{
	rule("backend.strided.layouts", core, "A strided copy of any width, shape and steps moves its elements, and leaves the bytes between them alone.", func(t *trial) {
		t.openWindow(4 << 20)
		s := t.stream()
		t.prepareStrided()
		const half = 4 << 20
		dst, other := t.arena(s, 2*half, 1), t.arena(s, 2*half, 2)
		for range t.rounds(8, 200) {
			c, dstSize, srcSize := t.randomStridedCopy()
			src := pick(t, other, other, other, dst)
			// The regions have room to spare, so that a second copy can differ in one thing alone.
			to, from, spare := c.Width*t.rng.Int64N(1<<14), half+c.Width*t.rng.Int64N(1<<14), 2*c.Width
			variations := []func(){
				func() {}, func() { c.Src.First += c.Width }, func() { c.Dst.First += c.Width }, func() { c.Src.Step[t.rng.Int64N(c.Dims)] = 0 },
				func() { i := t.rng.Int64N(c.Dims); c.Shape[i] = (c.Shape[i] + 1) / 2 }, func() { from += c.Width }, func() { to += c.Width },
			}
			t.apart("after a copy that is nearly the same", func(t *trial) {
				queue := func() {
					for _, vary := range []func(){variations[0], pick(t, variations...)} {
						vary()
						ok(t.copyStrided(s, dst.Slice(to, dstSize+spare), src.Slice(from, srcSize+spare), c))
						applyStrided(&c, dst.mirror[to:], src.mirror[from:])
					}
				}
				t.heldOrCaptured(s, queue)
				during(fmt.Sprintf("%+v", c), func() { t.check(s, dst, to, dstSize+spare) })
			})
		}
	}).with(stridedCopies),
	rule("backend.strided.malformed", core, "A strided copy that is malformed or leaves its regions is refused, and writes nothing.", func(t *trial) {
		s := t.stream()
		t.prepareStrided()
		dst, src := t.arena(s, small, 1), t.arena(s, small, 2)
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
			t.malformed(s, "a copy with "+name, t.copyStrided(s, dst.Slice(1024, 64), src.Slice(1024, 64), c))
			t.holds(s, "the destination of a copy with "+name, dst.Region, dst.mirror)
		}
	}).with(stridedCopies),
}
