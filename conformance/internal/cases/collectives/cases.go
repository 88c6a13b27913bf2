package collectives

import (
	"slices"

	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/conformance/internal/feature"
	"github.com/backplane/backplane/conformance/internal/harness"
	"github.com/backplane/backplane/conformance/internal/sample"
	"github.com/backplane/backplane/dlpack"
	"github.com/backplane/backplane/sdk"
)

// rule returns a case of the extension.
func rule(id string, needs sdk.Capabilities, text string, run func(t *harness.Trial)) harness.Case {
	return harness.Rule("backend.collective."+id, needs, text, run).With(feature.Collectives).Slowly() // A library takes seconds to start.
}

// sum is the payload of the reductions that are only there to succeed or to fail.
func sum(t *harness.Trial) sdk.Collective { return sdk.Collective{DType: typesOf(t)[0]} }

// spoil overwrites the part's input, if it has one, and returns a function that queues a copy of the right bytes.
func (r *rank) spoil(p part) (restore func()) {
	if p.input.Size == 0 {
		return func() {}
	}
	own := r.MemoryWith(r.stream, p.input.Mirror)
	r.Store(r.stream, p.input.Region, sample.Unlike(p.input.Mirror))
	return func() { check.OK(r.Copy(r.stream, p.input.Region, own)) }
}

// newStream returns another stream of the rank's device.
func (r *rank) newStream() sdk.Stream { return r.Stream() }

// checkInOrder queues each operation behind a gate, and behind the copy that gives it its input.
func checkInOrder(t *harness.Trial, g group) {
	for _, c := range g.everyKind(t, sample.Small) {
		restores := sample.List(len(g), func(i int) func() { return g[i].spoil(c.parts[i]) })
		gates := sample.List(len(g), func(i int) func() { return g[i].Gate(g[i].stream) })
		for i, r := range g {
			restores[i]()
			r.queueAll(c)
			r.ExpectBlocked(r.stream, "it is held")
		}
		for _, open := range slices.Backward(gates) {
			open()
		}
		g.each(func(r *rank) { r.expectAll(c) })
	}
}

// checkReductionsOfFew checks each reduction in a small group, for which a library may have code of its own.
func checkReductionsOfFew(t *harness.Trial, g group) {
	for i, how := range reductions {
		c := sdk.Collective{DType: harness.Pick(t, typesOf(t)...), Reduction: how}
		g.run(g.reduction(t, sdk.OpAllReduce, c, 37, i%2 == 1), g.reduction(t, sdk.OpReduceScatter, c, 37, i%2 == 1))
	}
}

// checkMovedTypes checks that the operations which only move bytes take every type, also those that cannot be reduced.
func checkMovedTypes(t *harness.Trial, g group) {
	types := append([]dlpack.DType{{Code: dlpack.CodeFloat, Bits: 32, Lanes: 4}}, dlpack.DTypes()...)
	types = slices.DeleteFunc(types, func(d dlpack.DType) bool { return d.Bits%8 != 0 })
	for i := range t.Rounds(2, len(types)) {
		t.Apart("moving", func(t *harness.Trial) {
			g, d := g.within(t), types[i]
			g.run(g.gathering(d, 7*d.Size(), byte(i), i%2 == 1), g.broadcast(d, 7*d.Size(), byte(i), i%len(g)))
		})
	}
}

// Cases checks collectives: first their results, then their order, and then how a group fails and ends.
var Cases = append([]harness.Case{
	rule("reductions", harness.Core, "Each reduction of each type that the library lists is right, in place or not.", func(t *harness.Trial) {
		g, types := join(t, nil), typesOf(t)
		for i := range t.Rounds(len(types), len(types)*len(reductions)) {
			t.Apart("reducing", func(t *harness.Trial) {
				c := sdk.Collective{DType: types[i%len(types)], Reduction: reductions[(i+i/len(types))%len(reductions)]}
				if t.IsDeep() {
					c.Reduction = reductions[i/len(types)]
				}
				g, count := g.within(t), harness.Pick[int64](t, 37, 256, 1025)
				g.run(g.reduction(t, sdk.OpAllReduce, c, count, i%2 == 0), g.reduction(t, sdk.OpReduceScatter, c, count, i%2 == 1))
				g.replay(g.reduction(t, sdk.OpAllReduce, c, count, i%2 == 1), g.reduction(t, sdk.OpReduceScatter, c, count, i%2 == 0))
			})
		}
	}),
	rule("sizes", harness.Core, "Each operation is right at any size and type, from each root, and when no rank has asked to be eager.",
		func(t *harness.Trial) {
			g, sizes := join(t, func(m *sdk.GroupMember) { m.Eager = 0 }), []int64{1, 1<<16 + 3, 7, sample.Small, 1 << 20, 5<<20 + 6}
			for i := range t.Rounds(2, len(sizes)) {
				t.Apart("with every operation", func(t *harness.Trial) {
					g, d := g.within(t), elementOf(sizes[i])
					g.run(append(g.everyKind(t, sizes[i]), g.gathering(d, sizes[i], 1, true), g.broadcast(d, sizes[i], 2, i%len(g)))...)
					for _, how := range reductions[:map[bool]int{true: len(reductions)}[sizes[i] == 1<<20]] {
						c := sdk.Collective{DType: harness.Pick(t, typesOf(t)...), Reduction: how}
						g.run(g.reduction(t, sdk.OpAllReduce, c, sizes[i]/4+1, true), g.reduction(t, sdk.OpReduceScatter, c, sizes[i]/8+1, true))
					}
				})
			}
			for size := 1; size < len(g); size++ { // A library has shortcuts for one rank and for two.
				few := joinOn(t, members(t)[len(g)-size:], nil)
				for range 3 {
					few.run(few.everyKind(t, 1000)...)
				}
				checkReductionsOfFew(t, few)
			}
			// By now a device has had another rank in a later group, which must not count for this one.
			check.During("after smaller groups were formed", func() { g.run(g.everyKind(t, 64)...) })
			checkMovedTypes(t, g)
		}),
	rule("exchanges", harness.Core,
		"An exchange makes all its transfers together, in their order between two ranks, and leaves out its empty regions.",
		func(t *harness.Trial) {
			g := join(t, nil)
			for i := range t.Rounds(2, 12) {
				t.Apart("exchanging", func(t *harness.Trial) {
					g := g.within(t)
					g.run(g.exchanges(t, []int{5, sdk.MaxRepeated / 2, 1, 40}[i%4], harness.Pick[int64](t, 8, 1000)))
				})
			}
			g.run(g.farApart(false), g.farApart(true))
			for root := range len(g) {
				g.run(g.scattering(1001, byte(root), root))
			}
			if t.Offers(&sdk.OpEmptyCollective.Operation) {
				c := sum(t)
				g.each(func(r *rank) {
					for kind := sdk.KindAllReduce; kind <= sdk.KindBroadcast; kind++ {
						check.OK(r.queueEmpty(kind, c))
					}
					next, previous := int32((r.number+1)%r.size), int32((r.number+r.size-1)%r.size)
					check.OK(r.exchange([]sdk.Route{{From: ^previous, To: ^next}}, sdk.Region{}, sdk.Region{}))
				})
				check.During("after empty operations", func() { g.run(g.everyKind(t, 64)...) })
			}
		}),
	// One thread queues for all ranks, so a call that waits for a peer on the host hangs.
	rule("in-order", harness.Core,
		"In a group where one rank is eager, each operation is queued at once, and reads its input when its stream reaches it.",
		func(t *harness.Trial) {
			g := join(t, func(m *sdk.GroupMember) { m.Eager = uint32(m.Rank+1) / uint32(m.Size) })
			g.run(g.everyKind(t, sample.Small)...) // A library may load its code at the first call, and wait for the device meanwhile.
			checkInOrder(t, g)
			check.During("on the group's second stream", func() { checkInOrder(t, g.on((*rank).newStream)) })
		}),
	rule("backlog", harness.Core, "Dozens of operations of two groups can wait behind gates, and each runs with its own arguments.",
		func(t *harness.Trial) {
			groups := []group{join(t, nil), join(t, nil)}
			// A library need not run two groups at once, so they share their streams.
			groups[1] = groups[1].on(func(r *rank) sdk.Stream { return groups[0][r.number].stream })
			var calls []call
			for i := range t.Rounds(2, 8) {
				if i < len(groups) {
					groups[i].run(groups[i].everyKind(t, 64)...)
				}
				calls = append(calls, groups[i%2].everyKind(t, 64)...)
			}
			groups[0].each(func(r *rank) {
				harness.WhileHeld(r.Gate(r.stream), func() { r.queueAll(calls...) })
				r.expectAll(calls...)
			})
		}),
	rule("alike", harness.Core,
		"An operation is right after one that differs from it in one thing, at the same addresses or right beside them.", checkAlike),
	rule("captured", sdk.CapCapture,
		"Each operation can be captured, reads its input at each launch, and keeps its group alive for its graph.", checkCaptured),
	rule("graph-groups", sdk.CapCapture,
		"A graph keeps each of its groups, whatever becomes of their handles and other graphs, and fails with any of them.", checkGraphGroups),
	rule("malformed", harness.Core, "An operation that is malformed is refused, writes nothing, and leaves its group working.",
		checkMalformed),
}, slices.Concat(failures, endings)...)

// Alone checks a group of one rank, for which a backend may do without its library. With one device, every group is such a one.
var Alone = []harness.Case{
	rule("group-of-one", harness.Core, "The rules of collectives hold in a group of one rank.", func(t *harness.Trial) {
		t.Rerun("in a group of one", harness.Variant{Alone: true}, harness.Only(Cases,
			"backend.collective.in-order", "backend.collective.captured", "backend.collective.malformed", "backend.collective.abort"))
	}).With(feature.SeveralDevices),
}
