package supervise

import (
	"context"
	"errors"
	"time"

	"github.com/backplane/backplane/internal/base/lock"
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
	// MaxTries bounds how often in a row one recovery starts a plugin, or prepares one, that then dies or hangs.
	MaxTries = 4
)

// Backend is a name in a runtime. It starts one instance after another.
type Backend struct {
	Source     load.Source
	supervisor *Supervisor

	// The fields below belong to the start that is under way, of which there is one at a time.

	// crashes counts the instances in a row that died young.
	crashes int
	// fallback is why the restart that is under way has no spare. It outlasts a try that fails.
	fallback error

	// mu guards the fields below, and the roles and the ends of the instances. No lock is taken under it
	// but that of a plugin's process.
	mu lock.Mutex[lock.Backend]
	// current is the instance that serves, or did so last. Only a start changes it.
	current *Instance
	// latest is the start that is under way, or else the last one. It is nil before the first.
	latest    *startup
	health    Health
	preparers []*Preparer
	// sparePauses counts the callers for whom no spare may be started.
	sparePauses int
	// standby is nil unless a spare is wanted, and during a restart.
	standby *standby
	// spareChanged is closed when that has news. It is nil while nobody waits.
	spareChanged chan struct{}
}

// startup is the effort to get a backend an instance. It belongs to the backend, so no caller's context can end it.
type startup struct {
	// done is closed once the fields below are set.
	done     chan struct{}
	instance *Instance
	failure  error
	ended    time.Time
}

// Running returns the live instance. It blocks while one starts. If ctx ends first, the start goes on.
func (b *Backend) Running(ctx context.Context) (*Instance, error) {
	if err := ctx.Err(); err != nil {
		return nil, sdk.AsError(err)
	}
	b.mu.Lock()
	current := b.current
	b.mu.Unlock()
	if current != nil && current.Alive() && !b.supervisor.Closed() {
		return current, nil
	}
	s, err := b.startAfter(current)
	if err != nil {
		return nil, err
	}
	if err := wait(ctx, s.done); err != nil {
		return nil, err
	}
	return s.instance, s.failure
}

// startAfter returns the start that replaces the instance lost, which is nil before the first. It begins one if need be.
func (b *Backend) startAfter(lost *Instance) (*startup, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.supervisor.Closed() {
		return nil, ErrClosed
	}
	if s := b.latest; s != nil && (s.ended.IsZero() || b.current != lost || (s.failure != nil && time.Since(s.ended) < failureMemory)) {
		return s, nil
	}
	s := &startup{done: make(chan struct{})}
	b.latest = s
	go func() {
		defer close(s.done)
		instance, err := b.restart(b.supervisor.closing)
		b.mu.Lock()
		defer b.mu.Unlock()
		s.instance, s.failure, s.ended = instance, err, time.Now()
	}()
	return s, nil
}

// restart puts the spare in the place of the lost instance, or else starts a new one.
func (b *Backend) restart(ctx context.Context) (*Instance, error) {
	crashes, pause := b.backoff()
	inst, dismissed, fallback, err := b.promote(ctx)
	if err != nil {
		return nil, err
	}
	warm := inst != nil
	if warm {
		b.fallback = nil
	} else {
		if b.fallback == nil && fallback != nil {
			b.fallback = fallback
			b.supervisor.logger.Warn("falling back to a cold start", "backend", b.Source.Name, "reason", fallback)
		}
		if inst, err = b.startCold(ctx, pause); err != nil {
			return nil, err
		}
		inst.predecessors = append(inst.predecessors, b.current.exited(), dismissed.exited())
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.current != nil {
		inst.replaces, b.health.LastFallback = b.current.end.Load().at, b.fallback
		if b.health.Restarts++; warm {
			b.health.WarmStarts++
			b.health.LastRecovery = time.Since(inst.replaces)
		}
	}
	if inst.role.Swap(serving) != serving && inst.Err() != nil {
		b.health.countLoss(inst.Err()) // It was lost in the last moment of being a spare.
	}
	b.renewSpareLocked(b.current)
	b.current, b.crashes, b.fallback = inst, crashes, nil
	return inst, nil
}

// promote returns the spare, once that owns the durable memory. The next two results are those of claimSpare.
func (b *Backend) promote(ctx context.Context) (inst, dismissed *Instance, fallback, err error) {
	b.mu.Lock()
	wanted := b.standby != nil
	b.mu.Unlock()
	if wanted && b.current != nil {
		if err := wait(ctx, b.current.Harmless()); err != nil {
			return nil, nil, nil, err
		}
	}
	if inst, dismissed, fallback = b.claimSpare(); inst != nil {
		if fallback = inst.takeOver(ctx); fallback != nil {
			inst, dismissed = nil, inst
			b.mu.Lock()
			b.health.SpareFailures++
			b.mu.Unlock()
		}
	}
	return inst, dismissed, fallback, nil
}

// startCold starts an instance after the pause. A plugin that has worked before is tried several times, since what
// killed the last one may not be over yet. One that has never worked is not, or every selection would wait for it.
func (b *Backend) startCold(ctx context.Context, pause time.Duration) (*Instance, error) {
	tries := 1
	if b.current != nil && b.current.Isolated() {
		tries = MaxTries
	}
	for try := 1; ; try++ {
		if pause > 0 {
			if err := wait(ctx, time.After(pause)); err != nil {
				return nil, err
			}
		}
		inst, err := startInstance(ctx, b, serving)
		if err == nil {
			return inst, nil
		}
		if try == tries || ctx.Err() != nil {
			e := sdk.AsError(err)
			e.Device = b.Source.Name
			return nil, e
		}
		b.supervisor.logger.Warn("plugin did not start", "backend", b.Source.Name, "cause", err)
		pause = min(firstBackoff<<(2*(try-1)), b.supervisor.timeouts.Backoff)
	}
}

// backoff counts the crash of the current instance, if there is one, and returns how much
// longer to wait before the next. That is nothing after one crash, and then doubles.
func (b *Backend) backoff() (crashes int, pause time.Duration) {
	if b.current == nil {
		return 0, 0
	}
	died := b.current.end.Load().at
	if b.crashes == 0 || died.Sub(b.current.started) > healthyAge {
		return 1, 0
	}
	pause = min(firstBackoff<<min(b.crashes-1, 20), b.supervisor.timeouts.Backoff)
	return b.crashes + 1, pause - time.Since(died)
}

func (b *Backend) close() error {
	b.mu.Lock()
	s := b.latest
	b.mu.Unlock()
	if s != nil {
		<-s.done // Closing has ended its context.
	}
	b.mu.Lock()
	inst := b.current
	b.renewSpareLocked(nil)
	b.mu.Unlock()
	if inst == nil || !inst.finish(ErrClosed) {
		return nil
	}
	if err := inst.teardown(); !errors.Is(err, sdk.ErrDeviceLost) {
		return err
	}
	return nil
}
