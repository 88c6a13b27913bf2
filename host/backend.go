package host

import (
	"context"
	"errors"
	"time"

	"github.com/backplane/backplane/internal/load"
	"github.com/backplane/backplane/sdk"
)

const (
	firstBackoff = 50 * time.Millisecond
	// An instance that lasted this long was not part of a crash loop.
	healthyAge = 10 * time.Second
	// A backend that did not load is not tried again for this long, so that one
	// selection does not wait for the same hung plugin twice.
	failureMemory = 2 * time.Second
)

// backend is a name in the runtime. It starts one instance after another.
type backend struct {
	runtime *Runtime
	source  load.Source
	lock    ctxMutex

	current  *instance
	crashes  int
	failure  error
	failedAt time.Time
}

func newBackend(r *Runtime, source load.Source) *backend {
	return &backend{runtime: r, source: source, lock: make(ctxMutex, 1)}
}

func (b *backend) String() string { return b.source.Name }

// running returns the live instance, starting one if need be.
func (b *backend) running(ctx context.Context) (*instance, error) {
	if err := b.lock.acquire(ctx); err != nil {
		return nil, err
	}
	defer b.lock.release()
	old := b.current
	switch {
	case b.runtime.closed.Load():
		return nil, errClosed("runtime")
	case old != nil && old.alive():
		return old, nil
	case b.failure != nil && time.Since(b.failedAt) < failureMemory:
		return nil, b.failure
	}
	if old != nil {
		if err := sleep(ctx, b.backoff(old)); err != nil {
			return nil, err
		}
	}
	inst, err := startInstance(ctx, b, old)
	if err != nil {
		e := sdk.AsError(err)
		if e.Device = b.source.Name; ctx.Err() == nil {
			b.failure, b.failedAt = e, time.Now()
		}
		return nil, e
	}
	if old != nil {
		b.crashes = b.crashesWith(old)
	}
	b.current, b.failure = inst, nil
	return inst, nil
}

func (b *backend) crashesWith(dead *instance) int {
	if dead.end.Load().at.Sub(dead.started) > healthyAge {
		return 1
	}
	return b.crashes + 1
}

// backoff is zero after one crash, and then doubles.
func (b *backend) backoff(dead *instance) time.Duration {
	crashes := b.crashesWith(dead)
	if crashes < 2 {
		return 0
	}
	pause := min(firstBackoff<<min(crashes-2, 20), b.runtime.timeouts.Backoff)
	return pause - time.Since(dead.end.Load().at)
}

func (b *backend) close() error {
	if err := b.lock.acquire(context.Background()); err != nil {
		return err
	}
	defer b.lock.release()
	inst := b.current
	if inst == nil || !inst.finish(errClosed("runtime")) {
		return nil
	}
	if err := inst.teardown(); err != nil && !errors.Is(err, sdk.ErrDeviceLost) {
		return err
	}
	return nil
}

// ctxMutex is a mutex whose waiters honour a context.
type ctxMutex chan struct{}

func (m ctxMutex) acquire(ctx context.Context) error {
	if err := ctx.Err(); err != nil {
		return sdk.AsError(err)
	}
	select {
	case m <- struct{}{}:
		return nil
	case <-ctx.Done():
		return sdk.AsError(ctx.Err())
	}
}

func (m ctxMutex) release() { <-m }

func sleep(ctx context.Context, d time.Duration) error {
	if d <= 0 {
		return nil
	}
	select {
	case <-time.After(d):
		return nil
	case <-ctx.Done():
		return sdk.AsError(ctx.Err())
	}
}
