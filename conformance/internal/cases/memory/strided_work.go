package memory

import (
	"fmt"

	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/conformance/internal/feature"
	"github.com/backplane/backplane/conformance/internal/harness"
	"github.com/backplane/backplane/sdk"
)

// StridedWork has the strided copies with which package variants checks the rules of all queued work.
var StridedWork = harness.Work{
	Name: "strided", Noun: "Strided copies", Features: []string{feature.StridedCopies}, Jobs: stridedJobs, Steps: stridedSteps,
}

// stridedJobs returns copies that fill dst, each of a kind for which a backend is likely to have separate code.
func stridedJobs(t *harness.Trial, s sdk.Stream, dst sdk.Region) (jobs []harness.Job) {
	t.PrepareStrided()
	width := min(dst.Size&-dst.Size, harness.Pick[int64](t, 4, 8, 16))
	count := dst.Size / width
	columns := min(count&-count, 32)
	rows, src := count/columns, t.Arena(s, 2*dst.Size, byte(t.Rand.Uint32()))
	names := []string{"reversal", "transposition", "packing of rows", "repetition of an element", "repetition of a row", "permutation"}
	for i, from := range []sdk.Strides{
		{First: dst.Size - width, Step: [sdk.MaxCopyDims]int64{-columns * width, -width}},
		{First: dst.Size, Step: [sdk.MaxCopyDims]int64{width, rows * width}},
		{Step: [sdk.MaxCopyDims]int64{2 * columns * width, width}},
		{First: width},
		{Step: [sdk.MaxCopyDims]int64{0, width}},
		{Step: [sdk.MaxCopyDims]int64{width, 2 * rows * width, rows * width}},
	} {
		if i > 2 && dst.Size != small {
			break
		}
		c := sdk.StridedCopy{Width: width, Dims: 2, Shape: [sdk.MaxCopyDims]int64{rows, columns}, Src: from}
		c.Dst.Step[0], c.Dst.Step[1] = columns*width, width
		if from.Step[2] != 0 { // This one has three dimensions, and its destination runs backward in the last.
			c.Dims, c.Shape[1], c.Shape[2] = 3, columns/2, 2
			c.Dst.First, c.Dst.Step[1], c.Dst.Step[2] = width, 2*width, -width
		}
		want := make([]byte, dst.Size)
		applyStrided(&c, want, src.Mirror)
		jobs = append(jobs, harness.Job{
			Name: fmt.Sprintf("a strided %s of %d bytes", names[i], dst.Size), Dst: dst, Want: want, Inputs: []sdk.Region{src.Region},
			Queue: func(s sdk.Stream) { check.OK(t.CopyStrided(s, dst, src.Region, c)) },
		})
	}
	return jobs
}

// stridedSteps returns the strided copies of random programs. Most have the shape of the one before.
func stridedSteps(t *harness.Trial, _ sdk.Stream) func([]harness.Arena) harness.Step {
	t.PrepareStrided()
	var latest sdk.StridedCopy
	var dstSize, srcSize int64
	return func(buffers []harness.Arena) harness.Step {
		if latest.Dims == 0 || t.Rand.IntN(4) == 0 {
			latest = sdk.StridedCopy{Width: 1 << t.Rand.IntN(5), Dims: 1 + t.Rand.Int64N(3)}
			for i := range latest.Dims {
				latest.Shape[i] = 1 + t.Rand.Int64N(4)
			}
			dstSize, srcSize = 0, 0
		}
		if dstSize == 0 || t.Rand.IntN(3) == 0 {
			latest.Dst, dstSize = randomStrides(t, &latest, false)
		}
		if srcSize == 0 || t.Rand.IntN(3) == 0 {
			latest.Src, srcSize = randomStrides(t, &latest, true)
		}
		c, to, from, half := latest, t.Rand.IntN(len(buffers)), t.Rand.IntN(len(buffers)), t.Rand.Int64N(2)
		dst, src := buffers[to].Part(half*small, dstSize), buffers[from].Part((1-half)*small, srcSize)
		return harness.Step{
			Name:   fmt.Sprintf("copy %s from b%d+%d to b%d+%d", describe(c), from, (1-half)*small, to, half*small),
			Queue:  func(s sdk.Stream) { check.OK(t.CopyStrided(s, dst.Region, src.Region, c)) },
			Mirror: func() { applyStrided(&c, dst.Mirror, src.Mirror) },
		}
	}
}
