package memory

import (
	"errors"
	"fmt"
	"slices"

	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/conformance/internal/feature"
	"github.com/backplane/backplane/conformance/internal/harness"
	"github.com/backplane/backplane/conformance/internal/sample"
	"github.com/backplane/backplane/sdk"
)

// placedCapacity has room for a few pieces, however far a GPU rounds them up.
const placedCapacity = 64 << 20

// placeNew fills the start of a new range with new pieces. It returns the part that they cover, and their files.
func placeNew(t *harness.Trial) (r sdk.Region, files []sdk.SharedMemory) {
	r = t.Reserve(placedCapacity).Slice(0, 0)
	for _, size := range []int64{sdk.PlacementUnit, 2<<20 + sdk.PlacementUnit, sdk.PlacementUnit} {
		piece, shared := t.Piece(size)
		t.Place(r, r.Size, piece, sdk.ReadWrite)
		r.Size, files = r.Size+shared.Size, append(files, shared)
	}
	return r, files
}

// placeAgain opens the files of placeNew and places their pieces in a new range, as a restarted plugin does.
func placeAgain(t *harness.Trial, files []sdk.SharedMemory, p sdk.Protection) sdk.Region {
	return placeMore(t, t.Reserve(placedCapacity).Slice(0, 0), files, p)
}

// placeMore opens the files and places their pieces after r, which is the usable part of a range. It returns that part
// as it is afterwards.
func placeMore(t *harness.Trial, r sdk.Region, files []sdk.SharedMemory, p sdk.Protection) sdk.Region {
	for _, shared := range files {
		piece := sdk.Region{Memory: check.Get(t.OpenMemory(shared)), Size: shared.Size}
		if t.Rand.IntN(4) == 0 { // The piece must not bring its protection along.
			t.Protect(piece, sdk.ReadOnly)
		}
		t.Place(r, r.Size, piece, p)
		r.Size += shared.Size
	}
	return r
}

// Placement checks the extension that places pieces of durable memory side by side in a range of addresses.
var Placement = []harness.Case{
	harness.Rule("backend.placement.pieces", sdk.CapDurableMemory,
		"Pieces that are placed side by side are one run of memory, and are the memory of their files.", func(t *harness.Trial) {
			s := t.Stream()
			first, files := placeNew(t)
			want := sample.Noise(first.Size, 1)
			check.OK(t.Write(t.Ctx, s, first, want))
			again := placeAgain(t, files, sdk.ReadWrite)
			t.Expect(s, "the same pieces in another range", again, want)
			t.Set(s, again, 3)
			t.Expect(s, "the first range, after the other was filled", first, sample.Repeat(first.Size, 3))
		}).With(feature.PlacedMemory),
	harness.Rule("backend.placement.protect", sdk.CapDurableMemory,
		"Read-only memory keeps its contents, shows what another mapping writes, and can be made writable.", func(t *harness.Trial) {
			s := t.Stream()
			first, files := placeNew(t)
			again, size := placeAgain(t, files, sdk.ReadOnly), first.Size
			t.Set(s, first, 1)
			t.Sync(s)
			t.Protect(first, sdk.ReadOnly)
			t.Expect(s, "memory that was made read-only", first, sample.Repeat(size, 1))
			t.Expect(s, "memory that was placed as read-only", again, sample.Repeat(size, 1))
			t.Protect(again, sdk.ReadWrite)
			t.Set(s, again, 2)
			t.Expect(s, "read-only memory, after a write through another mapping", first, sample.Repeat(size, 2))
		}).With(feature.PlacedMemory),
	harness.Rule("backend.placement.read-only", sdk.CapDurableMemory,
		"Work of every kind that writes read-only memory fails and changes nothing. A GPU shows that only in a plugin process.",
		checkReadOnly).With(feature.PlacedMemory),
	harness.Rule("backend.placement.many", sdk.CapDurableMemory,
		"Dozens of pieces keep their contents when they are placed, fill a range to its end, and outlive the range.", func(t *harness.Trial) {
			s := t.Stream()
			var pieces []sdk.Region
			var files []sdk.SharedMemory
			var want []byte
			for i := range t.Rounds(4, 40) {
				piece, shared := t.Piece(sdk.PlacementUnit * harness.Pick[int64](t, 1, 1, 2, 3, 33))
				data := sample.Noise(shared.Size, byte(i))
				t.Store(s, t.Opened(shared, shared.Size), data)
				// A region names its whole allocation, however little of that it covers.
				pieces = append(pieces, []sdk.Region{piece, piece.Slice(0, 1), piece.Slice(piece.Size-1, 1)}[i%3])
				files, want = append(files, shared), append(want, data...)
			}
			t.Apart("with all the pieces placed", func(t *harness.Trial) {
				r := t.Reserve(int64(len(want))).Slice(0, 0)
				for i, piece := range pieces {
					t.Place(r, r.Size, piece, sdk.ReadWrite)
					r.Size += files[i].Size
					t.Shareable(s, sample.Noise(sdk.PlacementUnit, 99)) // It may get what the piece's handle had.
				}
				t.Expect(s, "the range", r, want)
				t.Protect(r, sdk.ReadOnly)
				t.Protect(r, sdk.ReadWrite)
				t.Store(s, r, t.Scramble(want))
			})
			for i, shared := range files {
				t.Expect(s, fmt.Sprintf("piece number %d, after its range was freed,", i), t.Opened(shared, shared.Size), want[:shared.Size])
				want = want[shared.Size:]
			}
		}).With(feature.PlacedMemory),
	harness.Rule("backend.placement.twice", sdk.CapDurableMemory,
		"One file may be placed twice in a range, and a piece that does not fit is refused and changes nothing.", func(t *harness.Trial) {
			s := t.Stream()
			first, files := placeNew(t)
			twice, size := placeAgain(t, []sdk.SharedMemory{files[0], files[0]}, sdk.ReadWrite), files[0].Size
			t.Store(s, twice.Slice(size, size), sample.Noise(size, 1))
			t.Expect(s, "the first place of a file, after a write to the second,", twice.Slice(0, size), sample.Noise(size, 1))
			large, _ := t.Piece(placedCapacity)
			_, err := harness.Ask(t, sdk.OpPlace, sdk.ReadWrite, 0, first.Slice(first.Size, 1), large)
			check.OK(t.Free(large.Memory))
			check.That(err != nil, "a piece was placed past the end of its range")
			t.ExpectFillWorks(s, "the range, with a piece that fits,", placeMore(t, first, files[:1], sdk.ReadWrite), 2)
		}).With(feature.PlacedMemory),
	harness.Rule("backend.placement.apart", sdk.CapDurableMemory,
		"The protection of a piece or of a handle leaves every other as writable as it was.", func(t *harness.Trial) {
			s := t.Stream()
			first, files := placeNew(t)
			mixed := placeAgain(t, files[:1], sdk.ReadWrite)
			end := placeMore(t, mixed, files[1:2], sdk.ReadOnly).Size
			all, opened := placeMore(t, mixed.Slice(0, end), files[2:], sdk.ReadWrite), t.Opened(files[0], files[0].Size)
			t.Protect(opened, sdk.ReadOnly)
			t.ExpectFillWorks(s, "a piece before a read-only one", mixed, 1)
			t.ExpectFillWorks(s, "a piece after a read-only one", all.Slice(end, all.Size-end), 2)
			t.ExpectFillWorks(s, "pieces that are read-only elsewhere", first, 3)
			t.Expect(s, "a range of writable and read-only pieces", all, sample.Repeat(all.Size, 3))
			t.ExpectFillWorks(s, "a file that is read-only through another handle", t.Opened(files[0], files[0].Size), 4)
			t.Expect(s, "the read-only handle", opened, sample.Repeat(opened.Size, 4))
			t.Protect(all, sdk.ReadWrite)
			t.Protect(opened, sdk.ReadWrite)
			t.ExpectFillWorks(s, "a range that had a read-only piece", all, 5)
			t.ExpectFillWorks(s, "a handle that was read-only", opened, 6)
			t.Apart("with memory that is freed while it is read-only", func(t *harness.Trial) {
				placeAgain(t, files, sdk.ReadOnly)
				t.Protect(t.Opened(files[0], files[0].Size), sdk.ReadOnly)
			})
			t.ExpectFillWorks(s, "a later handle", t.Opened(files[0], files[0].Size), 7)
			t.ExpectFillWorks(s, "a later range", placeAgain(t, files, sdk.ReadWrite), 8)
		}).With(feature.PlacedMemory),
	harness.Rule("backend.placement.in-use", sdk.CapDurableMemory,
		"A piece can be placed while work uses the pieces before it, freeing its handle waits for no work, and reads go on during protection.",
		func(t *harness.Trial) {
			s, issued := t.Stream(), t.Issued()
			r, files := placeNew(t)
			piece, _ := t.Piece(sdk.PlacementUnit)
			t.Set(s, r, 0)
			open := t.Gate(s)
			t.Set(s, r, 1)
			harness.WhileHeld(open, func() { check.Get(harness.Ask(t, sdk.OpPlace, sdk.ReadWrite, 0, r.Slice(r.Size, piece.Size), piece)) })
			t.Expect(s, "what was filled while a piece was placed", r, sample.Repeat(r.Size, 1))
			open = t.Gate(s)
			t.Set(s, r, 2)
			freeing := t.InBackground(func() { check.OK(t.Free(piece.Memory)); issued() })
			check.That(freeing.ReturnsIn(t.Timeout/3), "freeing the handle of a placed piece waited for a held stream")
			open()
			t.Sync(s)

			reader, copied := placeAgain(t, files, sdk.ReadWrite), t.Memory(r.Size)
			change := func(i int) { t.Protect(reader, sdk.Protection(1-i%2)) }
			read := func(int) {
				check.OK(t.Copy(s, copied, reader))
				t.Expect(s, "a copy that was made while the protection changed", copied.Slice(r.Size-small, small), sample.Repeat(small, 2))
			}
			threads := []func(int){change, read}
			if t.Info.Accelerator { // There the host keeps the two apart.
				threads = []func(int){func(i int) { change(i); read(i) }}
			}
			check.Together(len(threads), func(thread int) {
				for i := range t.Rounds(4, 40) {
					threads[thread](i)
				}
			})
		}).With(feature.PlacedMemory),
	harness.Rule("backend.placement.peer", sdk.CapDurableMemory|sdk.CapPeer,
		"A peer reads pieces that were placed or protected since its last copy from their range.", func(t *harness.Trial) {
			s, other := t.Stream(), t.Peer()
			first, files := placeNew(t)
			want, theirs, copied := sample.Noise(first.Size, 1), other.Stream(), other.Memory(small)
			t.Store(s, first, want)
			r := t.Reserve(placedCapacity).Slice(0, 0)
			expect := func(after string) {
				for _, at := range []int64{0, r.Size - small} {
					check.OK(other.CopyPeer(theirs, copied, t.Ordinal, r.Slice(at, small)))
					other.Expect(theirs, fmt.Sprintf("a peer's copy from offset %d after %s", at, after), copied, want[at:at+small])
				}
			}
			for i, p := range []sdk.Protection{sdk.ReadWrite, sdk.ReadOnly, sdk.ReadWrite} {
				r = placeMore(t, r, files[i:i+1], p)
				expect("a piece was placed")
				t.Protect(r, sdk.ReadOnly+sdk.ReadWrite-p)
				expect("the protection changed")
			}
			t.Protect(r, sdk.ReadWrite)
			check.OK(t.CopyPeer(s, r.Slice(0, small), other.Ordinal, copied))
			t.Expect(s, "a copy from the peer", r.Slice(0, small), want[r.Size-small:])
		}).With(feature.PlacedMemory),
	harness.Rule("backend.placement.accounting", sdk.CapDurableMemory|sdk.CapMemoryInfo,
		"Freeing a range of pieces that were made, opened and grown gives back exactly what they took.", func(t *harness.Trial) {
			size := min(2*harness.MemorySlack, freeMemory(t)/16) &^ 0x1FFFFF
			var before, after int64
			for range 5 { // Other programs may use the device meanwhile, so one good try is enough.
				before = freeMemory(t)
				t.Apart("placing", func(t *harness.Trial) {
					piece, file := t.Piece(size)
					made, opened := t.Reserve(4*size), t.Reserve(4*size)
					t.Place(made, 0, piece, sdk.ReadWrite)
					placeMore(t, opened.Slice(0, 0), []sdk.SharedMemory{file}, sdk.ReadWrite)
					t.Grow(made, 2*size)
					t.Grow(opened, 2*size)
				})
				after = freeMemory(t)
				if max(after-before, before-after) < size/2 {
					return
				}
			}
			check.Failf("%d bytes were free at first, and %d after pieces of %d bytes came and went", before, after, size)
		}).With(feature.PlacedMemory),
	harness.Rule("backend.placement.overlap", sdk.CapDurableMemory,
		"Addresses that are partly taken are refused, and the memory there stays as it is.", func(t *harness.Trial) {
			const unit = sdk.AddressUnit
			s, start := t.Stream(), 0x4380_0000_0000+uint64(t.Rand.IntN(1<<14))*unit
			m, err := t.Alloc(2*unit, sdk.AllocOptions{Growing: true, Address: start})
			if errors.Is(err, sdk.ErrOutOfRange) {
				return // The machine lacks those addresses.
			}
			r := t.Keep(check.Get(m, err), small)
			piece, _ := t.Piece(sdk.PlacementUnit)
			t.Place(r, 0, piece, sdk.ReadWrite)
			t.Store(s, r, sample.Noise(small, 1))
			check.That(t.AddressOf(r) == start, "the memory moved when a piece was placed")
			for _, c := range []struct{ from, units int64 }{{0, 1}, {1, 1}, {-1, 2}, {1, 2}, {-1, 4}} {
				m, err := t.Alloc(c.units*unit, sdk.AllocOptions{Growing: true, Address: start + uint64(c.from*unit)})
				if err == nil {
					t.Keep(m, small)
				}
				check.Refused(fmt.Sprintf("asking for units %d to %d, of which 0 and 1 are taken,", c.from, c.from+c.units-1), err, sdk.ErrOutOfRange)
			}
			t.Expect(s, "the memory at those addresses", r, sample.Noise(small, 1))
			for _, free := range []uint64{start - unit, start + 2*unit} {
				check.During("next to the addresses that are taken", func() { t.MemoryOf(unit, sdk.AllocOptions{Growing: true, Address: free}) })
			}
		}).With(feature.PlacedMemory),
	harness.Rule("backend.placement.taken", sdk.CapDurableMemory,
		"An address that anyone has taken is refused with any options, and one that cannot be had is never replaced by another.",
		checkTakenAddresses).With(feature.PlacedMemory),
	harness.Rule("backend.placement.hundreds", sdk.CapDurableMemory,
		"A range takes hundreds of pieces, and a device hundreds of ranges and of handles for one file.",
		checkHundredsOfMappings).With(feature.PlacedMemory),
	harness.Rule("backend.placement.large", sdk.CapDurableMemory,
		"A piece may have more than 4 GiB, and another can be placed after it.", func(t *harness.Trial) {
			s := t.Stream()
			first, head := t.Piece(1<<32 + sdk.PlacementUnit)
			second, tail := t.Piece(1 << 20)
			r := t.Reserve(head.Size + tail.Size)
			t.Place(r, 0, first, sdk.ReadOnly)
			t.Place(r, head.Size, second, sdk.ReadOnly)
			t.Protect(r, sdk.ReadWrite)
			checkOffsets(t, s, r)
			t.Store(s, r.Slice(head.Size, small), sample.Noise(small, 1))
			t.Expect(s, "the second piece", t.Opened(tail, small), sample.Noise(small, 1))
		}).With(feature.LargeMemory).With(feature.PlacedMemory).Slowly(),
	harness.Rule("backend.placement.capture", sdk.CapDurableMemory|sdk.CapCapture,
		"Writes to read-only memory can be captured, and replayed once it is writable.", func(t *harness.Trial) {
			s := t.Stream()
			_, files := placeNew(t)
			r, want := placeAgain(t, files, sdk.ReadOnly), sample.Noise(small, 1)
			src := t.MemoryWith(s, want)
			g := t.Capture(s, func() {
				t.Set(s, r, 1)
				check.OK(t.Fill(s, r.Slice(small, 8), 0x05040302, 4))
				check.OK(t.Fill(s, r.Slice(small+2, 4), 0x0706, 2))
				t.Set(s, r.Slice(small+3, 1), 8)
				check.OK(t.Copy(s, r.Slice(0, small), src))
				check.OK(t.Copy(s, r.Slice(1, 5), src.Slice(2, 5)))
			})
			t.Protect(r, sdk.ReadWrite)
			check.OK(t.LaunchGraph(s, g))
			copy(want[1:], want[2:7])
			t.Expect(s, "the memory", r, slices.Concat(want, []byte{2, 3, 6, 8, 6, 7, 4, 5}, sample.Repeat(r.Size-small-8, 1)))
			for _, r := range []sdk.Region{r.Slice(0, small), t.Opened(files[1], small)} {
				for _, w := range slices.DeleteFunc(t.Writers(s, r), func(w harness.Writer) bool { return w.Direct || w.Name == "a library call" }) {
					t.Store(s, r, want)
					check.OK(w.Queue(s))
					result := t.Contents(s, r)
					t.Store(s, r, want)
					t.Protect(r, sdk.ReadOnly)
					var g sdk.Graph
					check.During("capturing "+w.Name, func() { g = t.Capture(s, func() { check.OK(w.Queue(s)) }) })
					t.Protect(r, sdk.ReadWrite)
					check.OK(t.LaunchGraph(s, g))
					t.Expect(s, "the result of "+w.Name+" that was captured while the memory was read-only", r, result)
				}
			}
		}).With(feature.PlacedMemory),
	harness.Rule("backend.placement.address", sdk.CapDurableMemory,
		"Growing memory lies at the address that was asked for, or is refused as out of range.", func(t *harness.Trial) {
			// The host asks for addresses such as these, which a machine need not have.
			opts := sdk.AllocOptions{Growing: true, Address: 0x4300_0000_0000 + uint64(t.Rand.IntN(1<<14))*sdk.AddressUnit}
			had := false
			for _, size := range []int64{placedCapacity, sdk.PlacementUnit} { // The addresses are free again afterwards.
				t.Apart("taking addresses", func(t *harness.Trial) {
					m, err := t.Alloc(size, opts)
					if !had && errors.Is(err, sdk.ErrOutOfRange) {
						return
					}
					had = true
					got := t.AddressOf(t.Keep(check.Get(m, err), 1))
					check.That(got == opts.Address, "the memory lies at %#x, not at %#x", got, opts.Address)
					if size == placedCapacity {
						whole := sdk.Region{Memory: m, Size: small}
						t.Grow(whole, small)
						t.ExpectFillWorks(t.Stream(), "the memory", whole, 1)
						check.That(t.AddressOf(whole) == opts.Address, "the memory moved when it grew")
					}
					m, err = t.Alloc(size, opts)
					if err == nil {
						t.Keep(m, size)
					}
					check.Refused("asking for addresses that are taken", err, sdk.ErrOutOfRange)
				})
			}
		}).With(feature.PlacedMemory),
}
