package harness

import (
	"errors"

	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/internal/sys/shm"
	"github.com/backplane/backplane/sdk"
)

// Reserve returns a new range of addresses. None of it can be used before it is grown, or pieces are placed in it.
func (t *Trial) Reserve(capacity int64) sdk.Region {
	return t.MemoryOf(capacity, sdk.AllocOptions{Growing: true})
}

// FreeAddress returns an address such as the host asks for, or zero if the device or the machine lacks it. Where the suite can
// see for itself that the address is free, the device must not refuse it.
func (t *Trial) FreeAddress() uint64 {
	if !t.Offers(&sdk.OpPlace.Operation) {
		return 0
	}
	address := 0x4280_0000_0000 + uint64(t.Rand.IntN(1<<14))*sdk.AddressUnit
	m, err := t.Alloc(sdk.AddressUnit, sdk.AllocOptions{Growing: true, Address: address})
	if !errors.Is(err, sdk.ErrOutOfRange) {
		check.OK(t.Free(check.Get(m, err)))
		return address
	}
	if t.SharesAddresses() {
		if own, err := shm.SparseAt(uintptr(address), sdk.AddressUnit); err == nil {
			check.OK(own.Close())
			check.Failf("the address %#x is free, and was refused as out of range", address)
		}
	}
	return 0
}

// SharesAddresses reports whether the device's kernels have the addresses of this process.
func (t *Trial) SharesAddresses() bool {
	return !t.Info.Accelerator && !t.IsIsolated() && t.Info.DLPack.Type.IsHost()
}

// RangeOptions returns each set of options with which the device can make a range of addresses. Those that have an address all
// have the same, so only one such range can exist at a time.
func (t *Trial) RangeOptions() []sdk.AllocOptions {
	return append(t.rangeOptionsAt(0), t.PlacedRangeOptions()...)
}

// PlacedRangeOptions returns those of [Trial.RangeOptions] that have an address.
func (t *Trial) PlacedRangeOptions() []sdk.AllocOptions {
	if address := t.FreeAddress(); address != 0 {
		return t.rangeOptionsAt(address)
	}
	return nil
}

func (t *Trial) rangeOptionsAt(address uint64) []sdk.AllocOptions {
	options := []sdk.AllocOptions{{Growing: true, Address: address}}
	if t.Has(sdk.CapSharedMemory) && t.Info.DLPack.Type.IsHost() {
		options = append(options, sdk.AllocOptions{Growing: true, Address: address, Shareable: true})
	}
	return options
}

// Grow makes the first size bytes of r usable.
func (t *Trial) Grow(r sdk.Region, size int64) {
	check.Get(Ask(t, sdk.OpGrow, struct{}{}, 0, r.Slice(0, size)))
}

// Piece returns shareable memory for [Trial.Place], which frees it, and the memory's file. The file's Size is
// how much of a range the piece takes, since the backend may round it up.
func (t *Trial) Piece(size int64) (sdk.Region, sdk.SharedMemory) {
	piece := sdk.Region{Memory: check.Get(t.Alloc(size, sdk.AllocOptions{Shareable: true})), Size: size}
	shared := t.Share(piece)
	check.That(shared.Size >= size, "memory of %d bytes is named as %d", size, shared.Size)
	return piece, shared
}

// Place puts piece at offset in whole. It then frees the piece's own handle, which the range must not depend on.
func (t *Trial) Place(whole sdk.Region, offset int64, piece sdk.Region, p sdk.Protection) {
	_, err := Ask(t, sdk.OpPlace, p, 0, whole.Slice(offset, piece.Size), piece)
	check.OK(errors.Join(err, t.Free(piece.Memory)))
}

// Protect sets the protection of all that is usable in the allocation of r. It names one byte at either end of r.
func (t *Trial) Protect(r sdk.Region, p sdk.Protection) {
	check.Get(Ask(t, sdk.OpProtect, p, 0, r.Slice(Pick(t, 0, r.Size-1), 1)))
}

// gpuPage is the unit in which GPUs map memory. Memory that grows past it consists of two mappings there.
const gpuPage = 2 << 20

// across returns the offset at which size bytes start if they are to lie on both sides of seam.
func across(t *Trial, seam, size int64) int64 {
	return t.Aligned(max(seam-size/2, 0) / Margin * Margin)
}

// GrownMemory is a [Variant.Allocate] whose memory lies across the point where it has grown.
func GrownMemory(t *Trial, size int64) sdk.Region {
	start := across(t, gpuPage, size)
	r := t.Reserve(2*gpuPage + size + 1<<16)
	t.Grow(r, gpuPage)
	t.Grow(r, start+size)
	return r.Slice(start, size)
}

// PlacedMemory is a [Variant.Allocate] whose memory lies across two placed pieces.
func PlacedMemory(t *Trial, size int64) sdk.Region {
	first, head := t.Piece(sdk.PlacementUnit)
	second, tail := t.Piece((size/sdk.PlacementUnit + 2) * sdk.PlacementUnit)
	r := t.Reserve(head.Size + tail.Size)
	t.Place(r, 0, first, sdk.ReadWrite)
	t.Place(r, head.Size, second, sdk.ReadWrite)
	return r.Slice(across(t, head.Size, size), size)
}

// OpenedMemory is a [Variant.Allocate] whose memory was opened from its file.
func OpenedMemory(t *Trial, size int64) sdk.Region {
	return t.Opened(t.Share(t.MemoryOf(size, sdk.AllocOptions{Shareable: true})), size)
}

// BorrowedMemory is a [Variant.Allocate] whose memory is borrowed, for a device with stable addresses. Where addresses
// are pointers, it starts inside its owner's allocation, as a part of another library's pool does.
func BorrowedMemory(t *Trial, size int64) sdk.Region {
	var start int64
	if !t.Info.DLPack.Type.HasHandles() {
		start = max(Margin, t.Info.ImportAlignment)
		if t.Aligned(start) != start {
			start = 0
		}
	}
	return t.Borrowed(t.Loan(t.MemoryOf(start+size, sdk.AllocOptions{}))+uintptr(start), size)
}

// MemoryKinds returns, by name, a [Variant.Allocate] for each kind of memory that the device has.
func (t *Trial) MemoryKinds() map[string]func(t *Trial, size int64) sdk.Region {
	kinds := map[string]func(*Trial, int64) sdk.Region{"plain": nil}
	if t.Has(sdk.CapSharedMemory) {
		kinds["shareable"] = func(t *Trial, size int64) sdk.Region {
			return t.MemoryOf(size, sdk.AllocOptions{Shareable: true})
		}
	}
	if t.Has(sdk.CapDurableMemory) {
		kinds["opened"] = OpenedMemory
	}
	if t.Has(sdk.CapDLPack | sdk.CapStableAddresses) {
		kinds["borrowed"] = BorrowedMemory
	}
	if t.Offers(&sdk.OpGrow.Operation) {
		kinds["grown"] = GrownMemory
	}
	if t.Offers(&sdk.OpPlace.Operation) {
		kinds["placed"] = PlacedMemory
	}
	return kinds
}
