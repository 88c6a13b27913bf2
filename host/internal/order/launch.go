package order

import (
	"context"

	"github.com/backplane/backplane/host/internal/damage"
	"github.com/backplane/backplane/sdk"
)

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
