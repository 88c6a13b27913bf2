package order

import (
	"sync/atomic"

	"github.com/backplane/backplane/dlpack"
	"github.com/backplane/backplane/host/internal/alloc"
	"github.com/backplane/backplane/host/internal/damage"
	"github.com/backplane/backplane/sdk"
)

// Storage is the memory behind one or more buffers: a block of the cache, a whole segment, or a
// part of another storage.
type Storage struct {
	resource
	// Segment is nil if the storage is empty. Offset is into it.
	Segment *Segment
	Offset  int64

	heap  *Heap
	block *alloc.Block[*Segment] // Nil unless it is cached.
	lease lease
	// ledger knows the storage's damaged bytes. With sharesRecord, its record belongs to a Durable or a Temporary, and outlasts the storage.
	ledger       damage.Ledger
	sharesRecord bool
	// counted is the storage's share of the allocated bytes.
	counted int64
	// exposed is set once code outside knows the address for good. With keepsSegment, the storage has a
	// reference to the segment for that code.
	exposed, keepsSegment atomic.Bool
	// writing counts the writes between BeginWrite and their end.
	writing atomic.Int32
	// site is where it was allocated, if leaks are reported.
	site []uintptr
}

// Span is a range of a storage. It holds no reference.
type Span struct {
	Storage      *Storage
	Offset, Size int64
}

// Region returns s as the backend knows it.
func (s Span) Region() sdk.Region {
	if s.Size == 0 {
		return sdk.Region{}
	}
	return sdk.Region{Memory: s.Storage.Segment.Memory, Offset: s.Storage.Offset + s.Offset, Size: s.Size}
}

// Slice returns size bytes at offset in s.
func (s Span) Slice(offset, size int64) Span { return Span{s.Storage, s.Offset + offset, size} }

// Overlaps reports whether two spans of one device share a byte. Those of different segments can,
// if the same memory was imported twice, or exported and then imported.
func (s Span) Overlaps(other Span) bool {
	a, b := s.Region(), other.Region()
	if a.Size == 0 || b.Size == 0 {
		return false
	}
	if a.Memory != b.Memory {
		ours, theirs := s.Storage.Segment.knownAddress(), other.Storage.Segment.knownAddress()
		if ours == 0 || theirs == 0 {
			return false
		}
		b.Offset += int64(theirs - ours)
	}
	return a.Offset < b.Offset+b.Size && b.Offset < a.Offset+a.Size
}

func (seg *Segment) knownAddress() uintptr { return max(seg.borrowedAt, seg.Address.Load()) }

// Bytes returns the memory of a pinned span.
func (s Span) Bytes() []byte {
	if s.Size == 0 {
		return nil
	}
	r := s.Region()
	return s.Storage.Segment.Pages[r.Offset : r.Offset+r.Size : r.Offset+r.Size]
}

// Device returns the storage's device.
func (st *Storage) Device() *Device { return st.heap.dev }

// Pinned reports whether it is host memory.
func (st *Storage) Pinned() bool { return st.heap.kind != deviceMemory }

// useRecord gives a new storage the record of the memory that it stands for.
func (st *Storage) useRecord(r *damage.Record) { st.ledger.Record, st.sharesRecord = r, true }

// Expose keeps the memory mapped until the storage is released, whatever happens to the device.
// The caller has entered the device.
func (st *Storage) Expose() {
	if st.Segment != nil && !st.keepsSegment.Swap(true) {
		st.exposed.Store(true)
		st.ledger.Record.Share()
		st.Segment.object.TryRetain() // It is open, since both the storage and the device are.
	}
}

// Publish says that other libraries see the storage at address, so that an import of that address shares its damage.
// The storage is not empty, and its address is stable.
func (st *Storage) Publish(address uintptr) {
	if !st.ledger.Published() {
		st.publish(address)
	}
}

func (st *Storage) publish(address uintptr) {
	d, size := st.Device(), st.Segment.Size
	switch {
	case st.block != nil:
		size = st.block.Size
	case st.lease.backing != nil:
		size = st.lease.size
	}
	where := d.Info.DLPack
	if st.Pinned() {
		where = dlpack.Device{Type: dlpack.CPU}
	}
	base := address - uintptr(st.Offset)
	if st.Segment.listedAt.Load() == nil {
		st.Segment.listedAt.Store(new(addressOn(where, base, base)))
	}
	st.ledger.Publish(addressOn(where, base, address), size, &d.journal)
}

// addressOn returns the damage package's name for an address on a device. base is where the address's allocation starts.
func addressOn(where dlpack.Device, base, address uintptr) damage.Address {
	switch {
	case where.Type.IsHost():
		where = dlpack.Device{Type: dlpack.CPU}
	case where.Type.HasHandles():
		return damage.Address{Device: where, Handle: base, Offset: address - base}
	}
	return damage.Address{Device: where, Offset: address}
}

// ExposeToKernels is Expose for the address that kernels see. One in a plugin process ends with that process.
func (st *Storage) ExposeToKernels() {
	if !st.Device().Instance.Isolated() {
		st.Expose()
	} else if st.Segment != nil {
		st.exposed.Store(true)
	}
}

// Release gives up a reference. After the last, the memory is reused once the work on it has
// finished. It waits for no work, but may call the deleter of a tensor that was imported.
func (st *Storage) Release() {
	// The last reference stays counted, since this Storage is recycled with one.
	if !st.refs.Sole() {
		if !st.refs.Release() {
			return
		}
		st.refs.Reset()
	}
	st.ledger.Withdraw()
	if st.lease.backing != nil { // The backing knows nothing of these uses.
		st.heap.dev.after(st.pending(nil, position.finished), func() { st.recycle(0) })
		return
	}
	// Later work on the stream that the block is cached for runs after its uses there, so only
	// other streams are waited for.
	var room [4]position
	others, after := room[:0], uint64(0)
	for _, u := range st.uses {
		switch {
		case u.finished():
		case u.stream == st.inherited.stream && u.seq != unbounded && u.stream.refs.Open():
			after = u.seq
		default:
			others = append(others, u.position)
		}
	}
	if len(others) == 0 && (st.block != nil || st.Segment == nil) {
		st.recycle(after)
	} else {
		st.recycleAfter(others, after)
	}
}

func (st *Storage) recycleAfter(others []position, after uint64) {
	d, recycle := st.heap.dev, func() { st.recycle(after) }
	switch {
	case st.block != nil || st.Segment == nil:
		d.after(others, recycle)
	case st.Segment.freesAtOnce && len(others) == 0:
		d.OutsideCapture(recycle)
	default:
		d.disposeAfter(others, recycle)
	}
}

// recycle puts the block back in the cache, or frees the segment. after is the latest use on the
// stream that the block was cached for.
func (st *Storage) recycle(after uint64) {
	h, seg, b, home := st.heap, st.Segment, st.block, st.inherited.stream
	if st.exposed.Load() {
		st.exposed.Store(false)
		if st.keepsSegment.Swap(false) {
			seg.object.Release()
		}
	}
	if st.lease.backing != nil {
		st.lease.backing.Release()
		st.lease = lease{}
	} else if b == nil && seg != nil {
		seg.object.Close()
		st.access.Store(uint32(writable))
	}
	if st.strayed.Load() {
		st.strayed.Store(false)
	}
	clear(st.uses)
	st.uses, st.index, st.inherited, st.Segment, st.block = st.uses[:0], nil, position{}, nil, nil
	if st.sharesRecord {
		st.ledger.Record, st.sharesRecord = new(damage.Record), false
	}
	st.ledger.Record.Renew()
	h.mu.Lock()
	if b != nil {
		if b.Segment.Pool() != h.poolOf(home) {
			after = 0 // That stream has finished meanwhile, and its cache was handed on.
		}
		h.blocks.Park(b, after)
	}
	h.stats.Allocated -= st.counted
	if h.dev.trace != nil {
		h.observeLocked(sdk.Region{})
	}
	h.keepSpareLocked(st)
	h.mu.Unlock()
}
