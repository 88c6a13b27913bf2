package streams

import (
	"bytes"
	"fmt"
	"slices"

	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/conformance/internal/harness"
	"github.com/backplane/backplane/conformance/internal/sample"
	"github.com/backplane/backplane/sdk"
)

// forEveryInput calls try with each input of each job. It gives try two functions that queue a copy into that input on s:
// of other bytes, and of its own.
func forEveryInput(t *harness.Trial, s sdk.Stream, what string,
	try func(t *harness.Trial, j harness.Job, input sdk.Region, spoil, restore func())) {
	forEveryJob(t, s, what, func(t *harness.Trial, j harness.Job, _ sdk.Region) {
		for _, input := range j.Inputs {
			t.Apart(j.Name, func(t *harness.Trial) {
				data := t.Contents(s, input)
				own, other := t.MemoryWith(s, data), t.MemoryWith(s, sample.Unlike(data))
				restore := func() { check.OK(t.Copy(s, input, own)) }
				try(t, j, input, func() { check.OK(t.Copy(s, input, other)) }, restore)
				restore()
				t.Sync(s)
			})
		}
	})
}

// expectChanged checks that the job's destination does not hold what the job gives from its own inputs.
func expectChanged(t *harness.Trial, s sdk.Stream, j harness.Job) {
	check.That(!bytes.Equal(t.Contents(s, j.Dst), j.Want), "the result stayed the same although an input had been overwritten")
}

// checkEveryWriter overwrites an input of j in each way that the device has. A backend that keeps a converted copy of an
// input must notice them all. A write must also wait for a job that still has to read the input.
func checkEveryWriter(t *harness.Trial, s sdk.Stream, j harness.Job, input sdk.Region, restore func()) {
	side, writers := t.Stream(), t.Writers(s, input)
	if t.Has(sdk.CapDLPack|sdk.CapStableAddresses) && t.Allocate == nil {
		alias := t.Borrowed(t.Loan(input), input.Offset+input.Size).Slice(input.Offset, input.Size)
		writers = append(writers, harness.Writer{Name: "a fill through another handle",
			Queue: func(s sdk.Stream) error { return t.Fill(s, alias, 0x49, 1) }})
	}
	for _, w := range writers {
		check.During("after "+w.Name, func() {
			j.Queue(s)
			t.Sync(s)
			on := harness.Pick(t, s, side)
			before := t.Contents(s, input)
			check.OK(w.Queue(on))
			changed := !bytes.Equal(t.Contents(on, input), before)
			j.Queue(s)
			if changed && w.Name != "a product that adds" { // That one may change too little to show.
				expectChanged(t, s, j)
			}
			restore()
		})
	}
	t.Set(s, j.Dst, 9)
	t.Sync(s)
	open := t.Gate(s)
	j.Queue(s)
	harness.WhileBrieflyHeld(open, func() { check.OK(t.Write(t.Ctx, s, input, sample.Repeat(input.Size, 0x4A))) })
	t.Expect(s, "the result, with a later write of its input,", j.Dst, j.Want)
	restore()
}

// checkFirstWriter tries each way of writing on a new job, whose last input nothing has overwritten yet. A backend may keep a
// converted copy only until it first sees the input change, and then the earlier writers of checkEveryWriter would hide a later one.
func checkFirstWriter(t *harness.Trial, s sdk.Stream) {
	for i, count := 0, 1; i < count; i++ {
		t.Apart("with a new input", func(t *harness.Trial) {
			j := t.Work.Jobs(t, s, t.Memory(256))[0]
			input := j.Inputs[len(j.Inputs)-1]
			writers := slices.Concat(t.Writers(s, input), t.Writers(s, input.Slice(input.Size-16, 16)))
			before := t.Contents(s, input)
			count = len(writers)
			j.Queue(s)
			check.OK(writers[i].Queue(s))
			j.Queue(s)
			if !bytes.Equal(t.Contents(s, input), before) && writers[i].Name != "a product that adds" {
				check.During(j.Name+" after "+writers[i].Name, func() { expectChanged(t, s, j) })
			}
		})
	}
}

// checkReadBetween puts j between two operations that each overwrite all of its input. A backend that drops the first of them
// as useless has overlooked that j reads it.
func checkReadBetween(t *harness.Trial, s sdk.Stream, j harness.Job, input sdk.Region, spoil, restore func()) {
	zero := func() { t.Set(s, input, 0) }
	zero()
	t.Sync(s)
	j.Queue(s)
	fromZeros := t.Contents(s, j.Dst)
	for _, c := range []struct {
		name                string
		before, first, last func()
		want                []byte
	}{{"fills", restore, zero, func() { t.Set(s, input, 0x3C) }, fromZeros}, {"copies", zero, restore, spoil, j.Want}} {
		queue := func() { c.first(); j.Queue(s); c.last() }
		for _, captured := range slices.Compact([]bool{false, t.Has(sdk.CapCapture) && !j.Direct}) {
			c.before()
			t.Set(s, j.Dst, 9)
			t.Sync(s)
			if captured {
				t.RunAsGraph(s, queue)
			} else {
				open := t.Gate(s)
				queue()
				open()
			}
			t.Expect(s, fmt.Sprintf("the result between two %s of its input, captured: %t,", c.name, captured), j.Dst, c.want)
		}
	}
}

// checkForwarding follows each writer at once with a copy of a part of what it wrote. A backend may join the two, and write the
// copy's destination directly. It must then start in the middle of a pattern or a source.
func checkForwarding(t *harness.Trial) {
	s := t.Stream()
	r, out := t.Zeroed(s), t.Zeroed(s)
	for _, w := range t.Writers(s, r) {
		t.Set(s, r, 0)
		check.OK(w.Queue(s))
		written := t.Contents(s, r)
		for i, from := range []int64{1, 2, 3, 260, 0} {
			to, size := int64(i%2*4), 1000+from%4
			queue := func() { check.OK(w.Queue(s)); check.OK(t.Copy(s, out.Slice(to, size), r.Slice(from, size))) }
			for _, captured := range slices.Compact([]bool{false, t.Has(sdk.CapCapture) && !w.Direct}) {
				t.Apart(fmt.Sprintf("with a copy from byte %d after %s, captured: %t", from, w.Name, captured), func(t *harness.Trial) {
					t.Set(s, r, 0)
					t.Store(s, out, make([]byte, small))
					if captured {
						t.RunAsGraph(s, queue)
					} else {
						harness.WhileBrieflyHeld(t.Gate(s), queue)
					}
					t.Expect(s, "the copy", out, sample.Spliced(make([]byte, small), to, written[from:from+size]))
					t.Expect(s, "its source", r, written)
				})
			}
		}
	}
}

// checkGrowingScratch has small work wait, in a graph and behind a gate, while the first large work runs. A backend that
// then replaces its scratch memory leaves the small work with memory that is gone.
func checkGrowingScratch(t *harness.Trial) {
	t.Subject.Reopen(t.Ctx, t.Tracked, func() {}) // No earlier case has enlarged the scratch memory of this device.
	s, held := t.Stream(), t.Stream()
	jobs, open := t.CapturableJobs(s, small), func() {}
	var graphs []sdk.Graph
	results := sample.List(len(jobs), func(i int) sdk.Region { return t.Memory(jobs[i].Dst.Size) })
	for _, j := range jobs {
		if t.Has(sdk.CapCapture) { // This is the device's first such work, for which a backend may set things up.
			t.Store(s, j.Dst, make([]byte, j.Dst.Size))
			graphs = append(graphs, t.Capture(held, func() { j.Queue(held) }))
			t.Expect(held, "the destination of "+j.Name+" that was only captured", j.Dst, make([]byte, j.Dst.Size))
		}
	}
	if !t.Info.Accelerator { // There the large work may load code, which waits for the gate.
		open = t.Gate(held)
	}
	for i, j := range jobs {
		j.Queue(held)
		check.OK(t.Copy(held, results[i], j.Dst))
	}
	harness.WhileHeld(open, func() {
		for _, j := range t.Jobs(s, 1<<20) {
			j.Queue(s)
			t.Expect(s, "the result of "+j.Name, j.Dst, j.Want)
		}
		for range 8 { // These may get the memory that was given up.
			t.MemoryWith(s, sample.Noise(1<<14, 1))
		}
	})
	for i, j := range jobs {
		t.Expect(held, "the result of "+j.Name+" that was queued before larger work", results[i], j.Want)
	}
	for i, g := range graphs {
		t.Set(held, jobs[i].Dst, 9)
		check.OK(t.LaunchGraph(held, g))
		t.Expect(held, "the result of "+jobs[i].Name+" that was captured before larger work", jobs[i].Dst, jobs[i].Want)
	}
}

// replayInstead makes each job that can be captured launch a graph of its work. One stream captures them all and is then
// destroyed, which shows a graph that uses the scratch memory of that stream.
func replayInstead(t *harness.Trial, jobs []harness.Job) {
	capturer := check.Get(t.NewStream(t.StreamOptions))
	defer func() { check.OK(t.DestroyStream(capturer)) }()
	for i, j := range jobs {
		if t.Has(sdk.CapCapture) && !j.Direct {
			g := t.Capture(capturer, func() { j.Queue(capturer) })
			jobs[i].Name, jobs[i].Queue = "a graph of "+j.Name, func(s sdk.Stream) { check.OK(t.LaunchGraph(s, g)) }
		}
	}
}

// runSideBySide queues each job so many times on its stream, behind a gate on first, and checks the results.
func runSideBySide(t *harness.Trial, first sdk.Stream, streams []sdk.Stream, jobs []harness.Job, times int) {
	open, gate := t.Gate(first), t.Recorded(first)
	for n, s := range streams {
		t.AtEnd(harness.Settle, func() { t.Sync(s) })
		t.Set(s, jobs[n].Dst, 9)
		check.OK(t.WaitEvent(s, gate))
		for range times {
			jobs[n].Queue(s)
		}
	}
	open()
	for n, s := range streams {
		t.Expect(s, "the result of "+jobs[n].Name, jobs[n].Dst, jobs[n].Want)
	}
}

// Inputs checks that work reads what its inputs hold when it runs, and never a copy from another time.
var Inputs = []harness.Case{
	harness.Rule("backend.order.inputs", harness.Core,
		"Work of every kind reads its inputs when its stream reaches it, and reads them anew each time.", func(t *harness.Trial) {
			s := t.Stream()
			if t.Work != nil && t.Work.LoadsLazily && t.IsDeep() { // Only a library is likely to convert its inputs.
				checkFirstWriter(t, s)
			}
			forEveryInput(t, s, "with an input that changes", func(t *harness.Trial, j harness.Job, input sdk.Region, spoil, restore func()) {
				if j.Dst.Size == small {
					checkEveryWriter(t, s, j, input, restore)
					checkReadBetween(t, s, j, input, spoil, restore)
					restore()
				}
				j.Queue(s)
				spoil()
				j.Queue(s)
				expectChanged(t, s, j)
				open := t.Gate(s)
				restore()
				j.Queue(s)
				spoil()
				open()
				t.Expect(s, "the result", j.Dst, j.Want)
			})
		}),
	harness.Rule("backend.graph.inputs", sdk.CapCapture,
		"Captured work of every kind reads its inputs at each launch of its graph.", func(t *harness.Trial) {
			s := t.Stream()
			forEveryInput(t, s, "with an input that changes", func(t *harness.Trial, j harness.Job, _ sdk.Region, spoil, restore func()) {
				if j.Direct {
					return
				}
				spoil()
				t.Sync(s)
				g := t.Capture(s, func() { j.Queue(s) })
				restore()
				check.OK(t.LaunchGraph(s, g))
				t.Expect(s, "the result of the graph", j.Dst, j.Want)
				spoil()
				check.OK(t.LaunchGraph(s, g))
				expectChanged(t, s, j)
			})
		}),
	harness.Rule("backend.order.forwarded", harness.Core,
		"A copy of any part of what the operation before it wrote is right, and leaves that whole.", checkForwarding),
	harness.Rule("backend.order.small-then-large", harness.Core,
		"Work that is queued or captured is not disturbed by larger work that comes later.", checkGrowingScratch),
	// All the streams wait for one gate, so their work is queued before any of it runs, and then runs at once. A backend
	// that has one scratch buffer for the device mixes them up.
	harness.Rule("backend.order.side-by-side", harness.Core,
		"Work of every kind runs on several streams at once, each with its own arguments.", func(t *harness.Trial) {
			first, streams := t.Stream(), t.Streams(3)
			sizes := []int64{small, 1<<16 + 3, 1 << 16, 1 << 20, 1<<20 + 1}
			for i := range t.Rounds(1, len(sizes)) {
				t.Apart("on three streams", func(t *harness.Trial) {
					jobs := sample.List(len(streams), func(n int) []harness.Job { return t.Jobs(streams[n], sizes[i]) })
					kinds := len(jobs[0])
					for round := range t.Rounds(kinds, 6*kinds) {
						pass := round / kinds // In the last two passes the streams have different kinds.
						chosen := sample.List(len(streams), func(n int) harness.Job { return jobs[n][(round+n*(pass/4))%kinds] })
						t.Apart(fmt.Sprint("in pass ", pass), func(t *harness.Trial) {
							if pass%2 == 1 {
								replayInstead(t, chosen)
							}
							runSideBySide(t, first, streams, chosen, 1+pass%3)
						})
					}
				})
			}
		}),
	// The other graph is captured later and has other data, so work that keeps its arguments outside its graph shows.
	harness.Rule("backend.graph.forked-work", sdk.CapCapture,
		"Work of every kind can be captured on a fork, and its graph runs on any stream, whatever is captured or run later.",
		func(t *harness.Trial) {
			s, fork, other := t.Stream(), t.Stream(), t.Stream()
			jobs, later := t.Jobs(s, small), t.Jobs(s, small)
			for kind, j := range jobs {
				if j.Direct {
					continue
				}
				var inner sdk.Graph
				g := t.Capture(s, func() {
					t.Follow(fork, s)
					inner = t.Capture(other, func() { j.Queue(fork); later[kind].Queue(other) })
					t.Follow(s, fork)
				})
				t.Set(s, later[kind].Dst, 9)
				check.OK(t.LaunchGraph(s, inner))
				t.Expect(s, "the result of "+j.Name+" in a capture that began later", later[kind].Dst, later[kind].Want)
				later[kind].Queue(fork)
				t.Set(fork, j.Dst, 9)
				t.Sync(fork)
				open := t.Gate(other)
				check.OK(t.LaunchGraph(other, g))
				t.Expect(s, "the destination of "+j.Name+" whose graph is held", j.Dst, sample.Repeat(j.Dst.Size, 9))
				open()
				t.Expect(other, "the result of "+j.Name, j.Dst, j.Want)
			}
		}),
}
