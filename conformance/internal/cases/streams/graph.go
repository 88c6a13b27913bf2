package streams

import (
	"fmt"

	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/conformance/internal/harness"
	"github.com/backplane/backplane/conformance/internal/probes"
	"github.com/backplane/backplane/conformance/internal/sample"
	"github.com/backplane/backplane/sdk"
)

// Graphs checks the corners of capturing: every kind of operation, long and many graphs, forks, and launches that
// overlap.
var Graphs = []harness.Case{
	harness.Rule("backend.graph.every-operation", sdk.CapCapture,
		"Work of every kind and size is captured, in its order, and runs at each launch and not before.", func(t *harness.Trial) {
			t.OpenWindow(8 << 20)
			s := t.Stream()
			forEveryJob(t, s, "in a graph", func(t *harness.Trial, j harness.Job, later sdk.Region) {
				if j.Direct {
					return
				}
				t.Set(s, j.Dst, 8)
				g := t.Capture(s, func() { t.Set(s, j.Dst, 9); j.Queue(s); check.OK(t.Copy(s, later, j.Dst)) })
				t.Expect(s, "the destination of "+j.Name+" that was only captured", j.Dst, sample.Repeat(j.Dst.Size, 8))
				for range 2 {
					t.Set(s, later, 7)
					check.OK(t.LaunchGraph(s, g))
					t.Expect(s, "what followed "+j.Name, later, j.Want)
				}
			})
		}),
	harness.Rule("backend.graph.copies-arguments", sdk.CapCapture|sdk.CapKernels,
		"A graph keeps each launch as it was captured, whatever is captured or launched later.", func(t *harness.Trial) {
			s, m := t.Stream(), t.ProbeModule()
			k, empty := t.ProbeOf(m, "bp_iota"), t.ProbeOf(m, "bp_empty")
			outs, elsewhere := []sdk.Region{t.Zeroed(s), t.Zeroed(s), t.Zeroed(s)}, t.Zeroed(s)
			l := probes.Iota(k, elsewhere, 0)
			g := t.Capture(s, func() {
				for i, out := range outs {
					l.Args[0].Region, l.Args[1].Bits = out, uint64(i+1)
					check.OK(t.Launch(s, l))
				}
				probes.Spoil(l, empty, elsewhere)
			})
			t.Capture(s, func() { check.OK(t.Launch(s, probes.Iota(k, elsewhere, 8))) })
			check.OK(t.Launch(s, probes.Iota(k, elsewhere, 9)))
			check.OK(t.LaunchGraph(s, g))
			for i, out := range outs {
				t.Expect(s, fmt.Sprintf("the output of launch number %d", i), out, probes.Counting(uint32(i+1)))
			}
			t.Expect(s, "a buffer that the graph was not given", elsewhere, probes.Counting(9))
			if t.Has(sdk.CapGrids) {
				k, grid, block := t.ProbeOf(m, "bp_grid"), sdk.Dim{X: 2, Y: 3, Z: 4}, sdk.Dim{X: 4, Y: 3, Z: 2}
				t.RunAsGraph(s, func() {
					check.OK(t.Launch(s, probes.OverGrid(k, grid, block, elsewhere)))
				})
				t.Expect(s, "the threads' coordinates", elsewhere.Slice(0, 4*24*24), probes.Coordinates(grid, block))
			}
		}),
	harness.Rule("backend.graph.long", sdk.CapCapture,
		"A graph can have thousands of operations.", func(t *harness.Trial) {
			s, scratch := t.Stream(), t.Memory(4)
			c, n := newTally(t, s, 2100), 0
			g := t.Capture(s, func() {
				for i := range t.Rounds(harness.Many, 2100) {
					check.OK(t.Fill(s, scratch, uint32(i+1), 4))
					check.OK(t.Copy(s, c.cells.Slice(4*int64(i), 4), scratch))
					n++
				}
			})
			c.shows(s, "after the capture", 0)
			check.OK(t.LaunchGraph(s, g))
			c.shows(s, "after the launch", n)
		}),
	harness.Rule("backend.graph.many", sdk.CapCapture,
		"Hundreds of graphs stay apart, and outlive one another and the stream that captured them.", func(t *harness.Trial) {
			t.OpenWindow(small)
			s, capturer := t.Stream(), check.Get(t.NewStream(t.StreamOptions))
			r := t.Zeroed(s)
			var graphs []sdk.Graph
			var destroyers []func()
			for i := range t.Rounds(20, harness.Many) {
				check.OK(t.BeginCapture(capturer))
				check.OK(t.Fill(capturer, r.Slice(int64(i/2%2*4), 4), uint32(i/2+1), 4)) // Each graph has a twin.
				g := check.Get(t.EndCapture(capturer))
				graphs, destroyers = append(graphs, g), append(destroyers, t.AtEnd(harness.Release, func() { check.OK(t.DestroyGraph(g)) }))
			}
			check.OK(t.DestroyStream(capturer))
			for _, i := range t.Rand.Perm(len(graphs)) {
				t.Set(s, r, 0)
				check.OK(t.LaunchGraph(s, graphs[i]))
				t.Expect(s, fmt.Sprintf("the output of graph number %d", i), r.Slice(0, 8),
					sample.Spliced(make([]byte, 8), int64(i/2%2*4), sample.Filled(4, uint32(i/2+1), 4)))
				destroyers[i]()
			}
		}),
	// Each launch copies another value, and all are queued before the first can run. A backend that has one state for
	// each graph, and not for each launch, blocks or loses some.
	harness.Rule("backend.graph.in-flight", sdk.CapCapture,
		"A graph can be launched again, on any stream, while earlier launches are still held.", func(t *harness.Trial) {
			const n = 40
			s, other, issued := t.Stream(), t.Stream(), t.Issued()
			in, out, c := t.Zeroed(s).Slice(0, 4), t.Zeroed(s).Slice(0, 4), newTally(t, s, 2*n)
			g := t.Capture(s, func() { check.OK(t.Copy(s, out, in)) })
			open := t.Gate(s)
			queue := t.InBackground(func() {
				for i := range 2 * n {
					on := map[bool]sdk.Stream{true: s, false: other}[i < n]
					if i == n {
						t.Follow(other, s)
					}
					check.OK(t.Fill(on, in, uint32(i+1), 4))
					check.OK(t.LaunchGraph(on, g))
					check.OK(t.Copy(on, c.cells.Slice(4*int64(i), 4), out))
				}
				issued()
			})
			check.That(queue.ReturnsIn(t.Timeout/3), "launching a graph again blocked")
			open()
			c.shows(other, "at the end", 2*n)
			if t.Has(sdk.CapKernels) {
				k, y, x := t.Probe("bp_axpy"), t.Zeroed(s), t.MemoryWith(s, probes.Ramp(1))
				add := probes.Axpy(k, y, x, 1)
				g := t.Capture(s, func() { check.OK(t.Launch(s, add)); check.OK(t.Launch(s, add)) })
				open := t.Gate(s)
				for range n {
					check.OK(t.LaunchGraph(s, g))
				}
				open()
				harness.ExpectValues[float32](t, s, "the sum", y, probes.Ramp(2*n))
			}
		}),
	harness.Rule("backend.graph.busy-stream", sdk.CapCapture,
		"A capture takes in none of the work that its stream already has, and leaves that as it is.", func(t *harness.Trial) {
			s, side := t.Stream(), t.Stream()
			captured := t.Zeroed(s)
			before, open := t.HeldFill(s, 1)
			g := t.Capture(s, func() { t.Set(s, captured, 2) })
			check.OK(t.LaunchGraph(side, g))
			t.Expect(side, "what the graph writes", captured, sample.Repeat(small, 2))
			t.Expect(side, "what only held work writes", before, sample.Repeat(small, 0))
			t.ExpectBlocked(s, "it was held before the capture")
			open()
			t.Expect(s, "what was queued before the capture", before, sample.Repeat(small, 1))

			t.Apart("with a record from before the capture", checkEarlierRecords)
			for _, joined := range []bool{true, false} {
				t.Apart("with a fork that is held, and a first stream that waits for it", func(t *harness.Trial) {
					fork := t.Stream()
					before, open := t.HeldFill(fork, 3)
					t.Follow(s, fork)
					check.OK(t.BeginCapture(s))
					t.Follow(fork, s)
					t.Set(fork, captured, 4)
					if joined {
						t.Follow(s, fork)
					}
					g, err := t.EndCapture(s)
					if err == nil {
						t.AtEnd(harness.Release, func() { check.OK(t.DestroyGraph(g)) })
						check.OK(t.LaunchGraph(side, g))
					}
					check.That((err == nil) == joined, "ending the capture gave %v", err)
					t.Expect(side, "what only held work writes", before, make([]byte, small))
					t.ExpectBlocked(s, "it waited for a held stream before the capture")
					open()
					t.Expect(s, "what the fork had queued before the capture", before, sample.Repeat(small, 3))
				})
			}
		}),
	harness.Rule("backend.graph.side-by-side", sdk.CapCapture,
		"Captures on several streams at once stay apart, and other streams' events and graphs work meanwhile.", func(t *harness.Trial) {
			a, b, k := t.Stream(), t.Stream(), t.NewKit()
			r, third := t.Zeroed(a), t.Zeroed(a)
			older := t.Capture(a, func() { t.Set(a, third, 3) })
			var inner sdk.Graph
			outer := t.Capture(a, func() {
				t.Set(a, r.Slice(0, 1), 1)
				inner = t.Capture(b, func() { t.Set(b, r.Slice(1, 1), 2); t.Set(a, r.Slice(2, 1), 1); k.Round(0) })
				check.OK(t.LaunchGraph(b, older))
				t.Expect(b, "the output of an older graph", third, sample.Repeat(small, 3))
				t.Set(a, r.Slice(3, 1), 1)
			})
			check.OK(t.LaunchGraph(b, inner))
			t.Expect(b, "the buffer after the inner graph", r.Slice(0, 4), []byte{0, 2, 0, 0})
			t.Set(b, r, 0)
			check.OK(t.LaunchGraph(b, outer))
			t.Expect(b, "the buffer after the outer graph", r.Slice(0, 4), []byte{1, 0, 1, 1})
		}),
	harness.Rule("backend.graph.forks", sdk.CapCapture,
		"A capture can fork many times and from forks, and its streams and events are ordinary ones afterwards.", func(t *harness.Trial) {
			const n, size = 12, 1 << 18
			k := t.NewKit()
			s, forks := k.Main, append([]sdk.Stream{k.Side}, t.Streams(n-1)...)
			buffers := sample.List(n+1, func(int) sdk.Region { return t.Memory(size) })
			for round, chained := range []bool{true, false} {
				g := t.Capture(s, func() {
					t.Set(s, buffers[0], byte(round+1))
					parent, src := s, buffers[0]
					for i, fork := range forks {
						t.FollowThrough(fork, parent, k.Reached)
						check.OK(t.Copy(fork, buffers[i+1], src))
						if chained {
							parent, src = fork, buffers[i+1]
						}
					}
					for i, fork := range forks {
						if !chained || i == n-1 { // The last of a chain comes after all the others.
							t.Follow(s, fork)
						}
					}
					t.Set(s, buffers[0], 0)
				})
				check.OK(t.LaunchGraph(s, g))
				for i, r := range buffers[1:] {
					t.Expect(s, fmt.Sprintf("the output of fork number %d", i), r, sample.Repeat(size, byte(round+1)))
				}
				for _, fork := range forks {
					t.ExpectFillWorks(fork, "what a fork wrote after the capture", k.A, 5)
				}
				k.Round(round)
			}
		}),
	harness.Rule("backend.graph.crowded", sdk.CapCapture,
		"Dozens of captures can be in progress at once, and each of dozens of forks either joins one or is refused.", checkCrowdedCaptures),
	harness.Rule("backend.graph.unjoined", sdk.CapCapture,
		"A capture fails if any work of any fork was not waited for, and the next one has nothing of it.", func(t *harness.Trial) {
			s, a, b := t.Stream(), t.Stream(), t.Stream()
			r := t.Zeroed(s)
			write := func(on sdk.Stream) { t.Set(on, r, 1) }
			for name, queue := range map[string]func(){
				"work after the join":                      func() { t.Follow(a, s); write(a); t.Follow(s, a); write(a) },
				"one of two forks":                         func() { t.Follow(a, s); t.Follow(b, s); write(a); write(b); t.Follow(s, b) },
				"the other of two forks":                   func() { t.Follow(a, s); t.Follow(b, s); write(a); write(b); t.Follow(s, a) },
				"a fork that only another fork waited for": func() { t.Follow(a, s); t.Follow(b, s); write(a); t.Follow(b, a) },
				"a fork of a fork":                         func() { t.Follow(a, s); write(a); t.Follow(b, a); write(b); t.Follow(s, a) },
				"work after a fork's record":               func() { t.Follow(a, s); e := t.Recorded(a); write(a); check.OK(t.WaitEvent(s, e)) },
			} {
				check.OK(t.BeginCapture(s))
				write(s)
				queue()
				g, err := t.EndCapture(s)
				if err == nil {
					check.OK(t.DestroyGraph(g))
				}
				check.Refused("ending without waiting for "+name, err, sdk.ErrCapture)
				t.RunAsGraph(s, func() { t.Set(s, r.Slice(0, 1), 2) })
				t.Expect(s, "the buffer after the next graph", r, sample.Spliced(make([]byte, small), 0, []byte{2}))
				for _, on := range []sdk.Stream{a, b, s} {
					t.Set(on, r.Slice(0, 1), 0)
					t.Expect(on, "the buffer", r, make([]byte, small))
				}
			}
		}),
}
