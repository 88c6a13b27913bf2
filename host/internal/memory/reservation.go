package memory

import (
	"github.com/backplane/backplane/host/internal/alloc"
	"github.com/backplane/backplane/sdk"
)

// Reservation is one segment's share of [Stats.Reserved], which is what the heap's limit bounds. If the segment can
// grow, the mutex of its Mapping guards the reservation.
type Reservation struct {
	Heap  *Heap
	bytes int64
}

// Add calls take, which gets that many more bytes from the backend, and counts them. If the heap's limit has no room
// for the bytes, Add gives [sdk.ErrOutOfMemory] and does not call take.
func (r *Reservation) Add(bytes int64, take func() error) error {
	h := r.Heap
	if bytes > 0 && !h.tryReserve(bytes) {
		return sdk.ErrOutOfMemory
	}
	if err := take(); err != nil {
		h.unreserve(bytes)
		return err
	}
	r.bytes += bytes
	return nil
}

// Set makes the reservation that many bytes, whatever the limit is. It is for memory that exists already, such as
// durable memory that a new plugin maps again. No limit may take such memory from the program.
func (r *Reservation) Set(bytes int64) {
	r.Heap.mu.Lock()
	defer r.Heap.mu.Unlock()
	r.Heap.stats.Reserved += bytes - r.bytes
	r.bytes = bytes
}

// Close gives the bytes back to the heap, once the segment is freed.
func (r *Reservation) Close() { r.Heap.unreserve(r.bytes) }

func (h *Heap) tryReserve(bytes int64) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	if limit := h.limit.Load(); limit > 0 && h.stats.Reserved+bytes > limit {
		return false
	}
	h.stats.Reserved += bytes
	h.stats.BackendAllocations++
	return true
}

func (h *Heap) unreserve(bytes int64) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.stats.Reserved -= bytes
	h.trimAt -= bytes
}

// RoundToMapping returns how much of the device's memory size bytes really take, if they can grow or be shared.
func (h *Heap) RoundToMapping(size int64) int64 {
	unit, _ := h.Device.Info.Properties.Int(sdk.PropMappingUnit)
	return alloc.RoundUp(size, max(unit, 1))
}
