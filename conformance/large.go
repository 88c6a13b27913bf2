package conformance

import (
	"fmt"

	"github.com/backplane/backplane/internal/load"
	"github.com/backplane/backplane/internal/sys/shm"
	"github.com/backplane/backplane/sdk"
)

// landmarks are the offsets of some small ranges in a large allocation: at its ends, across the
// points where 31 and 32 bits run out, and where an offset that lost its high bits would land.
var landmarks = []int64{0, 1 << 16, 1<<26 - small/2, 1<<30 - small/2, 1<<31 - small/2, 1<<31 + 1<<16, 1<<32 - small/2, 1<<32 + 1<<16, large - small}

func landmark(i int, seed byte) []byte { return noise(small, seed+byte(i)) }

func (t *trial) setLandmarks(s sdk.Stream, r sdk.Region, seed byte) {
	for i, at := range landmarks {
		ok(t.Write(t.ctx, s, r.Slice(at, small), landmark(i, seed)))
	}
}

func (t *trial) checkLandmarks(s sdk.Stream, after string, r sdk.Region, want func(i int) []byte) {
	for i, at := range landmarks {
		t.holds(s, fmt.Sprintf("after %s, the memory at offset %#x", after, at), r.Slice(at, small), want(i))
	}
}

var largeCases = []Case{
	rule("backend.large.offsets", core, "Every operation reaches offsets past 2 and 4 GiB.", func(t *trial) {
		s, r, near := t.stream(), t.alloc(large), t.alloc(small)
		t.setLandmarks(s, r, 0)
		t.checkLandmarks(s, "writes", r, func(i int) []byte { return landmark(i, 0) })
		for i, at := range landmarks {
			ok(t.Copy(s, near, r.Slice(at, small)))
			t.holds(s, fmt.Sprintf("a copy from offset %#x", at), near, landmark(i, 0))
			t.set(s, near, byte(i))
			ok(t.Copy(s, r.Slice(at, small), near))
		}
		t.checkLandmarks(s, "copies", r, func(i int) []byte { return repeat(small, byte(i)) })
		for i, at := range landmarks {
			ok(t.Fill(s, r.Slice(at, small), uint32(0x100+i), 1<<(i%3)))
		}
		t.checkLandmarks(s, "fills", r, func(i int) []byte { return filled(small, uint32(0x100+i), 1<<(i%3)) })
		if t.has(sdk.CapKernels) && t.aligned(small/2) == small/2 {
			k := t.kernel("bp_iota")
			for i, at := range landmarks {
				ok(t.Launch(s, iota32(k, r.Slice(at, small), uint32(i))))
			}
			t.checkLandmarks(s, "launches", r, func(i int) []byte { return counting(uint32(i)) })
		}
		if t.offers(&sdk.OpCopyStrided.Operation) {
			t.prepareStrided()
			first, step := landmarks[1], landmarks[7]-landmarks[1]
			c := sdk.StridedCopy{Width: 4, Dims: 1, Src: sdk.Strides{First: first}}
			c.Shape[0], c.Dst.Step[0], c.Src.Step[0] = 2, 4, step
			t.setLandmarks(s, r, 0)
			ok(t.copyStrided(s, near, r, c))
			t.holds(s, "a strided copy with a step of 4 GiB", near.Slice(0, 8), append(landmark(1, 0)[:4], landmark(7, 0)[:4]...))
			c.Dst, c.Src = sdk.Strides{First: landmarks[8], Step: [sdk.MaxCopyDims]int64{-landmarks[8]}}, c.Dst
			ok(t.copyStrided(s, r, near, c))
			t.holds(s, "the first element of a strided copy that starts past 4 GiB", r.Slice(landmarks[8], 4), landmark(1, 0)[:4])
			t.holds(s, "its second, 4 GiB before", r.Slice(0, 4), landmark(7, 0)[:4])
		}
	}).with(largeMemory),
	rule("backend.large.other-memory", core, "Offsets past 4 GiB also work in memory that is a peer's, borrowed, opened or pinned.", func(t *trial) {
		s, near := t.stream(), t.alloc(small)
		check := func(what string, copyFrom func(at int64) error) {
			for i, at := range landmarks {
				ok(copyFrom(at))
				t.holds(s, fmt.Sprintf("a copy from offset %#x of %s", at, what), near, landmark(i, 0))
			}
		}
		from := func(r sdk.Region) func(int64) error {
			return func(at int64) error { return t.Copy(s, near, r.Slice(at, small)) }
		}
		t.apart("on the device", func(t *trial) {
			r := t.keep(get(t.Alloc(large, sdk.AllocOptions{Shareable: t.has(sdk.CapSharedMemory)})), large)
			t.setLandmarks(s, r, 0)
			check("the device's memory", from(r))
			if t.has(sdk.CapDLPack | sdk.CapStableAddresses) {
				check("borrowed memory", from(t.keep(get(t.Borrow(t.lend(r), large, bytesOf(large))), large)))
			}
			if t.has(sdk.CapDurableMemory) {
				check("opened memory", from(t.keep(get(t.OpenMemory(t.share(r))), large)))
			}
			if t.has(sdk.CapPeer) {
				other := t.peer()
				theirs, copied := other.stream(), other.alloc(small)
				for i, at := range landmarks {
					ok(other.CopyPeer(theirs, copied, t.ordinal, r.Slice(at, small)))
					other.holds(theirs, fmt.Sprintf("a peer's copy from offset %#x", at), copied, landmark(i, 0))
				}
			}
		})
		if t.has(sdk.CapPinnedMemory) && !t.info.Accelerator { // A GPU's driver would touch and lock it all.
			pinned, bytes := t.pinned(large)
			for i, at := range landmarks {
				copy(bytes[at:], landmark(i, 0))
			}
			check("pinned memory", from(pinned))
		}
	}).with(largeMemory),
	// Touching memory for the first time can take seconds a gibibyte, so this touches no more than four at once.
	rule("backend.large.sizes", core, "One fill, copy, write or read can have more than 4 GiB.", func(t *trial) {
		s, src := t.stream(), t.alloc(large)
		t.setLandmarks(s, src, 10)
		// A plugin process gets a transfer in pieces, so a large one would show nothing more.
		whole := load.ProcessOf(t.subject.backend) == nil
		host := get(shm.Private(large))
		t.freeAtEnd(host.Close)
		t.apart("on the device", func(t *trial) {
			dst := t.alloc(large)
			ok(t.Fill(s, dst, 0x04030201, 4))
			t.checkLandmarks(s, "a fill", dst, func(int) []byte { return repeat(small, 1, 2, 3, 4) })
			t.set(s, dst, 5)
			t.checkLandmarks(s, "a fill of bytes", dst, func(int) []byte { return repeat(small, 5) })
			ok(t.Copy(s, dst, src))
			t.checkLandmarks(s, "a copy", dst, func(i int) []byte { return landmark(i, 10) })
			if whole {
				for i, at := range landmarks {
					copy(host.Bytes[at:], landmark(i, 20))
				}
				ok(t.Write(t.ctx, s, dst, host.Bytes))
				t.checkLandmarks(s, "a write", dst, func(i int) []byte { return landmark(i, 20) })
			}
		})
		if whole {
			ok(t.Read(t.ctx, s, host.Bytes, src))
			for i, at := range landmarks {
				same(fmt.Sprintf("what was read from offset %#x", at), host.Bytes[at:at+small], landmark(i, 10))
			}
		}
	}).with(largeMemory).with(fullDepth).slowly(),
}
