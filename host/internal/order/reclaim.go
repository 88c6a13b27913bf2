package order

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync/atomic"
	"time"

	"github.com/backplane/backplane/internal/base/lock"
	"github.com/backplane/backplane/internal/base/ref"
	"github.com/backplane/backplane/sdk"
)

const (
	minPoll = 50 * time.Microsecond
	maxPoll = 5 * time.Millisecond
)

// reclaimer runs tasks once streams have passed their positions. It has a goroutine only while
// something is waiting, and an allocation that misses the cache sweeps too. So its tasks wait
// for no work: they leave that to the disposer. During a capture it neither queries nor releases.
type reclaimer struct {
	dev  *Device
	wake chan struct{}
	// dozing is set while the goroutine's pause is longer than the shortest.
	dozing atomic.Bool
	// sweeping is held for a whole sweep, so that one which returns has seen the effects of all
	// earlier ones.
	sweeping lock.Mutex[lock.Sweep]

	// mu guards the fields below.
	mu      lock.Mutex[lock.Leaf]
	running bool
	// flushed is set once the device has shut down, after which nothing waits for a stream.
	flushed bool
	// watchers are in stream order, so only the first of each stream needs polling.
	watchers map[*Stream][]watcher
	// posted tasks run in the next sweep, and deferred ones in the next outside a capture.
	posted, deferred []func()
	// retiring has the closed streams whose end could not be fenced yet.
	retiring []*Stream
}

type watcher struct {
	Position
	fence *Fence // Nil until one could be recorded.
	then  *countdown
}

// countdown calls done when it has been ticked once by its maker, and once for each stream.
type countdown struct {
	left ref.Count
	done func()
}

func newCountdown(done func()) *countdown { return &countdown{done: done} }

func (c *countdown) tick() {
	if c.left.Release() {
		c.done()
	}
}

// after calls task once the streams have passed the positions and no capture is in progress.
// That may be now, on this goroutine, or in a sweep, so it must not block.
func (d *Device) After(positions []Position, task func()) {
	c := newCountdown(func() {
		if d.captures.Load() > 0 {
			d.reclaimer.add(&d.reclaimer.deferred, task)
		} else {
			task()
		}
	})
	for _, p := range positions {
		c.left.Retain()
		p.Stream.Device.reclaimer.watch(p, c)
	}
	c.tick()
}

// disposeAfter is after for a task that may block.
func (d *Device) DisposeAfter(positions []Position, task func()) {
	d.After(positions, func() { d.disposer.add(task) })
}

func (r *reclaimer) init(d *Device) {
	r.dev, r.wake, r.watchers = d, make(chan struct{}, 1), map[*Stream][]watcher{}
}

// watch ticks then once p has passed.
func (r *reclaimer) watch(p Position, then *countdown) {
	w := watcher{Position: p, then: then}
	if r.dev.Enter() == nil {
		w.fence = p.tryFence()
		r.dev.Exit()
	}
	r.addWatcher(w)
}

func (r *reclaimer) addWatcher(w watcher) {
	r.mu.Lock()
	flushed := r.flushed
	if !flushed {
		r.watchers[w.Stream] = append(r.watchers[w.Stream], w)
		r.startLocked()
	}
	r.mu.Unlock()
	if flushed {
		w.then.tick()
	}
}

// post runs task soon, on another goroutine. It is safe on any thread.
func (d *Device) Post(task func()) {
	r := &d.reclaimer
	r.add(&r.posted, task)
	if r.dozing.Load() { // Waking it for every task would cost more than the tasks do.
		r.rouse()
	}
}

// rouse ends the goroutine's pause, which may last a second.
func (r *reclaimer) rouse() {
	select {
	case r.wake <- struct{}{}:
	default:
	}
}

func (r *reclaimer) add(list *[]func(), task func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.flushed {
		list = &r.posted
	}
	*list = append(*list, task)
	r.startLocked()
}

func (r *reclaimer) retireLater(s *Stream) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if !r.flushed {
		r.retiring = append(r.retiring, s)
		r.startLocked()
	}
}

func (r *reclaimer) startLocked() {
	if !r.running {
		r.running = true
		go r.loop()
	}
}

func (r *reclaimer) loop() {
	timer := time.NewTimer(minPoll)
	defer timer.Stop()
	for pause, running := minPoll, true; running; {
		select {
		case <-timer.C:
		case <-r.wake:
		}
		start := time.Now()
		r.sweeping.Lock()
		if r.sweepLocked() {
			pause = minPoll
		} else {
			// With thousands of streams to poll, an idle sweep still takes a small share of the time.
			pause = max(min(2*pause, maxPoll), 20*time.Since(start))
		}
		r.mu.Lock()
		r.running = len(r.watchers)+len(r.posted)+len(r.deferred)+len(r.retiring) > 0
		running = r.running
		if len(r.posted) > 0 {
			pause = minPoll
		}
		r.dozing.Store(running && pause > minPoll)
		r.mu.Unlock()
		r.sweeping.Unlock()
		timer.Reset(min(pause, time.Second))
	}
}

func take[T any](r *reclaimer, list *[]T) []T {
	r.mu.Lock()
	defer r.mu.Unlock()
	taken := *list
	*list = nil
	return taken
}

func runAll(tasks []func()) bool {
	for _, task := range tasks {
		task()
	}
	return len(tasks) > 0
}

// sweep blocks until a whole sweep has run. That asks the backend, so it has a goroutine of its own.
func (r *reclaimer) sweep(ctx context.Context) error {
	done := make(chan struct{})
	go func() {
		defer close(done)
		r.sweeping.Lock()
		defer r.sweeping.Unlock()
		r.sweepLocked()
	}()
	select {
	case <-done:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// trySweep sweeps unless somebody else is at it.
func (d *Device) TrySweep() {
	r := &d.reclaimer
	if r.sweeping.TryLock() {
		defer r.sweeping.Unlock()
		r.sweepLocked()
	}
}

// sweepLocked runs the tasks that are due, and reports whether there were any. It needs sweeping.
func (r *reclaimer) sweepLocked() bool {
	d := r.dev
	progress := runAll(take(r, &r.posted))
	if d.Enter() != nil {
		return progress
	}
	var due []func()
	if !d.AnyCapture() {
		for _, s := range take(r, &r.retiring) {
			if !s.retire() {
				r.retireLater(s)
			}
		}
		d.Driver.Unobtrusively(func() { due = r.poll() })
		due = append(due, take(r, &r.deferred)...)
	}
	d.Exit()
	return runAll(due) || progress
}

func (r *reclaimer) poll() (due []func()) {
	r.mu.Lock()
	all := maps.Clone(r.watchers) // Others only append, so these entries are the sweep's alone.
	r.mu.Unlock()
	for s, watchers := range all {
		passed := 0
		for ; passed < len(watchers); passed++ {
			w := &watchers[passed]
			if !r.hasPassed(w, passed) {
				break
			}
			w.fence.Release()
			due = append(due, w.then.tick)
		}
		r.mu.Lock()
		clear(r.watchers[s][:passed])
		if r.watchers[s] = r.watchers[s][passed:]; len(r.watchers[s]) == 0 {
			delete(r.watchers, s)
		}
		r.mu.Unlock()
	}
	return due
}

// hasPassed polls w, which is at that index in its stream's list.
func (r *reclaimer) hasPassed(w *watcher, index int) bool {
	if w.Finished() {
		return true
	}
	if w.fence == nil {
		f := w.tryFence()
		if f == nil {
			return false
		}
		r.mu.Lock()
		w.fence, r.watchers[w.Stream][index].fence = f, f // An append may have moved the list.
		r.mu.Unlock()
	}
	done, err := w.fence.queryAs(housekeeping)
	if errors.Is(err, sdk.ErrDeviceLost) {
		r.dev.Log("query", err)
	}
	return done // Work that failed is over too, and its stream reports it.
}

// watched returns, for each stream, the position that its newest task is waiting for.
func (d *Device) Awaited() (latest []Position) {
	r := &d.reclaimer
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, watchers := range r.watchers {
		latest = append(latest, watchers[len(watchers)-1].Position)
	}
	return latest
}

// flush runs every task, once the device's work has finished or is lost.
func (r *reclaimer) flush() {
	r.sweeping.Lock()
	defer r.sweeping.Unlock()
	r.mu.Lock()
	r.flushed = true
	due := slices.Concat(r.posted, r.deferred)
	for _, watchers := range r.watchers {
		for _, w := range watchers {
			due = append(due, w.then.tick)
		}
	}
	r.watchers, r.posted, r.deferred, r.retiring = nil, nil, nil, nil
	r.mu.Unlock()
	r.rouse() // The goroutine must not outlive the device.
	runAll(due)
}
