package durable

import (
	"context"
	"errors"
	"weak"

	"github.com/backplane/backplane/host/internal/alloc"
	"github.com/backplane/backplane/host/internal/memory"
	"github.com/backplane/backplane/host/internal/order"
	"github.com/backplane/backplane/internal/driver"
	"github.com/backplane/backplane/internal/sys/scarce"
	"github.com/backplane/backplane/internal/sys/shm"
	"github.com/backplane/backplane/sdk"
)

// needPlacement returns an error unless the device can place pieces at given addresses, and protect them.
func needPlacement(d *order.Device) error {
	_, err := driver.Find(d.Info.Operations, &sdk.OpPlace.Operation)
	return err
}

// placed is the backing of a segment in whose addresses the pieces of durable memory are placed, side by side.
type placed struct {
	device *order.Device
	// of is weak, so that the garbage collector can have a Memory that the program has forgotten.
	of weak.Pointer[Memory]
	// growing is set if the memory may have more than one piece.
	growing bool

	// The mutex of the segment's Mapping guards the fields below.

	reserved memory.Reservation
	// pieces counts the pieces that have been placed, and end is the offset after the last of them.
	pieces int
	end    int64
	// only is a second descriptor of the one piece of a plugin's memory that cannot grow. An export through DLPack needs
	// it to map the memory in this process, even after the Memory is closed.
	only sdk.SharedMemory
}

// placedIn returns the backing of seg, or nil if seg is one whole allocation on a device that cannot place memory.
func placedIn(seg *memory.Segment) *placed {
	p, _ := seg.Backing.(*placed)
	return p
}

// Grow implements [memory.Backing].
func (p *placed) Grow(st *memory.Storage, size int64) error {
	m := p.of.Value()
	if m == nil {
		return errClosed
	}
	return m.grow(st, size)
}

// Share implements [memory.Backing].
func (p *placed) Share(*memory.Segment) (sdk.SharedMemory, error) {
	if p.growing {
		return sdk.SharedMemory{}, sdk.Errorf(sdk.ErrUnsupported,
			"durable memory that grows is in pieces, and cannot be mapped in this process; share a copy of it")
	}
	f, err := shm.Dup(p.only.File)
	if err != nil {
		return sdk.SharedMemory{}, scarce.Error(err)
	}
	return sdk.SharedMemory{File: f, Size: p.only.Size}, nil
}

// Close implements [memory.Backing].
func (p *placed) Close() {
	p.reserved.Close()
	if p.only.File != nil {
		p.device.Log("close durable", p.only.File.Close())
	}
}

// place puts piece after the pieces that seg has so far. allocation is the backend's handle for size bytes of the piece.
// place frees that handle, since the segment keeps the piece from now on. The caller holds the mutex of seg's Mapping.
func (p *placed) place(seg *memory.Segment, allocation sdk.Memory, size int64, piece sdk.SharedMemory) (err error) {
	d := p.device
	defer func() { d.Log("free", d.Driver.Free(allocation)) }()
	if d.Mapped && !p.growing && p.only.File == nil {
		p.only.Size = piece.Size
		if p.only.File, err = shm.Dup(piece.File); err != nil {
			return scarce.Error(err)
		}
	}
	at := sdk.Region{Memory: seg.Memory, Offset: p.end, Size: 1}
	call := protectionCall(sdk.OpPlace, seg.Mapping.Protection, at, sdk.Region{Memory: allocation, Size: size})
	if err := d.Driver.Invoke(d.Instance.Context(), call); err != nil {
		return err
	}
	p.pieces++
	p.end += piece.Size
	return nil
}

// mapPieces places the known pieces that st does not have yet, and makes their bytes usable.
func mapPieces(st *memory.Storage, known contents) error {
	seg := st.Segment
	p := placedIn(seg)
	if p == nil {
		return nil
	}
	seg.Mapping.Lock()
	defer seg.Mapping.Unlock()
	for _, piece := range known.pieces[min(p.pieces, len(known.pieces)):] {
		allocation, err := p.device.Driver.OpenMemory(piece)
		if err != nil {
			return err
		}
		if err := p.place(seg, allocation, piece.Size, piece); err != nil {
			return err
		}
		p.reserved.Set(p.end)
	}
	st.Extend(known.size)
	return nil
}

// reserveAddresses returns a storage that has the addresses of the memory's whole capacity, and none of its pieces yet.
// The backend chooses the addresses if address is zero. The caller releases the storage.
func (m *Memory) reserveAddresses(heap *memory.Heap, address uint64, state order.WriteState) (*memory.Storage, error) {
	d := heap.Device
	addresses, err := d.Driver.Alloc(alloc.RoundUp(m.Capacity, sdk.PlacementUnit), sdk.AllocOptions{Growing: true, Address: address})
	if err != nil {
		return nil, err
	}
	backing := &placed{device: d, of: weak.Make(m), growing: m.Growing, reserved: memory.Reservation{Heap: heap}}
	seg := heap.AdoptSegment(addresses, m.Capacity, backing)
	seg.Mapping.Protection = protectionOf(state)
	return m.storageOf(heap, seg, 0, state), nil
}

func (m *Memory) storageOf(heap *memory.Heap, seg *memory.Segment, usable int64, state order.WriteState) *memory.Storage {
	st := heap.StorageOf(nil, seg, usable)
	st.UseRecord(m.record)
	st.SetWriteState(state)
	return st
}

// mapOn maps existing memory on the device of heap, and returns it as a storage that the caller releases.
func (m *Memory) mapOn(heap *memory.Heap, known contents, state order.WriteState) (st *memory.Storage, err error) {
	switch lacking := needPlacement(heap.Device); {
	case lacking == nil:
		st, err = m.placeOn(heap, known, state)
	case m.Growing || state == order.Sealed:
		err = lacking
	default:
		st, err = m.openWholeOn(heap, known, state)
	}
	if errors.Is(err, sdk.ErrOutOfMemory) {
		return nil, heap.ErrFull(known.size, err)
	}
	return st, err
}

// openWholeOn is mapOn for a device that cannot place memory. The memory is then one piece.
func (m *Memory) openWholeOn(heap *memory.Heap, known contents, state order.WriteState) (*memory.Storage, error) {
	allocation, err := heap.Device.Driver.OpenMemory(known.pieces[0])
	if err != nil {
		return nil, err
	}
	reserved := &memory.Reservation{Heap: heap}
	reserved.Set(known.pieces[0].Size)
	return m.storageOf(heap, heap.AdoptSegment(allocation, known.size, memory.Fixed(reserved.Close)), known.size, state), nil
}

// placeOn is mapOn for a device that can place memory. It puts the pieces at the addresses that they have always had.
func (m *Memory) placeOn(heap *memory.Heap, known contents, state order.WriteState) (*memory.Storage, error) {
	d := heap.Device
	st, err := m.reserveAddresses(heap, m.Address, state)
	if errors.Is(err, sdk.ErrOutOfRange) { // An earlier mapping at those addresses may be about to be freed.
		ctx, cancel := context.WithTimeout(d.Instance.Context(), memory.ScarcityWait)
		defer cancel()
		_ = d.CatchUp(ctx) // The next try shows whether that was enough.
		st, err = m.reserveAddresses(heap, m.Address, state)
	}
	if errors.Is(err, sdk.ErrOutOfRange) && !d.Instance.Isolated() && !m.imported {
		st, err = m.reserveAddresses(heap, 0, state) // A linked device that was lost may keep the addresses for good.
	}
	if errors.Is(err, sdk.ErrOutOfRange) {
		return nil, sdk.Errorf(sdk.ErrUnavailable,
			"the memory must keep its address, and may be mapped in that process already: %w", sdk.AsError(err).Err)
	} else if err != nil {
		return nil, err
	}
	if err := mapPieces(st, known); err != nil {
		st.Release()
		return nil, err
	}
	return st, nil
}
