package collectives

import (
	"context"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/conformance/internal/harness"
	"github.com/backplane/backplane/conformance/internal/sample"
	"github.com/backplane/backplane/internal/base/plain"
	"github.com/backplane/backplane/sdk"
)

// lastHandle makes the handles of groups, which the program chooses. They start high, as a pointer would.
var lastHandle atomic.Uint64

func newHandle() sdk.Group { return sdk.Group(1<<40 + lastHandle.Add(1)) }

// rank is one member of a group, with a stream of its device.
type rank struct {
	*harness.Trial
	number, size int
	group        sdk.Group
	stream       sdk.Stream
	// lanes is nil unless the rank's inputs and outputs are packed into one allocation.
	lanes *[2]lane
}

// A lane is memory in which one call's input, or its output, starts where that of the call before ends.
type lane struct {
	sdk.Region
	used int64
}

// These are the indexes of a rank's lanes.
const (
	inputLane = iota
	outputLane
)

// group has the ranks in their order. The device under test is the last, so that no rank has its device's ordinal.
type group []*rank

// members returns the devices that a case's group has.
func members(t *harness.Trial) []*harness.Trial {
	if t.Alone {
		return []*harness.Trial{t}
	}
	devices := slices.DeleteFunc(t.AllDevices(), func(d *harness.Trial) bool { return !d.Offers(&sdk.OpJoinGroup.Operation) })
	devices = devices[:min(len(devices), 3)]
	slices.Reverse(devices)
	return devices
}

// membership returns the request of the first rank of a new group of that size. Its work has no timeout that a case meets.
func membership(t *harness.Trial, size int) sdk.GroupMember {
	check.Get(harness.Ask(t, sdk.OpPrepareCollectives, struct{}{}, 0))
	id := check.Get(harness.Ask(t, sdk.OpNewGroupID, struct{}{}, 0))
	return sdk.GroupMember{ID: id, Size: int32(size), JoinTimeout: time.Hour, Timeout: time.Hour, Eager: 1}
}

// join returns a new group of the trial's members, which they leave when the trial ends. The function adjust may change
// what the ranks ask for.
func join(t *harness.Trial, adjust func(*sdk.GroupMember)) group {
	return joinOn(t, members(t), adjust)
}

// joinOn is join for a group of the given devices.
func joinOn(t *harness.Trial, devices []*harness.Trial, adjust func(*sdk.GroupMember)) group {
	first, g := membership(t, len(devices)), make(group, len(devices))
	for i, d := range devices {
		check.Get(harness.Ask(d, sdk.OpPrepareCollectives, struct{}{}, 0))
		r := &rank{Trial: d, number: i, size: len(devices), group: newHandle(), stream: check.Get(d.NewStream(sdk.StreamOptions{}))}
		t.AtEnd(harness.Release, func() { check.OK(r.DestroyStream(r.stream)) })
		g[i] = r
	}
	t.AtEnd(harness.Settle, func() {
		g.each(func(r *rank) { // The cases judge the failures of work, and some have left their group already.
			if idle, _ := r.QueryStream(r.stream); !idle {
				_, _ = r.ask(sdk.OpAbortGroup), r.SyncStream(r.Ctx, r.stream)
			}
			_ = r.ask(sdk.OpLeaveGroup)
		})
	})
	g.each(func(r *rank) {
		m := first
		m.Group, m.Rank = r.group, int32(r.number)
		if adjust != nil {
			adjust(&m)
		}
		r.group = m.Group
		ctx, cancel := context.WithCancel(t.Ctx) // The group must outlive the context of its join.
		defer cancel()
		check.OK(askToJoin(ctx, r.Trial, m))
	})
	return g
}

// joinPair is join for a group of at most two ranks, which forms sooner.
func joinPair(t *harness.Trial, adjust func(*sdk.GroupMember)) group {
	devices := members(t)
	return joinOn(t, devices[:min(len(devices), 2)], adjust)
}

// joinAlone is join for a group whose only rank is the trial's device.
func joinAlone(t *harness.Trial, adjust func(*sdk.GroupMember)) group {
	return joinOn(t, []*harness.Trial{t}, adjust)
}

// withTimeout returns the adjustment of a join that sets the timeout of the group's work.
func withTimeout(timeout time.Duration) func(*sdk.GroupMember) {
	return func(m *sdk.GroupMember) { m.Timeout = timeout }
}

// askToJoin makes one rank's call to join, and returns the backend's error.
func askToJoin(ctx context.Context, t *harness.Trial, m sdk.GroupMember) error {
	defer t.Progress()
	return t.Invoke(ctx, &sdk.Call{Op: &sdk.OpJoinGroup.Operation, Payload: plain.Bytes(&m)})
}

// on returns g with each rank's work on another stream of its device.
func (g group) on(stream func(r *rank) sdk.Stream) group {
	return sample.List(len(g), func(i int) *rank {
		r := *g[i]
		r.stream = stream(g[i])
		return &r
	})
}

// each calls fn for all ranks at once, since a rank's call may wait for its peers' calls.
func (g group) each(fn func(r *rank)) {
	check.Together(len(g), func(i int) { check.During(fmt.Sprintf("on rank %d of %d", i, len(g)), func() { fn(g[i]) }) })
}

// ask calls a blocking operation on the rank's group, and returns the backend's error.
func (r *rank) ask(op sdk.BlockingOp[sdk.Group, struct{}]) error {
	return check.ErrOf(harness.Ask(r.Trial, op, r.group, 0))
}

// queue queues an operation of the rank's group on its stream, and returns the backend's error.
func (r *rank) queue(op sdk.QueuedOp[sdk.Collective], c sdk.Collective, regions ...sdk.Region) error {
	c.Group = r.group
	return harness.Enqueue(r.Trial, r.stream, op, c, 0, regions...)
}

// queueEmpty queues an operation of that kind whose tensors are empty, and returns the backend's error.
func (r *rank) queueEmpty(kind sdk.CollectiveKind, c sdk.Collective) error {
	c.Group = r.group
	return harness.Enqueue(r.Trial, r.stream, sdk.OpEmptyCollective, sdk.EmptyCollective{Collective: c, Kind: kind}, 0)
}

// exchange queues an exchange on the rank's stream, and returns the backend's error.
func (r *rank) exchange(routes []sdk.Route, regions ...sdk.Region) error {
	return harness.Enqueue(r.Trial, r.stream, sdk.OpExchange, sdk.Exchange{Group: r.group, Routes: routes}.Encode(), 0, regions...)
}

// padded returns memory that holds data, between margins, and the part of it that has the data. Elements of that width are
// aligned there, and a vector of them only at times. A rank with lanes takes the next bytes of one instead, with no margins.
func (r *rank) padded(side int, width int64, data []byte) (whole, part harness.Arena) {
	if r.lanes != nil {
		l, size := &r.lanes[side], int64(len(data))
		l.used = (l.used+width-1)/width*width + size
		part = harness.Arena{Region: r.Store(r.stream, l.Slice(l.used-size, size), data), Mirror: slices.Clone(data)}
		return part, part
	}
	margin := harness.Pick(r.Trial, 3*max(width, 8), 5*width, 256, 256)
	all := slices.Concat(sample.Noise(margin, 1), data, sample.Noise(margin, 2))
	whole = harness.Arena{Region: r.MemoryWith(r.stream, all), Mirror: all}
	return whole, whole.Part(margin, int64(len(data)))
}
