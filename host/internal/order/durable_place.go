package order

import (
	"cmp"
	"context"
	"errors"
	"math/rand/v2"
	"weak"

	"github.com/backplane/backplane/host/internal/alloc"
	"github.com/backplane/backplane/host/internal/damage"
	"github.com/backplane/backplane/internal/base/lock"
	"github.com/backplane/backplane/internal/driver"
	"github.com/backplane/backplane/internal/sys/scarce"
	"github.com/backplane/backplane/internal/sys/shm"
	"github.com/backplane/backplane/sdk"
)

// Durable memory needs addresses that are free in every later process too. On amd64 nothing else
// goes between Go's heap, which starts at random below 2^46, and a position-independent program.
const windowStart, windowEnd = 0x4400_0000_0000, 0x5400_0000_0000

// durableWindow starts at random, so that the memory of two programs is unlikely to overlap in a third.
var durableWindow = struct {
	// The mutex guards the addresses.
	lock.Mutex[lock.Leaf]
	alloc.Addresses
}{Addresses: alloc.Addresses{Start: windowStart, End: windowEnd, Next: windowStart + rand.Uint64N((windowEnd-windowStart)/sdk.AddressUnit)*sdk.AddressUnit}}

func roundUp(size, unit int64) int64 { return (size + unit - 1) / unit * unit }

// takeAddresses takes the range at wanted, or any if that is zero. It returns zero if it cannot.
func takeAddresses(wanted uint64, capacity int64) uint64 {
	durableWindow.Lock()
	defer durableWindow.Unlock()
	size := uint64(roundUp(capacity, sdk.AddressUnit))
	switch {
	case wanted == 0:
		return durableWindow.Take(size)
	case durableWindow.TakeAt(wanted, size):
		return wanted
	}
	return 0
}

func putAddresses(start uint64) {
	durableWindow.Lock()
	defer durableWindow.Unlock()
	durableWindow.Put(start)
}

// placesMemory says why the device cannot place and protect memory, if it cannot.
func (d *Device) placesMemory() error {
	_, err := driver.Find(d.Info.Operations, &sdk.OpPlace.Operation)
	return err
}

// Alloc gives the zero Durable size bytes. It can grow if capacity is not zero. The caller has entered the device.
func (m *Durable) Alloc(d *Device, size, capacity int64) error {
	h := &d.Memory
	if size > h.capacity() || capacity > maxAllocation {
		return h.errFull(max(size, capacity), nil)
	}
	m.record = new(damage.Record)
	m.layout = layout{hardware: d.hardware(), Capacity: max(size, capacity), Growing: capacity != 0}
	if err := d.placesMemory(); err != nil {
		if m.Growing {
			return err
		}
		return m.allocUnplaced(d)
	}
	st, err := m.reserveFirst(d)
	if err != nil {
		return err
	}
	m.owner = st
	if err := st.Grow(size); err != nil {
		return errors.Join(err, m.Close())
	}
	return nil
}

// reserveFirst chooses the memory's addresses.
func (m *Durable) reserveFirst(d *Device) (*Storage, error) {
	if address := takeAddresses(0, m.Capacity); address != 0 {
		if st, err := m.reserve(d, address, writable); err == nil {
			m.Address, m.ownAddress = address, true
			return st, nil
		}
		putAddresses(address) // Not every machine and driver has them.
	}
	return m.reserve(d, 0, writable)
}

// allocUnplaced is Alloc on a device that can only share a whole allocation.
func (m *Durable) allocUnplaced(d *Device) error {
	h := &d.Memory
	st, err := h.retryWhenScarce(m.Capacity, func() (*Storage, error) { return h.uncached(nil, m.Capacity, sdk.AllocOptions{Shareable: true}) })
	if err != nil {
		return err
	}
	piece, err := d.shareDurably(st.Segment.Memory)
	if err != nil {
		st.Release()
		return err
	}
	st.useRecord(m.record)
	m.owner, m.pieces = st, []sdk.SharedMemory{piece}
	m.size.Store(m.Capacity)
	return nil
}

func (d *Device) shareDurably(m sdk.Memory) (sdk.SharedMemory, error) {
	shared, err := d.Driver.ShareMemory(m)
	if err == nil && shared.File == nil {
		err = sdk.Errorf(sdk.ErrInternal, "the backend shared durable memory without a file")
	}
	return shared, err
}

// placed is a segment's part in durable memory.
type placed struct {
	// of is weak, so that a Durable which is forgotten can be collected.
	of weak.Pointer[Durable]
	// growing is set if it may have more than one piece.
	growing bool

	// The mutex of the segment's Mapping guards the fields below. pieces counts those that are in place, and
	// end is the offset after them.
	pieces int
	end    int64
	// only is the one piece of a plugin's memory that cannot grow, for mapping it in this process.
	only sdk.SharedMemory
}

// reserve returns storage, which the caller releases, that has the memory's addresses and none of its pieces.
func (m *Durable) reserve(d *Device, address uint64, a access) (*Storage, error) {
	memory, err := d.Driver.Alloc(roundUp(m.Capacity, sdk.PlacementUnit), sdk.AllocOptions{Growing: true, Address: address})
	if err != nil {
		return nil, err
	}
	st := d.Memory.adoptGrowing(memory, m.Capacity)
	st.useRecord(m.record)
	st.Segment.placed, st.Segment.Mapping.Protection = &placed{of: weak.Make(m), growing: m.Growing}, a.protection()
	st.access.Store(uint32(a))
	return st, nil
}

// mapOn returns the memory on d, which the caller releases.
func (m *Durable) mapOn(d *Device, known contents, a access) (*Storage, error) {
	st, err := m.tryMapOn(d, known, a)
	if errors.Is(err, sdk.ErrOutOfMemory) {
		return nil, d.Memory.errFull(known.size, err)
	}
	return st, err
}

func (m *Durable) tryMapOn(d *Device, known contents, a access) (*Storage, error) {
	if err := d.placesMemory(); err != nil {
		if m.Growing || a == sealed {
			return nil, err
		}
		memory, err := d.Driver.OpenMemory(known.pieces[0])
		if err != nil {
			return nil, err
		}
		taken := known.pieces[0].Size
		d.Memory.reserveAnyway(taken)
		seg := d.adoptSegment(memory, known.size, func() { d.Memory.unreserve(taken) })
		st := d.Memory.adopt(nil, seg, known.size)
		st.useRecord(m.record)
		st.access.Store(uint32(a))
		return st, nil
	}
	st, err := m.reserve(d, m.Address, a)
	if errors.Is(err, sdk.ErrOutOfRange) { // An earlier mapping may be on its way out.
		ctx, cancel := context.WithTimeout(d.Instance.Context(), scarcityWait)
		defer cancel()
		_ = d.catchUp(ctx) // The next try says whether that was enough.
		st, err = m.reserve(d, m.Address, a)
	}
	if errors.Is(err, sdk.ErrOutOfRange) && !d.Instance.Isolated() && !m.imported {
		st, err = m.reserve(d, 0, a) // The linked device that was lost may still have the addresses.
	}
	if errors.Is(err, sdk.ErrOutOfRange) {
		return nil, sdk.Errorf(sdk.ErrUnavailable, "the memory must keep its address, and may be mapped in that process already: %w", sdk.AsError(err).Err)
	} else if err != nil {
		return nil, err
	}
	if err := st.catchUp(known); err != nil {
		st.Release()
		return nil, err
	}
	return st, nil
}

// catchUp maps the pieces that st lacks.
func (st *Storage) catchUp(known contents) error {
	d, seg := st.Device(), st.Segment
	if seg.placed == nil {
		return nil
	}
	seg.Mapping.Lock()
	defer seg.Mapping.Unlock()
	for _, piece := range known.pieces[min(seg.placed.pieces, len(known.pieces)):] {
		opened, err := d.Driver.OpenMemory(piece)
		if err != nil {
			return err
		}
		if err := st.placeLocked(opened, piece.Size, piece); err != nil {
			return err
		}
		st.countPiecesLocked()
	}
	st.extendLocked(known.size)
	return nil
}

// countPiecesLocked counts all that the pieces of st really take as reserved. They exist, whatever the limit is.
func (st *Storage) countPiecesLocked() {
	seg := st.Segment
	st.heap.reserveAnyway(seg.placed.end - seg.reserved)
	seg.reserved = seg.placed.end
}

// placeLocked puts memory, a handle for size bytes of piece, after the pieces so far, and frees the handle.
func (st *Storage) placeLocked(memory sdk.Memory, size int64, piece sdk.SharedMemory) (err error) {
	d, p := st.Device(), st.Segment.placed
	defer func() { d.Note("free", d.Driver.Free(memory)) }()
	if d.Mapped && !p.growing && p.only.File == nil {
		p.only.Size = piece.Size
		if p.only.File, err = shm.Dup(piece.File); err != nil {
			return scarce.Error(err)
		}
	}
	at := sdk.Region{Memory: st.Segment.Memory, Offset: p.end, Size: 1}
	place := protectionCall(sdk.OpPlace, st.Segment.Mapping.Protection, at, sdk.Region{Memory: memory, Size: size})
	if err := d.Driver.Invoke(d.Instance.Context(), place); err != nil {
		return err
	}
	p.pieces, p.end = p.pieces+1, p.end+piece.Size
	return nil
}

// tryGrow makes size bytes usable through st.
func (m *Durable) tryGrow(st *Storage, size int64) error {
	m.mu.Lock()
	if m.spare == st && size <= m.Size() {
		known := m.contentsLocked()
		m.files.Retain()
		m.mu.Unlock()
		defer m.releaseFiles(st.Device())
		return st.catchUp(known)
	}
	defer m.mu.Unlock()
	switch err := st.refuseWrite(false); {
	case size <= m.Size() && m.owner == st:
		return nil
	case err != nil:
		return err
	case m.owner != st:
		return cmp.Or(st.Device().Instance.Err(), errDurableClosed)
	}
	seg := st.Segment
	seg.Mapping.Lock()
	defer seg.Mapping.Unlock()
	if have := seg.placed.end; size > have {
		// Each piece takes a descriptor, and a call at every restart, so they get larger.
		ample := min(max(size, have+have/4), m.Capacity)
		err := m.addPieceLocked(ample - have)
		if errors.Is(err, sdk.ErrOutOfMemory) && ample > size {
			err = m.addPieceLocked(size - have)
		}
		if err != nil {
			return err
		}
	}
	st.extendLocked(size)
	m.size.Store(size)
	m.updateSpareLocked()
	return nil
}

// addPieceLocked needs the mutex of the owner's Mapping too.
func (m *Durable) addPieceLocked(size int64) error {
	size = roundUp(size, sdk.PlacementUnit)
	err := m.owner.reserveLocked(m.owner.Device().roundToMapping(size), func() error { return m.placeNewPieceLocked(size) })
	m.owner.countPiecesLocked() // A backend that declares no unit may have rounded the piece up further.
	return err
}

func (m *Durable) placeNewPieceLocked(size int64) error {
	d := m.owner.Device()
	memory, err := d.Driver.Alloc(size, sdk.AllocOptions{Shareable: true})
	if err != nil {
		return err
	}
	piece, err := d.shareDurably(memory)
	if err != nil {
		return cmp.Or(err, d.Driver.Free(memory))
	}
	if err := m.owner.placeLocked(memory, size, piece); err != nil {
		return cmp.Or(err, piece.File.Close())
	}
	m.pieces = append(m.pieces, piece)
	return nil
}

// ShareLocked names a plugin's segment, so that this process can map it. The caller closes the file, and
// holds the mutex of the segment's Mapping.
func (d *Device) ShareLocked(seg *Segment) (sdk.SharedMemory, error) {
	switch {
	case seg.placed == nil:
		return d.Driver.ShareMemory(seg.Memory)
	case seg.placed.growing:
		return sdk.SharedMemory{}, sdk.Errorf(sdk.ErrUnsupported, "durable memory that grows is in pieces, and cannot be mapped in this process; share a copy of it")
	}
	f, err := shm.Dup(seg.placed.only.File)
	if err != nil {
		return sdk.SharedMemory{}, scarce.Error(err)
	}
	return sdk.SharedMemory{File: f, Size: seg.placed.only.Size}, nil
}
