package conformance

import (
	"errors"
	"slices"

	"github.com/backplane/backplane/sdk"
)

// placedCapacity has room for a few pieces, however far a GPU rounds them up.
const placedCapacity = 64 << 20

func (t *trial) reserve() sdk.Region {
	return t.keep(get(t.Alloc(placedCapacity, sdk.AllocOptions{Growing: true})), placedCapacity)
}

// placePiece puts piece at offset in whole, and frees its own handle.
func (t *trial) placePiece(whole sdk.Region, offset int64, piece sdk.Region, p sdk.Protection) {
	_, err := ask(t, sdk.OpPlace, p, 0, whole.Slice(offset, 1), piece)
	ok(errors.Join(err, t.Free(piece.Memory)))
}

// placeNew fills the start of a new range with new pieces. It returns the part that they cover, and their files.
func (t *trial) placeNew() (r sdk.Region, files []sdk.SharedMemory) {
	whole := t.reserve()
	r = whole.Slice(0, 0)
	for _, size := range []int64{sdk.PlacementUnit, 2<<20 + sdk.PlacementUnit, sdk.PlacementUnit} {
		piece := sdk.Region{Memory: get(t.Alloc(size, sdk.AllocOptions{Shareable: true})), Size: size}
		shared := t.share(piece)
		t.placePiece(whole, r.Size, piece, sdk.ReadWrite)
		r.Size, files = r.Size+shared.Size, append(files, shared)
	}
	return r, files
}

// placeAgain does what a restarted plugin does with those files.
func (t *trial) placeAgain(files []sdk.SharedMemory, p sdk.Protection) sdk.Region {
	whole := t.reserve()
	r := whole.Slice(0, 0)
	for _, shared := range files {
		t.placePiece(whole, r.Size, sdk.Region{Memory: get(t.OpenMemory(shared)), Size: shared.Size}, p)
		r.Size += shared.Size
	}
	return r
}

var placementCases = []Case{
	rule("backend.placement.pieces", sdk.CapDurableMemory, "Pieces that are placed side by side are one run of memory, and are the memory of their files.", func(t *trial) {
		s := t.stream()
		first, files := t.placeNew()
		want := noise(first.Size, 1)
		ok(t.Write(t.ctx, s, first, want))
		again := t.placeAgain(files, sdk.ReadWrite)
		t.holds(s, "the same pieces in another range", again, want)
		t.set(s, again, 3)
		t.holds(s, "the first range, after the other was filled", first, repeat(first.Size, 3))
	}).with(placedMemory),
	rule("backend.placement.protect", sdk.CapDurableMemory, "Read-only memory keeps its contents, shows what another mapping writes, and can be made writable.", func(t *trial) {
		s := t.stream()
		first, files := t.placeNew()
		again, size := t.placeAgain(files, sdk.ReadOnly), first.Size
		t.set(s, first, 1)
		t.sync(s)
		get(ask(t, sdk.OpProtect, sdk.ReadOnly, 0, first.Slice(0, 1)))
		t.holds(s, "memory that was made read-only", first, repeat(size, 1))
		t.holds(s, "memory that was placed as read-only", again, repeat(size, 1))
		get(ask(t, sdk.OpProtect, sdk.ReadWrite, 0, again.Slice(0, 1)))
		t.set(s, again, 2)
		t.holds(s, "read-only memory, after a write through another mapping", first, repeat(size, 2))
	}).with(placedMemory),
	rule("backend.placement.capture", sdk.CapDurableMemory|sdk.CapCapture, "Writes to read-only memory can be captured, and replayed once it is writable.", func(t *trial) {
		s := t.stream()
		_, files := t.placeNew()
		r, want := t.placeAgain(files, sdk.ReadOnly), noise(small, 1)
		src := t.holding(s, want)
		g := t.capture(s, func() {
			t.set(s, r, 1)
			ok(t.Fill(s, r.Slice(small, 8), 0x05040302, 4))
			ok(t.Fill(s, r.Slice(small+2, 4), 0x0706, 2))
			t.set(s, r.Slice(small+3, 1), 8)
			ok(t.Copy(s, r.Slice(0, small), src))
			ok(t.Copy(s, r.Slice(1, 5), src.Slice(2, 5)))
		})
		get(ask(t, sdk.OpProtect, sdk.ReadWrite, 0, r.Slice(0, 1)))
		ok(t.LaunchGraph(s, g))
		copy(want[1:], want[2:7])
		t.holds(s, "the memory", r, slices.Concat(want, []byte{2, 3, 6, 8, 6, 7, 4, 5}, repeat(r.Size-small-8, 1)))
	}).with(placedMemory),
	rule("backend.placement.address", sdk.CapDurableMemory, "Growing memory lies at the address that was asked for, or is refused as out of range.", func(t *trial) {
		// The host asks for addresses such as these, which a machine need not have.
		opts := sdk.AllocOptions{Growing: true, Address: 0x4300_0000_0000 + uint64(t.rng.IntN(1<<14))*sdk.AddressUnit}
		had := false
		for _, size := range []int64{placedCapacity, sdk.PlacementUnit} { // The addresses are free again afterwards.
			t.apart("taking addresses", func(t *trial) {
				m, err := t.Alloc(size, opts)
				if !had && errors.Is(err, sdk.ErrOutOfRange) {
					return
				}
				had = true
				got := t.addressOf(t.keep(get(m, err), 1))
				expect(got == opts.Address, "the memory lies at %#x, not at %#x", got, opts.Address)
				if m, err = t.Alloc(size, opts); err == nil {
					t.keep(m, size)
				}
				refused("asking for addresses that are taken", err, sdk.ErrOutOfRange)
			})
		}
	}).with(placedMemory),
}
