package order

import (
	"context"

	"github.com/backplane/backplane/host/internal/damage"
	"github.com/backplane/backplane/internal/base/lock"
	"github.com/backplane/backplane/internal/base/ref"
	"github.com/backplane/backplane/sdk"
)

// Graph is captured work. It holds a reference to all that the work uses.
type Graph struct {
	resource
	Device *Device
	Handle sdk.Graph
	object *ref.Object
	// accesses are those of a replay: what the graph keeps, and last the graph itself.
	accesses []Access
	script   *damage.Script
	turns    *turns
}

// turns orders the replays that write the same temporaries: those of one graph, or of all graphs in one pool.
type turns struct {
	// mu guards latest, and is held while a replay is submitted.
	mu     lock.Cancelable[lock.Replay]
	latest position
}

// newGraph returns the graph of c, which has ended. It takes over the references that c holds.
func (c *capture) newGraph(h sdk.Graph) *Graph {
	d := c.dev
	g := &Graph{Device: d, Handle: h, script: c.script, turns: new(turns)}
	g.object = d.Objects.Add(func() error { return d.Driver.DestroyGraph(h) })
	g.accesses = append(c.take(), Access{resource: &g.resource, owner: g})
	if c.sharedPool != nil {
		g.turns = c.sharedPool.turns
	}
	g.script.Finish()
	return g
}

// Accesses returns what an operation on the graph may use. The caller does not change it.
func (g *Graph) Accesses() []Access { return g.accesses }

// Replay queues one run of g, to which the caller holds a reference.
func (s *Stream) Replay(ctx context.Context, g *Graph) error {
	if g.turns.mu.Lock(ctx) != nil {
		return s.Device.Instance.Err()
	}
	defer g.turns.mu.Unlock()
	if err := s.followReplay(ctx, g.turns.latest); err != nil {
		return err
	}
	op := operation{uncapturable: aReplay, script: g.script}
	return s.submit(ctx, &op, g.accesses, func() error {
		g.turns.latest = position{s, s.submitted.Load() + 1}
		return s.Device.Driver.LaunchGraph(s.Handle, g.Handle)
	})
}

// followReplay makes s wait for the replay whose turn came before, unless that is on s too.
func (s *Stream) followReplay(ctx context.Context, latest position) error {
	if latest.stream == nil || latest.stream == s {
		return nil
	}
	if err := s.RefuseCapture(aReplay); err != nil {
		return err
	}
	if err := s.Device.Enter(); err != nil {
		return err
	}
	defer s.Device.Exit()
	return s.follow(ctx, latest)
}

// aReplay is what a capture calls one when it refuses it.
const aReplay = "a replay"

// Close gives up the handle's reference, and reports whether this was the first call.
func (g *Graph) Close() bool {
	first, last := g.refs.Close()
	if last {
		g.destroy()
	}
	return first
}

// Release undoes TryRetain.
func (g *Graph) Release() {
	if g.refs.Release() {
		g.destroy()
	}
}

func (g *Graph) destroy() {
	g.script.Close()
	g.Device.disposeAfter(g.pending(nil, position.finished), func() {
		g.object.Close()
		releaseAll(g.accesses[:len(g.accesses)-1])
	})
}
