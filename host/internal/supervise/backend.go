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
	// healthyAge is how long an instance must have lasted for its death not to count as part of a crash loop.
	healthyAge = 10 * time.Second
	// failureMemory is how long a backend that did not load is not tried again. It keeps one selection from waiting for
	// the same hung plugin twice.
	failureMemory = 2 * time.Second
	// MaxTries bounds how often in a row one recovery starts or prepares a plugin that then dies or hangs.
	MaxTries = 4
)

// Backend is a name in a runtime. It has one instance that serves at a time, and starts the next after a loss.
type Backend struct {
	Source     load.Source
	supervisor *Supervisor

	// The fields below belong to the start that is under way, of which there is one at a time.

	// crashes counts the instances in a row that died young.
	crashes int
	// whyCold is the reason why the restart that is under way has no spare. It is kept if that restart fails, for the
	// next try.
	whyCold error

	// mu guards the fields below, and the role and the end of each instance. The only lock that is taken under it is
	// that of a plugin's process.
	mu lock.Mutex[lock.Backend]
	// current is the instance that serves, or that served last. Only a start changes it.
	current *Instance
	// latest is the start that is under way, or else the last one. It is nil before the first.
	latest *startup
	health Health
	// preparers set each spare up. No spare is wanted while there are none.
	preparers []*Preparer
	// sparePauses counts the callers for whom no spare may be started.
	sparePauses int
	// standby is the effort to keep a spare ready. It is nil if no spare is wanted, and from claimSpare until the end
	// of that restart.
	standby *standby
	// spareChanged is closed when a spare becomes ready, fails or is dismissed. It is nil while nobody waits for that.
	spareChanged chan struct{}
}

// startup is the effort to give a backend an instance. It belongs to the backend and not to a caller, so no caller's
// context can end it.
type startup struct {
	// done is closed once the fields below are set.
	done     chan struct{}
	instance *Instance
	failure  error
	ended    time.Time
}

// Running returns the instance that is alive. If there is none, it blocks while one starts. If ctx ends first, the
// start goes on in the background.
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

// startAfter returns the start that replaces the instance lost, and begins that start if nobody has. lost is nil for
// the backend's first start.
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

// restart makes the spare the instance that serves, or else starts a new instance. It also makes the very first start.
func (b *Backend) restart(ctx context.Context) (*Instance, error) {
	crashes, pause := b.backoff()
	inst, dismissed, whyCold, err := b.promote(ctx)
	if err != nil {
		return nil, err
	}
	warm := inst != nil
	if warm {
		b.whyCold = nil
	} else {
		if b.whyCold == nil && whyCold != nil {
			b.whyCold = whyCold
			b.supervisor.logger.Warn("falling back to a cold start", "backend", b.Source.Name, "reason", whyCold)
		}
		if inst, err = b.startCold(ctx, pause); err != nil {
			return nil, err
		}
		inst.predecessors = append(inst.predecessors, b.current.exited(), dismissed.exited())
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.current != nil {
		inst.replaces, b.health.LastFallback = b.current.end.Load().at, b.whyCold
		b.health.Restarts++
		if warm {
			b.health.WarmStarts++
			b.health.LastRecovery = time.Since(inst.replaces)
		}
	}
	if inst.role.Swap(serving) != serving && inst.Err() != nil {
		b.health.countLoss(inst.Err()) // It was lost in the last moment of being a spare.
	}
	b.renewSpareLocked(b.current)
	b.current, b.crashes, b.whyCold = inst, crashes, nil
	return inst, nil
}

// promote returns the spare, once that has taken over the durable memory. If there is no such spare, inst is nil. Then
// whyCold says why, if a spare was wanted, and dismissed is a spare that is being killed, if any.
func (b *Backend) promote(ctx context.Context) (inst, dismissed *Instance, whyCold, err error) {
	b.mu.Lock()
	wanted := b.standby != nil
	b.mu.Unlock()
	if wanted && b.current != nil {
		if err := wait(ctx, b.current.Harmless()); err != nil {
			return nil, nil, nil, err
		}
	}
	inst, dismissed, whyCold = b.claimSpare()
	if inst != nil {
		whyCold = inst.takeOver(ctx)
		if whyCold != nil {
			inst, dismissed = nil, inst
			b.mu.Lock()
			b.health.SpareFailures++
			b.mu.Unlock()
		}
	}
	return inst, dismissed, whyCold, nil
}

// startCold starts a new instance after the pause. A plugin that has worked before is tried several times, since
// whatever killed the last instance may not be over yet. A plugin that has never worked is tried once, or every
// selection would wait for it.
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

// backoff counts the crash of the current instance, if there is one, and returns how much longer to wait before
// starting the next. There is no pause after one crash. With each further crash in a row, the pause doubles.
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

// close stops the instance that serves, and dismisses the spare. It blocks until the instance's work has finished.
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
