package check

import (
	"context"
	"runtime"
	"sync"
	"time"
)

// Patience is how long work that must not finish is given to do so anyway. A
// correct backend passes whatever its length.
const Patience = 10 * time.Millisecond

// Briefly runs a wait that must not succeed, and returns its error.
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

// Together runs fn in n goroutines, and passes on the first violation.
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

// OnFreshThread runs fn on a thread that ends with it, so that the next call
// cannot find state that this one left there.
func OnFreshThread(fn func()) {
	Together(1, func(int) {
		runtime.LockOSThread()
		fn()
	})
}

// Eventually polls for something that must happen, until the case's time is up.
func Eventually(ctx context.Context, what string, happened func() bool) {
	for !happened() {
		That(ctx.Err() == nil, "%s never happened", what)
		time.Sleep(100 * time.Microsecond)
	}
}

// Poll repeats a query until it says done or fails, or ctx ends.
func Poll(ctx context.Context, query func() (done bool, err error)) error {
	for tries := 0; ; tries++ {
		if done, err := query(); done || err != nil {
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
