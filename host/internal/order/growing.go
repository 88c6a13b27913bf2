package order

import (
	"github.com/backplane/backplane/sdk"
)

// AllocGrowing returns storage, which the caller releases, whose segment has the addresses of
// capacity bytes and the memory of size. The caller has entered the device.
func (h *Heap) AllocGrowing(size, capacity int64) (*Storage, error) {
	d := h.dev
	if capacity > maxAllocation {
		return nil, sdk.Errorf(sdk.ErrOutOfMemory, "no device has addresses for %s", ByteSize(capacity))
	}
	// A GPU's growing memory is in pieces, and one descriptor cannot name them.
	m, err := d.Driver.Alloc(capacity, sdk.AllocOptions{Growing: true, Shareable: d.Mapped && d.Info.DLPack.Type.IsHost()})
	if err != nil {
		return nil, err
	}
	st := h.adoptGrowing(m, capacity)
	if err := st.Grow(size); err != nil {
		st.Release()
		return nil, err
	}
	return st, nil
}

// adoptGrowing takes over m, which has addresses and no memory yet.
func (h *Heap) adoptGrowing(m sdk.Memory, capacity int64) *Storage {
	var seg *Segment
	seg = h.dev.adoptSegment(m, capacity, func() {
		h.unreserve(seg.reserved)
		if seg.placed != nil && seg.placed.only.File != nil {
			h.dev.Note("close durable", seg.placed.only.File.Close())
		}
	})
	return h.adopt(nil, seg, 0)
}

// Grow makes at least the first size bytes of growing storage usable. It blocks as an allocation
// does. The caller has entered the device.
func (st *Storage) Grow(size int64) error {
	h := st.heap
	if size > h.capacity() {
		return h.errFull(size, nil)
	}
	_, err := h.retryWhenScarce(size, func() (*Storage, error) { return nil, st.tryGrow(size) })
	if err == nil {
		st.ledger.Record.Grow(size)
	}
	return err
}

func (st *Storage) tryGrow(size int64) error {
	d, seg := st.Device(), st.Segment
	if seg.placed != nil {
		m := seg.placed.of.Value()
		if m == nil {
			return errDurableClosed
		}
		return m.tryGrow(st, size)
	}
	seg.Mapping.Lock()
	defer seg.Mapping.Unlock()
	if size <= seg.grown {
		return nil
	}
	err := st.reserveLocked(d.roundToMapping(size)-seg.reserved, func() error {
		return d.Driver.Invoke(d.Instance.Context(), &sdk.Call{Op: &sdk.OpGrow.Operation, Regions: []sdk.Region{{Memory: seg.Memory, Size: size}}})
	})
	if err == nil {
		st.extendLocked(size)
	}
	return err
}

// reserveLocked calls take, which gets that many more bytes from the backend, if the heap's limit allows them. It
// needs the mutex of the segment's Mapping, as extendLocked does.
func (st *Storage) reserveLocked(bytes int64, take func() error) error {
	if bytes > 0 && !st.heap.reserve(bytes) {
		return sdk.ErrOutOfMemory
	}
	if err := take(); err != nil {
		st.heap.unreserve(bytes)
		return err
	}
	st.Segment.reserved += bytes
	return nil
}

// extendLocked counts the first size bytes of st as usable.
func (st *Storage) extendLocked(size int64) {
	h, more := st.heap, size-st.Segment.grown
	if more <= 0 {
		return
	}
	st.Segment.grown = size
	h.mu.Lock()
	defer h.mu.Unlock()
	st.counted += more
	h.countLocked(more, sdk.Region{})
}
