package check

import (
	"context"
	"errors"
	"runtime"
	"sync"
	"time"

	"github.com/backplane/backplane/sdk"
)

// Patience is how long a case waits for something that must not happen, such as the end of work behind a gate. A
// correct backend passes whatever the length. A longer time would only catch slower faults, and slow every case.
const Patience = 10 * time.Millisecond

// Briefly runs a wait that is not expected to end, gives it up after [Patience], and returns its error.
func Briefly(ctx context.Context, wait func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(ctx, Patience)
	defer cancel()
	return wait(ctx)
}

// Blocks checks that a wait runs out of time. If the wait succeeds, the case fails with the given message.
func Blocks(ctx context.Context, wait func(context.Context) error, otherwise string) {
	err := Briefly(ctx, wait)
	That(err != nil, "%s", otherwise)
	Refused("a wait that ran out of time", err, context.DeadlineExceeded)
}

// Within runs fn in a goroutine, and reports whether fn returned within the limit. If not, the goroutine is left
// running. Within recovers no panic, so fn must not assert.
func Within(limit time.Duration, fn func()) bool {
	done := make(chan struct{})
	go func() {
		defer close(done)
		fn()
	}()
	select {
	case <-done:
		return true
	case <-time.After(limit):
		return false
	}
}

// Together runs fn in n goroutines at once, and waits for all of them. If any failed, the case fails with the message
// of the one with the lowest number.
func Together(n int, fn func(i int)) {
	seen := make([]string, n)
	var wg sync.WaitGroup
	for i := range n {
		wg.Go(func() { seen[i] = Catch(func() { fn(i) }) })
	}
	wg.Wait()
	for _, s := range seen {
		That(s == "", "%s", s)
	}
}

// OnFreshThread runs the steps one after another, each on a thread that ends when the step returns. So a later call
// cannot find state that a step left there. GPU drivers keep their current driver context in the thread, and a goroutine
// may move to another thread at any time.
func OnFreshThread(steps ...func()) {
	for _, step := range steps {
		Together(1, func(int) {
			runtime.LockOSThread()
			step()
		})
	}
}

// Eventually polls for something that must happen, and fails the case if ctx ends first.
func Eventually(ctx context.Context, what string, happened func() bool) {
	for !happened() {
		That(ctx.Err() == nil, "%s never happened", what)
		time.Sleep(100 * time.Microsecond)
	}
}

// Poll repeats a query until it says done or fails, or until ctx ends. The first tries follow each other closely, and
// later ones sleep.
func Poll(ctx context.Context, query func() (done bool, err error)) error {
	for tries := 0; ; tries++ {
		if done, err := query(); done || err != nil {
			That(done || !errors.Is(err, sdk.ErrWorkFailed), "a query gave the failure of work, and said that the work has not finished")
			return err
		}
		if err := ctx.Err(); err != nil {
			return err
		}
		runtime.Gosched()
		if tries > 20 {
			time.Sleep(100 * time.Microsecond)
		}
	}
}
