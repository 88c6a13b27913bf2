package order

import (
	"cmp"
	"context"
	"runtime"
	"sync/atomic"
	"time"

	"github.com/tidwall/btree"

	"github.com/backplane/backplane/internal/base/handle"
	"github.com/backplane/backplane/internal/base/lock"
)

// A wait inside a backend may take a thread, and a vendor's own wait also spins on a core. Any
// number of goroutines can wait all the same, because few of them get that far:
//
//   - Of the waiters of one stream, the first few go ahead. The others queue up, and only the one
//     with the earliest fence waits in the backend, since no later fence can pass before it.
//   - Of those that go ahead on one device, a few get the vendor's own wait, some more get the
//     backend's interruptible one, and the rest poll from here, more slowly the more they are.
type waitLimits struct {
	perStream, spinning, inBackend int32
}

func (d *Device) waitLimits() waitLimits {
	if d.Info.Accelerator {
		return waitLimits{perStream: 1, spinning: 4, inBackend: 32}
	}
	return waitLimits{perStream: 16, spinning: 256, inBackend: 256} // Such a backend's waits sleep, and cost only a thread at most.
}

// waitSlots counts a device's waiters that are in the backend, and those that poll.
type waitSlots struct {
	inBackend, polling atomic.Int32
}

// tryWaitDirectly waits for the stream itself, which needs no fence, unless it has too many
// waiters. A backend with a bounded queue gets no such wait that can be interrupted: it would
// record an event for each, and fill the queue.
func (s *Stream) tryWaitDirectly(ctx context.Context) (waited bool, err error) {
	d, limits := s.Device, s.Device.waitLimits()
	if d.queueDepth > 0 && ctx.Done() != nil {
		return false, nil
	}
	onStream, onDevice := s.waiters.count.Add(1), d.waits.inBackend.Add(1)
	defer s.waiters.count.Add(-1)
	defer d.waits.inBackend.Add(-1)
	if onStream > limits.perStream || onDevice > limits.spinning {
		return false, nil
	}
	return true, s.syncInBackend(ctx)
}

// waitInBackend blocks until the backend says that f is complete, and returns its answer.
func (f *Fence) waitInBackend(ctx context.Context, who observer) error {
	queue := &f.Stream.waiters
	crowded := queue.count.Add(1) > f.dev.waitLimits().perStream
	defer queue.count.Add(-1)
	if crowded && !f.passed.Load() {
		w := queue.join(f.Seq)
		defer queue.leave(w)
		select {
		case <-w.turn:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	for start := time.Now(); !f.passed.Load(); {
		if done, err := f.waitOrQuery(ctx, who, crowded); done || err != nil {
			return err
		}
		if err := f.dev.waits.pause(ctx, time.Since(start)); err != nil {
			return err
		}
	}
	return nil
}

// waitOrQuery waits if the device has a slot for that, and otherwise only asks.
func (f *Fence) waitOrQuery(ctx context.Context, who observer, crowded bool) (done bool, err error) {
	d, limits := f.dev, f.dev.waitLimits()
	slot := d.waits.inBackend.Add(1)
	defer d.waits.inBackend.Add(-1)
	if ctx.Done() == nil && (crowded || slot > limits.spinning) {
		ctx = interruptible
	}
	ask := func() (bool, error) {
		if slot > limits.inBackend {
			return d.driverFor(who).QueryEvent(f.handle)
		}
		return true, d.driverFor(who).SyncEvent(ctx, f.handle)
	}
	if who == program && d.captures.Load() == 0 {
		return ask()
	}
	return unobtrusively(d, ask)
}

// interruptible never ends, but a backend cannot know that, and so avoids its vendor's wait.
var interruptible, _ = context.WithCancel(context.Background()) //nolint:govet // It is never to be cancelled.

// unobtrusively asks the backend in a way that cannot ruin another library's capture.
func unobtrusively(d *Device, ask func() (bool, error)) (done bool, err error) {
	d.Driver.Unobtrusively(func() { done, err = ask() })
	return done, err
}

// pause blocks a waiter that polls, and has waited for that long. A new one is prompt. Old ones
// make a few thousand queries a second between them, however many they are.
func (w *waitSlots) pause(ctx context.Context, waited time.Duration) error {
	const eager, share, pausePerWaiter = 100 * time.Microsecond, 16, 250 * time.Microsecond
	if waited < eager {
		runtime.Gosched()
		return ctx.Err()
	}
	waiters := w.polling.Add(1)
	defer w.polling.Add(-1)
	select {
	case <-time.After(min(waited/share, time.Duration(waiters)*pausePerWaiter)):
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// waitQueue orders a stream's waiters by their fences.
type waitQueue struct {
	// count includes those that went ahead without queuing.
	count atomic.Int32

	// mu guards queued.
	mu     lock.Mutex[lock.Leaf]
	queued *btree.BTreeG[*waiter]
}

type waiter struct {
	seq, id uint64
	// turn gets a value when the waiter has become the first in the queue.
	turn chan struct{}
}

func (q *waitQueue) join(seq uint64) *waiter {
	q.mu.Lock()
	defer q.mu.Unlock()
	// The id is taken under the lock, so that a later waiter for the same fence never gets ahead of the one in the backend.
	w := &waiter{seq: seq, id: handle.Next(), turn: make(chan struct{}, 1)}
	if q.queued == nil {
		q.queued = btree.NewBTreeG(func(a, b *waiter) bool { return cmp.Or(cmp.Compare(a.seq, b.seq), cmp.Compare(a.id, b.id)) < 0 })
	}
	q.queued.Set(w)
	q.wakeFirstLocked()
	return w
}

func (q *waitQueue) leave(w *waiter) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.queued.Delete(w)
	q.wakeFirstLocked()
}

func (q *waitQueue) wakeFirstLocked() {
	if first, ok := q.queued.Min(); ok && len(first.turn) == 0 {
		first.turn <- struct{}{}
	}
}
