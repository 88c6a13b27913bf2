package serve

import (
	"context"
	"encoding/binary"
	"sync/atomic"

	"github.com/backplane/backplane/internal/base/handle"
	"github.com/backplane/backplane/internal/driver"
	"github.com/backplane/backplane/sdk"
)

// A command has no answer, so the host may queue a collective before it hears that an earlier command has failed. The
// collective would send the failed command's garbage to the other ranks, whose hosts never hear of the failure. The
// server cannot tell which data a command has spoiled. So it aborts the group of any collective that is to run behind a
// failure which the host has not heard of, and all ranks get an error.

// capture has the groups whose collectives went into one capture, so that the replays of its graph can be guarded too.
type capture struct {
	groups handle.Table[sdk.Group, struct{}]
	ended  atomic.Bool
}

// inCapture returns the capture in progress that a stream is in, or that an event was recorded in. Otherwise it returns nil.
func (o *object) inCapture() *capture {
	if c := o.capture.Load(); c != nil && !c.ended.Load() {
		return c
	}
	return nil
}

// guardCollective comes before a queued call of an extension.
func (d *device) guardCollective(stream *object, call *sdk.Call) {
	if call.Op.Extension.Name != sdk.ExtCollective.Name || len(call.Payload) < binary.Size(sdk.Group(0)) {
		return
	}
	group := sdk.Group(binary.NativeEndian.Uint64(call.Payload)) // The payload of every collective starts with its group.
	if c := stream.inCapture(); c != nil {
		c.groups.Put(group, struct{}{})
	} else if stream.failure.Load() != nil {
		d.abort(group)
	}
}

// guardReplay comes before a replay of graph.
func (d *device) guardReplay(stream, graph *object) {
	if stream.failure.Load() != nil {
		for _, group := range graph.capture.Load().groups.Handles() {
			d.abort(group)
		}
	}
}

func (d *device) abort(group sdk.Group) {
	if i, err := driver.Find(d.operations, &sdk.OpAbortGroup.Operation); err == nil {
		call := sdk.Call{Op: &d.operations[i], Payload: binary.NativeEndian.AppendUint64(nil, uint64(group))}
		_ = d.Invoke(context.Background(), &call) // If the group is gone, the collective itself fails.
	}
}
