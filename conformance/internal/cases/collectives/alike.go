package collectives

import (
	"bytes"
	"math/big"
	"slices"

	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/conformance/internal/feature"
	"github.com/backplane/backplane/conformance/internal/harness"
	"github.com/backplane/backplane/conformance/internal/sample"
	"github.com/backplane/backplane/dlpack"
	"github.com/backplane/backplane/sdk"
)

// shape has all that tells one call of an operation from another, apart from its memory.
type shape struct {
	sdk.Collective
	size    int64
	root    int
	inPlace bool
}

// shapedCalls returns a function for each operation, which makes a call of a given shape with new data.
func (g group) shapedCalls(t *harness.Trial) []func(s shape) call {
	seed := func() byte { return byte(t.Rand.Uint32()) }
	return []func(s shape) call{
		func(s shape) call {
			return g.reduction(t, sdk.OpAllReduce, s.Collective, s.size/s.DType.Size(), s.inPlace)
		},
		func(s shape) call {
			return g.reduction(t, sdk.OpReduceScatter, s.Collective, s.size/s.DType.Size(), s.inPlace)
		},
		func(s shape) call { return g.gathering(s.DType, s.size, seed(), s.inPlace) },
		func(s shape) call { return g.broadcast(s.DType, s.size, seed(), s.root) },
		func(shape) call { return g.exchanges(t, 4, 1) }, // Transfers of one byte leave only the routes to differ.
	}
}

// checkAlike looks for a backend that keeps a plan under too short a key, or that fuses neighbouring operations. Each rank has
// all its inputs and outputs in one allocation, and on the device under test those lie past 4 GiB if they can.
func checkAlike(t *harness.Trial) {
	const laneSize = sample.Small
	g, types := join(t, nil), typesOf(t)
	for _, r := range g {
		var start int64
		if r.Ordinal == t.Ordinal && t.HasFeature(feature.LargeMemory) {
			start = 1 << 32
		}
		all := r.Memory(start + 2*laneSize)
		r.lanes = &[2]lane{{Region: all.Slice(start, laneSize)}, {Region: all.Slice(start+laneSize, laneSize)}}
	}
	rewind := func() {
		for _, r := range g {
			r.lanes[inputLane].used, r.lanes[outputLane].used = 0, 0
		}
	}
	base := shape{Collective: sdk.Collective{DType: types[0], Reduction: sdk.ReduceMax}, size: 256}
	if slices.Contains(types, dlpack.Float32) {
		base.DType = dlpack.Float32
	}
	others := slices.DeleteFunc(slices.Clone(types), func(d dlpack.DType) bool { return d == base.DType })
	// Only a type of the same width leaves the count of elements as it is.
	twin := slices.IndexFunc(others, func(d dlpack.DType) bool { return d.Bits == base.DType.Bits })
	others = append(others, base.DType)
	changes := []func(*shape){
		func(*shape) {},
		func(s *shape) { s.DType = others[max(twin, 0)] },
		func(s *shape) { s.Reduction, s.root = sdk.ReduceMin, len(g)-1 },
		func(s *shape) { s.size += 64 },
		func(s *shape) { s.inPlace = true },
	}
	makers := g.shapedCalls(t)
	for i := range t.Rounds(len(makers), len(makers)*len(changes)) {
		newCall, changed := makers[i%len(makers)], base
		changes[(i+i/len(makers))%len(changes)](&changed)
		for _, s := range []shape{base, changed} {
			rewind()
			g.run(newCall(s))
		}
		rewind()
		pair := []call{newCall(base), newCall(changed)}
		g.each(func(r *rank) {
			harness.WhileHeld(r.Gate(r.stream), func() { r.queueAll(pair...) })
			check.During("with two operations side by side", func() { r.expectAll(pair...) })
		})
	}
	checkRepeated(g, types[0])
}

// checkRepeated queues the very same sum twice in a row, in place, so that the second has the result of the first as its input.
func checkRepeated(g group, d dlpack.DType) {
	elements := func(n int) []byte { return bytes.Repeat(encode(d, big.NewInt(int64(n)), 0), 16) }
	g.each(func(r *rank) {
		buffer := r.MemoryWith(r.stream, elements(1))
		for range 2 {
			check.OK(r.queue(sdk.OpAllReduce, sdk.Collective{DType: d}, buffer, buffer))
		}
		r.Expect(r.stream, "the result of two sums", buffer, elements(r.size*r.size))
	})
}
