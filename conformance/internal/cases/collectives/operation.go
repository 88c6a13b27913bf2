package collectives

import (
	"fmt"
	"slices"

	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/conformance/internal/harness"
	"github.com/backplane/backplane/conformance/internal/sample"
	"github.com/backplane/backplane/dlpack"
	"github.com/backplane/backplane/sdk"
)

// A call is one operation, made ready on every rank of a group.
type call struct {
	name string
	// parts has each rank's share.
	parts []part
}

// part is one rank's share of a call.
type part struct {
	// input is the memory that the rank's operation reads. It is empty if there is none.
	input harness.Arena
	queue func()
	// expect checks the rank's memory after the operation has run once.
	expect func()
}

// reduction returns an all-reduce, or a reduce-scatter, that gives each rank count elements.
func (g group) reduction(t *harness.Trial, op sdk.QueuedOp[sdk.Collective], c sdk.Collective, count int64, inPlace bool) call {
	scatters, size := op.Name == sdk.OpReduceScatter.Name, count*c.DType.Size()
	inputs, result := reductionData(t, c, len(g), count*map[bool]int64{true: int64(len(g)), false: 1}[scatters])
	made := call{name: fmt.Sprintf("%s to the %v of %d %v, in place: %t", op.Name, c.Reduction, count, c.DType, inPlace)}
	for i, r := range g {
		var own int64
		if scatters {
			own = int64(i) * size
		}
		source, in := r.padded(inputLane, c.DType.Size(), inputs[i])
		whole, out := r.padded(outputLane, c.DType.Size(), sample.Noise(size, 3))
		if inPlace {
			whole, out = harness.Arena{Region: source.Region, Mirror: slices.Clone(source.Mirror)}, in.Part(own, size)
		}
		copy(whole.Mirror[out.Offset-whole.Offset:], result[own:own+size])
		made.parts = append(made.parts, part{in, func() { check.OK(r.queue(op, c, out.Region, in.Region)) }, func() {
			r.expectReduced(c, whole, out.Region, own/c.DType.Size())
			if !inPlace {
				r.Expect(r.stream, "the input", source.Region, source.Mirror)
			}
		}})
	}
	return made
}

// gathering returns an all-gather of size bytes from each rank, as elements of the type d.
func (g group) gathering(d dlpack.DType, size int64, seed byte, inPlace bool) call {
	all := sample.Noise(size*int64(len(g)), seed)
	made := call{name: fmt.Sprintf("all-gather of %d bytes of %v, in place: %t", size, d, inPlace)}
	for i, r := range g {
		own := all[int64(i)*size:][:size]
		_, in := r.padded(inputLane, d.Size(), own)
		whole, out := r.padded(outputLane, d.Size(), sample.Unlike(all))
		copy(out.Mirror, all)
		if inPlace {
			in = out.Part(int64(i)*size, size)
			r.Store(r.stream, in.Region, own)
		}
		made.parts = append(made.parts, part{
			in, func() {
				check.OK(r.queue(sdk.OpAllGather, sdk.Collective{DType: d}, out.Region, in.Region))
			},
			func() { r.Expect(r.stream, "the output", whole.Region, whole.Mirror) },
		})
	}
	return made
}

// elementOf returns a type of which size bytes are whole elements, for an operation that only moves them.
func elementOf(size int64) dlpack.DType {
	switch {
	case size%128 == 0:
		return dlpack.Float32
	case size%8 == 0:
		return dlpack.Complex64
	case size%2 == 0:
		return dlpack.Int16
	}
	return map[bool]dlpack.DType{true: dlpack.Bool, false: dlpack.Uint8}[size > 1]
}

// broadcast returns a broadcast of size bytes from the root, as elements of the type d.
func (g group) broadcast(d dlpack.DType, size int64, seed byte, root int) call {
	data, c := sample.Noise(size, seed), sdk.Collective{DType: d, Root: int32(root)}
	made := call{name: fmt.Sprintf("broadcast of %d bytes of %v from rank %d", size, d, root)}
	for i, r := range g {
		op, before := sdk.OpReceiveBroadcast, sample.Unlike(data)
		if i == root {
			op, before = sdk.OpBroadcast, data
		}
		whole, buffer := r.padded(outputLane, d.Size(), before)
		copy(buffer.Mirror, data)
		made.parts = append(made.parts, part{
			map[bool]harness.Arena{true: buffer}[i == root], func() { check.OK(r.queue(op, c, buffer.Region)) },
			func() { r.Expect(r.stream, "the buffer", whole.Region, whole.Mirror) },
		})
	}
	return made
}

// exchanges returns an exchange with so many pairs of regions. In each pair every rank sends to the rank that is a random
// distance ahead, which may be itself. Some pairs are split in two, with an empty region in each.
func (g group) exchanges(t *harness.Trial, pairs int, most int64) call {
	n := len(g)
	distances := sample.List(pairs, func(int) int { return t.Rand.IntN(n) })
	sizes := sample.List(n, func(int) []int64 { // They are by sender, so the two regions of a pair may differ.
		return sample.List(pairs, func(int) int64 { return harness.Pick(t, most, 1+t.Rand.Int64N(most)) })
	})
	split := sample.List(pairs, func(int) bool { return 2*pairs <= sdk.MaxRepeated/2 && t.Rand.IntN(3) == 0 })
	sent := sample.List(n, func(int) []byte { return sample.Noise(int64(pairs)*most, byte(t.Rand.Uint32())) })
	// Transfers match in the order of the call, which is not that of their addresses on either side.
	sentFrom, receivedAt := t.Rand.Perm(pairs), t.Rand.Perm(pairs)
	made := call{name: fmt.Sprintf("exchange of %d pairs with up to %d bytes", pairs, most)}
	for i, r := range g {
		_, in := r.padded(inputLane, 1, sent[i])
		whole, out := r.padded(outputLane, 1, make([]byte, in.Size))
		var routes []sdk.Route
		var regions []sdk.Region
		for pair, distance := range distances {
			from, at := int64(sentFrom[pair])*most, int64(receivedAt[pair])*most
			route := sdk.Route{From: int32((i + n - distance) % n), To: int32((i + distance) % n)}
			copy(out.Mirror[at:], sent[route.From][from:from+sizes[route.From][pair]])
			routes, regions = append(routes, route), append(regions, out.Slice(at, sizes[route.From][pair]))
			if split[pair] {
				routes, regions = append(routes, route), append(regions, sdk.Region{}, sdk.Region{})
			}
			regions = append(regions, in.Slice(from, sizes[i][pair]))
		}
		made.parts = append(made.parts, part{
			in, func() { check.OK(r.exchange(routes, regions...)) }, func() { r.Expect(r.stream, "what was received", whole.Region, whole.Mirror) },
		})
	}
	return made
}

// farApart returns an exchange around the ring in which every send comes before every receive, or after. It has the most pairs
// that a call can have, so it hangs on a backend that makes some of them and then the rest.
func (g group) farApart(sendsFirst bool) call {
	const transfers, size = sdk.MaxRepeated / 4, 8
	made := call{name: fmt.Sprintf("exchange of %d sends and %[1]d receives, with the sends first: %t", transfers, sendsFirst)}
	for i, r := range g {
		route := sdk.Route{From: int32((i + len(g) - 1) % len(g)), To: int32((i + 1) % len(g))}
		_, in := r.padded(inputLane, 1, sample.Noise(transfers*size, byte(i)))
		whole, out := r.padded(outputLane, 1, make([]byte, in.Size))
		copy(out.Mirror, sample.Noise(in.Size, byte(route.From)))
		var receives, sends []sdk.Region
		for at := int64(0); at < in.Size; at += size {
			receives, sends = append(receives, out.Slice(at, size), sdk.Region{}), append(sends, sdk.Region{}, in.Slice(at, size))
		}
		regions := slices.Concat(receives, sends)
		if sendsFirst {
			regions = slices.Concat(sends, receives)
		}
		made.parts = append(made.parts, part{
			in, func() { check.OK(r.exchange(slices.Repeat([]sdk.Route{route}, 2*transfers), regions...)) },
			func() { r.Expect(r.stream, "what was received", whole.Region, whole.Mirror) },
		})
	}
	return made
}

// everyKind returns a call of each operation, none in place, with about size bytes.
func (g group) everyKind(t *harness.Trial, size int64) []call {
	c, seed := sdk.Collective{DType: harness.Pick(t, typesOf(t)...), Reduction: harness.Pick(t, reductions...)}, byte(t.Rand.Uint32())
	count := max(size/c.DType.Size(), 1)
	return []call{
		g.reduction(t, sdk.OpAllReduce, c, count, false), g.reduction(t, sdk.OpReduceScatter, c, count, false),
		g.gathering(elementOf(size), size, seed, false), g.broadcast(elementOf(size), size, seed, t.Rand.IntN(len(g))),
		g.exchanges(t, 3, size),
	}
}

// scattering returns an exchange in which the root sends one region to every other rank, and those only receive. On a device
// that has transfers of no bytes, one of those comes first.
func (g group) scattering(size int64, seed byte, root int) call {
	data := sample.Noise(size, seed)
	made := call{name: fmt.Sprintf("exchange in which only rank %d sends", root)}
	for i, r := range g {
		var routes []sdk.Route
		var regions []sdk.Region
		add := func(route sdk.Route, received, sent sdk.Region) {
			routes, regions = append(routes, route), append(regions, received, sent)
		}
		own := int32(i)
		if r.Offers(&sdk.OpEmptyCollective.Operation) {
			add(sdk.Route{From: ^int32((i + len(g) - 1) % len(g)), To: ^int32((i + 1) % len(g))}, sdk.Region{}, sdk.Region{})
		}
		whole, buffer := r.padded(outputLane, 1, map[bool][]byte{true: data, false: sample.Unlike(data)}[i == root])
		copy(buffer.Mirror, data)
		add(sdk.Route{From: own, To: own}, sdk.Region{}, sdk.Region{})
		for peer := range len(g) {
			if i == root && peer != root {
				add(sdk.Route{From: own, To: int32(peer)}, sdk.Region{}, buffer.Region)
			} else if i != root && peer == root {
				add(sdk.Route{From: int32(peer), To: own}, buffer.Region, sdk.Region{})
			}
		}
		made.parts = append(made.parts, part{
			queue:  func() { check.OK(r.exchange(routes, regions...)) },
			expect: func() { r.Expect(r.stream, "the buffer", whole.Region, whole.Mirror) },
		})
	}
	return made
}

// queueAll queues the rank's part of each call.
func (r *rank) queueAll(calls ...call) {
	for _, c := range calls {
		check.During(c.name, c.parts[r.number].queue)
	}
}

// expectAll checks the rank's part of each call.
func (r *rank) expectAll(calls ...call) {
	for _, c := range calls {
		check.During(c.name, c.parts[r.number].expect)
	}
}

// run has every rank queue its part of the calls, and then checks them all.
func (g group) run(calls ...call) {
	g.each(func(r *rank) {
		r.queueAll(calls...)
		r.expectAll(calls...)
	})
}

// replay is run with the calls in a graph, on the ranks that can capture.
func (g group) replay(calls ...call) {
	g.each(func(r *rank) {
		if r.Has(sdk.CapCapture) {
			r.RunAsGraph(r.stream, func() { r.queueAll(calls...) })
		} else {
			r.queueAll(calls...)
		}
		check.During("in a graph", func() { r.expectAll(calls...) })
	})
}

// within returns g with its ranks' memory belonging to t, which may be a shorter trial than the group's own.
func (g group) within(t *harness.Trial) group {
	return sample.List(len(g), func(i int) *rank {
		r := *g[i]
		r.Trial = t.On(r.Ordinal)
		return &r
	})
}
