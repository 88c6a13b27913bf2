package conformance

import (
	"fmt"

	"github.com/backplane/backplane/sdk"
)

var graphCases = []Case{
	rule("backend.graph.every-operation", sdk.CapCapture, "Work of every kind and size is captured, in its order, and runs at each launch and not before.", func(t *trial) {
		t.openWindow(8 << 20)
		s := t.stream()
		for i := range t.rounds(4, len(pathSizes)) {
			t.apart("in a graph", func(t *trial) {
				size := pathSizes[i]
				later := t.alloc(size)
				for _, j := range t.jobs(s, size) {
					if j.direct {
						continue
					}
					t.set(s, j.dst, 8)
					g := t.capture(s, func() { t.set(s, j.dst, 9); j.queue(s); ok(t.Copy(s, later, j.dst)) })
					t.holds(s, "the destination of "+j.name+" that was only captured", j.dst, repeat(size, 8))
					for range 2 {
						t.set(s, later, 7)
						ok(t.LaunchGraph(s, g))
						t.holds(s, "what followed "+j.name, later, j.want)
					}
				}
			})
		}
	}),
	rule("backend.graph.copies-arguments", sdk.CapCapture|sdk.CapKernels, "A graph keeps each launch as it was captured, whatever is captured or launched later.", func(t *trial) {
		s, m := t.stream(), t.module()
		k, empty := t.kernelOf(m, "bp_iota"), t.kernelOf(m, "bp_empty")
		outs, elsewhere := []sdk.Region{t.zeroed(s), t.zeroed(s), t.zeroed(s)}, t.zeroed(s)
		l := iota32(k, elsewhere, 0)
		g := t.capture(s, func() {
			for i, out := range outs {
				l.Args[0].Region, l.Args[1].Bits = out, uint64(i+1)
				ok(t.Launch(s, l))
			}
			spoil(l, empty, elsewhere)
		})
		t.capture(s, func() { ok(t.Launch(s, iota32(k, elsewhere, 8))) })
		ok(t.Launch(s, iota32(k, elsewhere, 9)))
		ok(t.LaunchGraph(s, g))
		for i, out := range outs {
			t.holds(s, fmt.Sprintf("the output of launch number %d", i), out, counting(uint32(i+1)))
		}
		t.holds(s, "a buffer that the graph was not given", elsewhere, counting(9))
		if t.has(sdk.CapGrids) {
			k, grid, block := t.kernelOf(m, "bp_grid"), sdk.Dim{X: 2, Y: 3, Z: 4}, sdk.Dim{X: 4, Y: 3, Z: 2}
			ok(t.LaunchGraph(s, t.capture(s, func() {
				ok(t.Launch(s, &sdk.Launch{Kernel: k, Grid: grid, Block: block, Args: []sdk.Arg{{Region: elsewhere}}}))
			})))
			t.holds(s, "the threads' coordinates", elsewhere.Slice(0, 4*24*24), coordinates(grid, block))
		}
	}),
	rule("backend.graph.long", sdk.CapCapture, "A graph can have thousands of operations.", func(t *trial) {
		s, scratch := t.stream(), t.alloc(4)
		c, n := t.tally(s, 2100), 0
		g := t.capture(s, func() {
			for i := range t.rounds(many, 2100) {
				ok(t.Fill(s, scratch, uint32(i+1), 4))
				ok(t.Copy(s, c.cells.Slice(4*int64(i), 4), scratch))
				n++
			}
		})
		c.shows(s, "after the capture", 0)
		ok(t.LaunchGraph(s, g))
		c.shows(s, "after the launch", n)
	}),
	rule("backend.graph.many", sdk.CapCapture, "Hundreds of graphs stay apart, and outlive one another and the stream that captured them.", func(t *trial) {
		t.openWindow(small)
		s, capturer := t.stream(), get(t.NewStream(t.streamOptions))
		r := t.zeroed(s)
		var graphs []sdk.Graph
		var destroyers []func()
		for i := range t.rounds(20, many) {
			ok(t.BeginCapture(capturer))
			ok(t.Fill(capturer, r.Slice(int64(i%2*4), 4), uint32(i+1), 4))
			g := get(t.EndCapture(capturer))
			graphs, destroyers = append(graphs, g), append(destroyers, t.atEnd(release, func() { ok(t.DestroyGraph(g)) }))
		}
		ok(t.DestroyStream(capturer))
		for _, i := range t.rng.Perm(len(graphs)) {
			t.set(s, r, 0)
			ok(t.LaunchGraph(s, graphs[i]))
			t.holds(s, fmt.Sprintf("the output of graph number %d", i), r.Slice(0, 8), spliced(make([]byte, 8), int64(i%2*4), filled(4, uint32(i+1), 4)))
			destroyers[i]()
		}
	}),
	rule("backend.graph.in-flight", sdk.CapCapture, "A graph can be launched again, on any stream, while earlier launches are still held.", func(t *trial) {
		const n = 40
		s, other, issued := t.stream(), t.stream(), t.issued()
		in, out, c := t.zeroed(s).Slice(0, 4), t.zeroed(s).Slice(0, 4), t.tally(s, 2*n)
		g := t.capture(s, func() { ok(t.Copy(s, out, in)) })
		open := t.hold(s)
		queue := t.inBackground(func() {
			for i := range 2 * n {
				on := map[bool]sdk.Stream{true: s, false: other}[i < n]
				if i == n {
					t.follow(other, s)
				}
				ok(t.Fill(on, in, uint32(i+1), 4))
				ok(t.LaunchGraph(on, g))
				ok(t.Copy(on, c.cells.Slice(4*int64(i), 4), out))
			}
			issued()
		})
		expect(queue.returnsIn(t.timeout/3), "launching a graph again blocked")
		open()
		c.shows(other, "at the end", 2*n)
		if t.has(sdk.CapKernels) {
			k, y, x := t.kernel("bp_axpy"), t.zeroed(s), t.holding(s, ramp(1))
			add := over(k, sdk.Arg{Region: y}, sdk.Arg{Region: x}, float(1))
			g := t.capture(s, func() { ok(t.Launch(s, add)); ok(t.Launch(s, add)) })
			open := t.hold(s)
			for range n {
				ok(t.LaunchGraph(s, g))
			}
			open()
			t.holds(s, "the sum", y, ramp(2*n))
		}
	}),
	rule("backend.graph.busy-stream", sdk.CapCapture, "A capture takes in none of the work that its stream already has, and leaves that as it is.", func(t *trial) {
		s, side := t.stream(), t.stream()
		before, captured := t.zeroed(s), t.zeroed(s)
		open := t.hold(s)
		t.set(s, before, 1)
		g := t.capture(s, func() { t.set(s, captured, 2) })
		ok(t.LaunchGraph(side, g))
		t.holds(side, "what the graph writes", captured, repeat(small, 2))
		t.holds(side, "what only held work writes", before, repeat(small, 0))
		t.blocked(s, "it was held before the capture")
		open()
		t.holds(s, "what was queued before the capture", before, repeat(small, 1))
	}),
	rule("backend.graph.side-by-side", sdk.CapCapture, "Captures on several streams at once stay apart, and other streams' events and graphs work meanwhile.", func(t *trial) {
		a, b, k := t.stream(), t.stream(), t.newKit()
		r, third := t.zeroed(a), t.zeroed(a)
		older := t.capture(a, func() { t.set(a, third, 3) })
		var inner sdk.Graph
		outer := t.capture(a, func() {
			t.set(a, r.Slice(0, 1), 1)
			inner = t.capture(b, func() { t.set(b, r.Slice(1, 1), 2); t.set(a, r.Slice(2, 1), 1); k.round(0) })
			ok(t.LaunchGraph(b, older))
			t.holds(b, "the output of an older graph", third, repeat(small, 3))
			t.set(a, r.Slice(3, 1), 1)
		})
		ok(t.LaunchGraph(b, inner))
		t.holds(b, "the buffer after the inner graph", r.Slice(0, 4), []byte{0, 2, 0, 0})
		t.set(b, r, 0)
		ok(t.LaunchGraph(b, outer))
		t.holds(b, "the buffer after the outer graph", r.Slice(0, 4), []byte{1, 0, 1, 1})
	}),
	rule("backend.graph.forks", sdk.CapCapture, "A capture can fork many times and from forks, and its streams and events are ordinary ones afterwards.", func(t *trial) {
		const n, size = 12, 1 << 18
		k := t.newKit()
		s, forks, buffers := k.s, []sdk.Stream{k.other}, []sdk.Region{t.alloc(size), t.alloc(size)}
		for len(forks) < n {
			forks, buffers = append(forks, t.stream()), append(buffers, t.alloc(size))
		}
		for round, chained := range []bool{true, false} {
			g := t.capture(s, func() {
				t.set(s, buffers[0], byte(round+1))
				parent, src := s, buffers[0]
				for i, fork := range forks {
					ok(t.RecordEvent(k.e, parent))
					ok(t.WaitEvent(fork, k.e))
					ok(t.Copy(fork, buffers[i+1], src))
					if chained {
						parent, src = fork, buffers[i+1]
					}
				}
				for i, fork := range forks {
					if !chained || i == n-1 { // The last of a chain comes after all the others.
						t.follow(s, fork)
					}
				}
				t.set(s, buffers[0], 0)
			})
			ok(t.LaunchGraph(s, g))
			for i, r := range buffers[1:] {
				t.holds(s, fmt.Sprintf("the output of fork number %d", i), r, repeat(size, byte(round+1)))
			}
			for _, fork := range forks {
				t.set(fork, k.a, 5)
				t.holds(fork, "what a fork wrote after the capture", k.a, repeat(small, 5))
			}
			k.round(round)
		}
	}),
	rule("backend.graph.unjoined", sdk.CapCapture, "A capture fails if any work of any fork was not waited for, and the next one has nothing of it.", func(t *trial) {
		s, a, b := t.stream(), t.stream(), t.stream()
		r := t.zeroed(s)
		write := func(on sdk.Stream) { t.set(on, r, 1) }
		for name, queue := range map[string]func(){
			"work after the join":        func() { t.follow(a, s); write(a); t.follow(s, a); write(a) },
			"one of two forks":           func() { t.follow(a, s); t.follow(b, s); write(a); write(b); t.follow(s, b) },
			"the other of two forks":     func() { t.follow(a, s); t.follow(b, s); write(a); write(b); t.follow(s, a) },
			"a fork of a fork":           func() { t.follow(a, s); write(a); t.follow(b, a); write(b); t.follow(s, a) },
			"work after a fork's record": func() { t.follow(a, s); e := t.recorded(a); write(a); ok(t.WaitEvent(s, e)) },
		} {
			ok(t.BeginCapture(s))
			write(s)
			queue()
			g, err := t.EndCapture(s)
			if err == nil {
				ok(t.DestroyGraph(g))
			}
			refused("ending without waiting for "+name, err, sdk.ErrCapture)
			ok(t.LaunchGraph(s, t.capture(s, func() { t.set(s, r.Slice(0, 1), 2) })))
			t.holds(s, "the buffer after the next graph", r, spliced(make([]byte, small), 0, []byte{2}))
			for _, on := range []sdk.Stream{a, b, s} {
				t.set(on, r.Slice(0, 1), 0)
				t.holds(on, "the buffer", r, make([]byte, small))
			}
		}
	}),
}
