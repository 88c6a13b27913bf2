package conformance

import (
	"context"
	"runtime"
	"sync"
	"time"
)

// patience is how long work that must not finish is given to do so anyway. A
// correct backend passes whatever its length.
const patience = 10 * time.Millisecond

// briefly runs a wait that must not succeed, and returns its error.
func briefly(ctx context.Context, wait func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	return wait(ctx)
}

func within(limit time.Duration, fn func()) bool {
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

// together runs fn in n goroutines, and passes on the first violation.
func together(n int, fn func(i int)) {
	seen := make([]string, n)
	var wg sync.WaitGroup
	for i := range n {
		wg.Go(func() { seen[i] = catch(func() { fn(i) }) })
	}
	wg.Wait()
	for _, s := range seen {
		expect(s == "", "%s", s)
	}
}

// onFreshThread runs fn on a thread that ends with it, so that the next call
// cannot find state that this one left there.
func onFreshThread(fn func()) {
	together(1, func(int) {
		runtime.LockOSThread()
		fn()
	})
}

// eventually polls for something that must happen, until the case's time is up.
func eventually(ctx context.Context, what string, happened func() bool) {
	for !happened() {
		expect(ctx.Err() == nil, "%s never happened", what)
		time.Sleep(100 * time.Microsecond)
	}
}

// poll repeats a query until it says done or fails, or ctx ends.
func poll(ctx context.Context, query func() (done bool, err error)) error {
	for tries := 0; ; tries++ {
		if done, err := query(); done || err != nil {
			return err
		}
		if err := ctx.Err(); err != nil {
			return err
		}
		if runtime.Gosched(); tries > 20 {
			time.Sleep(100 * time.Microsecond)
		}
	}
}
