package memory

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"math"

	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/conformance/internal/feature"
	"github.com/backplane/backplane/conformance/internal/harness"
	"github.com/backplane/backplane/conformance/internal/sample"
	"github.com/backplane/backplane/internal/sys/footprint"
	"github.com/backplane/backplane/internal/sys/shm"
	"github.com/backplane/backplane/sdk"
)

// checkLargeStrided repeats the first landmark of src all over dst. A real accelerator gets single bytes, of which there
// are more than 32 bits can count. Any other device would take too long over those, and gets the widest elements.
func checkLargeStrided(t *harness.Trial, s sdk.Stream, dst, src sdk.Region) {
	const row = small / 2 // Every landmark starts at a multiple of it.
	c := sdk.StridedCopy{Width: 16, Dims: 2}
	if t.IsRealAccelerator() {
		c.Width = 1
	}
	c.Shape[0], c.Shape[1], c.Dst.Step[0], c.Dst.Step[1], c.Src.Step[1] = dst.Size/row, row/c.Width, row, c.Width, c.Width
	t.PrepareStrided()
	check.OK(t.CopyStrided(s, dst, src, c))
	want := bytes.Repeat(t.Contents(s, src.Slice(0, row)), small/row)
	checkLandmarks(t, s, "a copy of "+describe(c), dst, func(int) []byte { return want })
}

// largest allocates the largest memory that the device declares, if that has room, and else as much as it can get up to
// [sample.Large].
func largest(t *harness.Trial) sdk.Region {
	room := cmp.Or(t.Info.TotalMemory, sample.Large)
	if t.Has(sdk.CapMemoryInfo) {
		room = freeMemory(t)
	}
	size, most := int64(sample.Large), int64(math.MaxInt64)
	if available, err := footprint.Available(); err == nil && !t.Info.Accelerator {
		most = available / 3
	}
	if !t.Info.Accelerator && !t.Has(sdk.CapStableAddresses) {
		most = 1<<26 + 1<<20 // Each write to such memory may make a new copy of it all.
	}
	limit, declared := t.Info.Properties.Int(sdk.PropMaxAllocation)
	if declared && limit <= min(room, most) && limit > room*3/4 && t.Has(sdk.CapMemoryInfo) && !t.Info.Accelerator {
		err := t.TryAlloc(limit) // The rest of the case needs some room too, so this is not kept.
		check.That(err == nil, "the device declares that %d bytes can be allocated, and with %d free that gave %v", limit, room, err)
	}
	if declared && limit <= min(room*3/4, most) {
		m, err := t.Alloc(limit, sdk.AllocOptions{})
		check.That(err == nil, "the device declares that %d bytes can be allocated, and with %d free that gave %v", limit, room, err)
		return t.Keep(m, limit)
	}
	for size = min(size, cmp.Or(limit, size), room-room/16, most); ; size -= size / 16 {
		m, err := t.Alloc(size, sdk.AllocOptions{})
		if !errors.Is(err, sdk.ErrOutOfMemory) || size < 1<<20 || (declared && size < room/2) {
			check.That(err == nil, "allocating %d bytes, with %d free, gave %v", size, room, err)
			return t.Keep(m, size)
		}
	}
}

// Large checks sizes and offsets that do not fit in 32 bits.
var Large = []harness.Case{
	harness.Rule("backend.large.offsets", harness.Core,
		"Every operation reaches offsets past 2 and 4 GiB.", func(t *harness.Trial) {
			checkOffsets(t, t.Stream(), t.Memory(sample.Large))
		}).With(feature.LargeMemory).Slowly(),
	harness.Rule("backend.large.largest", harness.Core,
		"The largest allocation that the device declares succeeds if there is room, and every operation reaches its end.",
		func(t *harness.Trial) { checkOffsets(t, t.Stream(), largest(t)) }).Slowly(),
	harness.Rule("backend.large.other-memory", harness.Core,
		"Offsets past 4 GiB also work in memory that is a peer's, borrowed or opened.", func(t *harness.Trial) {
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
				var others []sdk.Region
				if t.Has(sdk.CapDLPack | sdk.CapStableAddresses) {
					others = append(others, t.Borrowed(t.Loan(r), sample.Large))
					expectLandmarks("borrowed memory", from(others[0]))
				}
				if t.Has(sdk.CapDurableMemory) {
					others = append(others, t.Opened(t.Share(r), sample.Large))
					expectLandmarks("opened memory", from(others[len(others)-1]))
				}
				if t.Has(sdk.CapPeer) {
					other := t.Peer()
					theirs, copied := other.Stream(), other.Memory(small)
					for i, at := range landmarks {
						check.OK(other.CopyPeer(theirs, copied, t.Ordinal, r.Slice(at, small)))
						other.Expect(theirs, fmt.Sprintf("a peer's copy from offset %#x", at), copied, landmark(i, 0))
					}
				}
				if t.IsIsolated() {
					return // A plugin process sends offsets alike for all memory, and the rest takes long there.
				}
				for _, other := range others {
					check.During("in borrowed or opened memory", func() { checkOffsets(t, s, other) })
				}
			})
		}).With(feature.LargeMemory),
	harness.Rule("backend.large.pinned", sdk.CapPinnedMemory,
		"Offsets past 4 GiB work in pinned memory, however little the device has of its own.", func(t *harness.Trial) {
			if t.Info.Accelerator || !t.MachineHasRoom(sample.Large) { // A GPU's driver would touch and lock it all.
				return
			}
			s, near, pages := t.Stream(), t.Memory(small), check.Get(shm.ForPinning(sample.Large))
			t.FreeAtEnd(pages.Close)
			m, err := t.Pin(pages.Bytes)
			if errors.Is(err, sdk.ErrOutOfMemory) {
				return
			}
			pinned := t.Keep(check.Get(m, err), sample.Large)
			for i, at := range landmarks {
				copy(pages.Bytes[at:], landmark(i, 0))
			}
			for i, at := range landmarks {
				check.OK(t.Copy(s, near, pinned.Slice(at, small)))
				t.Expect(s, fmt.Sprintf("a copy from offset %#x", at), near, landmark(i, 0))
				t.Set(s, near, byte(i))
				check.OK(t.Copy(s, pinned.Slice(at, small), near))
				t.Sync(s)
				check.Same(fmt.Sprintf("a copy to offset %#x", at), pages.Bytes[at:at+small], sample.Repeat(small, byte(i)))
			}
			if t.Offers(&sdk.OpCopyStrided.Operation) {
				checkLongSteps(t, s, pinned)
			}
		}).Slowly(),
	// Touching memory for the first time can take seconds a gibibyte, so this touches no more than four at once.
	harness.Rule("backend.large.sizes", harness.Core,
		"One fill, copy, write or read can have more than 4 GiB.", func(t *harness.Trial) {
			s, src := t.Stream(), t.Memory(sample.Large)
			setLandmarks(t, s, src, 10)
			// A plugin process gets a transfer in pieces, so a large one would show nothing more.
			whole := !t.IsIsolated()
			host := check.Get(shm.Private(sample.Large))
			t.FreeAtEnd(host.Close)
			t.Apart("on the device", func(t *harness.Trial) {
				dst := t.Memory(sample.Large)
				check.OK(t.Fill(s, dst, 0x04030201, 4))
				checkLandmarks(t, s, "a fill", dst, func(int) []byte { return sample.Repeat(small, 1, 2, 3, 4) })
				check.OK(t.Fill(s, dst, 0x0807, 2))
				checkLandmarks(t, s, "a fill of pairs", dst, func(int) []byte { return sample.Repeat(small, 7, 8) })
				t.Set(s, dst, 5)
				checkLandmarks(t, s, "a fill of bytes", dst, func(int) []byte { return sample.Repeat(small, 5) })
				check.OK(t.Copy(s, dst, src))
				checkLandmarks(t, s, "a copy", dst, func(i int) []byte { return landmark(i, 10) })
				if t.Offers(&sdk.OpCopyStrided.Operation) {
					checkLargeStrided(t, s, dst, src)
				}
				if t.Has(sdk.CapCapture) {
					t.RunAsGraph(s, func() { t.Set(s, dst, 6) })
					checkLandmarks(t, s, "a graph's fill", dst, func(int) []byte { return sample.Repeat(small, 6) })
					t.RunAsGraph(s, func() { check.OK(t.Copy(s, dst, src)) })
					checkLandmarks(t, s, "a graph's copy", dst, func(i int) []byte { return landmark(i, 10) })
				}
				if t.Has(sdk.CapPeer) {
					other := t.Peer()
					theirs := other.Memory(sample.Large)
					setLandmarks(other, other.Stream(), theirs, 30)
					check.OK(t.CopyPeer(s, dst, other.Ordinal, theirs))
					checkLandmarks(t, s, "a peer copy", dst, func(i int) []byte { return landmark(i, 30) })
				}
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
	// The same file lies all along the range. Its size is no power of two, so that no two landmarks are the same bytes.
	harness.Rule("backend.large.repeated-piece", sdk.CapDurableMemory,
		"Every operation reaches offsets past 4 GiB in a range of pieces, however little memory the device has.", func(t *harness.Trial) {
			if t.HasFeature(feature.LargeMemory) || t.IsRealAccelerator() {
				return // Other cases have real memory of that size, and a GPU's memory may be short because others have it.
			}
			const pieces = 33
			m, err := t.Alloc(130<<20, sdk.AllocOptions{Shareable: true})
			if errors.Is(err, sdk.ErrOutOfMemory) {
				return
			}
			file := t.Share(t.Keep(check.Get(m, err), 1))
			m, err = t.Alloc(pieces*file.Size, sdk.AllocOptions{Growing: true})
			if errors.Is(err, sdk.ErrOutOfMemory) {
				return
			}
			r := t.Keep(check.Get(m, err), 0)
			for range pieces {
				piece, err := t.OpenMemory(file)
				if errors.Is(err, sdk.ErrOutOfMemory) {
					return // A device may count each mapping as memory.
				}
				_, err = harness.Ask(t, sdk.OpPlace, sdk.ReadOnly, 0, r.Slice(r.Size, file.Size), sdk.Region{Memory: check.Get(piece, err), Size: 1})
				check.OK(t.Free(piece))
				if errors.Is(err, sdk.ErrOutOfMemory) {
					return
				}
				check.OK(err)
				r.Size += file.Size
			}
			t.Protect(r, sdk.ReadWrite)
			checkOffsets(t, t.Stream(), r)
		}).With(feature.PlacedMemory).Slowly(),
}
