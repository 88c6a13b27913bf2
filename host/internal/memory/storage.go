package memory

import (
	"context"
	"sync/atomic"

	"github.com/backplane/backplane/host/internal/damage"
	"github.com/backplane/backplane/host/internal/order"
)

// Storage is the memory behind one or more buffers. Each buffer, graph and loan that needs the memory holds a
// reference to the storage. The embedded resource counts those references, and knows the queued work that uses the memory.
type Storage struct {
	order.Resource
	// The storage starts Offset bytes into Segment. Segment is nil for a storage of zero bytes.
	Segment *Segment
	Offset  int64

	heap   *Heap
	origin Origin
	// size is how many bytes of the segment belong to the storage. For memory that grows, that is the capacity.
	size int64
	// counted is the storage's share of [Stats.Allocated]. The heap's mutex guards it.
	counted int64
	// ownRecord is the damage record that the ledger has unless UseRecord has given the ledger another.
	ownRecord *damage.Record
	// exposed is set once the program has the address of the memory, which the host can never take back. keepsSegment
	// is set if the storage holds a reference to its segment, so that the address stays valid after a loss.
	exposed, keepsSegment atomic.Bool
	// site is the call stack of the allocation. It is nil unless the program has asked for leak reports.
	site []uintptr
}

// Device returns the storage's device.
func (st *Storage) Device() *order.Device { return st.heap.Device }

// Heap returns the heap that counts the storage.
func (st *Storage) Heap() *Heap { return st.heap }

// Origin returns where the storage's memory came from.
func (st *Storage) Origin() Origin { return st.origin }

// Size returns how many bytes the storage has, which may be more than were asked for.
func (st *Storage) Size() int64 { return st.size }

// Pinned reports whether the storage is host memory.
func (st *Storage) Pinned() bool { return st.heap.kind != DeviceMemory }

// UseRecord makes a new storage keep its damage in r. It is for data that outlives one storage, such as durable memory.
func (st *Storage) UseRecord(r *damage.Record) { st.Ledger.Record = r }

// Part returns a new storage for size bytes at offset in st, which the caller releases. The new storage counts as
// written by s. origin must keep st alive until the part is given back.
func (st *Storage) Part(s *order.Stream, offset, size int64, origin Origin) *Storage {
	st.heap.mu.Lock()
	defer st.heap.mu.Unlock()
	part := st.heap.newStorageLocked(s, origin)
	part.Segment, part.Offset, part.size = st.Segment, st.Offset+offset, size
	part.Inherited = st.Inherited
	return part
}

// ReadyEverywhere makes the first use of st on any other stream come after the work that s has been given so far.
// st was allocated on s, and nobody else has st yet. The caller has entered the device.
func (st *Storage) ReadyEverywhere(ctx context.Context, s *order.Stream) error {
	switch {
	case st.Inherited.Stream == s:
		st.Inherited = s.End() // Other streams wait for that work as they would for a previous user's.
	case s.IsAside():
		return st.Wait(ctx) // The program cannot order its streams after a stream that it does not know.
	}
	return nil
}

// Release gives up a reference. After the last one, the memory goes back to its origin as soon as the queued work on
// it allows. Release waits for no work, but it may call the deleter of a tensor that was imported.
func (st *Storage) Release() {
	// A Storage is recycled with a count of one reference, so the holder of the last reference leaves the count alone.
	if !st.Refs.Sole() {
		if !st.Refs.Release() {
			return
		}
		st.Refs.Reset()
	}
	st.Ledger.Withdraw()
	var room [4]order.Position
	if st.origin.Effort() != Cached {
		st.giveBackAfter(st.Pending(room[:0]))
		return
	}
	// A block goes back to the cache of the stream that it came from. That stream's later work runs after the
	// block's uses there, so only the uses on other streams have to finish first.
	lastUse, elsewhere := st.SplitUses(room[:0])
	if len(elsewhere) == 0 {
		st.recycle(lastUse)
	} else {
		st.Device().After(elsewhere, func() { st.recycle(lastUse) })
	}
}

// giveBackAfter gives memory that is not cached back to its origin, once the streams have passed the busy positions.
func (st *Storage) giveBackAfter(busy []order.Position) {
	if st.origin.Effort() == Quick && len(busy) == 0 {
		st.Device().OutsideCapture(st.Discard)
	} else {
		st.Device().DisposeAfter(busy, st.Discard)
	}
}

// Discard is Release for the only holder of a storage that is not cached, and that no queued work uses. Unlike
// Release, it gives the memory back at once even during a capture.
func (st *Storage) Discard() {
	st.unexpose()
	st.origin.GiveBack(order.Position{})
	st.origin = nowhere{} // So recycle has nothing more to give back.
	st.recycle(order.Position{})
}

// recycle keeps the empty Storage for a later allocation. If the memory is cached, recycle also gives it back to its
// origin.
func (st *Storage) recycle(lastUse order.Position) {
	h, origin := st.heap, st.origin
	st.unexpose()
	st.Reset()
	st.Segment, st.origin = nil, nil
	st.Ledger.Record = st.ownRecord
	st.ownRecord.Renew()

	h.mu.Lock()
	origin.GiveBack(lastUse)
	h.countLocked(st, -st.counted)
	h.observeLocked(nil)
	h.keepUnusedLocked(st)
	h.mu.Unlock()
}

// soon runs task, which releases st, on another goroutine. It is safe on any thread, even inside a driver's callback.
func (st *Storage) soon(task func()) {
	if st.origin.Effort() == Cached {
		st.Device().Post(task)
	} else {
		st.Device().Dispose(task)
	}
}
