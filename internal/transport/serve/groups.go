package serve

import (
	"context"
	"encoding/binary"

	"github.com/backplane/backplane/internal/base/handle"
	"github.com/backplane/backplane/internal/driver"
	"github.com/backplane/backplane/sdk"
)

// A command has no answer, so the host may queue a collective before it hears that an earlier command has failed. The
// collective would send the failed command's garbage to the other ranks, whose hosts never hear of the failure. The
// server cannot tell which data a command has spoiled. So it aborts the group of any collective that comes behind a
// failure which the host has not heard of, and all ranks get an error.

// groups is a set of groups of ranks.
type groups = handle.Table[sdk.Group, struct{}]

// guardCollective comes before a queued call of an extension.
func (d *device) guardCollective(stream *object, c *sdk.Call) {
	if c.Op.Extension.Name != sdk.ExtCollective.Name || len(c.Payload) < binary.Size(sdk.Group(0)) {
		return
	}
	group := sdk.Group(binary.NativeEndian.Uint64(c.Payload)) // The payload of every collective starts with its group.
	if d.captures.Load() > 0 {
		d.capturedGroups.Put(group, struct{}{})
	}
	if stream.failure.Load() != nil {
		d.abort(group)
	}
}

// guardReplay comes before a replay of graph.
func (d *device) guardReplay(stream, graph *object) {
	if stream.failure.Load() != nil {
		for _, group := range graph.groups {
			d.abort(group)
		}
	}
}

// endCapture returns the groups that the capture which has just ended may have used.
func (d *device) endCapture() []sdk.Group {
	used := d.capturedGroups.Handles()
	if d.captures.Add(-1) == 0 {
		d.capturedGroups.Drain()
	}
	return used
}

func (d *device) abort(group sdk.Group) {
	if i, err := driver.Find(d.operations, &sdk.OpAbortGroup.Operation); err == nil {
		call := sdk.Call{Op: &d.operations[i], Payload: binary.NativeEndian.AppendUint64(nil, uint64(group))}
		_ = d.Invoke(context.Background(), &call) // If the group is gone, the collective itself fails.
	}
}
