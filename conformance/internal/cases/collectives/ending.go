package collectives

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/conformance/internal/feature"
	"github.com/backplane/backplane/conformance/internal/harness"
	"github.com/backplane/backplane/sdk"
)

// expectAwaited checks that end waits for the work that queue puts behind a gate on the rank's stream.
func (r *rank) expectAwaited(queue func(), what string, end func() error) {
	var opened atomic.Bool
	open := r.Gate(r.stream)
	queue()
	harness.WhileHeld(func() { opened.Store(true); open() }, func() {
		check.OK(end())
		check.That(opened.Load(), "%s returned while the group's work was held", what)
	})
}

// checkAwaitedWork checks that leaving, and closing all groups, also wait for an exchange, for a replay, and for work that is
// not on the group's latest stream.
func checkAwaitedWork(t *harness.Trial) {
	for _, kind := range []string{"an exchange", "a replay", "work on an earlier stream"} {
		if kind == "a replay" && !t.Has(sdk.CapCapture) {
			continue
		}
		t.Apart("with "+kind, func(t *harness.Trial) {
			g := joinAlone(t, nil)
			r, side := g[0], g.on((*rank).newStream)
			g.run(g.everyKind(t, 64)...)
			held, later := g.gathering(elementOf(64), 64, 1, false), side.gathering(elementOf(64), 64, 2, false)
			queue := func() { r.queueAll(held, later) }
			switch kind {
			case "an exchange":
				held = g.exchanges(t, 2, 64)
				queue = func() { r.queueAll(held) }
			case "a replay":
				graph := r.Capture(r.stream, func() { r.queueAll(held) })
				queue = func() { check.OK(r.LaunchGraph(r.stream, graph)) }
			}
			if t.Offers(&sdk.OpCloseGroups.Operation) {
				r.expectAwaited(queue, "closing the groups", func() error { return check.ErrOf(harness.Ask(t, sdk.OpCloseGroups, time.Hour, 0)) })
			}
			r.expectAwaited(queue, "leaving", func() error { return r.ask(sdk.OpLeaveGroup) })
			r.expectAll(held)
		})
	}
}

// endings checks how a group begins and ends.
var endings = []harness.Case{
	rule("leave", harness.Core, "Leaving a group waits for its work, and gives a failure of that work which nothing has reported.",
		func(t *harness.Trial) {
			g := join(t, nil)
			calls := g.everyKind(t, 64)
			g.run(calls[0])
			g.each(func(r *rank) {
				r.expectAwaited(calls[1].parts[r.number].queue, "leaving", func() error { return r.ask(sdk.OpLeaveGroup) })
				calls[1].parts[r.number].expect()
				check.That(r.ask(sdk.OpCheckGroup) != nil, "the handle of a group that was left still works")
			})
			checkAwaitedWork(t)
			if len(g) > 1 {
				r := joinPair(t, withTimeout(200*time.Millisecond))[0]
				r.waitAlone(sum(t), 0)
				check.Refused("leaving after work that no peer took part in", r.ask(sdk.OpLeaveGroup), sdk.ErrWorkFailed)
				err := r.ask(sdk.OpCheckGroup)
				check.That(err != nil, "the handle of a group that failed and was left still works")
				joinAlone(r.Trial, func(m *sdk.GroupMember) { m.Group = r.group })
			}
		}),
	rule("alone", harness.Core, "Each id is new, and a join that no peer answers gives the unavailable error.", func(t *harness.Trial) {
		m := membership(t, 2)
		check.That(m.ID != membership(t, 2).ID, "two ids are the same")
		m.Group, m.JoinTimeout, m.Timeout = newHandle(), 100*time.Millisecond, 50*time.Millisecond
		start := time.Now()
		check.Refused("joining alone", askToJoin(t.Ctx, t, m), sdk.ErrUnavailable)
		check.That(time.Since(start) >= m.JoinTimeout, "a join that had %v gave up after %v", m.JoinTimeout, time.Since(start))
		if !t.IsRealAccelerator() { // A vendor's library may take long to give up each join.
			patient := membership(t, 2)
			patient.Group = newHandle()
			ctx, cancel := context.WithTimeout(t.Ctx, check.Patience)
			defer cancel()
			check.That(askToJoin(ctx, t, patient) != nil, "a join that no peer answered succeeded when its context ended")
			_, _ = harness.Ask(t, sdk.OpLeaveGroup, patient.Group, 0) // The backend may have ended the handle by itself.
		}
		g := join(t, func(again *sdk.GroupMember) { // The handle is free again.
			if again.Rank == again.Size-1 {
				again.Group = m.Group
			}
		})
		g.run(g.everyKind(t, 64)...)
	}).MayGrow(), // An id that no group has used may keep a socket open.
	rule("join-timeout", harness.Core, "The timeout of a join counts only until the group has formed.", func(t *harness.Trial) {
		if t.IsRealAccelerator() {
			return
		}
		withLongerTimeouts(t, "after the timeout of its join had passed", func(t *harness.Trial, timeout time.Duration) {
			g := joinAlone(t, func(m *sdk.GroupMember) { m.JoinTimeout = timeout / 2 })
			t.Pause(timeout / 2)
			g.run(g.everyKind(t, 64)...)
		})
	}).MayGrow(), // A join that was too slow may keep a socket open.
	rule("reopened", harness.Core, "A device that was opened again joins groups, and its closing leaves other devices' groups alone.",
		func(t *harness.Trial) {
			others := members(t)
			if len(others) < 2 || t.IsRealAccelerator() { // A vendor's library may not expect its device's context to go away.
				return
			}
			kept := joinAlone(others[0], nil)
			for range 2 {
				t.Apart("on the device that is reopened", func(t *harness.Trial) {
					g := joinAlone(t, nil)
					g.run(g.everyKind(t, 64)...)
				})
				calls := kept.everyKind(others[0], 64)
				t.Subject.Reopen(t.Ctx, t.Tracked, func() { check.During("while another device is closed", func() { kept.run(calls...) }) })
			}
		}).With(feature.SeveralDevices),
	rule("leaks", harness.Core, "A group's finished work leaves nothing behind, and neither does a group that was left.",
		func(t *harness.Trial) {
			g := join(t, nil)
			calls := g.everyKind(t, 64)
			t.ChurnCostly(func() { g.run(calls...) })
			if !t.IsRealAccelerator() { // A vendor's library frees a group that a graph has kept in its own time.
				t.ChurnCostly(func() {
					t.Apart("with a group that has a graph, and is aborted", func(t *harness.Trial) {
						g := joinAlone(t, nil)
						g.replay(g.gathering(elementOf(64), 64, 1, false))
						check.OK(g[0].ask(sdk.OpAbortGroup))
					})
				})
			}
			if t.IsDeep() {
				t.ChurnCostly(func() { t.Apart("joining and leaving", func(t *harness.Trial) { join(t, nil) }) })
			}
		}),
}
