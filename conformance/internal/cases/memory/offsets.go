package memory

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/backplane/backplane/conformance/internal/cases/products"
	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/conformance/internal/feature"
	"github.com/backplane/backplane/conformance/internal/harness"
	"github.com/backplane/backplane/conformance/internal/probes"
	"github.com/backplane/backplane/conformance/internal/sample"
	"github.com/backplane/backplane/dlpack"
	"github.com/backplane/backplane/sdk"
)

// landmarksOf returns the offsets of a few small ranges in an allocation of that size: at its ends, across the points
// where 31 and 32 bits run out, and where an offset that lost its high bits would land. The cases compare only these,
// because comparing gibibytes would take too long.
func landmarksOf(size int64) []int64 {
	last := (size - small) / small * small
	offsets := []int64{0, 1 << 16, 1<<26 - small/2, 1<<30 - small/2, 1<<31 - small/2, 1<<31 + 1<<16, 1<<32 - small/2, 1<<32 + 1<<16}
	return append(slices.DeleteFunc(offsets, func(at int64) bool { return at+small > last }), last)
}

// landmarks are those of an allocation of [sample.Large].
var landmarks = landmarksOf(sample.Large)

// landmark returns the bytes for the landmark with index i.
func landmark(i int, seed byte) []byte { return sample.Noise(small, seed+byte(i)) }

// setLandmarks writes each landmark of r.
func setLandmarks(t *harness.Trial, s sdk.Stream, r sdk.Region, seed byte) {
	for i, at := range landmarksOf(r.Size) {
		t.Store(s, r.Slice(at, small), landmark(i, seed))
	}
}

// checkLandmarks checks that each landmark of r holds what want gives for its index. after names the operations that
// wrote them.
func checkLandmarks(t *harness.Trial, s sdk.Stream, after string, r sdk.Region, want func(i int) []byte) {
	for i, at := range landmarksOf(r.Size) {
		t.Expect(s, fmt.Sprintf("after %s, the memory at offset %#x", after, at), r.Slice(at, small), want(i))
	}
}

// reversal returns a strided copy that reverses the words of a landmark. No backend can take it for a plain copy.
func reversal() sdk.StridedCopy {
	c := sdk.StridedCopy{Width: 4, Dims: 1, Shape: [sdk.MaxCopyDims]int64{small / 4}}
	c.Dst.Step[0], c.Src.First, c.Src.Step[0] = 4, small-4, -4
	return c
}

// worthEveryWay reports whether the rarer operations are tried on r too. A device without stable addresses may compile a program
// for each, and copy all of r, which pays only if r has offsets that 31 bits cannot hold.
func worthEveryWay(t *harness.Trial, r sdk.Region) bool {
	return t.Has(sdk.CapStableAddresses) || r.Size > 1<<31
}

// checkFarSources checks that every operation reads each landmark of r, both queued and in a graph. It overwrites the landmarks.
func checkFarSources(t *harness.Trial, s sdk.Stream, r sdk.Region) {
	offsets := landmarksOf(r.Size)
	held := sample.List(len(offsets), func(i int) []byte { return probes.Ramp(float32(i + 1)) })
	for i, at := range offsets {
		t.Store(s, r.Slice(at, small), held[i])
	}
	// Each reader brings the bytes of src to dst, which holds zeros.
	readers := map[string]func(dst, src sdk.Region){"a copy": func(dst, src sdk.Region) { check.OK(t.Copy(s, dst, src)) }}
	if t.Has(sdk.CapPinnedMemory) {
		pinned, _ := t.Pinned(small)
		readers["a copy to pinned memory"] = func(dst, src sdk.Region) { check.OK(cmp.Or(t.Copy(s, pinned, src), t.Copy(s, dst, pinned))) }
	}
	if t.Offers(&sdk.OpCopyStrided.Operation) && worthEveryWay(t, r) {
		t.PrepareStrided()
		reversed := t.Memory(small)
		readers["a strided copy"] = func(dst, src sdk.Region) { check.OK(t.CopyStrided(s, dst, src, harness.Dense(small))) }
		readers["a strided copy that runs backward"] = func(dst, src sdk.Region) {
			check.OK(cmp.Or(t.CopyStrided(s, reversed, src, reversal()), t.CopyStrided(s, dst, reversed, reversal())))
		}
	}
	if t.Has(sdk.CapKernels) && t.Aligned(small/2) == small/2 && worthEveryWay(t, r) {
		k := t.Probe("bp_axpy")
		readers["a launch"] = func(dst, src sdk.Region) { check.OK(t.Launch(s, probes.Axpy(k, dst, src, 1))) }
	}
	if t.Offers(&sdk.OpGemm.Operation) && r.Size > 1<<31 { // A smaller r may be all that the device has, and leave a graph no scratch memory.
		check.Get(harness.Ask(t, sdk.OpPrepareBLAS, struct{}{}, 0))
		unit := t.MemoryWith(s, sample.Series(1, func(int) float32 { return 1 }))
		column, row := sdk.Matrix{DType: dlpack.Float32, Stride: 1}, sdk.Matrix{DType: dlpack.Float32, Stride: probes.Elements}
		readers["a product, as its A,"] = func(dst, src sdk.Region) {
			g := sdk.Gemm{Batch: 1, M: probes.Elements, N: 1, K: 1, A: column, B: column, C: column, Alpha: 1}
			check.OK(harness.Enqueue(t, s, sdk.OpGemmInto, g, 0, dst, src, unit))
		}
		readers["a product, as its B,"] = func(dst, src sdk.Region) {
			g := sdk.Gemm{Batch: 1, M: 1, N: probes.Elements, K: 1, A: column, B: row, C: row, Alpha: 1}
			check.OK(harness.Enqueue(t, s, sdk.OpGemmInto, g, 0, dst, unit, src))
		}
	}
	results := t.Memory(int64(len(offsets)) * small)
	for _, name := range slices.Sorted(maps.Keys(readers)) {
		queue := func() {
			t.Set(s, results, 0)
			for i, at := range offsets {
				readers[name](results.Slice(int64(i)*small, small), r.Slice(at, small))
			}
		}
		queue()
		t.Expect(s, fmt.Sprintf("what %s brought from each of the offsets %#x", name, offsets), results, slices.Concat(held...))
		if t.Has(sdk.CapCapture) {
			t.RunAsGraph(s, queue)
			t.Expect(s, fmt.Sprintf("what %s in a graph brought from each of the offsets %#x", name, offsets), results, slices.Concat(held...))
		}
		// In 32 bits these two ranges are one, so a backend may skip the work or refuse it as overlapping.
		if r.Size > 1<<32+1<<17 {
			far := r.Slice(1<<32+1<<16, small)
			t.Set(s, far, 0)
			readers[name](far, r.Slice(1<<16, small))
			t.Expect(s, "what "+name+" brought to an offset 4 GiB further", far, held[1])
			t.Store(s, far, held[slices.Index(offsets, 1<<32+1<<16)])
		}
	}
}

// checkOffsets checks that every operation reaches each landmark of r, both queued and in a graph.
func checkOffsets(t *harness.Trial, s sdk.Stream, r sdk.Region) {
	near, offsets := t.Memory(small), landmarksOf(r.Size)
	setLandmarks(t, s, r, 0)
	checkLandmarks(t, s, "writes", r, func(i int) []byte { return landmark(i, 0) })
	checkFarSources(t, s, r)

	// Each writer gives dst bytes that follow from the number n, and returns them.
	writers := map[string]func(dst sdk.Region, n uint32) []byte{
		"copies": func(dst sdk.Region, n uint32) []byte {
			t.Set(s, near, byte(n))
			check.OK(t.Copy(s, dst, near))
			return sample.Repeat(small, byte(n))
		},
		"fills": func(dst sdk.Region, n uint32) []byte {
			check.OK(t.Fill(s, dst, 0x100+n, 1<<(n%3)))
			return sample.Filled(small, 0x100+n, 1<<(n%3))
		},
	}
	if t.Has(sdk.CapKernels) && t.Aligned(small/2) == small/2 {
		k := t.Probe("bp_iota")
		writers["launches"] = func(dst sdk.Region, n uint32) []byte {
			check.OK(t.Launch(s, probes.Iota(k, dst, n)))
			return probes.Counting(n)
		}
		if t.Offers(&sdk.OpLaunch.Operation) {
			writers["extended launches"] = func(dst sdk.Region, n uint32) []byte {
				check.OK(t.QueueCall(s, (&sdk.ExtendedLaunch{Launch: *probes.Iota(k, dst, n)}).Encode()))
				return probes.Counting(n)
			}
		}
		if t.HasFeature(feature.LibraryCalls) {
			fill := t.ProbeOf(t.Load(probes.Library), "bp_fill")
			writers["library calls"] = func(dst sdk.Region, n uint32) []byte {
				check.OK(t.Launch(s, probes.Alone(fill, sdk.Arg{Region: dst}, sdk.Arg{Bits: uint64(n)})))
				return sample.Filled(small, n, 4)
			}
		}
	}
	if t.Has(sdk.CapPinnedMemory) {
		pinned, pages := t.Pinned(small)
		copy(pages, sample.Noise(small, 77))
		writers["copies from pinned memory"] = func(dst sdk.Region, n uint32) []byte {
			t.Set(s, dst, byte(n))
			check.OK(t.Copy(s, dst.Slice(1, small-1), pinned.Slice(1, small-1)))
			return sample.Spliced(pages, 0, []byte{byte(n)})
		}
	}
	if t.Offers(&sdk.OpCopyStrided.Operation) {
		checkLongSteps(t, s, r)
		writers["strided copies"] = func(dst sdk.Region, n uint32) []byte {
			t.Set(s, near, byte(n))
			check.OK(t.CopyStrided(s, dst, near, harness.Dense(small)))
			return sample.Repeat(small, byte(n))
		}
	}
	if t.Offers(&sdk.OpCopyStrided.Operation) && worthEveryWay(t, r) {
		writers["strided copies that run backward"] = func(dst sdk.Region, n uint32) []byte {
			t.Set(s, near, byte(n))
			check.OK(t.CopyStrided(s, dst, near, reversal()))
			return sample.Repeat(small, byte(n))
		}
	}
	var wants [][]byte
	for _, name := range slices.Sorted(maps.Keys(writers)) {
		queue := func() {
			for _, at := range offsets {
				wants = append(wants, writers[name](r.Slice(at, small), uint32(len(wants)+1)))
			}
		}
		latest := func(i int) []byte { return wants[len(wants)-len(offsets)+i] }
		queue()
		checkLandmarks(t, s, name, r, latest)
		if t.Has(sdk.CapCapture) {
			t.RunAsGraph(s, queue)
			checkLandmarks(t, s, name+" in a graph", r, latest)
		}
	}

	for size := int64(1 << 31); size <= r.Size && t.Has(sdk.CapKernels|sdk.CapGrids|sdk.CapStableAddresses); size *= 2 {
		check.OK(t.Launch(s, probes.Iota(t.Probe("bp_iota"), r.Slice(0, size), uint32(size>>31))))
		t.Expect(s, fmt.Sprintf("the output of a kernel whose argument has %#x bytes", size), r.Slice(0, small),
			probes.Counting(uint32(size>>31)))
	}
	if t.Has(sdk.CapPeer) {
		other := t.Peer()
		theirs := other.Arena(other.Stream(), small, 9)
		for _, at := range offsets {
			check.OK(t.CopyPeer(s, r.Slice(at, small), other.Ordinal, theirs.Region))
		}
		checkLandmarks(t, s, "peer copies", r, func(int) []byte { return theirs.Mirror })
	}
	if t.Offers(&sdk.OpGemm.Operation) {
		products.CheckFarApart(t, s, r)
	}
	if t.Offers(&sdk.OpAddress.Operation) {
		for _, at := range offsets {
			start, got := t.AddressOf(r), t.AddressOf(r.Slice(at, 1))
			check.That(got == start+uint64(at), "the memory lies at %#x, and its byte %#x at %#x", start, at, got)
		}
	}
}

// checkLongSteps checks strided copies whose few elements lie all over r. Each step is either as long as r, or fits in 31
// bits while the sum of the steps does not.
func checkLongSteps(t *harness.Trial, s sdk.Stream, r sdk.Region) {
	t.PrepareStrided()
	for round := range 24 {
		// The far dimension is one of up to three. The others are a row of four elements, and two such rows.
		c := sdk.StridedCopy{Width: []int64{8, 1, 16, 4}[round%4], Dims: 1 + int64(round/4%3)}
		far, count, backward := t.Rand.Int64N(c.Dims), []int64{2, 5}[round/12], t.Rand.IntN(2) == 0
		near, block := c.Width, c.Width
		for i := c.Dims - 1; i >= 0; i-- {
			c.Shape[i], c.Src.Step[i], c.Dst.Step[i] = 2+2*(i/2), block, near
			if i == far {
				c.Shape[i], c.Dst.Step[i] = count, (r.Size-256)/(count-1)/16*16
			} else {
				near *= c.Shape[i]
			}
			block *= c.Shape[i]
		}
		step := c.Dst.Step[far]
		if backward {
			c.Dst.First, c.Dst.Step[far] = step*(count-1), -step
		}
		in, out := t.Arena(s, block, byte(round)), t.Memory(block)
		check.OK(t.CopyStrided(s, r, in.Region, c))
		// The same copy with a short step shows what each of the far places must hold.
		packed, want := c, make([]byte, block)
		packed.Dst.First, packed.Dst.Step[far] = c.Dst.First/step*near, c.Dst.Step[far]/step*near
		applyStrided(&packed, want, in.Mirror)
		for i := range count {
			t.Expect(s, fmt.Sprintf("offset %#x after a copy of %s", i*step, describe(c)), r.Slice(i*step, near), want[i*near:][:near])
		}
		c.Dst, c.Src = c.Src, c.Dst
		check.OK(t.CopyStrided(s, out, r, c))
		t.Expect(s, "the result of a copy of "+describe(c), out, in.Mirror)
	}
}

// checkWideRange checks the calls that may name more of a range than has grown. They show an offset or a size that is cut to
// 32 bits even on a device with little memory.
func checkWideRange(t *harness.Trial, s sdk.Stream, r sdk.Region) {
	if t.Offers(&sdk.OpAddress.Operation) {
		start := t.AddressOf(r)
		for _, at := range append(landmarksOf(r.Size), r.Size-1) {
			got := t.AddressOf(r.Slice(at, 1))
			check.That(got == start+uint64(at), "the range lies at %#x, and its byte %#x at %#x", start, at, got)
		}
	}
	if beyond := (t.Info.TotalMemory>>32+1)<<32 + small; t.Info.TotalMemory > 0 && beyond <= r.Size {
		_, err := harness.Ask(t, sdk.OpGrow, struct{}{}, 0, r.Slice(0, beyond))
		check.Refused(fmt.Sprintf("growing to %#x bytes, which is more than the device has,", beyond), err, sdk.ErrOutOfMemory)
	}
	if t.Has(sdk.CapKernels | sdk.CapGrids) {
		check.OK(t.Launch(s, probes.Iota(t.Probe("bp_iota"), r.Slice(0, r.Size&^3), 5)))
		harness.ExpectValues[uint32](t, s, "the output of a kernel whose argument is the whole range", r.Slice(0, small), probes.Counting(5))
	}
	if t.Has(sdk.CapSharedMemory) && t.Info.DLPack.Type.IsHost() {
		m, err := t.Alloc(r.Size, sdk.AllocOptions{Growing: true, Shareable: true})
		if errors.Is(err, sdk.ErrOutOfMemory) {
			return // A device may have few addresses.
		}
		shared := t.Share(t.Keep(check.Get(m, err), r.Size))
		check.That(shared.File != nil && min(shared.Size, check.Get(shared.File.Stat()).Size()) >= r.Size,
			"a range of %#x bytes is named by %+v, or its file is shorter", r.Size, shared)
	}
}
