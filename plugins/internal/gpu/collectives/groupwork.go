package collectives

import (
	"cmp"
	"slices"
	"sync/atomic"

	"github.com/backplane/backplane/plugins/internal/gpu/pinned"
	"github.com/backplane/backplane/sdk"
)

// groupWork is one run of a batch: an operation of a group, or a replay that has some.
//
// Its stream adds one to a word of host memory before it, and one after it. So the watchdog needs no
// driver, which may keep a call waiting behind the very kernel that is stuck.
type groupWork struct {
	*batch
	word pinned.Word
	base uint32
	// received has the notes that the peers sent in this run, once it has ended.
	received []strip
	// refused is set if the work was not queued after all, so that no notes will come.
	refused atomic.Bool
	// Once its outcome is known, either succeeded or failure is set.
	succeeded atomic.Bool
	failure   atomic.Pointer[error]
}

// These are what a word has grown by.
const (
	workStarted = 1
	workEnded   = 2
)

func (w *groupWork) stage() uint32 { return w.word.Host.Load() - w.base }

func (w *groupWork) isSettled() bool { return w.succeeded.Load() || w.failure.Load() != nil }

// watched calls queue, which queues the work of batches on s.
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
		w.group.fail(endErr) // Nothing would tell when the work ends, or how.
		return endErr
	}
	if err == nil {
		d.backend.Outcomes.add(d.key(s), w)
	}
	return err
}

// begin adds a run of the batch to its group's queue.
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

func (w *groupWork) free() {
	d := w.group.device
	d.pinned.PutWord(w.word)
	if w.replayed {
		d.paper.put(w.received...)
	}
	w.release()
}

// reap forgets the oldest work as far as it has ended, and returns the next, if any.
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

// settleLocked decides on work that has ended, and fails the group unless its peers have confirmed it.
func (g *group) settleLocked(w *groupWork) {
	if err := w.check(); err != nil {
		g.failLocked(err)
	}
}

// check marks work that has ended as a success, or returns why it is none. It leaves settled work alone.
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

// outcome returns the failure of work that the driver has seen end.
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

// settleUpTo is for work that has ended behind work on another stream which has not.
func (g *group) settleUpTo(last *groupWork) {
	g.mu.Lock()
	defer g.mu.Unlock()
	for _, w := range g.queued[:slices.Index(g.queued, last)+1] {
		if w.stage() == workEnded {
			g.settleLocked(w)
		}
	}
}
