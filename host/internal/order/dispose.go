package order

import (
	"context"

	"github.com/backplane/backplane/internal/base/lock"
)

// disposer runs the releases that may block, one after another: freeing a segment, unloading a module, or calling
// another library's deleter. A driver may wait for the whole device in any of those. The disposer has a goroutine of
// its own while it has tasks, so that no caller is ever stuck in another caller's release.
type disposer struct {
	// mu guards tasks and running.
	mu      lock.Mutex[lock.Leaf]
	tasks   []func()
	running bool
}

// add does not block, and is safe on any thread.
func (d *disposer) add(task func()) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.tasks = append(d.tasks, task)
	if !d.running {
		d.running = true
		go d.loop()
	}
}

func (d *disposer) loop() {
	for {
		d.mu.Lock()
		tasks := d.tasks
		d.tasks, d.running = nil, len(tasks) > 0
		d.mu.Unlock()
		if !runAll(tasks) {
			return
		}
	}
}

// wait blocks until the tasks that were added so far have run. It reports whether there were any, since those tasks may
// have added more.
func (d *disposer) wait(ctx context.Context) (busy bool, err error) {
	done := make(chan struct{})
	d.mu.Lock()
	busy = d.running
	if busy {
		d.tasks = append(d.tasks, func() { close(done) })
	}
	d.mu.Unlock()
	if !busy {
		return false, nil
	}
	select {
	case <-done:
		return true, nil
	case <-ctx.Done():
		return true, ctx.Err()
	}
}

// OutsideCapture runs task, which may call the backend. If no capture is in progress, task runs now, on this goroutine.
// Otherwise the disposer runs it once the captures have ended.
func (d *Device) OutsideCapture(task func()) {
	if d.captures.Load() == 0 {
		task()
	} else {
		d.DisposeAfter(nil, task)
	}
}

// CatchUp blocks until everything that could be released by now has been released. It waits for no queued work.
func (d *Device) CatchUp(ctx context.Context) (err error) {
	// Releasing one thing can release another, as a graph does its module. The rounds are
	// bounded, since other goroutines may be closing things all the while.
	const longestChain = 4
	busy := true
	for round := 0; round < longestChain && busy && err == nil; round++ {
		if err = d.reclaimer.sweep(ctx); err == nil {
			busy, err = d.disposer.wait(ctx)
		}
	}
	return err
}

// Dispose runs task, which may block, on the disposer's goroutine. It does not block, and is safe on any thread.
func (d *Device) Dispose(task func()) { d.disposer.add(task) }

// WaitForDisposer blocks until the tasks that Dispose was given so far have run.
func (d *Device) WaitForDisposer(ctx context.Context) error {
	_, err := d.disposer.wait(ctx)
	return err
}
