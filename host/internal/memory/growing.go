package memory

import "github.com/backplane/backplane/sdk"

// growing is the backing of a segment that has the addresses of its whole capacity from the start. The backend puts
// memory behind more of those addresses when the program asks, so the data never moves.
type growing struct {
	Fixed
	reserved Reservation
}

// AllocGrowing returns a storage of size bytes that can grow in place up to capacity. The caller releases the
// storage, and has entered the device.
func (h *Heap) AllocGrowing(size, capacity int64) (*Storage, error) {
	d := h.Device
	if capacity > MaxAllocation {
		return nil, sdk.Errorf(sdk.ErrOutOfMemory, "no device has addresses for %s", ByteSize(capacity))
	}
	// A GPU's growing memory is in several pieces, which one descriptor cannot name. So only host memory is shareable.
	m, err := d.Driver.Alloc(capacity, sdk.AllocOptions{Growing: true, Shareable: d.Mapped && d.Info.DLPack.Type.IsHost()})
	if err != nil {
		return nil, err
	}
	backing := &growing{reserved: Reservation{Heap: h}}
	backing.Fixed = backing.reserved.Close
	st := h.StorageOf(nil, h.AdoptSegment(m, capacity, backing), 0)
	if err := st.Grow(size); err != nil {
		st.Release()
		return nil, err
	}
	return st, nil
}

// Grow implements [Backing].
func (g *growing) Grow(st *Storage, size int64) error {
	d, seg := st.Device(), st.Segment
	seg.Mapping.Lock()
	defer seg.Mapping.Unlock()
	if size <= st.Usable() {
		return nil
	}
	err := g.reserved.Add(st.heap.RoundToMapping(size)-g.reserved.bytes, func() error {
		grow := sdk.Call{Op: &sdk.OpGrow.Operation, Regions: []sdk.Region{{Memory: seg.Memory, Size: size}}}
		return d.Driver.Invoke(d.Instance.Context(), &grow)
	})
	if err == nil {
		st.Extend(size)
	}
	return err
}

// Grow makes at least the first size bytes of a storage that can grow usable. When memory is short, Grow blocks as
// an allocation does. The caller has entered the device.
func (st *Storage) Grow(size int64) error {
	h := st.heap
	if size > h.Capacity() {
		return h.ErrFull(size, nil)
	}
	err := h.retryWhenScarce(size, func() error { return st.Segment.Backing.Grow(st, size) })
	if err == nil {
		st.Ledger.Record.Grow(size)
	}
	return err
}

// Usable returns how many bytes a storage that can grow has grown to.
func (st *Storage) Usable() int64 {
	st.heap.mu.Lock()
	defer st.heap.mu.Unlock()
	return st.counted
}

// Extend is how a backing says that at least the first size bytes of st are usable now.
func (st *Storage) Extend(size int64) {
	st.heap.mu.Lock()
	defer st.heap.mu.Unlock()
	if size > st.counted {
		st.heap.countLocked(st, size-st.counted)
		st.heap.observeLocked(nil)
	}
}
