package memory

import (
	"fmt"

	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/conformance/internal/feature"
	"github.com/backplane/backplane/conformance/internal/harness"
	"github.com/backplane/backplane/conformance/internal/probes"
	"github.com/backplane/backplane/conformance/internal/sample"
	"github.com/backplane/backplane/internal/load"
	"github.com/backplane/backplane/internal/sys/shm"
	"github.com/backplane/backplane/sdk"
)

// landmarks are the offsets of a few small ranges in a large allocation: at its ends, across the points where 31 and 32
// bits run out, and where an offset that lost its high bits would land. The cases compare only these, because comparing
// gibibytes would take too long.
var landmarks = []int64{
	0, 1 << 16, 1<<26 - small/2, 1<<30 - small/2, 1<<31 - small/2, 1<<31 + 1<<16, 1<<32 - small/2, 1<<32 + 1<<16, sample.Large - small,
}

// landmark returns the bytes for the landmark with index i.
func landmark(i int, seed byte) []byte { return sample.Noise(small, seed+byte(i)) }

// setLandmarks writes each landmark of r.
func setLandmarks(t *harness.Trial, s sdk.Stream, r sdk.Region, seed byte) {
	for i, at := range landmarks {
		check.OK(t.Write(t.Ctx, s, r.Slice(at, small), landmark(i, seed)))
	}
}

// checkLandmarks checks that each landmark of r holds what want gives for its index. after names the operations that
// wrote them.
func checkLandmarks(t *harness.Trial, s sdk.Stream, after string, r sdk.Region, want func(i int) []byte) {
	for i, at := range landmarks {
		t.Expect(s, fmt.Sprintf("after %s, the memory at offset %#x", after, at), r.Slice(at, small), want(i))
	}
}

// Large checks sizes and offsets that do not fit in 32 bits.
var Large = []harness.Case{
	harness.Rule("backend.large.offsets", harness.Core,
		"Every operation reaches offsets past 2 and 4 GiB.", func(t *harness.Trial) {
			s, r, near := t.Stream(), t.Memory(sample.Large), t.Memory(small)
			setLandmarks(t, s, r, 0)
			checkLandmarks(t, s, "writes", r, func(i int) []byte { return landmark(i, 0) })
			for i, at := range landmarks {
				check.OK(t.Copy(s, near, r.Slice(at, small)))
				t.Expect(s, fmt.Sprintf("a copy from offset %#x", at), near, landmark(i, 0))
				t.Set(s, near, byte(i))
				check.OK(t.Copy(s, r.Slice(at, small), near))
			}
			checkLandmarks(t, s, "copies", r, func(i int) []byte { return sample.Repeat(small, byte(i)) })
			for i, at := range landmarks {
				check.OK(t.Fill(s, r.Slice(at, small), uint32(0x100+i), 1<<(i%3)))
			}
			checkLandmarks(t, s, "fills", r, func(i int) []byte { return sample.Filled(small, uint32(0x100+i), 1<<(i%3)) })
			if t.Has(sdk.CapKernels) && t.Aligned(small/2) == small/2 {
				k := t.Probe("bp_iota")
				for i, at := range landmarks {
					check.OK(t.Launch(s, probes.Iota(k, r.Slice(at, small), uint32(i))))
				}
				checkLandmarks(t, s, "launches", r, func(i int) []byte { return probes.Counting(uint32(i)) })
			}
			if t.Offers(&sdk.OpCopyStrided.Operation) {
				t.PrepareStrided()
				first, step := landmarks[1], landmarks[7]-landmarks[1]
				c := sdk.StridedCopy{Width: 4, Dims: 1, Src: sdk.Strides{First: first}}
				c.Shape[0], c.Dst.Step[0], c.Src.Step[0] = 2, 4, step
				setLandmarks(t, s, r, 0)
				check.OK(t.CopyStrided(s, near, r, c))
				t.Expect(s, "a strided copy with a step of 4 GiB", near.Slice(0, 8), append(landmark(1, 0)[:4], landmark(7, 0)[:4]...))
				c.Dst, c.Src = sdk.Strides{First: landmarks[8], Step: [sdk.MaxCopyDims]int64{-landmarks[8]}}, c.Dst
				check.OK(t.CopyStrided(s, r, near, c))
				t.Expect(s, "the first element of a strided copy that starts past 4 GiB", r.Slice(landmarks[8], 4), landmark(1, 0)[:4])
				t.Expect(s, "its second, 4 GiB before", r.Slice(0, 4), landmark(7, 0)[:4])
			}
		}).With(feature.LargeMemory),
	harness.Rule("backend.large.other-memory", harness.Core,
		"Offsets past 4 GiB also work in memory that is a peer's, borrowed, opened or pinned.", func(t *harness.Trial) {
			s, near := t.Stream(), t.Memory(small)
			expectLandmarks := func(what string, copyFrom func(at int64) error) {
				for i, at := range landmarks {
					check.OK(copyFrom(at))
					t.Expect(s, fmt.Sprintf("a copy from offset %#x of %s", at, what), near, landmark(i, 0))
				}
			}
			from := func(r sdk.Region) func(int64) error {
				return func(at int64) error { return t.Copy(s, near, r.Slice(at, small)) }
			}
			t.Apart("on the device", func(t *harness.Trial) {
				r := t.MemoryOf(sample.Large, sdk.AllocOptions{Shareable: t.Has(sdk.CapSharedMemory)})
				setLandmarks(t, s, r, 0)
				expectLandmarks("the device's memory", from(r))
				if t.Has(sdk.CapDLPack | sdk.CapStableAddresses) {
					expectLandmarks("borrowed memory", from(t.Borrowed(t.Loan(r), sample.Large)))
				}
				if t.Has(sdk.CapDurableMemory) {
					expectLandmarks("opened memory", from(t.Opened(t.Share(r), sample.Large)))
				}
				if t.Has(sdk.CapPeer) {
					other := t.Peer()
					theirs, copied := other.Stream(), other.Memory(small)
					for i, at := range landmarks {
						check.OK(other.CopyPeer(theirs, copied, t.Ordinal, r.Slice(at, small)))
						other.Expect(theirs, fmt.Sprintf("a peer's copy from offset %#x", at), copied, landmark(i, 0))
					}
				}
			})
			if t.Has(sdk.CapPinnedMemory) && !t.Info.Accelerator { // A GPU's driver would touch and lock it all.
				pinned, bytes := t.Pinned(sample.Large)
				for i, at := range landmarks {
					copy(bytes[at:], landmark(i, 0))
				}
				expectLandmarks("pinned memory", from(pinned))
			}
		}).With(feature.LargeMemory),
	// Touching memory for the first time can take seconds a gibibyte, so this touches no more than four at once.
	harness.Rule("backend.large.sizes", harness.Core,
		"One fill, copy, write or read can have more than 4 GiB.", func(t *harness.Trial) {
			s, src := t.Stream(), t.Memory(sample.Large)
			setLandmarks(t, s, src, 10)
			// A plugin process gets a transfer in pieces, so a large one would show nothing more.
			whole := load.ProcessOf(t.Subject.Backend) == nil
			host := check.Get(shm.Private(sample.Large))
			t.FreeAtEnd(host.Close)
			t.Apart("on the device", func(t *harness.Trial) {
				dst := t.Memory(sample.Large)
				check.OK(t.Fill(s, dst, 0x04030201, 4))
				checkLandmarks(t, s, "a fill", dst, func(int) []byte { return sample.Repeat(small, 1, 2, 3, 4) })
				t.Set(s, dst, 5)
				checkLandmarks(t, s, "a fill of bytes", dst, func(int) []byte { return sample.Repeat(small, 5) })
				check.OK(t.Copy(s, dst, src))
				checkLandmarks(t, s, "a copy", dst, func(i int) []byte { return landmark(i, 10) })
				if whole {
					for i, at := range landmarks {
						copy(host.Bytes[at:], landmark(i, 20))
					}
					check.OK(t.Write(t.Ctx, s, dst, host.Bytes))
					checkLandmarks(t, s, "a write", dst, func(i int) []byte { return landmark(i, 20) })
				}
			})
			if whole {
				check.OK(t.Read(t.Ctx, s, host.Bytes, src))
				for i, at := range landmarks {
					check.Same(fmt.Sprintf("what was read from offset %#x", at), host.Bytes[at:at+small], landmark(i, 10))
				}
			}
		}).With(feature.LargeMemory).With(feature.FullDepth).Slowly(),
}
