package order

import (
	"context"

	"github.com/backplane/backplane/internal/driver"
	"github.com/backplane/backplane/internal/layer/race"
	"github.com/backplane/backplane/internal/layer/trace"
	"github.com/backplane/backplane/sdk"
)

// layers are what lies between [Device.Driver] and the backend. One that is off is nil.
type layers struct {
	trace   *trace.Device
	checker *race.Device
	// unchecked is the device below the race checker. Housekeeping waits through it, since what
	// that happens to see is no ordering that the program has.
	unchecked driver.Device
}

// Peer is implemented by what [supervise.Instance.Open] keeps for a device.
type Peer interface {
	Core() *Device
}

// Core implements [Peer], also for a type that embeds d.
func (d *Device) Core() *Device { return d }

func (d *Device) addLayers(ctx context.Context) {
	if d.Trace != nil {
		d.trace = d.Trace.Wrap(ctx, d.Driver, d.Name, d.Has(sdk.CapTiming))
		d.Driver, _ = driver.Complete(d.trace, driver.All)
	}
	d.unchecked = d.Driver
	if d.Checker != nil {
		d.checker = d.Checker.Wrap(d.Driver, func(ordinal int) *race.Device { return d.Instance.Opened(ordinal).(Peer).Core().checker })
		d.Driver, _ = driver.Complete(d.checker, driver.All)
	}
}

// observeLocked tells the layers of a change in the heap. fresh is the memory that has a new
// owner, if any.
func (h *Heap) observeLocked(fresh sdk.Region) {
	d := h.dev
	if d.checker != nil && fresh.Size > 0 {
		d.checker.Forget(fresh)
	}
	if d.trace != nil && h.kind == deviceMemory {
		d.trace.Memory(h.stats.Allocated, h.stats.Reserved)
	}
}
