package programs

import (
	"context"
	"slices"

	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/conformance/internal/feature"
	"github.com/backplane/backplane/conformance/internal/harness"
	"github.com/backplane/backplane/conformance/internal/probes"
	"github.com/backplane/backplane/internal/base/blame"
	"github.com/backplane/backplane/sdk"
)

// A mixed program is an order program with all that the device has at once: callbacks, a peer, captures and graphs. Its
// captures use the program's own streams and events, whatever those are waiting for, and must leave their pasts as they are.

// orderGraph is a graph of one operation, which is the mark or the failed work of the step that captured it.
type orderGraph struct {
	handle sdk.Graph
	step   int
	fails  bool
}

// RunMixed runs mixed programs. fail queues work that fails, and may be nil.
func RunMixed(t *harness.Trial, fail func(sdk.Stream)) {
	t.OpenWindow(small)
	var failing sdk.Kernel
	if fail != nil && t.HasFeature(feature.FailKernel) {
		failing = t.Probe("bp_fail")
	}
	for number := range t.Rounds(6, 50) {
		t.Apart("wrong order", func(t *harness.Trial) {
			p := newOrderProgram(t, Extra{Fail: fail, callbacks: t.Has(sdk.CapCallbacks)})
			p.mixed, p.failing = true, failing
			p.populate(t, 2, 2)
			if t.CanCopyWithPeer() && number%2 == 1 {
				p.populate(t.Peer(), 2, 2)
			} else {
				p.populate(t, t.Rand.IntN(2), 0)
			}
			p.run(number)
		})
	}
}

// graphStep captures a graph or launches one, as step n. It reports whether either was possible.
func (p *orderProgram) graphStep(n int) bool {
	if len(p.graphs) > 0 && p.Rand.IntN(3) > 0 {
		p.launchGraph()
		return true
	}
	free := slices.DeleteFunc(p.ownStreams(), func(i int) bool { return !p.readyToCapture(p.streams[i]) })
	if len(free) == 0 || !p.Has(sdk.CapCapture) {
		return false
	}
	p.captureGraph(n, free[0], harness.Pick(p.Trial, free...))
	return true
}

// readyToCapture reports whether s may take part in a capture, which it may not while a goroutine waits for it. On an
// accelerator s must also have no pending record, so this waits for those that can complete. AMD's runtime needs such a
// record moved to a stream of its own, and the program would then hold more streams than the device has queues.
func (p *orderProgram) readyToCapture(s *orderStream) bool {
	for _, e := range p.events {
		if p.Info.Accelerator && e.stream == s && !e.captured {
			if e.gates&p.closed != 0 {
				return false
			}
			_ = p.SyncEvent(p.Ctx, e.handle) // It may have failed on purpose.
		}
	}
	return !s.awaited
}

// ownStreams returns the indexes of the streams of the device under test, in random order.
func (p *orderProgram) ownStreams() []int {
	return slices.DeleteFunc(p.Rand.Perm(len(p.streams)), func(i int) bool { return p.streams[i].device != p.Trial })
}

// captureGraph begins a capture on the stream origin, and captures the work of step n on the stream fork, which may be the
// same. Some captures leave their fork unjoined, and so fail.
func (p *orderProgram) captureGraph(n, origin, fork int) {
	first, second, j := p.streams[origin].handle, p.streams[fork].handle, p.Rand.IntN(2) // The first two events are the device's own.
	g := orderGraph{step: n, fails: p.fail != nil && p.Rand.IntN(3) == 0}
	joins, e := origin == fork || p.Rand.IntN(4) > 0, p.events[j]
	p.logf("capture graph %d on s%d, with its work on s%d through e%d; the work fails: %t; joined: %t", n, origin, fork, j, g.fails, joins)
	p.unlaunched |= 1 << n
	check.OK(p.BeginCapture(first))
	seen := check.Catch(func() {
		if origin != fork {
			p.FollowThrough(second, first, e.handle)
			e.captured = true
		}
		if g.fails {
			p.queueFailure(second, n)
		} else {
			p.Set(second, p.cells.Slice(int64(n), 1), 1)
		}
		if gates := p.closedGates(); len(gates) > 0 && p.Rand.IntN(4) == 0 {
			p.release(gates[0])
		}
		if origin != fork && joins {
			p.FollowThrough(first, second, e.handle)
		}
	})
	var err error
	g.handle, err = p.EndCapture(first)
	if err == nil {
		p.AtEnd(harness.Release, func() { check.OK(p.DestroyGraph(g.handle)) })
	}
	check.That(seen == "", "%s", seen)
	if !joins {
		check.Refused("ending with a fork outstanding", err, sdk.ErrCapture)
		return
	}
	check.OK(err)
	p.graphs = append(p.graphs, g)
}

// launchGraph launches the oldest graph that has not been launched, on any stream of its device.
func (p *orderProgram) launchGraph() {
	g, i := p.graphs[0], p.ownStreams()[0]
	s, bit := p.streams[i], uint64(1)<<g.step
	p.logf("launch graph %d on s%d", g.step, i)
	check.OK(p.LaunchGraph(s.handle, g.handle))
	p.graphs, p.lastStream = p.graphs[1:], i
	if g.fails {
		s.failures |= bit
		return
	}
	p.unlaunched &^= bit
	s.marks, p.behind[g.step] = s.marks|bit, s.gates
}

// revive records event j again if its latest record was in a capture, since nobody may wait for such a record.
func (p *orderProgram) revive(j int) {
	if p.events[j].captured {
		p.record(j, p.ownStreams()[0])
	}
}

// queueFailure queues the failed work of step n. If that is a launch, its ticket is n+1.
func (p *orderProgram) queueFailure(s sdk.Stream, n int) {
	if p.failing == 0 {
		p.fail(s)
		return
	}
	l := probes.OverArray(p.failing)
	l.Ticket = sdk.Ticket(n + 1)
	check.OK(p.Launch(s, l))
}

// checkBlame checks that err, if it names operations at all, names exactly the steps in failures.
func (p *orderProgram) checkBlame(err error, failures uint64) {
	named := blame.Of(err)
	if p.failing == 0 || named == nil {
		return
	}
	for n := range orderSteps {
		failed := failures>>n&1 == 1
		check.That(named.Has(uint32(n+1)) == failed, "the failure names the tickets %v; work with the ticket %d is part of it: %t",
			named, n+1, failed)
	}
}

// streamWait returns a call that waits for s and reports its failure. In a mixed program that is at times a read.
func (p *orderProgram) streamWait(s *orderStream) func(context.Context) error {
	if p.mixed && s.device == p.Trial && s.gates&p.closed == 0 && p.Rand.IntN(3) == 0 {
		return func(ctx context.Context) error { return p.Read(ctx, s.handle, make([]byte, 4), p.cells.Slice(0, 4)) }
	}
	return func(ctx context.Context) error { return s.device.SyncStream(ctx, s.handle) }
}
