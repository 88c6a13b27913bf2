package order

import (
	"context"

	"github.com/backplane/backplane/internal/driver"
	"github.com/backplane/backplane/internal/layer/race"
	"github.com/backplane/backplane/internal/layer/trace"
	"github.com/backplane/backplane/sdk"
)

// layers are the wrappers that lie between [Device.Driver] and the backend. A layer that is switched off is nil.
type layers struct {
	trace   *trace.Device
	checker *race.Device
	// unchecked is the device below the race checker. The host's housekeeping waits through it, because what
	// housekeeping happens to see finish does not order the program's work.
	unchecked driver.Device
}

// addLayers wraps the device's driver in the layers that are switched on.
func (d *Device) addLayers(ctx context.Context) {
	if d.Trace != nil {
		d.trace = d.Trace.Wrap(ctx, d.Driver, d.Name, d.Has(sdk.CapTiming))
		d.Driver, _ = driver.Complete(d.trace, driver.All)
	}
	d.unchecked = d.Driver
	if d.Checker != nil {
		d.checker = d.Checker.Wrap(d.Driver, func(ordinal int) *race.Device {
			// Whatever an instance keeps for a device embeds a Device of this package.
			return d.Instance.Opened(ordinal).(interface{ raceChecker() *race.Device }).raceChecker()
		})
		d.Driver, _ = driver.Complete(d.checker, driver.All)
	}
}

func (l *layers) raceChecker() *race.Device { return l.checker }

// ForgetAccesses tells the race checker, which is switched on, that r has a new user.
func (l *layers) ForgetAccesses(r sdk.Region) { l.checker.Forget(r) }

// TraceMemory adds the heap's figures to the trace, which is switched on.
func (l *layers) TraceMemory(allocated, reserved int64) { l.trace.Memory(allocated, reserved) }
