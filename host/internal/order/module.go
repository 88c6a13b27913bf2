package order

import (
	"context"

	"github.com/backplane/backplane/host/internal/damage"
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

// noteLaunches brings the uses of all modules up to date, and returns the ends of the busy streams.
func (d *Device) flushLaunches() (busy []Position) {
	for _, s := range d.Streams() {
		s.mu.Lock()
		s.flushLaunchesLocked()
		if end := s.End(); !end.Finished() {
			busy = append(busy, end)
		}
		s.mu.Unlock()
	}
	return busy
}

// launches is a stream's latest launch. It is noted in its module only when the stream goes on to
// another, or somebody needs to know, which spares a run of launches a second lock.
type launches struct {
	module *Module
	seq    uint64
}

func (s *Stream) flushLaunchesLocked() {
	if l := &s.launches; l.module != nil {
		l.module.AddUse(Position{s, l.seq}, false)
		l.module = nil
	}
}

// Launch queues l, a kernel of m, which it copies. It is [Stream.Submit] written out: code around
// a driver's launch was measured at several times its usual cost, so there is no closure.
func (s *Stream) Launch(ctx context.Context, m *Module, l *sdk.Launch, accesses []Access) error {
	if !m.Refs.Open() {
		return errModuleClosed
	}
	op := Operation{Kind: damage.Kernel, variables: m.variables.usesOfKernel()}
	c, err := s.begin(ctx, &op, accesses)
	if err != nil {
		return err
	}
	defer s.mu.Unlock()
	if !s.useModuleLocked(c, m) {
		return s.endLocked(c, &op, accesses, errModuleClosed)
	}
	own := &s.launch
	own.Kernel, own.Grid, own.Block, own.SharedBytes = l.Kernel, l.Grid, l.Block, l.SharedBytes
	own.Args, own.Ticket = append(own.Args[:0], l.Args...), s.ticket
	if c != nil {
		return s.endLocked(c, &op, accesses, s.QueuerLocked().Launch(s.Handle, own))
	}
	return s.endLocked(nil, &op, accesses, s.Device.Driver.Launch(s.Handle, own))
}

var errModuleClosed = ErrClosed("kernel's module")

// useModuleLocked keeps m for the launch that is being submitted, unless it is closed.
func (s *Stream) useModuleLocked(c *Capture, m *Module) bool {
	if c == nil {
		if s.launches.module != m {
			s.flushLaunchesLocked()
			s.launches.module = m
		}
		s.launches.seq = s.submitted.Load() + 1
		// This needs no reference: either it sees the module closed, or unload sees this launch.
		return m.Refs.Open()
	}
	if !m.TryRetain() {
		return false
	}
	defer m.Release()
	c.keep(s, []Access{m.Access()})
	return true
}
