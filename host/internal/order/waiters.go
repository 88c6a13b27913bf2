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

// waitLimits bounds how many waiters reach the backend. A wait there may take a thread, and a vendor's own wait also
// spins on a core. Any number of goroutines can wait all the same, because few of them get that far:
//
//   - Of one stream's waiters, the first perStream go ahead. The others queue up, and of those only the one with the
//     earliest fence waits in the backend, since no later fence can pass before that one.
//   - Of the waiters that go ahead on one device, the first spinning get the vendor's own wait. Up to inBackend get the
//     backend's interruptible wait. The rest poll from Go, and the more they are, the more slowly they poll.
type waitLimits struct {
	perStream, spinning, inBackend int32
}

func (d *Device) waitLimits() waitLimits {
	if d.Info.Accelerator {
		return waitLimits{perStream: 1, spinning: 4, inBackend: 32}
	}
	return waitLimits{perStream: 16, spinning: 256, inBackend: 256} // Such a backend's waits sleep, and cost only a thread at most.
}

// waiterCounts counts a device's waiters that are in the backend, and those that poll.
type waiterCounts struct {
	inBackend, polling atomic.Int32
}

// tryWaitDirectly waits for the stream itself, which is fastest since it needs no fence. It does not wait if there are
// too many waiters. Nor does it if ctx can end and the driver's queue is bounded: the backend would record an event for
// each such wait, and that could fill the queue.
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

// waitInBackend blocks until the backend says that f is complete, and returns the backend's answer.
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

// waitOrQuery waits for f if the device allows one more waiter in the backend, and otherwise only asks whether f is
// complete.
func (f *Fence) waitOrQuery(ctx context.Context, who observer, crowded bool) (done bool, err error) {
	d, limits := f.dev, f.dev.waitLimits()
	count := d.waits.inBackend.Add(1)
	defer d.waits.inBackend.Add(-1)
	if ctx.Done() == nil && (crowded || count > limits.spinning) {
		ctx = interruptible
	}
	ask := func() (bool, error) {
		if count > limits.inBackend {
			return d.driverFor(who).QueryEvent(f.handle)
		}
		return true, d.driverFor(who).SyncEvent(ctx, f.handle)
	}
	if who == program && d.captures.Load() == 0 {
		return ask()
	}
	return unobtrusively(d, ask)
}

// interruptible is a context that never ends. A backend cannot know that, and so uses its interruptible wait instead of
// the vendor's spinning one.
var interruptible, _ = context.WithCancel(context.Background()) //nolint:govet // It is never to be cancelled.

// unobtrusively calls ask, a query of the backend, in a way that cannot ruin another library's capture.
func unobtrusively(d *Device, ask func() (bool, error)) (done bool, err error) {
	d.Driver.Unobtrusively(func() { done, err = ask() })
	return done, err
}

// pause blocks a polling waiter between two queries. waited is how long that waiter has waited so far. A new waiter is
// prompt. Old waiters make a few thousand queries a second between them, however many they are.
func (w *waiterCounts) pause(ctx context.Context, waited time.Duration) error {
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

// waitQueue orders a stream's waiters by their fences, so that only the first has to wait in the backend.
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
