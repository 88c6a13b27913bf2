// Package failover sets each new instance of a backend up for a program, in the background.
//
// Package supervise gives a backend its next instance after a loss. This package runs the program's function on that
// instance, tries again if the plugin dies meanwhile, and hands the function's result, called a T, to whoever asks. If
// the program wants a spare, the function runs on the spare before any loss, and its T waits for the takeover.
package failover

import (
	"cmp"
	"context"
	"sync/atomic"
	"time"

	"github.com/backplane/backplane/host/internal/supervise"
	"github.com/backplane/backplane/internal/base/lock"
	"github.com/backplane/backplane/sdk"
)

const defaultLimit = 10 * time.Minute

// Config says how to make a T for an instance.
type Config[T any] struct {
	// Prepare makes the T. It must return when its context ends.
	Prepare func(context.Context, *supervise.Instance) (T, error)
	// WaitPrepared blocks until the work that Prepare has queued on a spare has finished.
	WaitPrepared func(context.Context, *supervise.Instance) error
	// Limit bounds Prepare and WaitPrepared together. Zero means the default.
	Limit time.Duration
	// Spare says whether to keep a spare prepared.
	Spare bool
}

// Keeper keeps a T for whichever instance of one backend serves.
type Keeper[T any] struct {
	Config[T]
	backend *supervise.Backend
	// life ends when the Keeper is closed.
	life      context.Context
	end       context.CancelFunc
	stopSpare func()
	closed    atomic.Bool

	// current is the T of the instance that serves, or that served last.
	current atomic.Pointer[prepared[T]]
	// preparing is held across Prepare, so that two calls never overlap.
	preparing lock.Cancelable[lock.Prepare]

	// mu guards the fields below.
	mu lock.Mutex[lock.Failover]
	// spares has the T of each spare, until that spare takes over or is lost.
	spares map[*supervise.Instance]*prepared[T]
	// recovery is the recovery that is under way, or one that has failed and that no caller has heard of yet. Otherwise
	// it is nil.
	recovery *recovery
	// unwanted counts the instances in a row that were lost before anybody asked for their T.
	unwanted int
}

// recovery is the effort to get a new T after one loss.
type recovery struct {
	// done is closed when the Keeper has the new T, or when failure has been set.
	done    chan struct{}
	failure error
}

var errClosed = sdk.Errorf(sdk.ErrClosed, "the failover was closed")

// Keep returns a Keeper whose first T is value, which the program has made for inst. The caller closes the Keeper. The
// context of every later call of Prepare has the values of ctx.
func Keep[T any](ctx context.Context, inst *supervise.Instance, value T, config Config[T]) *Keeper[T] {
	config.Limit = cmp.Or(config.Limit, defaultLimit)
	k := &Keeper[T]{Config: config, backend: inst.Backend, spares: map[*supervise.Instance]*prepared[T]{}}
	k.life, k.end = context.WithCancel(context.WithoutCancel(ctx))
	if k.Spare {
		k.stopSpare = k.backend.KeepSpare(k.prepareSpare)
	}
	first := &prepared[T]{instance: inst, value: value}
	first.take() // The program has made this one itself.
	k.current.Store(first)
	k.watch(first)
	return k
}

// Current returns the T of the instance that is alive. After a loss, it blocks until there is a new one.
func (k *Keeper[T]) Current(ctx context.Context) (none T, _ error) {
	p := k.current.Load()
	if k.closed.Load() {
		return none, errClosed
	}
	if !p.instance.Alive() {
		if err := k.await(ctx, k.recoverFrom(p)); err != nil {
			return none, err
		}
		p = k.current.Load()
	}
	if !p.take() {
		return none, cmp.Or(p.instance.Err(), errClosed)
	}
	return p.value, nil
}

// await blocks until the recovery r is over, and returns its failure. r may be nil.
func (k *Keeper[T]) await(ctx context.Context, r *recovery) error {
	if r == nil {
		return nil
	}
	select {
	case <-r.done:
	case <-ctx.Done():
		return sdk.AsError(ctx.Err())
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.recovery == r {
		k.recovery = nil // Somebody has heard of its failure, so the next caller begins anew.
	}
	return r.failure
}

// recoverFrom returns the recovery from the loss of the instance that lost belongs to, and begins that recovery if
// nobody has. It returns nil if the Keeper has a newer T already.
func (k *Keeper[T]) recoverFrom(lost *prepared[T]) *recovery {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.recovery == nil && k.current.Load() == lost {
		k.recovery = &recovery{done: make(chan struct{})}
		go k.run(k.recovery)
	}
	return k.recovery
}

// run is the goroutine of one recovery.
func (k *Keeper[T]) run(r *recovery) {
	defer close(r.done)
	next, err := k.recover()
	k.mu.Lock()
	defer k.mu.Unlock()
	r.failure = err
	if err != nil {
		return
	}
	next.instance.Recovered()
	k.current.Store(next)
	k.recovery = nil
	k.watch(next)
}

// WaitSpare blocks until a spare is ready, or returns why the latest could not be made ready.
func (k *Keeper[T]) WaitSpare(ctx context.Context) error {
	switch {
	case k.closed.Load():
		return errClosed
	case !k.Spare:
		return sdk.Errorf(sdk.ErrInvalidArgument, "no spare was asked for")
	}
	return k.backend.WaitSpare(ctx)
}

// Close stops the spare and any recovery, and blocks until a call of Prepare has returned.
func (k *Keeper[T]) Close() error {
	if k.closed.Swap(true) {
		return errClosed
	}
	if k.Spare {
		k.stopSpare()
	}
	k.end()
	if err := k.preparing.Lock(context.Background()); err != nil {
		return err
	}
	k.preparing.Unlock()
	return nil
}
