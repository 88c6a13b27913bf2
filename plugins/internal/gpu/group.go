package gpu

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/backplane/backplane/internal/base/handle"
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

// groups has what a backend knows of collectives.
type groups struct {
	library atomic.Pointer[nccl]
	// handles has the groups that have not been left, and alive those that the library still has.
	handles handle.Table[sdk.Group, *group]
	alive   handle.Table[uint64, *group]
	// joining makes the check for a rank that is given twice one step with adding it.
	joining sync.Mutex
}

var errLeft = sdk.Errorf(sdk.ErrClosed, "the group was left")

// loadNCCL remembers only success, so that a program can try again once the library is installed.
func (d *device) loadNCCL() (*nccl, error) {
	all := &d.backend.groups
	if all.library.Load() == nil {
		lib, err := d.backend.findNCCL()
		if err != nil {
			return nil, err
		}
		all.library.CompareAndSwap(nil, lib)
		d.backend.outcomes.needed.Store(true)
	}
	return all.library.Load(), nil
}

func (d *device) group(h sdk.Group) (*group, error) {
	g, ok := d.backend.groups.handles.Get(h)
	if !ok || g.device != d {
		return nil, sdk.Errorf(sdk.ErrInvalidArgument, "the device has no group with the handle %d", h)
	}
	return g, nil
}

func matching[H ~uint64](table *handle.Table[H, *group], match func(*group) bool) (found []*group) {
	for _, h := range table.Handles() {
		if g, ok := table.Get(h); ok && match(g) {
			found = append(found, g)
		}
	}
	return found
}

// localRanks returns the ranks of a group that are in this backend, and have not left.
func (all *groups) localRanks(id sdk.GroupID) []*group {
	return matching(&all.handles, func(g *group) bool { return g.member.ID == id })
}

// addGroup returns a group that has not met its peers yet.
func (d *device) addGroup(lib *nccl, m sdk.GroupMember, health strip) (*group, error) {
	all := &d.backend.groups
	all.joining.Lock()
	defer all.joining.Unlock()
	if _, taken := all.handles.Get(m.Group); taken {
		return nil, sdk.Errorf(sdk.ErrInvalidArgument, "another group has the handle %d", m.Group)
	}
	for _, other := range all.localRanks(m.ID) {
		switch {
		case other.member.Rank == m.Rank:
			return nil, sdk.Errorf(sdk.ErrInvalidArgument, "rank %d was given twice, or the id has been used before", m.Rank)
		case other.device == d:
			return nil, sdk.Errorf(sdk.ErrInvalidArgument, "the device is rank %d of this group already", other.member.Rank)
		}
	}
	alive, end := context.WithCancelCause(context.Background())
	g := &group{communicator: newCommunicator(alive, d, lib), member: m, end: end, health: health}
	g.users.Store(1)
	g.timeout.Store(int64(m.JoinTimeout))
	key := all.alive.Add(g)
	d.liveGroups.Add(1)
	go func() {
		g.watch()
		d.liveGroups.Add(-1)
		all.alive.Remove(key)
	}()
	all.handles.Put(m.Group, g)
	return g, nil
}

// release gives up one use of g. The last one lets its watchdog free it.
func (g *group) release() { g.users.Add(-1) }

func (d *device) checkGroup(_ context.Context, _ *sdk.Call, h sdk.Group) (none struct{}, err error) {
	g, err := d.group(h)
	if err != nil {
		return none, err
	}
	g.reap()
	return none, g.call(func() error { return nil })
}

func (d *device) abortGroup(_ context.Context, _ *sdk.Call, h sdk.Group) (none struct{}, err error) {
	g, err := d.group(h)
	if err == nil {
		g.fail(errors.New("it was aborted"))
		g.told.Store(true)
	}
	return none, err
}

func (d *device) leaveGroup(ctx context.Context, _ *sdk.Call, h sdk.Group) (none struct{}, err error) {
	g, err := d.group(h)
	if err != nil {
		return none, err
	}
	if _, first := d.backend.groups.handles.Remove(h); !first {
		return none, errLeft
	}
	err = g.finish(ctx)
	g.release()
	// A kernel ends before the network has its last bytes, and freeing waits for those. The library may
	// free the ranks of one process only together.
	if g.users.Load() == 0 && !g.hasEnded() && len(d.backend.groups.localRanks(g.member.ID)) == 0 {
		g.awaitFreed(g.member.Timeout)
	}
	return none, err
}

// finish blocks until the group has no work that could still succeed. It returns the failure of work that it has
// waited for, or that the program has not heard of.
func (g *group) finish(ctx context.Context) error {
	alreadyFailed := g.hasEnded()
	if err := Poll(ctx, g.idle); err != nil {
		g.fail(errors.New("it was left before its work had finished"))
		return err
	}
	if !g.hasEnded() || !g.lostWork.Load() || (alreadyFailed && g.told.Load()) {
		return nil
	}
	return g.tellFailure()
}

// finishGroups shortens the timeouts of all the device's groups to patience, and waits for their work.
func (d *device) finishGroups(ctx context.Context, _ *sdk.Call, patience time.Duration) (none struct{}, err error) {
	groups := matching(&d.backend.groups.alive, func(g *group) bool { return g.device == d && !g.hasEnded() })
	for _, g := range groups {
		g.timeout.Store(min(g.timeout.Load(), int64(patience)))
	}
	for _, g := range groups {
		err = cmp.Or(err, g.finish(ctx))
	}
	return none, err
}

func (g *group) hasEnded() bool { return g.alive.Err() != nil }

// idle reports whether g has no work that could still succeed. On a lost device none ever starts, which
// only the driver can tell.
func (g *group) idle() (bool, error) {
	if g.reap() == nil || g.hasEnded() {
		return true, nil
	}
	if _, _, err := g.device.MemoryInfo(); errors.Is(err, sdk.ErrDeviceLost) {
		return false, err
	}
	return false, nil
}

// closeGroups ends the device's groups. Afterwards none looks at the device's gate words or notes.
func (d *device) closeGroups() {
	all := &d.backend.groups
	for _, h := range all.handles.Handles() {
		if _, err := d.group(h); err == nil {
			all.handles.Remove(h)
		}
	}
	for _, g := range matching(&all.alive, func(g *group) bool { return g.device == d }) {
		if g.reap() != nil {
			g.fail(errors.New("its device was closed"))
		}
		g.end(errLeft)
		limit := abortGrace
		if errors.Is(context.Cause(g.alive), errLeft) {
			limit = g.member.Timeout
		}
		g.awaitFreed(limit)
		g.mu.Lock()
		g.queued = nil
		g.mu.Unlock()
	}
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
