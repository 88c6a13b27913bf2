package memory

import (
	"github.com/backplane/backplane/dlpack"
	"github.com/backplane/backplane/host/internal/damage"
)

// The methods here are for a storage whose address the host hands to the program, or to another library.

// Expose says that the program has the storage's address in this process. The memory then stays mapped until the
// storage is released, even if the device is lost. The caller has entered the device.
func (st *Storage) Expose() {
	if st.Segment != nil && !st.keepsSegment.Swap(true) {
		st.exposed.Store(true)
		st.Ledger.Record.Share()
		st.Segment.Object.TryRetain() // The segment is open, since both the storage and the device are.
	}
}

// ExposeToKernels is Expose for the address that kernels see. An address in a plugin process ends with that
// process, so there is nothing to keep mapped for it.
func (st *Storage) ExposeToKernels() {
	if !st.Device().Instance.Isolated() {
		st.Expose()
	} else if st.Segment != nil {
		st.exposed.Store(true)
	}
}

// unexpose undoes Expose, for a storage that has no holder any more.
func (st *Storage) unexpose() {
	if !st.exposed.Load() {
		return
	}
	st.exposed.Store(false)
	if st.keepsSegment.Swap(false) {
		st.Segment.Object.Release()
	}
}

// Publish says that other libraries see the storage at address, so that an import of that address shares the
// storage's damage. The storage is not empty, and its address never changes.
func (st *Storage) Publish(address uintptr) {
	if !st.Ledger.Published() {
		st.publish(address)
	}
}

func (st *Storage) publish(address uintptr) {
	where, base := st.Device().Info.DLPack, address-uintptr(st.Offset)
	if st.Pinned() {
		where = dlpack.Device{Type: dlpack.CPU}
	}
	if st.Segment.listedAt.Load() == nil {
		st.Segment.listedAt.Store(new(addressOn(where, base, base)))
	}
	st.Ledger.Publish(addressOn(where, base, address), st.size, &st.Device().Journal)
}

// CheckForeign returns an error if any of the size bytes at address is damaged. The bytes are another library's tensor on
// the device where, and belong to an allocation that starts at base.
func CheckForeign(where dlpack.Device, base, address uintptr, size int64) error {
	return damage.CheckAt(addressOn(where, base, address), size)
}

// addressOn returns an address on a device in the form that package damage takes. base is where the allocation starts.
func addressOn(where dlpack.Device, base, address uintptr) damage.Address {
	switch {
	case where.Type.IsHost():
		where = dlpack.Device{Type: dlpack.CPU}
	case where.Type.HasHandles():
		return damage.Address{Device: where, Handle: base, Offset: address - base}
	}
	return damage.Address{Device: where, Offset: address}
}
