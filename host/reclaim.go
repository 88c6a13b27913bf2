package host

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/backplane/backplane/sdk"
)

const (
	minPoll = 50 * time.Microsecond
	maxPoll = 5 * time.Millisecond
)

// reclaimer does a device's housekeeping: it releases things once their streams
// have passed them. It has a goroutine only while something is waiting. During a
// capture it neither queries an event nor frees anything.
type reclaimer struct {
	dev  *Device
	wake chan struct{}
	// busy is held while callbacks run, so that a sweep which returns has seen
	// the effects of all earlier ones.
	busy sync.Mutex

	mu      sync.Mutex
	running bool
	flushed bool
	// lanes are in stream order, so only the head of each needs polling.
	lanes    map[*queue][]watcher
	posted   []func()
	deferred []func()
	retiring []*queue
}

type watcher struct {
	seq  uint64
	mark *mark // Nil until one could be recorded.
	then *countdown
}

// countdown calls done when it has been ticked once for each stream it waits for.
type countdown struct {
	left atomic.Int32
	done func()
}

func newCountdown(done func()) *countdown {
	c := &countdown{done: done}
	c.left.Store(1)
	return c
}

func (c *countdown) tick() {
	if c.left.Add(-1) == 0 {
		c.done()
	}
}

func (r *reclaimer) init(d *Device) {
	r.dev, r.wake, r.lanes = d, make(chan struct{}, 1), map[*queue][]watcher{}
}

// watch ticks then once q has passed seq.
func (r *reclaimer) watch(q *queue, seq uint64, then *countdown) {
	w := watcher{seq: seq, then: then}
	if r.dev.enter() == nil {
		w.mark = q.tryTail()
		r.dev.exit()
	}
	r.mu.Lock()
	flushed := r.flushed
	if !flushed {
		r.lanes[q] = append(r.lanes[q], w)
		r.start()
	}
	r.mu.Unlock()
	if flushed {
		then.tick()
	}
}

// tryTail is tail for callers that must not wait for a stream that is blocked in
// its driver. It returns nil if there is no mark to be had now.
func (q *queue) tryTail() *mark {
	if !q.mu.TryLock() {
		return nil
	}
	defer q.mu.Unlock()
	m, err := q.tailLocked()
	if !errors.Is(err, sdk.ErrCapture) {
		q.dev.note("record", err)
	}
	return m
}

// post runs fn soon, on another goroutine. It is safe on any thread.
func (r *reclaimer) post(fn func()) {
	r.add(&r.posted, fn)
	select {
	case r.wake <- struct{}{}:
	default:
	}
}

func (r *reclaimer) postOutsideCapture(fn func()) { r.add(&r.deferred, fn) }

func (r *reclaimer) add(list *[]func(), fn func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.flushed {
		list = &r.posted
	}
	*list = append(*list, fn)
	r.start()
}

func (r *reclaimer) retireLater(q *queue) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if !r.flushed {
		r.retiring = append(r.retiring, q)
		r.start()
	}
}

func (r *reclaimer) start() {
	if !r.running {
		r.running = true
		go r.loop()
	}
}

func (r *reclaimer) loop() {
	timer := time.NewTimer(minPoll)
	defer timer.Stop()
	for pause := minPoll; ; pause = min(2*pause, maxPoll) {
		timer.Reset(pause)
		select {
		case <-timer.C:
		case <-r.wake:
		}
		if r.sweep() {
			pause = minPoll
		}
		r.mu.Lock()
		r.running = len(r.lanes)+len(r.posted)+len(r.deferred)+len(r.retiring) > 0
		running := r.running
		r.mu.Unlock()
		if !running {
			return
		}
	}
}

func take[T any](mu *sync.Mutex, list *[]T) []T {
	mu.Lock()
	defer mu.Unlock()
	taken := *list
	*list = nil
	return taken
}

func runAll(fns []func()) bool {
	for _, fn := range fns {
		fn()
	}
	return len(fns) > 0
}

// catchUp sweeps, and lists in watched, if that is given, the streams that are
// still waited for. A free may block for long, so it has a goroutine of its own.
func (r *reclaimer) catchUp(ctx context.Context, watched *[]position) error {
	done := make(chan []position, 1)
	go func() {
		r.busy.Lock()
		defer r.busy.Unlock()
		r.sweepLocked()
		r.mu.Lock()
		defer r.mu.Unlock()
		var lanes []position
		for q := range r.lanes {
			lanes = append(lanes, position{q, unbounded})
		}
		done <- lanes
	}()
	select {
	case lanes := <-done:
		if watched != nil {
			*watched = lanes
		}
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// sweep releases whatever can be released now, and reports whether there was any.
func (r *reclaimer) sweep() bool {
	r.busy.Lock()
	defer r.busy.Unlock()
	return r.sweepLocked()
}

// trySweep is sweep for a caller that must not wait behind a slow deleter or free.
func (r *reclaimer) trySweep() bool {
	if !r.busy.TryLock() {
		return false
	}
	defer r.busy.Unlock()
	return r.sweepLocked()
}

func (r *reclaimer) sweepLocked() bool {
	d := r.dev
	progress := runAll(take(&r.mu, &r.posted))
	if d.enter() != nil {
		return progress
	}
	var ready []func()
	if !d.anyCapture() {
		for _, q := range take(&r.mu, &r.retiring) {
			if !q.retire() {
				r.retireLater(q)
			}
		}
		d.drv.Unobtrusively(func() { ready = r.poll() })
		ready = append(ready, take(&r.mu, &r.deferred)...)
	}
	d.exit()
	return runAll(ready) || progress
}

func (r *reclaimer) poll() (ready []func()) {
	r.mu.Lock()
	lanes := r.lanes
	r.lanes = map[*queue][]watcher{}
	r.mu.Unlock()
	for q, lane := range lanes {
		for len(lane) > 0 && q.passed(&lane[0]) {
			lane[0].mark.release()
			ready = append(ready, lane[0].then.tick)
			lane[0], lane = watcher{}, lane[1:]
		}
		if len(lane) > 0 {
			r.mu.Lock()
			r.lanes[q] = append(lane, r.lanes[q]...)
			r.start() // The goroutine may have seen no lanes meanwhile.
			r.mu.Unlock()
		}
	}
	return ready
}

func (q *queue) passed(w *watcher) bool {
	if w.seq <= q.finished.Load() {
		return true
	}
	if w.mark == nil {
		if w.mark = q.tryTail(); w.mark == nil {
			return false
		}
	}
	query := w.mark.query
	if d := q.dev; d.checker != nil {
		// What housekeeping happens to see is no ordering that the program has.
		query = func() (bool, error) { return d.bare.QueryEvent(w.mark.handle) }
	}
	done, err := query()
	if errors.Is(err, sdk.ErrDeviceLost) {
		q.dev.note("query", err)
	}
	return done // Work that failed is over too, and its stream reports it.
}

// flush releases everything, once the device's work has finished or is lost.
func (r *reclaimer) flush() {
	r.busy.Lock()
	defer r.busy.Unlock()
	r.dev.releaseForeignGraphs()
	r.mu.Lock()
	r.flushed = true
	ready := slices.Concat(r.posted, r.deferred)
	for _, lane := range r.lanes {
		for _, w := range lane {
			ready = append(ready, w.then.tick)
		}
	}
	r.lanes, r.posted, r.deferred, r.retiring = nil, nil, nil, nil
	r.mu.Unlock()
	runAll(ready)
}
