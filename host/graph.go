package host

import "github.com/backplane/backplane/sdk"

// Graph is captured work that can be replayed. It keeps the buffers and modules
// that it uses, so their own handles may be closed.
type Graph struct {
	life life
	plan *plan
}

// plan outlives its Graph for as long as a replay uses it.
type plan struct {
	resource
	dev    *Device
	handle sdk.Graph
	entry  *entry
	// accesses ends with the plan itself.
	accesses []access
}

func (d *Device) newGraph(h sdk.Graph, kept []access) *Graph {
	p := &plan{dev: d, handle: h, entry: d.ledger.add(func() error { return d.drv.DestroyGraph(h) })}
	p.refs.Store(1)
	p.accesses = append(kept, access{resource: &p.resource, holder: p})
	return &Graph{plan: p}
}

func (p *plan) release() {
	if p.refs.Add(-1) == 0 {
		p.dev.whenIdle(&p.resource, func() {
			p.entry.close()
			releaseAll(p.accesses[:len(p.accesses)-1])
		})
	}
}

// Replay queues one run of g, which was captured on the stream's device.
func (s *Stream) Replay(g *Graph) error {
	const op = "replay"
	d := s.q.dev
	switch {
	case g == nil || g.plan == nil:
		return d.fail(op, errNil("graph"))
	case g.plan.dev != d:
		return d.fail(op, d.errForeign("graph", g.plan.dev))
	case !g.life.enter():
		return d.fail(op, errClosed("graph"))
	}
	err := s.submit(g.plan.accesses, func(c *capture) error {
		if c != nil {
			return errCapturing("a replay")
		}
		return d.drv.LaunchGraph(s.q.handle, g.plan.handle)
	})
	if g.life.exit() {
		g.plan.release()
	}
	return d.fail(op, err)
}

// Close releases the graph and what it keeps, once its replays have finished.
func (g *Graph) Close() error {
	if g == nil || g.plan == nil {
		return errNil("graph")
	}
	first, release := g.life.close()
	if !first {
		return g.plan.dev.fail("close graph", errClosed("graph"))
	}
	if release {
		g.plan.release()
	}
	return nil
}
