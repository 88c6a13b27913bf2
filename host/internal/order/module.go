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
	resource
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
func (m *Module) Access() Access { return Access{resource: &m.resource, owner: m} }

// Close gives up the handle's reference, and reports whether this was the first call.
func (m *Module) Close() bool {
	first, last := m.refs.Close()
	if last {
		m.unload()
	}
	return first
}

// Release undoes TryRetain.
func (m *Module) Release() {
	if m.refs.Release() {
		m.unload()
	}
}

func (m *Module) unload() {
	d := m.Device
	d.disposer.add(func() { // Collecting the launches waits for each stream's lock.
		busy := d.noteLaunches()
		// A driver with a queue waits for the whole device before it unloads, and keeps other calls
		// waiting meanwhile. Waiting out here holds up nobody. Any other needs only the module's own work.
		if d.queueDepth == 0 {
			busy = nil
		}
		d.disposeAfter(m.pending(busy, position.finished), m.object.Close)
	})
}

// noteLaunches brings the uses of all modules up to date, and returns the ends of the busy streams.
func (d *Device) noteLaunches() (busy []position) {
	for _, s := range d.allStreams() {
		s.mu.Lock()
		s.noteLaunchesLocked()
		if end := (position{s, s.submitted.Load()}); !end.finished() {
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

func (s *Stream) noteLaunchesLocked() {
	if l := &s.launches; l.module != nil {
		l.module.note(position{s, l.seq}, false)
		l.module = nil
	}
}

// Launch queues l, a kernel of m, which it copies. It is [Stream.Submit] written out: code around
// a driver's launch was measured at several times its usual cost, so there is no closure.
func (s *Stream) Launch(ctx context.Context, m *Module, l *sdk.Launch, accesses []Access) error {
	if !m.refs.Open() {
		return errModuleClosed
	}
	op := operation{kind: damage.Kernel, variables: m.variables.usesOfKernel()}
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
		return s.endLocked(c, &op, accesses, s.queuer().Launch(s.Handle, own))
	}
	return s.endLocked(nil, &op, accesses, s.Device.Driver.Launch(s.Handle, own))
}

var errModuleClosed = ErrClosed("kernel's module")

// useModuleLocked keeps m for the launch that is being submitted, unless it is closed.
func (s *Stream) useModuleLocked(c *capture, m *Module) bool {
	if c == nil {
		if s.launches.module != m {
			s.noteLaunchesLocked()
			s.launches.module = m
		}
		s.launches.seq = s.submitted.Load() + 1
		// This needs no reference: either it sees the module closed, or unload sees this launch.
		return m.refs.Open()
	}
	if !m.TryRetain() {
		return false
	}
	defer m.Release()
	c.keep(s, []Access{m.Access()})
	return true
}
