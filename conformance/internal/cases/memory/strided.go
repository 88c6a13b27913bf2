package memory

import (
	"fmt"
	"math/bits"
	"slices"

	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/conformance/internal/feature"
	"github.com/backplane/backplane/conformance/internal/harness"
	"github.com/backplane/backplane/conformance/internal/sample"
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

// checkLongDimensions makes each dimension in turn the long one. A GPU's grid has less room in its outer dimensions. One side is
// a transpose of the other, so that no two dimensions can be merged.
func checkLongDimensions(t *harness.Trial) {
	s := t.Stream()
	t.PrepareStrided()
	var places [][2]int64
	for _, dims := range []int64{3, 2, 4, sdk.MaxCopyDims} {
		for long := range dims {
			places = append(places, [2]int64{dims, long})
		}
	}
	for round := range t.Rounds(1, len(places)) {
		c, long := sdk.StridedCopy{Width: 1 << (round % 3), Dims: places[round][0]}, places[round][1]
		for i := range c.Dims {
			c.Shape[i] = 1
		}
		c.Shape[(long+1)%c.Dims], c.Shape[(long+c.Dims-1)%c.Dims], c.Shape[long] = 2, 2, 1<<16+3
		dstSize, srcSize := c.Width, c.Width
		for i := range c.Dims {
			c.Src.Step[i], srcSize = srcSize, srcSize*c.Shape[i]
			c.Dst.Step[c.Dims-1-i], dstSize = dstSize, dstSize*c.Shape[c.Dims-1-i]
		}
		if round%2 == 1 {
			c.Dst, c.Src = c.Src, c.Dst
		}
		checkStrided(t, s, c, dstSize, srcSize)
	}
}

// applyStrided does on the host what c does on the device.
func applyStrided(c *sdk.StridedCopy, dst, src []byte) {
	var walk func(dim, to, from int64)
	walk = func(dim, to, from int64) {
		for i := range c.Shape[dim] {
			to, from := to+i*c.Dst.Step[dim], from+i*c.Src.Step[dim]
			if dim == c.Dims-1 {
				copy(dst[to:to+c.Width], src[from:])
			} else {
				walk(dim+1, to, from)
			}
		}
	}
	walk(0, c.Dst.First, c.Src.First)
}

// describe returns a valid copy as a phrase for a message.
func describe(c sdk.StridedCopy) string {
	return fmt.Sprintf("%v elements of %d bytes, with steps %v from %d to steps %v from %d",
		c.Shape[:c.Dims], c.Width, c.Src.Step[:c.Dims], c.Src.First, c.Dst.Step[:c.Dims], c.Dst.First)
}

// checkStrided runs c between new memories of those sizes, and checks the destination, what lies around it, and the source.
func checkStrided(t *harness.Trial, s sdk.Stream, c sdk.StridedCopy, dstSize, srcSize int64) {
	t.Apart("a copy of "+describe(c), func(t *harness.Trial) {
		to, from := c.Width*harness.Pick[int64](t, 0, 0, 1, 16), c.Width*harness.Pick[int64](t, 0, 0, 1, 16)
		dst, src := t.Arena(s, to+dstSize+harness.Margin, 1), t.Arena(s, from+srcSize, 2)
		run := func() {
			check.OK(t.CopyStrided(s, dst.Slice(to, dstSize), src.Slice(from, srcSize), c))
			applyStrided(&c, dst.Mirror[to:], src.Mirror[from:])
			t.Expect(s, "the destination", dst.Region, dst.Mirror)
			t.Expect(s, "the source", src.Region, src.Mirror)
		}
		run()
		if srcSize <= small && t.Rand.IntN(2) == 0 {
			t.Store(s, src.Region, thinOut(t, src.Mirror, c.Width))
			check.During("with elements that are nearly zero", run)
		}
	})
}

// thinOut changes each element of data to one that a shortcut could take for zero or for a narrower pattern, and returns data.
// Noise has no such elements.
func thinOut(t *harness.Trial, data []byte, width int64) []byte {
	for element := range slices.Chunk(data, int(width)) {
		half := len(element) / 2
		harness.Pick(t,
			func() { clear(element) },
			func() { clear(element[:half]) },
			func() { clear(element[half:]) },
			func() { clear(element[:len(element)-1]) },
			func() { copy(element[half:], element[:half]) },
			func() { copy(element, sample.Repeat(int64(half), element[0])) },
		)()
	}
	return data
}

// checkWindows copies dense rows that overlap in the source, as a sliding window does. A driver's copy of rows may refuse those.
func checkWindows(t *harness.Trial, s sdk.Stream) {
	for round := range t.Rounds(2, 20) {
		c, length := sdk.StridedCopy{Width: 1 << (round % 5), Dims: 2 + int64(round/10)}, []int64{4, 64}[round/5%2]
		last := c.Dims - 1
		c.Shape[0], c.Shape[1], c.Shape[last] = 5, 3, length
		dstSize, srcSize := c.Width, c.Width
		for i := last; i >= 0; i-- {
			c.Dst.Step[i], dstSize = dstSize, dstSize*c.Shape[i]
			c.Src.Step[i] = c.Width
			if i < last {
				c.Src.Step[i] *= harness.Pick(t, 1, length/2, length-1)
			}
			srcSize += c.Src.Step[i] * (c.Shape[i] - 1)
		}
		checkStrided(t, s, c, dstSize, srcSize)
	}
}

// nearlyRegular returns a layout of c's shape in which most dimensions follow on from the next. A backend merges such
// dimensions, and must notice the one that does not: its step is reversed, doubled, larger by an element, or that of
// its neighbour.
func nearlyRegular(t *harness.Trial, c *sdk.StridedCopy, source bool) (side sdk.Strides, size int64) {
	step, sign := c.Width, int64(1)
	size = c.Width
	for i := c.Dims - 1; i >= 0; i-- {
		switch t.Rand.IntN(12) {
		case 0:
			sign = -sign
		case 1:
			step *= 2
		case 2:
			step += c.Width
		case 3:
			if source { // Elements may overlap or repeat, as in a sliding window.
				step = harness.Pick(t, 0, c.Width, step/c.Width/2*c.Width)
			}
		}
		side.Step[i] = sign * step
		side.First += max(-side.Step[i], 0) * (c.Shape[i] - 1)
		size += step * (c.Shape[i] - 1)
		step *= c.Shape[i]
		if c.Shape[i] == 1 { // The step of a single element counts for nothing.
			side.Step[i] = harness.Pick(t, side.Step[i], 0, c.Width, 1<<40, -1<<40)
		}
	}
	return side, size
}

// padded returns a layout of c's shape whose dimensions run in that order, the fastest first, and the bytes that it takes.
// Some dimensions have a gap after them.
func padded(t *harness.Trial, c *sdk.StridedCopy, order []int) (side sdk.Strides, size int64) {
	size = c.Width
	for _, i := range order {
		side.Step[i] = size
		size = size*c.Shape[i] + c.Width*harness.Pick[int64](t, 0, 0, 0, 1, 4, 16)
	}
	return side, size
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
					func() { c.Width = max(c.Width/2, 1) }, func() { c.Dims = max(c.Dims-1, 1) },
				}
				var pair []func()
				for _, vary := range []func(){variations[0], harness.Pick(t, variations...)} {
					vary()
					c, to, from := c, to, from
					pair = slices.Insert(pair, t.Rand.IntN(len(pair)+1), func() {
						check.OK(t.CopyStrided(s, dst.Slice(to, dstSize+extra), src.Slice(from, srcSize+extra), c))
						applyStrided(&c, dst.Mirror[to:], src.Mirror[from:])
					})
				}
				t.Apart("after a copy that is nearly the same", func(t *harness.Trial) {
					t.HeldOrCaptured(s, func() { pair[0](); pair[1]() })
					check.During(describe(c), func() { t.ExpectAround(s, dst, to, dstSize+extra) })
				})
			}
		}).With(feature.StridedCopies),
	harness.Rule("backend.strided.interleaved", harness.Core,
		"A strided copy does not write the bytes between its elements, which another stream may be writing.", checkInterleaved,
	).With(feature.StridedCopies),
	harness.Rule("backend.strided.regular", harness.Core,
		"A strided copy is right where its sides are contiguous, or nearly so, and ignores the entries past its dimensions.",
		func(t *harness.Trial) {
			s := t.Stream()
			t.PrepareStrided()
			for range t.Rounds(10, 600) {
				c := sdk.StridedCopy{Width: 1 << t.Rand.IntN(5), Dims: harness.Pick[int64](t, 1, 2, 2, 2, 3, 3, 4, sdk.MaxCopyDims)}
				for i := range c.Dims {
					c.Shape[i] = harness.Pick(t, []int64{2, 1, 3, 4, 8, 16}[:min(6, 24/c.Dims)]...)
				}
				var dstSize, srcSize int64
				c.Dst, dstSize = nearlyRegular(t, &c, false)
				c.Src, srcSize = nearlyRegular(t, &c, true)
				switch i := t.Rand.Int64N(c.Dims); t.Rand.IntN(8) {
				case 0: // Both sides have the same gaps, or run backward together.
					c.Src, srcSize = c.Dst, dstSize
				case 1: // One element is written several times, with the same bytes.
					c.Dst.Step[i], c.Src.Step[i] = 0, 0
				case 2: // The two sides are transposed.
					c.Src, srcSize = randomStrides(t, &c, true)
				}
				for i := c.Dims; i < sdk.MaxCopyDims && t.Rand.IntN(2) == 0; i++ {
					c.Shape[i], c.Dst.Step[i], c.Src.Step[i] = harness.Pick[int64](t, -1, 7), 3, -1<<50
				}
				checkStrided(t, s, c, dstSize, srcSize)
			}
			checkWindows(t, s)
			for round := range t.Rounds(2, 40) { // A backend may turn the repeats of an element into a fill.
				c := sdk.StridedCopy{Width: 1 << (round % 5), Dims: 2, Shape: [sdk.MaxCopyDims]int64{int64(1 + round/5%2*7), 40}}
				c.Dst.Step[0], c.Dst.Step[1], c.Src.Step[0] = 40*c.Width, c.Width, c.Width
				checkStrided(t, s, c, c.Count()*c.Width, c.Shape[0]*c.Width)
			}
			for width := int64(1); width <= 16; width *= 2 { // These elements interleave, and no two are the same.
				c := sdk.StridedCopy{Width: width, Dims: 2, Shape: [sdk.MaxCopyDims]int64{3, 2}}
				c.Dst.Step[0], c.Dst.Step[1], c.Src.Step[0], c.Src.Step[1] = 2*width, 3*width, 2*width, width
				checkStrided(t, s, c, 8*width, 6*width)
			}
		}).With(feature.StridedCopies),
	harness.Rule("backend.strided.tiles", harness.Core,
		"A strided copy is right where it transposes sides of about a tile, alone or in a batch, with gaps or without.", func(t *harness.Trial) {
			s := t.Stream()
			t.PrepareStrided()
			for range t.Rounds(6, 400) {
				c := sdk.StridedCopy{Width: harness.Pick[int64](t, 1, 2, 4, 4, 8, 16), Dims: harness.Pick[int64](t, 2, 3, 3, 3, 4, 5)}
				for n, i := range t.Rand.Perm(int(c.Dims)) {
					c.Shape[i] = harness.Pick[int64](t, 2, 2, 3, 4)
					if n < 2 {
						c.Shape[i] = harness.Pick[int64](t, 8, 16, 17, 32, 32, 33, 40, 64, 65)
					}
				}
				if t.Rand.IntN(2) == 0 { // The batch usually comes first.
					slices.Sort(c.Shape[:c.Dims])
					c.Shape[c.Dims-1], c.Shape[c.Dims-2] = c.Shape[c.Dims-2+int64(t.Rand.IntN(2))], c.Shape[c.Dims-1]
				}
				order := sample.List(int(c.Dims), func(i int) int { return int(c.Dims) - 1 - i })
				straight, straightSize := padded(t, &c, order)
				if t.Rand.IntN(3) == 0 {
					order = t.Rand.Perm(len(order))
				} else {
					order[0], order[1] = order[1], order[0]
				}
				turned, turnedSize := padded(t, &c, order)
				c.Dst, c.Src = straight, turned
				if t.Rand.IntN(3) == 0 {
					c.Dst, c.Src, straightSize, turnedSize = turned, straight, turnedSize, straightSize
				}
				checkStrided(t, s, c, straightSize, turnedSize)
			}
		}).With(feature.StridedCopies),
	harness.Rule("backend.strided.sizes", harness.Core,
		"A strided copy is right at lengths around each power of two, up to millions of elements.", func(t *harness.Trial) {
			s := t.Stream()
			t.PrepareStrided()
			for round := range t.Rounds(4, 160) {
				// Each round has 2^power bytes or so, which it divides among its dimensions.
				power := 8 + round%15
				c := sdk.StridedCopy{Width: 1 << t.Rand.IntN(5), Dims: harness.Pick[int64](t, 1, 1, 2, 2, 2, 2, 3, 3, 4, 6, sdk.MaxCopyDims)}
				if c.Dims > 4 { // Their gaps add up.
					power = min(power, 16)
				}
				left := power - bits.TrailingZeros64(uint64(c.Width))
				for n, i := range t.Rand.Perm(int(c.Dims)) {
					share := harness.Pick(t, left/2, left/2, t.Rand.IntN(left+1))
					if n == int(c.Dims)-1 {
						share = left
					}
					c.Shape[i], left = max(1<<share+harness.Pick[int64](t, -1, 0, 0, 1), 1), left-share
				}
				if round%16 == 15 { // The channels of an image are interleaved.
					c.Dims, c.Shape[0], c.Shape[1] = 2, 1<<16+3, 3
				}
				var dstSize, srcSize int64
				c.Dst, dstSize = harness.Pick(t, randomStrides, nearlyRegular)(t, &c, false)
				c.Src, srcSize = randomStrides(t, &c, true)
				checkStrided(t, s, c, dstSize, srcSize)
			}
			if t.IsDeep() { // A float32 cannot count this many, and neither can 65,535 blocks of 256 threads.
				c := sdk.StridedCopy{Width: 1, Dims: 2, Shape: [sdk.MaxCopyDims]int64{4099, 4099}}
				c.Dst.Step[0], c.Dst.Step[1], c.Src.Step[0], c.Src.Step[1] = 4099, 1, 1, 2
				checkStrided(t, s, c, c.Count(), 3*4099)
			}
		}).With(feature.StridedCopies),
	harness.Rule("backend.strided.long-dimension", harness.Core,
		"Any one dimension of a strided copy may be longer than 16 bits can count, whatever the others are.",
		checkLongDimensions).With(feature.StridedCopies),
	harness.Rule("backend.strided.malformed", harness.Core,
		"A strided copy that is malformed or leaves its regions is refused with the error for that, and writes nothing.",
		checkMalformedStrided).With(feature.StridedCopies),
}
