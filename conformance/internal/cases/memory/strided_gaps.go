package memory

import (
	"fmt"

	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/conformance/internal/harness"
	"github.com/backplane/backplane/sdk"
)

// checkInterleaved has one stream write the even elements of a region again and again, while another writes the odd ones, each
// once. A copy that loads more than its elements and stores it all back undoes some of the other stream's work.
func checkInterleaved(t *harness.Trial) {
	const pieces, repeats = 32, 8
	size := int64(t.Length(16, 512)) << 10
	holder, even, odd := t.Stream(), t.Stream(), t.Stream()
	t.PrepareStrided()
	dst, src := t.Arena(even, 2*size, 1), t.Arena(even, size, 2)
	for _, width := range []int64{1, 2, 4, 8, 16, 2, 1} {
		t.Store(even, src.Region, t.Scramble(src.Mirror))
		scatter := func(s sdk.Stream, to, from harness.Arena) {
			c := harness.Dense(from.Size / width)
			c.Width, c.Dst.Step[0], c.Src.Step[0] = width, 2*width, width
			check.OK(t.CopyStrided(s, to.Region, from.Region, c))
			applyStrided(&c, to.Mirror, from.Mirror)
		}
		open := t.Gate(holder)
		t.Follow(even, holder)
		t.Follow(odd, holder)
		for range repeats {
			scatter(even, dst, src)
		}
		for at := int64(0); at < size; at += size / pieces {
			scatter(odd, dst.Part(2*at+width, 2*size/pieces-width), src.Part(at, size/pieces))
		}
		open()
		t.Sync(odd)
		t.Expect(even, fmt.Sprintf("the memory whose elements of %d bytes two streams wrote by turns", width), dst.Region, dst.Mirror)
	}
}
