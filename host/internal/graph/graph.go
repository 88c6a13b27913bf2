package graph

import (
	"context"

	"github.com/backplane/backplane/host/internal/damage"
	"github.com/backplane/backplane/host/internal/order"
	"github.com/backplane/backplane/internal/base/lock"
	"github.com/backplane/backplane/internal/base/ref"
	"github.com/backplane/backplane/sdk"
)

// Graph is captured work. It holds a reference to all the memory and all the modules that the work uses.
type Graph struct {
	order.Resource
	Handle sdk.Graph

	device *order.Device
	object *ref.Object
	// accesses are what a replay uses: the resources that the graph keeps, and last the graph itself.
	accesses []order.Access
	script   *damage.Script
	turns    *turns
}

// turns keeps replays that write the same temporaries from running at once. Those are the replays of one graph, or of
// all the graphs that share a pool.
type turns struct {
	// mu guards latest, and is held while a replay is submitted.
	mu lock.Cancelable[lock.Replay]
	// latest is the replay that was submitted last. The next replay follows it.
	latest order.Position
}

// newGraph returns the graph of the capture, which has ended. The graph takes over the references in kept.
func (r *recording) newGraph(handle sdk.Graph, kept []order.Access) *Graph {
	d := r.heap.Device
	g := &Graph{Handle: handle, device: d, script: r.capture.Script, turns: new(turns)}
	g.object = d.Objects.Add(func() error { return d.Driver.DestroyGraph(handle) })
	g.accesses = append(kept, order.Access{Resource: &g.Resource, Owner: g})
	if r.sharedPool != nil {
		g.turns = r.sharedPool.turns
	}
	g.script.Finish()
	return g
}

// Accesses returns what an operation on the graph may use. The caller must not change the slice.
func (g *Graph) Accesses() []order.Access { return g.accesses }

// Script implements [order.Scripted].
func (g *Graph) Script() *damage.Script { return g.script }

// aReplay is the name under which a capture refuses a replay.
const aReplay = "a replay"

// Replay queues one run of g on s. The caller holds a reference to g. ctx ends with the device.
func (g *Graph) Replay(ctx context.Context, s *order.Stream) error {
	if g.turns.mu.Lock(ctx) != nil {
		return g.device.Instance.Err()
	}
	defer g.turns.mu.Unlock()
	if err := g.followLatestReplay(ctx, s); err != nil {
		return err
	}
	return s.Submit(ctx, order.Operation{Uncapturable: aReplay, Script: g.script}, g.accesses, func() error {
		g.turns.latest = s.NextLocked()
		return g.device.Driver.LaunchGraph(s.Handle, g.Handle)
	})
}

// followLatestReplay makes s wait for the replay whose turn came before, unless that replay is on s too.
func (g *Graph) followLatestReplay(ctx context.Context, s *order.Stream) error {
	latest := g.turns.latest
	if latest.Stream == nil || latest.Stream == s {
		return nil
	}
	if err := s.RefuseCapture(aReplay); err != nil {
		return err
	}
	if err := g.device.Enter(); err != nil {
		return err
	}
	defer g.device.Exit()
	return s.Follow(ctx, latest)
}

// Close gives up the reference of the program's handle, and reports whether this was the first call.
func (g *Graph) Close() bool {
	first, last := g.Refs.Close()
	if last {
		g.destroy()
	}
	return first
}

// Release undoes TryRetain.
func (g *Graph) Release() {
	if g.Refs.Release() {
		g.destroy()
	}
}

// destroy has the backend's graph destroyed, and what the graph keeps released, once its replays have finished.
func (g *Graph) destroy() {
	g.script.Close()
	g.device.DisposeAfter(g.Pending(nil), func() {
		g.object.Close()
		order.ReleaseAll(g.accesses[:len(g.accesses)-1])
	})
}
