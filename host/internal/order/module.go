package order

import (
	"context"

	"github.com/backplane/backplane/internal/base/ref"
	"github.com/backplane/backplane/sdk"
)

// Module is loaded code. Its references are its handle's, those of graphs, and those of calls
// other than launches.
type Module struct {
	Resource
	Device    *Device
	Handle    sdk.Module
	object    *ref.Object
	variables variables
}

// LoadModule blocks while src compiles. The caller closes the result, and has entered the device.
func (d *Device) LoadModule(ctx context.Context, src sdk.Source) (*Module, error) {
	h, err := d.Driver.LoadModule(ctx, src)
	if err != nil {
		return nil, err
	}
	return &Module{Device: d, Handle: h, object: d.Objects.Add(func() error { return d.Driver.UnloadModule(h) })}, nil
}

// Access returns the module as something that an operation uses.
func (m *Module) Access() Access { return Access{Resource: &m.Resource, Owner: m} }

// Close gives up the handle's reference, and reports whether this was the first call.
func (m *Module) Close() bool {
	first, last := m.Refs.Close()
	if last {
		m.unload()
	}
	return first
}

// Release undoes TryRetain.
func (m *Module) Release() {
	if m.Refs.Release() {
		m.unload()
	}
}

func (m *Module) unload() {
	d := m.Device
	d.disposer.add(func() { // Collecting the launches waits for each stream's lock.
		busy := d.flushLaunches()
		// A driver with a queue waits for the whole device before it unloads, and keeps other calls
		// waiting meanwhile. Waiting out here holds up nobody. Any other needs only the module's own work.
		if d.queueDepth == 0 {
			busy = nil
		}
		d.DisposeAfter(m.pending(busy, Position.Finished), m.object.Close)
	})
}
