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

// group is one rank of a group. It lives as long as its handle, or a graph that has its work.
type group struct {
	*communicator
	member sdk.GroupMember
	users  atomic.Int32
	// timeout is a time.Duration: the member's JoinTimeout, and then its Timeout.
	timeout atomic.Int64
	// end ends the communicator's alive.
	end context.CancelCauseFunc

	// lostWork is set if the group failed with work unfinished, and told once a call has returned the failure.
	lostWork, told atomic.Bool
	// health is one note, or none in a group of one, and receives is set once the rank has queued a receive. See relay.go.
	// The note is never given back, since another group's kernel may still read it.
	health   strip
	receives atomic.Bool
	// capturing guards the group's batches in captures that are in progress, which several streams may share.
	capturing sync.Mutex

	// mu guards queued, and is held while the group fails. It is never held across a call to a library.
	mu sync.Mutex
	// queued has the work that was not yet seen to finish, in the order in which the library runs it.
	queued []*groupWork
}

// release gives up one use of g. The last one lets its watchdog free it.
func (g *group) release() { g.users.Add(-1) }

// finish blocks until the group has no work that could still succeed. It returns the failure of work that it has
// waited for, or that the program has not heard of.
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

func (g *group) hasEnded() bool { return g.alive.Err() != nil }

// idle reports whether g has no work that could still succeed. On a lost device none ever starts, which
// only the driver can tell.
func (g *group) idle() (bool, error) {
	if g.reap() == nil || g.hasEnded() {
		return true, nil
	}
	if _, _, err := g.device.gpu.MemoryInfo(); errors.Is(err, sdk.ErrDeviceLost) {
		return false, err
	}
	return false, nil
}

// call makes calls to the library, and fails the group unless they are carried out in time. After an
// error the library takes no more.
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
	g.awaitFreed(abortGrace) // Until it is aborted, the library may still queue the kernel.
	return g.tellFailure()
}

// fail ends the group, unless it has ended.
func (g *group) fail(cause error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if !g.hasEnded() {
		g.failLocked(cause)
	}
}

// failLocked marks the work and withdraws its notes first. After the abort that follows, neither the driver nor
// a peer could tell that work from work that has succeeded.
func (g *group) failLocked(cause error) {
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

// tellFailure returns why the group has ended, if it has, for a caller that passes the reason on to the program.
func (g *group) tellFailure() error {
	err := context.Cause(g.alive)
	if err != nil {
		g.told.Store(true)
	}
	return err
}

func (g *group) address(r sdk.Region) uintptr { return g.device.gpu.Address(r) }

func (g *group) native(s sdk.Stream) uintptr { return g.device.gpu.Native(s) }
