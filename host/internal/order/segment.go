package order

import (
	"errors"
	"sync/atomic"

	"github.com/backplane/backplane/host/internal/damage"
	"github.com/backplane/backplane/internal/base/lock"
	"github.com/backplane/backplane/internal/base/ref"
	"github.com/backplane/backplane/internal/sys/scarce"
	"github.com/backplane/backplane/internal/sys/shm"
	"github.com/backplane/backplane/sdk"
)

// Segment is one allocation of the backend.
type Segment struct {
	Memory sdk.Memory
	Size   int64
	// Pages is the memory itself, if it is pinned.
	Pages []byte
	// Address is where this process sees the memory, once that has been asked.
	Address atomic.Uintptr
	Mapping Mapping

	object *ref.Object
	// listedAt is the address of the segment in the directory of package damage, once any part of it is there.
	listedAt atomic.Pointer[damage.Address]
	// borrowedAt is the address of memory that belongs to another library.
	borrowedAt uintptr
	// grown is how much of a growing segment is usable, and reserved how much memory that takes. The mutex of Mapping guards both.
	grown, reserved int64
	// placed is nil unless the segment is made of the pieces of durable memory.
	placed *placed
	// freesAtOnce is set if freeing it waits for neither the device nor a plugin.
	freesAtOnce bool
}

// Mapping is a plugin's segment in this process.
type Mapping struct {
	// The mutex guards the fields below, and is held while the segment is mapped.
	lock.Mutex[lock.Mapping]
	// Protection is the segment's, in the backend and here.
	Protection sdk.Protection
	// These two are nil until it is mapped. Unmap runs just before the segment is freed.
	Unmap   func() error
	Protect func(sdk.Protection) error
	// Local is the importer's handle for the memory.
	Local sdk.Memory
}

// adoptSegment takes over m. afterFree runs once m is freed.
func (d *Device) adoptSegment(m sdk.Memory, size int64, afterFree func()) *Segment {
	seg := &Segment{Memory: m, Size: size}
	seg.object = d.Objects.Add(func() (err error) {
		defer afterFree()
		if start := seg.listedAt.Load(); start != nil {
			damage.Unlist(*start, seg.Size)
		}
		if seg.Mapping.Unmap != nil {
			err = seg.Mapping.Unmap()
		}
		return errors.Join(err, d.Driver.Free(m))
	})
	return seg
}

// Borrow returns a span of m, which lies at address and belongs to another library. The span has size bytes, and
// starts lead bytes into m. giveBack runs once its storage is released and the work on it has finished.
func (s *Stream) Borrow(m sdk.Memory, address uintptr, lead, size int64, giveBack func()) Span {
	d := s.Device
	borrowing := damage.Borrow(addressOn(d.Info.DLPack, address, address+uintptr(lead)), lead, lead+size, &d.journal)
	seg := d.adoptSegment(m, lead+size, func() {
		borrowing.End()
		giveBack()
	})
	seg.borrowedAt, seg.freesAtOnce = address, true
	st := d.Memory.adopt(s, seg, 0)
	st.ledger.Borrowed = borrowing
	return Span{Storage: st, Offset: lead, Size: size}
}

// newSegment allocates from the backend, within the heap's limit.
func (h *Heap) newSegment(size int64, opts sdk.AllocOptions) (*Segment, error) {
	if h.kind != deviceMemory {
		return h.newPinnedSegment(size)
	}
	taken := size
	if opts.Shareable {
		taken = h.dev.roundToMapping(size)
	}
	seg, err := h.counted(taken, func() (sdk.Memory, error) { return h.dev.Driver.Alloc(size, opts) }, func() {})
	if err == nil {
		seg.Size = size
		seg.freesAtOnce = !h.splits() && !h.dev.Instance.Isolated()
	}
	return seg, err
}

func (h *Heap) newPinnedSegment(size int64) (*Segment, error) {
	d, mapPages := h.dev, shm.Private
	if !d.Has(sdk.CapDLPack) {
		mapPages = shm.New // The backend may be in another process.
	}
	var pages *shm.Mapping
	unmap := func() { d.Note("unmap", pages.Close()) }
	seg, err := h.counted(size, func() (m sdk.Memory, err error) {
		if pages, err = mapPages(size); err != nil {
			return 0, scarce.Error(err)
		}
		m, err = d.Driver.Pin(pages.Bytes)
		pages.CloseFile()
		if err != nil {
			unmap()
		}
		return m, err
	}, unmap)
	if err == nil {
		seg.Pages = pages.Bytes
	}
	return seg, err
}

// counted returns a segment for what get returns, and counts it as reserved until it is freed.
func (h *Heap) counted(size int64, get func() (sdk.Memory, error), afterFree func()) (*Segment, error) {
	if !h.reserve(size) {
		return nil, sdk.ErrOutOfMemory
	}
	m, err := get()
	if err != nil {
		h.unreserve(size)
		return nil, err
	}
	return h.dev.adoptSegment(m, size, func() {
		afterFree()
		h.unreserve(size)
	}), nil
}

// reserve counts bytes as taken from the backend, unless that passes the limit.
func (h *Heap) reserve(bytes int64) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	s := &h.stats
	if limit := h.limit.Load(); limit > 0 && s.Reserved+bytes > limit {
		return false
	}
	s.Reserved += bytes
	s.BackendAllocations++
	return true
}

// reserveAnyway is reserve for memory that the program has already, and that no limit may take from it.
func (h *Heap) reserveAnyway(bytes int64) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.stats.Reserved += bytes
}

// roundToMapping returns how much memory size bytes take, if they are growing or shareable.
func (d *Device) roundToMapping(size int64) int64 {
	unit, _ := d.Info.Properties.Int(sdk.PropMappingUnit)
	return roundUp(size, max(unit, 1))
}

func (h *Heap) unreserve(bytes int64) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.stats.Reserved -= bytes
	h.trimAt -= bytes
}
