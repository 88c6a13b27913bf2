package hip

import (
	"cmp"
	"context"
	"math"
	"sync"
	"sync/atomic"

	"github.com/backplane/backplane/internal/driver"
	"github.com/backplane/backplane/sdk"
)

// device makes AMD's runtime keep the SDK's rules where it differs from CUDA. Nearly all of
// that comes from one fact: an event points at the stream that it was last recorded on, and
// every use of the event looks at that stream as it is now. docs/backends.md lists the rules.
//
// A stream's steady lock comes before mu. mu is never held across a call to the runtime.
type device struct {
	driver.Device
	// captures counts the captures that began here, so that other work need not take mu.
	captures atomic.Int32

	// mu guards the fields below, and those of the device's streams, events and captures.
	mu sync.Mutex
	// streams is by the runtime's handle, which a stream shares with its wrappers.
	streams map[uintptr]*stream
	// retired holds the streams that were given up, and cannot be destroyed yet.
	retired []*stream
	records uint64
}

func newDevice(d driver.Device) sdk.Device { return &device{Device: d, streams: map[uintptr]*stream{}} }

func (d *device) Close() (err error) {
	for _, s := range d.retired {
		err = cmp.Or(err, d.Device.DestroyStream(s.handle))
	}
	return cmp.Or(err, d.Device.Close())
}

// checkGrid refuses what the runtime cannot express: it counts a grid in threads, in 32 bits.
func checkGrid(l *sdk.Launch) error {
	threads := func(blocks, each uint32) uint64 { return uint64(blocks) * uint64(each) }
	if max(threads(l.Grid.X, l.Block.X), threads(l.Grid.Y, l.Block.Y), threads(l.Grid.Z, l.Block.Z)) > math.MaxUint32 {
		return sdk.Errorf(sdk.ErrInvalidArgument,
			"grid %v of block %v has 2^32 threads or more in one dimension, which HIP cannot launch", l.Grid, l.Block)
	}
	return nil
}

func (d *device) Launch(s sdk.Stream, l *sdk.Launch) error {
	if err := checkGrid(l); err != nil {
		return err
	}
	return d.queued(s, d.Device.Launch(s, l))
}

func (d *device) Copy(s sdk.Stream, dst, src sdk.Region) error {
	return d.queued(s, d.Device.Copy(s, dst, src))
}

func (d *device) CopyPeer(s sdk.Stream, dst sdk.Region, peer int, src sdk.Region) error {
	return d.queued(s, d.Device.CopyPeer(s, dst, peer, src))
}

func (d *device) Fill(s sdk.Stream, dst sdk.Region, pattern uint32, width int) error {
	return d.queued(s, d.Device.Fill(s, dst, pattern, width))
}

func (d *device) Callback(s sdk.Stream, fn func()) error {
	return d.queued(s, d.Device.Callback(s, fn))
}

func (d *device) LaunchGraph(s sdk.Stream, g sdk.Graph) error {
	return d.queued(s, d.Device.LaunchGraph(s, g))
}

func (d *device) Invoke(ctx context.Context, c *sdk.Call) error {
	if c.Op.Mode == sdk.Blocking {
		return d.Device.Invoke(ctx, c)
	}
	if c.Op.TakesArguments() {
		l, err := sdk.DecodeLaunch(c)
		if err == nil {
			err = checkGrid(&l.Launch)
		}
		if err != nil {
			return err
		}
	}
	return d.queued(c.Stream, d.Device.Invoke(ctx, c))
}
