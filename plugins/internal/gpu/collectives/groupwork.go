package collectives

import (
	"cmp"
	"slices"
	"sync/atomic"

	"github.com/backplane/backplane/plugins/internal/gpu/pinned"
	"github.com/backplane/backplane/sdk"
)

// groupWork is one run of a batch: a single operation of a group, or one replay of a graph that has the group's
// operations.
//
// The stream raises a word of host memory before the work and again after it. The watchdog reads that word and never
// asks the driver, because the driver may keep a query waiting behind the very kernel that is stuck.
type groupWork struct {
	*batch
	word pinned.Word
	// base is the value that word had before the work was queued.
	base uint32
	// received has, for each sheet of the batch, the notes that the peers sent in this run. They are complete once the
	// work has ended.
	received []strip
	// refused is set if the work could not be queued after all, so that no notes will arrive.
	refused atomic.Bool
	// Once the work's outcome is known, either succeeded or failure is set. The work is then settled.
	succeeded atomic.Bool
	failure   atomic.Pointer[error]
}

// These are the stages of a groupWork: how far its word has risen above base. Before the work starts, the stage is
// zero.
const (
	workStarted = 1
	workEnded   = 2
)

// stage returns how far the stream has come with the work: zero, workStarted or workEnded.
func (w *groupWork) stage() uint32 { return w.word.Host.Load() - w.base }

func (w *groupWork) isSettled() bool { return w.succeeded.Load() || w.failure.Load() != nil }

// watched calls queue, which queues the work of batches on s, so that each batch's watchdog can follow that work. For
// each batch it adds a groupWork to the group's queue, and has the stream raise the work's word before and after. With
// several batches it calls itself, so the marks nest around a single call of queue.
func (d *Device) watched(s sdk.Stream, batches []*batch, queue func() error) (err error) {
	if len(batches) == 0 {
		return queue()
	}
	w, err := batches[0].begin()
	if err != nil {
		return err
	}
	stream := d.gpu.Native(s)
	mark := func(stage uint32) error {
		return d.calls.Enqueue(&d.calls.API.WriteValue, stream, stream, w.word.Device, uintptr(w.base+stage), 0)
	}
	if err = mark(workStarted); err == nil {
		err = d.watched(s, batches[1:], queue)
	}
	w.refused.Store(err != nil)
	if endErr := cmp.Or(w.handOver(s, w.received), mark(workEnded)); endErr != nil {
		w.group.fail(endErr) // Without the last mark and the notes, nothing would tell when the work ends, or how.
		return endErr
	}
	if err == nil {
		d.backend.Outcomes.add(d.key(s), w)
	}
	return err
}

// begin adds a run of the batch to its group's queue. It fails if the group has ended.
func (b *batch) begin() (*groupWork, error) {
	g := b.group
	g.reap()
	word, err := g.device.pinned.TakeWord()
	if err != nil {
		return nil, err
	}
	w := &groupWork{batch: b, word: word, base: word.Host.Load()}
	b.users.Add(1)
	w.received, err = b.receivingStrips()
	g.mu.Lock()
	defer g.mu.Unlock()
	if err = cmp.Or(g.tellFailure(), err); err != nil {
		w.free()
		return nil, err
	}
	g.queued = append(g.queued, w)
	return w, nil
}

// free gives back the word and the notes of work that has ended or was never queued, and releases its batch.
func (w *groupWork) free() {
	d := w.group.device
	d.pinned.PutWord(w.word)
	if w.replayed {
		d.paper.put(w.received...)
	}
	w.release()
}

// reap settles and frees the work at the head of the group's queue, for as long as that work has ended. It returns the
// oldest work that is left, or nil.
func (g *group) reap() *groupWork {
	g.mu.Lock()
	defer g.mu.Unlock()
	for len(g.queued) > 0 {
		w := g.queued[0]
		if w.stage() != workEnded {
			return w
		}
		g.settleLocked(w)
		w.free()
		g.queued[0], g.queued = nil, g.queued[1:]
	}
	return nil
}

// settleLocked decides the outcome of work that has ended. Unless the peers' notes confirm the work, the group fails.
func (g *group) settleLocked(w *groupWork) {
	if err := w.check(); err != nil {
		g.failLocked(err)
	}
}

// check reads the notes of work that has ended. It marks the work as a success, or returns the reason why it is none.
// It does nothing to work that is already settled.
func (w *groupWork) check() (err error) {
	if w.isSettled() {
		return nil
	}
	if !w.refused.Load() {
		err = w.confirm(w.received)
	}
	w.succeeded.Store(err == nil)
	return err
}

// outcome returns the failure of work that the driver has seen end, or nil if the work succeeded. It settles the work
// if the watchdog has not done so yet.
func (w *groupWork) outcome() error {
	g := w.group
	if !w.isSettled() && g.reap() != nil {
		g.settleUpTo(w)
	}
	if err := w.failure.Load(); err != nil {
		g.told.Store(true)
		return *err
	}
	return nil
}

// settleUpTo settles the ended work in the queue, up to and including last. It is needed where reap stops short of
// last, at older work on another stream that has not ended.
func (g *group) settleUpTo(last *groupWork) {
	g.mu.Lock()
	defer g.mu.Unlock()
	for _, w := range g.queued[:slices.Index(g.queued, last)+1] {
		if w.stage() == workEnded {
			g.settleLocked(w)
		}
	}
}
