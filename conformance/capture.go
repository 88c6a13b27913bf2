package conformance

import "github.com/backplane/backplane/sdk"

var captureCases = []Case{
	rule("backend.capture.defers", sdk.CapCapture, "Captured work does not run until its graph is launched.", func(t *trial) {
		s := t.stream()
		r := t.zeroed(s)
		g := t.capture(s, func() { t.set(s, r, 1) })
		t.holds(s, "the buffer, after the capture", r, repeat(small, 0))
		ok(t.LaunchGraph(s, g))
		t.holds(s, "the buffer, after the launch", r, repeat(small, 1))
	}),
	rule("backend.capture.replays", sdk.CapCapture, "Every launch of a graph reads what its inputs hold at that time.", func(t *trial) {
		s := t.stream()
		src, dst := t.zeroed(s), t.zeroed(s)
		g := t.capture(s, func() { ok(t.Copy(s, dst, src)) })
		for value := range byte(3) {
			t.set(s, src, value+1)
			ok(t.LaunchGraph(s, g))
			t.holds(s, "the copy", dst, repeat(small, value+1))
		}
	}),
	rule("backend.capture.any-stream", sdk.CapCapture, "A graph runs in the order of the stream that launches it.", func(t *trial) {
		s, other := t.stream(), t.stream()
		r := t.zeroed(s)
		g := t.capture(s, func() { t.set(s, r, 1) })
		open := t.hold(other)
		ok(t.LaunchGraph(other, g))
		t.blocked(other, "it is held")
		t.holds(s, "the output of a held graph", r, repeat(small, 0))
		open()
		t.holds(other, "the output", r, repeat(small, 1))
	}),
	rule("backend.capture.empty", sdk.CapCapture, "A capture may be empty, and may end on another thread than it began on.", func(t *trial) {
		s := t.stream()
		var g sdk.Graph
		onFreshThread(func() { ok(t.BeginCapture(s)) })
		onFreshThread(func() { g = get(t.EndCapture(s)) })
		ok(t.LaunchGraph(s, g))
		t.sync(s)
		ok(t.DestroyGraph(g))
	}),
	rule("backend.capture.fork-join", sdk.CapCapture, "A stream that waits for a captured event adds its work to the graph, in order.", func(t *trial) {
		s, side, fork, join := t.stream(), t.stream(), t.event(), t.event()
		a, b, c := t.zeroed(s), t.zeroed(s), t.zeroed(s)
		g := t.capture(s, func() {
			t.set(s, a, 1)
			ok(t.RecordEvent(fork, s))
			ok(t.WaitEvent(side, fork))
			ok(t.Copy(side, b, a))
			ok(t.RecordEvent(join, side))
			ok(t.WaitEvent(s, join))
			ok(t.Copy(s, c, b))
		})
		ok(t.LaunchGraph(s, g))
		t.holds(s, "the end of the chain", c, repeat(small, 1))
	}),
	rule("backend.capture.unjoined", sdk.CapCapture, "Ending a capture before it has waited for a fork fails, and leaves both streams usable.", func(t *trial) {
		s, side, fork := t.stream(), t.stream(), t.event()
		r := t.zeroed(s)
		ok(t.BeginCapture(s))
		ok(t.RecordEvent(fork, s))
		ok(t.WaitEvent(side, fork))
		t.set(side, r, 1)
		refused("ending with a fork outstanding", errOf(t.EndCapture(s)), sdk.ErrCapture)
		t.holds(side, "the buffer", r, repeat(small, 0))
	}),
	rule("backend.capture.others-run", sdk.CapCapture, "While one stream is capturing, others run work and memory can be allocated.", func(t *trial) {
		s, other := t.stream(), t.stream()
		t.capture(s, func() {
			r := t.alloc(small)
			t.set(other, r, 2)
			t.holds(other, "the other stream's buffer", r, repeat(small, 2))
		})
	}),
	rule("backend.capture.kernels", sdk.CapCapture|sdk.CapKernels, "Each launch of a graph runs its kernels once.", func(t *trial) {
		s, k := t.stream(), t.kernel("bp_axpy")
		y, x := t.zeroed(s), t.holding(s, ramp(1))
		g := t.capture(s, func() { ok(t.Launch(s, over(k, sdk.Arg{Region: y}, sdk.Arg{Region: x}, float(2)))) })
		ok(t.LaunchGraph(s, g))
		ok(t.LaunchGraph(s, g))
		t.holds(s, "y", y, ramp(4))
	}),
}
