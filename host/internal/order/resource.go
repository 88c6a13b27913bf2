package order

import (
	"context"
	"slices"
	"sync/atomic"

	"github.com/backplane/backplane/host/internal/damage"
	"github.com/backplane/backplane/internal/base/lock"
	"github.com/backplane/backplane/internal/base/ref"
)

// Resource is something that queued work uses: a storage, a module or a graph. Each of those embeds a Resource, and is
// destroyed only when its last reference is gone and the work that uses it has finished. A block of the cache is not
// destroyed, and can be reused sooner: see Inherited.
type Resource struct {
	// Refs counts the references. The owner destroys the resource when the last one goes.
	Refs ref.Count
	// Inherited.Stream is the resource's home: the stream whose cache the memory came from. It is nil for pinned
	// memory, for memory that is not cached, and for modules and graphs.
	//
	// Inherited.Seq is the latest work there of the memory's previous users, which may still be running. The home
	// stream can reuse the memory at once, since it keeps its own work in order. Any other stream must follow that
	// position before its first use.
	Inherited Position
	// Ledger knows the damaged bytes of a storage. It is unused in a module or a graph.
	Ledger damage.Ledger

	// strayed is set once a stream other than the home stream has used the resource.
	strayed atomic.Bool
	// producer is the stream that wrote the resource last, whether or not that write was captured.
	producer atomic.Pointer[Stream]
	// writeState is a [WriteState], and writing counts the writes that have begun and that no stream's count covers.
	writeState atomic.Uint32
	writing    atomic.Int32
	// reading counts the reads that no stream's count covers either: blocking ones, and peer copies that are being queued.
	reading atomic.Int32
	// pause is set while new work must wait for [Device.WhileUnused], which closes the channel afterwards.
	pause atomic.Pointer[chan struct{}]

	// mu guards uses and index.
	mu lock.Mutex[lock.Resource]
	// uses has an entry for each stream whose work uses the resource.
	uses []use
	// index finds a stream's entry in uses. It is nil while there are few entries.
	index map[*Stream]int
}

// use is one stream's latest operation on a resource. wrote is the number of that stream's latest write to it.
type use struct {
	Position
	wrote uint64
}

// Retain adds a reference for a caller that has one.
func (r *Resource) Retain() { r.Refs.Retain() }

// TryRetain adds a reference, unless none is left or Refs has been closed.
func (r *Resource) TryRetain() bool { return r.Refs.TryRetain() }

// SetProducer says that s is the stream that wrote r last.
func (r *Resource) SetProducer(s *Stream) {
	if r.producer.Load() != s { // Looking first saves an atomic store, which is slow.
		r.producer.Store(s)
	}
}

// onlyOn reports whether all work on r is on s, including the work of its previous users.
func (r *Resource) onlyOn(s *Stream) bool { return r.Inherited.Stream == s && !r.strayed.Load() }

// AddUse remembers that the operation at p uses r, and whether that operation writes r.
func (r *Resource) AddUse(p Position, writes bool) {
	if p.Stream != r.Inherited.Stream && !r.strayed.Load() {
		r.strayed.Store(true)
	}
	r.mu.Lock()
	u := r.useLocked(p.Stream)
	u.Seq = max(u.Seq, p.Seq)
	if writes {
		u.wrote = max(u.wrote, p.Seq)
		r.SetProducer(p.Stream)
	}
	r.mu.Unlock()
}

// useLocked returns the entry of s in uses, and adds one if need be.
func (r *Resource) useLocked(s *Stream) *use {
	if r.index == nil {
		for i := range r.uses {
			if r.uses[i].Stream == s {
				return &r.uses[i]
			}
		}
	} else if i, ok := r.index[s]; ok {
		return &r.uses[i]
	}
	if len(r.uses) == cap(r.uses) {
		r.compactLocked()
	}
	if r.index != nil {
		r.index[s] = len(r.uses)
	}
	r.uses = append(r.uses, use{Position: Position{Stream: s}})
	return &r.uses[len(r.uses)-1]
}

// compactLocked drops the uses that have finished, so that the list stays about as long as the number of streams at
// work. It leaves room for as many again, which keeps the average cost of adding a use constant.
func (r *Resource) compactLocked() {
	const few = 8
	r.uses = slices.DeleteFunc(r.uses, use.needsNoWait)
	r.uses, r.index = slices.Grow(r.uses, len(r.uses)), nil
	if len(r.uses) >= few {
		r.index = make(map[*Stream]int, cap(r.uses))
		for i, u := range r.uses {
			r.index[u.Stream] = i
		}
	}
}

// pending appends to dst the positions of the work on r for which over is false, and any unfinished work of its
// previous users.
func (r *Resource) pending(dst []Position, over func(Position) bool) []Position {
	if !r.Inherited.Finished() {
		dst = append(dst, r.Inherited)
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, u := range r.uses {
		if !over(u.Position) {
			dst = append(dst, u.Position)
		}
	}
	return dst
}

// pendingWrites appends to dst the positions of the writes to r that are not known to have finished.
func (r *Resource) pendingWrites(dst []Position) []Position {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, u := range r.uses {
		if p := (Position{u.Stream, u.wrote}); !p.Finished() {
			dst = append(dst, p)
		}
	}
	return dst
}

// Pending appends to dst the positions of the work on r that is not known to have finished.
func (r *Resource) Pending(dst []Position) []Position { return r.pending(dst, Position.Finished) }

// SplitUses divides the unfinished work on r, which has no holder any more. lastAtHome is the latest use on the home
// stream, which later work on that stream need not wait for. All other work is appended to elsewhere. That includes
// work on the home stream if that stream is closed, or if the work is [Unbounded].
func (r *Resource) SplitUses(elsewhere []Position) (lastAtHome Position, _ []Position) {
	lastAtHome.Stream = r.Inherited.Stream
	for _, u := range r.uses {
		switch {
		case u.Finished():
		case u.Stream == lastAtHome.Stream && u.Seq != Unbounded && u.Stream.IsOpen():
			lastAtHome.Seq = u.Seq
		default:
			elsewhere = append(elsewhere, u.Position)
		}
	}
	return lastAtHome, elsewhere
}

// Reset forgets all work on r, which has no holder any more, so that r can stand for other memory.
func (r *Resource) Reset() {
	// Looking first saves an atomic store, which is slow.
	if r.strayed.Load() {
		r.strayed.Store(false)
	}
	if r.writeState.Load() != uint32(Writable) {
		r.SetWriteState(Writable)
	}
	clear(r.uses)
	r.uses, r.index, r.Inherited = r.uses[:0], nil, Position{}
}

// Wait blocks until all the work that is known to use r has finished, and returns the failure of any of that work.
func (r *Resource) Wait(ctx context.Context) error {
	var room [4]Position
	for _, p := range r.pending(room[:0], Position.needsNoWait) {
		d := p.Stream.Device
		if err := d.Enter(); err != nil {
			return d.Fail("wait", err)
		}
		err := p.Stream.WaitUpTo(ctx, p.Seq)
		d.Exit()
		if err != nil {
			return d.Fail("wait", err)
		}
	}
	return nil
}
