package collectives

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/backplane/backplane/plugins/internal/gpu/driverapi"
	"github.com/backplane/backplane/sdk"
)

// group is one rank's membership of a group. It lives as long as the program's handle, or any graph that has its work.
type group struct {
	*communicator
	member sdk.GroupMember
	// users counts the program's handle, and each capture or graph that has the group's work.
	users atomic.Int32
	// timeout is the time.Duration for which an operation may run. It is the member's JoinTimeout while the rank joins,
	// and its Timeout afterwards. Closing the device may shorten it.
	timeout atomic.Int64
	// end ends the communicator's context, alive. The cause is errLeft for an orderly end, and otherwise the group's
	// failure.
	end context.CancelCauseFunc

	// lostWork is set if the group failed while it had unfinished work. told is set once a call has returned the
	// failure to the program.
	lostWork, told atomic.Bool
	// health is the note by which the relay kernel remembers that the group has received a wrong note (see relay.go).
	// It is empty in a group of one rank. The strip is never given back, because another group's kernel may still read
	// it.
	health strip
	// receives is set once the rank has queued a receive, after which it may pass on another rank's data.
	receives atomic.Bool
	// capturing guards the group's batches in captures that are in progress, since several streams may add to one
	// capture.
	capturing sync.Mutex

	// mu guards queued, and is held while the group fails. It is never held across a call to the driver or the library.
	mu sync.Mutex
	// queued has the work that has not yet been seen to end, in the order in which the library runs it.
	queued []*groupWork
}

// release gives up one use of the group. When no use and no work is left, the watchdog frees the group.
func (g *group) release() { g.users.Add(-1) }

// finish blocks until the group has no work that could still succeed. If ctx ends first, the group fails.
//
// If work was lost, finish returns the failure, unless the group had failed before the call and the program has already
// been told.
func (g *group) finish(ctx context.Context) error {
	alreadyFailed := g.hasEnded()
	if err := driverapi.Poll(ctx, g.idle); err != nil {
		g.fail(errors.New("it was left before its work had finished"))
		return err
	}
	if !g.hasEnded() || !g.lostWork.Load() || (alreadyFailed && g.told.Load()) {
		return nil
	}
	return g.tellFailure()
}

// hasEnded reports whether the group has failed, or has been left and has no more users.
func (g *group) hasEnded() bool { return g.alive.Err() != nil }

// idle reports whether the group has no work that could still succeed. On a lost device the queued work never starts,
// so the watchdog never times it out. Only the driver knows of the loss, so idle makes a cheap call to it.
func (g *group) idle() (bool, error) {
	if g.reap() == nil || g.hasEnded() {
		return true, nil
	}
	if _, _, err := g.device.gpu.MemoryInfo(); errors.Is(err, sdk.ErrDeviceLost) {
		return false, err
	}
	return false, nil
}

// call makes calls to the library, and blocks until it has carried them out. If a call fails or the group's timeout
// passes, the whole group fails, because the library takes no more calls after an error.
func (g *group) call(calls ...func() error) error {
	if err := g.tellFailure(); err != nil {
		return err
	}
	timeout := time.Duration(g.timeout.Load())
	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	defer cancel()
	err := g.do(ctx, calls...)
	if err == nil {
		return nil
	}
	if errors.Is(err, context.DeadlineExceeded) {
		err = errNoAnswer(timeout)
	}
	g.fail(err)
	g.awaitFreed(abortGrace) // Until the communicator is aborted, the library may still queue the kernel.
	return g.tellFailure()
}

// fail makes the group fail with cause, unless it has already ended.
func (g *group) fail(cause error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if !g.hasEnded() {
		g.failLocked(cause)
	}
}

// failLocked marks the group's unfinished work as failed, withdraws that work's notes, and ends the group. The caller
// holds g.mu.
//
// The order matters. Ending the group makes the watchdog abort the communicator, and after an abort neither the driver
// nor a peer could tell abandoned work from work that has succeeded.
func (g *group) failLocked(cause error) {
	// Work at the head of the queue that has ended may still be a success. Everything from the first other work on is
	// lost.
	var lost []*groupWork
	for _, w := range g.queued {
		if len(lost) == 0 && w.stage() == workEnded {
			cause = cmp.Or(w.check(), cause)
		}
		if !w.succeeded.Load() {
			lost = append(lost, w)
		}
	}
	if len(lost) > 0 {
		cause = cmp.Or(lost[0].difference(), cause) // A difference explains a timeout, and the library's errors.
	}
	e := sdk.AsError(cause)
	e.Code = sdk.ErrWorkFailed
	e.Err = fmt.Errorf("the group has failed at rank %d of %d: %w", g.member.Rank, g.member.Size, cmp.Or(e.Err, cause))

	if len(lost) > 0 && len(g.health.notes) > 0 {
		g.health.notes[0].Withdraw()
	}
	// The error names the ticket of every lost operation, so that the host knows which data is damaged. Several replays
	// share one batch, whose notes and tickets are handled once.
	var blaming error
	withdrawn := map[*batch]bool{}
	for _, w := range lost {
		if !withdrawn[w.batch] {
			withdrawn[w.batch] = true
			w.withdraw()
			for _, ticket := range w.tickets {
				blaming = sdk.JoinFailures(blaming, sdk.Blame(e, ticket))
			}
		}
	}
	blaming = cmp.Or(blaming, error(e))
	for _, w := range lost {
		w.failure.Store(&blaming)
	}
	g.lostWork.Store(len(lost) > 0)
	g.end(e)
}

// tellFailure returns why the group has ended, or nil if it has not. It records that the program has been told, so the
// caller must pass the error on.
func (g *group) tellFailure() error {
	err := context.Cause(g.alive)
	if err != nil {
		g.told.Store(true)
	}
	return err
}

// address returns the device's address of a region, as the library takes it.
func (g *group) address(r sdk.Region) uintptr { return g.device.gpu.Address(r) }

// native returns the driver's handle of a stream, as the library takes it.
func (g *group) native(s sdk.Stream) uintptr { return g.device.gpu.Native(s) }
