package collectives

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/backplane/backplane/sdk"
)

var errLeft = sdk.Errorf(sdk.ErrClosed, "the group was left")

func (d *Device) checkGroup(_ context.Context, _ *sdk.Call, h sdk.Group) (none struct{}, err error) {
	g, err := d.group(h)
	if err != nil {
		return none, err
	}
	g.reap()
	return none, g.call(func() error { return nil })
}

func (d *Device) abortGroup(_ context.Context, _ *sdk.Call, h sdk.Group) (none struct{}, err error) {
	g, err := d.group(h)
	if err == nil {
		g.fail(errors.New("it was aborted"))
		g.told.Store(true)
	}
	return none, err
}

func (d *Device) leaveGroup(ctx context.Context, _ *sdk.Call, h sdk.Group) (none struct{}, err error) {
	g, err := d.group(h)
	if err != nil {
		return none, err
	}
	if _, first := d.backend.handles.Remove(h); !first {
		return none, errLeft
	}
	err = g.finish(ctx)
	g.release()
	// A kernel ends before the network has its last bytes, and freeing waits for those. The library may
	// free the ranks of one process only together.
	if g.users.Load() == 0 && !g.hasEnded() && len(d.backend.localRanks(g.member.ID)) == 0 {
		g.awaitFreed(g.member.Timeout)
	}
	return none, err
}

// finishGroups shortens the timeouts of all the device's groups to patience, and waits for their work.
func (d *Device) finishGroups(ctx context.Context, _ *sdk.Call, patience time.Duration) (none struct{}, err error) {
	groups := matching(&d.backend.alive, func(g *group) bool { return g.device == d && !g.hasEnded() })
	for _, g := range groups {
		g.timeout.Store(min(g.timeout.Load(), int64(patience)))
	}
	for _, g := range groups {
		err = cmp.Or(err, g.finish(ctx))
	}
	return none, err
}

// closeGroups ends the device's groups. Afterwards none looks at the device's gate words or notes.
func (d *Device) EndGroups() {
	all := d.backend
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
