package graph

import (
	"sync/atomic"

	"github.com/backplane/backplane/host/internal/alloc"
	"github.com/backplane/backplane/host/internal/damage"
	"github.com/backplane/backplane/host/internal/memory"
	"github.com/backplane/backplane/host/internal/order"
	"github.com/backplane/backplane/host/internal/tape"
	"github.com/backplane/backplane/internal/base/ref"
)

// Temporary is the memory of a buffer that may turn out to be a temporary. Every buffer has one that was allocated
// during a capture, on the stream where that capture began.
//
// Most such buffers are closed again before the capture ends, and so are temporaries. Those can share memory, because
// the graph runs that stream's work in order.
//
// But a buffer that the program keeps, as an input or a result, must change only by work
// that names it. Nobody can tell the two kinds apart in advance, so a Temporary goes through three states:
//
//  1. It is unbound, and has no address, until its first use.
//  2. If that use is captured work that writes it, it becomes tentative: it gets a block of a pool, which an earlier
//     temporary may have had. Closing the buffer gives the block back to the pool.
//  3. Any use outside the capture makes it settled, and so does the end of the capture. It then has memory of its own.
//     If that memory is not where the buffer was, the capture is recorded a second time with the new address.
type Temporary struct {
	refs      ref.Count
	recording *recording
	// asked is the size of the buffer, and size is that rounded up to a whole block.
	asked, size int64
	// record keeps the buffer's damage as the buffer goes from one storage to the next.
	record *damage.Record
	// storage is where the buffer is now. It is nil until the first use.
	storage atomic.Pointer[memory.Storage]
	settled atomic.Bool

	// The recording's mutex guards the fields below.

	// allotted is memory that was allocated for the buffer, and that the buffer does not use yet. It may be nil.
	allotted *memory.Storage
	// leased is the storage that the buffer got when it became tentative, or nil. It stays after the buffer has moved,
	// because a call that raced with the move may still be using it.
	leased *memory.Storage
	// tentative is the buffer's block while the buffer is tentative. It is the zero value in the other two states.
	tentative poolBlock
}

// poolBlock is the block that a tentative buffer has, with what decides whether the buffer may keep that block.
type poolBlock struct {
	pool  *Pool
	block *block
	// since is the length of the capture's tape when the buffer got the block.
	since int
	// fresh is set if no earlier buffer has had the block.
	fresh bool
	// certain is set if the buffer's first use is known to overwrite every byte.
	certain bool
	// forked is set once another stream of the capture has used the buffer. That stream's work need not come before
	// the work of the block's next user, so the block has no next user in this capture.
	forked bool
}

// Alloc returns a Temporary of size bytes, which the caller releases. It returns nil if an allocation of that size
// on s is an ordinary one, because no capture began on s or the heap cannot share memory. It blocks as an allocation does.
func Alloc(s *order.Stream, size int64) (*Temporary, error) {
	r := recordingOn(s)
	if r == nil || size <= 0 || size > r.heap.Capacity() || !r.heap.Splits() {
		return nil, nil
	}
	t := &Temporary{recording: r, asked: size, size: alloc.Round(r.heap.Align(size)), record: new(damage.Record)}
	if r.pool().has(t.size) {
		return t, nil
	}
	// A shortage of memory should show at the allocation, and not at the buffer's first use.
	var err error
	if t.allotted, err = r.alloc(t.size); err != nil {
		return nil, err
	}
	return t, nil
}

// Storage returns where the buffer is now. It may return nil unless the caller has called Bind.
func (t *Temporary) Storage() *memory.Storage { return t.storage.Load() }

// Size returns the bytes that were asked for.
func (t *Temporary) Size() int64 { return t.asked }

// Settled reports whether the buffer's storage is final.
func (t *Temporary) Settled() bool { return t.settled.Load() }

// Use is what a call is about to do with a buffer.
type Use struct {
	// Stream is the stream that the call queues work on. It is nil if the call hands out the address, or reads on the host.
	Stream *order.Stream
	Mode   damage.Mode
	// Certain is set if the host itself knows that the work writes every byte, as a fill does. A kernel only says so.
	Certain bool
}

// Bind gives the buffer memory that suits the use. Every call that touches the buffer's data calls Bind first. It
// blocks as an allocation does.
func (t *Temporary) Bind(u Use) error {
	r := t.recording
	for !t.settled.Load() {
		r.mu.Lock()
		lacking := t.bindLocked(u)
		r.mu.Unlock()
		if lacking == 0 {
			break
		}
		// An allocation may run the release of any other buffer, so it cannot be made under the mutex.
		st, err := r.alloc(lacking)
		if err != nil {
			return err
		}
		r.mu.Lock()
		t.dropAllottedLocked()
		t.allotted = st
		r.mu.Unlock()
	}
	return nil
}

// bindLocked is Bind without allocating. If it needs more memory allotted first, it returns how much, and otherwise zero.
func (t *Temporary) bindLocked(u Use) (lacking int64) {
	r := t.recording
	captured := u.Stream != nil && r.capture.Has(u.Stream)
	onRoot := u.Stream == r.capture.Root
	switch isTentative := t.tentative.block != nil; {
	case t.settled.Load():
		return 0
	case isTentative && captured:
		t.tentative.forked = t.tentative.forked || !onRoot
		return 0
	case !isTentative && captured && onRoot && !r.ending && looksTemporary(r.pool(), u.Mode):
		return t.leaseLocked(u.Certain)
	}
	return t.settleLocked()
}

// looksTemporary guesses from its first use whether a buffer will be closed in the capture. A buffer that is read first
// is an input. One that is updated first may carry state from replay to replay, unless the program has asked for sharing.
func looksTemporary(pool *Pool, firstUse damage.Mode) bool {
	if pool.isShared() {
		return firstUse&damage.Writes != 0
	}
	return firstUse&damage.Reads == 0
}

// leaseLocked makes the buffer tentative. Its result is that of bindLocked.
func (t *Temporary) leaseLocked(certain bool) (lacking int64) {
	r := t.recording
	b := poolBlock{pool: r.pool(), since: r.capture.Tape.Len(), certain: certain}
	// A used block is safe only if the buffer could move out of it again, or is sure never to need to.
	if certain || r.capture.Repeatable() {
		b.block = b.pool.take(t.size)
	}
	if b.block == nil {
		if size := b.pool.slabSize(t.size); t.allotted == nil || t.allotted.Size() < size {
			t.dropAllottedLocked() // The larger allocation can then reuse that memory.
			return size
		}
		b.block, b.fresh = b.pool.grow(t.allotted, t.size), true
		t.allotted = nil
	}
	t.dropAllottedLocked()
	t.tentative = b
	t.leased = r.lease(b.block)
	t.leased.UseRecord(t.record)
	t.storage.Store(t.leased)
	r.tentative[t] = struct{}{}
	return 0
}

// mayStayLocked reports whether a tentative buffer can keep its block for good. It can if no replay would change the
// buffer unasked: no other graph has the block, and any earlier user's data is overwritten by the buffer's first use.
// That first use may have been refused after all, so the script is asked whether it is really there.
func (t *Temporary) mayStayLocked() bool {
	b, script := t.tentative, t.recording.capture.Script
	return b.block != nil && !b.pool.isShared() && (b.fresh || (b.certain && script.Overwrites(t.record, t.asked)))
}

// settleLocked gives the buffer its final storage. Its result is that of bindLocked.
func (t *Temporary) settleLocked() (lacking int64) {
	r, final := t.recording, t.leased
	stays := t.mayStayLocked()
	if !stays {
		if t.allotted == nil {
			return t.size
		}
		final, t.allotted = t.allotted, nil
		final.UseRecord(t.record)
	}
	if t.tentative.block != nil {
		was := t.leaveLocked()
		if !stays {
			from, to := memory.Span{Storage: t.leased, Size: t.size}, memory.Span{Storage: final, Size: t.size}
			r.moves = append(r.moves, tape.Move{From: from.Region(), To: to.Region(), Since: was.since})
			r.withheld = append(r.withheld, was)
		}
		// Captured work has written the buffer, so the graph must keep the buffer's final storage.
		final.SetProducer(r.capture.Root)
		r.capture.Keep(memory.Span{Storage: final}.Access(damage.Writes))
	}
	t.storage.Store(final)
	t.settled.Store(true)
	return 0
}

// leaveLocked ends the tentative state, and returns the block that the buffer had. The caller decides who gets that block.
func (t *Temporary) leaveLocked() poolBlock {
	was := t.tentative
	t.tentative = poolBlock{}
	delete(t.recording.tentative, t)
	return was
}

func (t *Temporary) dropAllottedLocked() {
	if t.allotted != nil {
		t.allotted.Release()
		t.allotted = nil
	}
}

// Retain adds a reference for a caller that has one.
func (t *Temporary) Retain() { t.refs.Retain() }

// Release gives up a reference. It does not block.
func (t *Temporary) Release() {
	if !t.refs.Release() {
		return
	}
	r := t.recording
	r.mu.Lock()
	t.dropAllottedLocked()
	switch was := t.leaveLocked(); {
	case was.forked:
		r.withheld = append(r.withheld, was)
	case was.block != nil:
		was.pool.put(was.block)
	}
	leased, final := t.leased, t.Storage()
	r.mu.Unlock()

	settled := t.settled.Load()
	if settled {
		final.Release()
	} else {
		t.record.Renew() // Nobody can read the buffer again, so a failed replay must leave no damage in it.
	}
	if leased != nil && (!settled || leased != final) {
		leased.Discard() // Only captured work has used this storage, and for that work the graph keeps the slab.
	}
}
