package collectives

import (
	"fmt"

	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/conformance/internal/harness"
	"github.com/backplane/backplane/conformance/internal/sample"
	"github.com/backplane/backplane/sdk"
)

// checkCaptured captures each operation, and launches the graph before and after the group is left.
func checkCaptured(t *harness.Trial) {
	g := join(t, nil)
	calls := append(g.everyKind(t, sample.Small), g.gathering(elementOf(64), 64, 1, true))
	for root := range len(g) {
		calls = append(calls, g.broadcast(elementOf(64), 64, byte(root), root))
	}
	direct := g.gathering(elementOf(64), 64, 2, false)
	g.each(func(r *rank) {
		_, destroy := r.CaptureBriefly(r.stream, func() { r.queueAll(direct) })
		r.Sync(r.stream)
		check.That(check.Catch(func() { r.expectAll(direct) }) != "", "an all-gather ran when it was captured")
		destroy()
		r.queueAll(direct)
		check.During("after a graph of the group was destroyed", func() { r.expectAll(direct) })

		restores := sample.List(len(calls), func(i int) func() { return r.spoil(calls[i].parts[r.number]) })
		graph, other := r.Capture(r.stream, func() { r.queueAll(calls...) }), r.Stream()
		check.OK(r.LaunchGraph(other, graph))
		r.Sync(other)
		check.OK(r.ask(sdk.OpLeaveGroup))
		for _, restore := range restores {
			restore()
		}
		check.OK(r.LaunchGraph(r.stream, graph))
		r.expectAll(calls...)
	})
}

// checkGraphGroups has graphs with the work of two groups, each of which has one rank.
func checkGraphGroups(t *harness.Trial) {
	twoGroups := func(t *harness.Trial) (ranks [2]*rank, calls []call, graph sdk.Graph) {
		first := joinAlone(t, nil)
		s := first[0].stream
		for i, g := range []group{first, joinAlone(t, nil).on(func(*rank) sdk.Stream { return s })} {
			ranks[i], calls = g[0], append(calls, g.gathering(elementOf(64), 64, byte(i), false))
		}
		return ranks, calls, t.Capture(s, func() { ranks[0].queueAll(calls...) })
	}
	t.Apart("after the groups were left", func(t *harness.Trial) {
		ranks, calls, graph := twoGroups(t)
		r := ranks[0]
		_, destroy := t.CaptureBriefly(r.stream, func() { r.queueAll(calls...) })
		for _, left := range ranks {
			check.OK(left.ask(sdk.OpLeaveGroup))
		}
		destroy()
		check.OK(joinAlone(t, func(m *sdk.GroupMember) { m.Group = r.group })[0].ask(sdk.OpAbortGroup))
		check.OK(t.LaunchGraph(r.stream, graph))
		r.expectAll(calls...)
	})
	t.Apart("with work on a fork", func(t *harness.Trial) {
		g, s := joinAlone(t, nil), t.Stream()
		r, gather := g[0], g.gathering(elementOf(64), 64, 1, false)
		graph := t.Capture(s, func() {
			t.Follow(r.stream, s)
			r.queueAll(gather)
			check.OK(r.ask(sdk.OpCheckGroup))
			t.Follow(s, r.stream)
		})
		check.That(check.Catch(func() { r.expectAll(gather) }) != "", "an all-gather ran when it was captured")
		check.OK(r.ask(sdk.OpLeaveGroup))
		check.OK(t.LaunchGraph(r.stream, graph))
		r.expectAll(gather)
	})
	for i := range 2 {
		t.Apart(fmt.Sprintf("after group %d of two was aborted", i+1), func(t *harness.Trial) {
			ranks, calls, graph := twoGroups(t)
			r := ranks[i]
			check.OK(t.LaunchGraph(r.stream, graph))
			r.expectAll(calls...)
			check.OK(r.ask(sdk.OpAbortGroup))
			check.Refused("a launch of the graph", t.Refusal(r.stream, t.LaunchGraph(r.stream, graph)), sdk.ErrWorkFailed)
		})
	}
}
