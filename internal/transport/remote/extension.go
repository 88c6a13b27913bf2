package remote

import (
	"context"
	"errors"

	"github.com/backplane/backplane/internal/driver"
	"github.com/backplane/backplane/internal/sys/footprint"
	"github.com/backplane/backplane/internal/transport/wire"
	"github.com/backplane/backplane/sdk"
	"github.com/backplane/backplane/sdk/proto"
)

func (c *Client) configure(ctx context.Context) error {
	if len(c.config.Options) == 0 {
		return nil
	}
	_, err := c.extensions.Configure(ctx, &proto.Options{Options: c.config.Options})
	if errors.Is(err, sdk.ErrUnsupported) {
		return driver.ErrNoOptions // A plugin that is older than options does not know the call.
	}
	return err
}

// Measure implements driver.Process.
func (c *Client) Measure(ctx context.Context) (footprint.Inside, error) {
	resp, err := c.extensions.Measure(ctx, &proto.Empty{})
	return footprint.Inside{Heap: resp.GetHeapBytes(), Malloc: resp.GetMallocBytes(), Goroutines: resp.GetTasks()}, err
}

func (d *device) Invoke(ctx context.Context, c *sdk.Call) error {
	index, err := driver.Find(d.info.Devices[d.ordinal].Operations, c.Op)
	if err != nil {
		return err
	}
	sent := &wire.Call{Operation: uint32(index), Regions: c.Regions, Handles: c.Handles, Payload: c.Payload, Ticket: c.Ticket}
	if c.Op.Mode != sdk.Blocking {
		return d.lane.submit(wire.Command{Op: wire.OpCall, Stream: uint64(c.Stream), Call: sent})
	}
	if len(c.Op.Operands) > 0 {
		// The caller takes a return to mean that the plugin is done with the operands.
		ctx = context.WithoutCancel(ctx)
	}
	if err := d.lane.flush(ctx); err != nil {
		return err
	}
	resp, err := d.extensions.Invoke(ctx, &proto.InvokeRequest{Device: d.ordinal, Call: sent.Proto()})
	c.Result = resp.GetResult()
	return err
}
