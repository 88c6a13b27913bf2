package order

import (
	"sync/atomic"

	"github.com/backplane/backplane/host/internal/alloc"
	"github.com/backplane/backplane/host/internal/damage"
	"github.com/backplane/backplane/host/internal/tape"
	"github.com/backplane/backplane/internal/base/ref"
	"github.com/backplane/backplane/sdk"
)

// Temporary is the memory of a buffer that was allocated on the stream where a capture began.
//
// Most such buffers are closed again before the capture ends. They can share memory, because the graph runs that
// stream's work in order. But a buffer that the program keeps, as an input or a result, must change only by work
// that names it. Nobody can tell the two kinds apart in advance, so a Temporary goes through three states:
//
//  1. It is unplaced, and has no address, until its first use.
//  2. If that use writes it in the capture, it is tentative, and has a block of a pool. Closing it gives the block back.
//  3. It is settled by any use outside the capture, or by the end of the capture. It then has memory of its own. If
//     that is not where it was, the capture is recorded a second time from its tape, with the new address.
type Temporary struct {
	refs    ref.Count
	capture *capture
	// size is asked, rounded up to a whole block.
	asked, size int64
	// record follows the buffer from one storage to the next.
	record *damage.Record
	// storage is where the buffer is now, or nil if it has been nowhere yet.
	storage atomic.Pointer[Storage]
	settled atomic.Bool

	// The capture's mutex guards the fields below.

	// spare is memory that was allocated for the buffer, and has no purpose yet. It may be nil.
	spare *Storage
	// leased is the buffer's storage in a pool, or nil. A call that races with a move may still be using it, so it stays.
	leased *Storage
	// tentative is the zero value in the other two states.
	tentative tentative
}

// tentative is a Temporary's place in a pool.
type tentative struct {
	pool  *GraphPool
	block *alloc.Block[*Storage]
	// since is the length of the capture's tape when the buffer got the block.
	since int
	// fresh is set if no earlier buffer has had the block, and certain if the first call on it was to overwrite it all.
	fresh, certain bool
	// forked is set once another stream of the capture has used the buffer. That stream need not be done with it when it is closed.
	forked bool
}

// AllocInCapture returns a Temporary, which the caller releases, or nil if an allocation of that size on s is
// an ordinary one. It blocks as an allocation does.
func (s *Stream) AllocInCapture(size int64) (*Temporary, error) {
	h, c := &s.Device.Memory, s.capture.Load()
	if c == nil || c.origin != s || size <= 0 || size > h.capacity() || !h.splits() {
		return nil, nil
	}
	t := &Temporary{capture: c, asked: size, size: alloc.Round((size + h.mask) &^ h.mask), record: new(damage.Record)}
	c.mu.Lock()
	pool := c.poolLocked()
	c.mu.Unlock()
	if pool.has(t.size) {
		return t, nil
	}
	// A shortage of memory should show at the allocation, and not at the first use.
	var err error
	if t.spare, err = h.Alloc(s, t.size, sdk.AllocOptions{}); err != nil {
		return nil, err
	}
	return t, nil
}

// Storage returns where the buffer is now, to a caller that has placed it. Otherwise it may return nil.
func (t *Temporary) Storage() *Storage { return t.storage.Load() }

// Size returns the bytes that were asked for.
func (t *Temporary) Size() int64 { return t.asked }

// Settled reports whether the buffer's storage is final.
func (t *Temporary) Settled() bool { return t.settled.Load() }

// Use is what a call is about to do with a Temporary.
type Use struct {
	// Stream is the one that the call queues work on. It is nil if the call hands out the address, or reads on the host.
	Stream *Stream
	Mode   damage.Mode
	// Certain is set if the host itself knows that the work writes every byte, as for a fill. A kernel only says so.
	Certain bool
}

// Place gives the buffer memory that suits the use. It blocks as an allocation does.
func (t *Temporary) Place(u Use) error {
	c := t.capture
	for !t.settled.Load() {
		c.mu.Lock()
		lacking := t.placeLocked(u)
		c.mu.Unlock()
		if lacking == 0 {
			break
		}
		// An allocation may run any release, and so cannot be made under the lock.
		st, err := c.alloc(lacking)
		if err != nil {
			return err
		}
		c.mu.Lock()
		t.dropSpareLocked()
		t.spare = st
		c.mu.Unlock()
	}
	return nil
}

// alloc takes memory from the cache of the capture's stream, or from that of the default stream once that may be gone.
func (c *capture) alloc(size int64) (*Storage, error) {
	s := c.origin
	if !s.refs.Open() {
		s = c.dev.Default
	}
	return c.dev.Memory.Alloc(s, size, sdk.AllocOptions{})
}

// placeLocked is Place without allocating. It returns the size of the spare that it needs first, or zero.
func (t *Temporary) placeLocked(u Use) (lacking int64) {
	c := t.capture
	captured := u.Stream != nil && u.Stream.capture.Load() == c
	switch {
	case t.settled.Load():
		return 0
	case t.tentative.block != nil && captured:
		t.tentative.forked = t.tentative.forked || u.Stream != c.origin
		return 0
	case t.tentative.block == nil && captured && u.Stream == c.origin && !c.ending && c.looksTemporaryLocked(u.Mode):
		return t.leaseLocked(u.Certain)
	}
	return t.settleLocked()
}

// looksTemporaryLocked reports whether a buffer whose first use has that mode is likely to be a temporary.
// One that is read first is an input, and one that is updated first may carry state from replay to replay.
func (c *capture) looksTemporaryLocked(mode damage.Mode) bool {
	if c.poolLocked().shared() {
		return mode&damage.Writes != 0
	}
	return mode&damage.Reads == 0
}

// leaseLocked makes the buffer tentative.
func (t *Temporary) leaseLocked(certain bool) (lacking int64) {
	c := t.capture
	pool := c.poolLocked()
	var block *alloc.Block[*Storage]
	if certain || c.repeatableLocked() {
		block = pool.take(t.size)
	}
	fresh := block == nil
	if fresh {
		if size := pool.backingSize(t.size); t.spare == nil || t.spare.counted < size {
			t.dropSpareLocked() // The larger allocation can then have its memory.
			return size
		}
		block, t.spare = pool.grow(t.spare, t.size), nil
	}
	t.dropSpareLocked()
	t.tentative = tentative{pool: pool, block: block, since: c.tape.Len(), fresh: fresh, certain: certain}
	t.leased = c.dev.Memory.lease(c, block)
	t.leased.useRecord(t.record)
	t.storage.Store(t.leased)
	c.tentative[t] = struct{}{}
	return 0
}

// settleLocked gives the buffer its final storage.
func (t *Temporary) settleLocked() (lacking int64) {
	c, was := t.capture, t.tentative
	final := t.leased
	// The buffer may stay if no replay can change it unasked. Its first call may have been refused, so the script is asked too.
	mayStay := was.block != nil && !was.pool.shared() && (was.fresh || (was.certain && c.script.Overwrites(t.record, t.asked)))
	if !mayStay {
		if t.spare == nil {
			return t.size
		}
		final, t.spare = t.spare, nil
		final.useRecord(t.record)
	}
	if was.block != nil {
		if !mayStay {
			from, to := Span{Storage: t.leased, Size: t.size}, Span{Storage: final, Size: t.size}
			c.moves = append(c.moves, tape.Move{From: from.Region(), To: to.Region(), Since: was.since})
			c.held = append(c.held, was)
		}
		// Captured work has written the buffer, so the graph must keep it.
		final.setProducer(c.origin)
		c.keepLocked(Span{Storage: final}.Access(damage.Writes))
		t.leaveLocked()
	}
	t.storage.Store(final)
	t.settled.Store(true)
	return 0
}

// leaveLocked ends the tentative state. The caller sees to the block.
func (t *Temporary) leaveLocked() {
	t.tentative = tentative{}
	delete(t.capture.tentative, t)
}

func (t *Temporary) dropSpareLocked() {
	if t.spare != nil {
		t.spare.Release()
		t.spare = nil
	}
}

// Retain adds a reference for a caller that has one.
func (t *Temporary) Retain() { t.refs.Retain() }

// Release gives up a reference. It does not block.
func (t *Temporary) Release() {
	if !t.refs.Release() {
		return
	}
	c := t.capture
	c.mu.Lock()
	t.dropSpareLocked()
	if was := t.tentative; was.block != nil {
		t.leaveLocked()
		if was.forked {
			c.held = append(c.held, was)
		} else {
			was.pool.put(was.block)
		}
	}
	leased, final := t.leased, t.Storage()
	c.mu.Unlock()
	if t.settled.Load() {
		final.Release()
	} else {
		t.record.Renew() // Nobody can read the buffer again, so a failed replay must leave no damage in it.
	}
	if leased != nil && (leased != final || !t.settled.Load()) {
		leased.recycle(0) // Only captured work has used it, for which the graph keeps the backing.
	}
}

// poolLocked returns the pool from which temporaries get their memory now. A buffer can leave a shared pool
// only by a move, which needs a capture that can be repeated.
func (c *capture) poolLocked() *GraphPool {
	if c.sharedPool != nil && c.repeatableLocked() {
		return c.sharedPool
	}
	return c.ownPool
}

// repeatableLocked reports whether the tape has all of the capture. It may not if other code can queue work on its streams.
func (c *capture) repeatableLocked() bool {
	for _, s := range c.members {
		if s.exposed.Load() {
			return false
		}
	}
	return !c.origin.exposed.Load()
}

// settleTemporaries settles the buffers that are still tentative as the capture ends, and lets no other become so.
func (c *capture) settleTemporaries() error {
	c.mu.Lock()
	c.ending = true
	var open []*Temporary
	for t := range c.tentative {
		if t.refs.TryRetain() {
			open = append(open, t)
		}
	}
	c.mu.Unlock()
	var err error
	for _, t := range open {
		if err == nil {
			err = t.Place(Use{})
		}
		t.Release()
	}
	return err
}

// endTemporaries gives the pools their blocks back once the capture has ended. Buffers are still tentative
// only if there will be no graph. Nothing has written them, so they are unplaced again.
func (c *capture) endTemporaries() {
	c.mu.Lock()
	c.ending = true
	for t := range c.tentative {
		c.held = append(c.held, t.tentative)
		t.leaveLocked()
	}
	for _, was := range c.held {
		was.pool.put(was.block)
	}
	c.held, c.moves = nil, nil
	c.mu.Unlock()
	c.ownPool.Close()
	if c.sharedPool != nil {
		c.sharedPool.endCapture()
	}
}
