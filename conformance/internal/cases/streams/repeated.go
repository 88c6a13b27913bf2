package streams

import (
	"fmt"
	"slices"

	"github.com/backplane/backplane/conformance/internal/harness"
	"github.com/backplane/backplane/sdk"
)

// checkRepeated runs a job on s, overwrites its result with another job, and runs the first again. The jobs have one destination.
// It takes the pairs in which at least one job has the index from, or a later one.
func checkRepeated(t *harness.Trial, s, side sdk.Stream, jobs []harness.Job, from int) {
	n, dst := len(jobs), jobs[0].Dst
	pairs := slices.DeleteFunc(t.Rand.Perm(n*n), func(pair int) bool { return max(pair/n, pair%n) < from })
	for i := range t.Rounds(min(len(pairs), 10), len(pairs)) {
		a, b, read := jobs[pairs[i]/n], jobs[pairs[i]%n], i%2 == 0
		between := harness.Pick(t, s, s, side)
		a.Queue(s)
		t.Sync(s)
		if read {
			t.Expect(s, "the result of "+a.Name, dst, a.Want)
		}
		b.Queue(between)
		t.Sync(between)
		if read {
			t.Expect(s, fmt.Sprintf("the result of %s, after %s", b.Name, a.Name), dst, b.Want)
		}
		a.Queue(s)
		t.Expect(s, fmt.Sprintf("the result of %s, repeated after %s", a.Name, b.Name), dst, a.Want)
		if dst.Size == small && !a.Direct && !b.Direct {
			checkRepeatedUnseen(t, s, a, b)
		}
	}
}

// checkRepeatedUnseen queues a, b and a again before any of them can run: behind a gate, and in a graph.
func checkRepeatedUnseen(t *harness.Trial, s sdk.Stream, a, b harness.Job) {
	t.Apart(fmt.Sprintf("with %s, repeated right after %s", a.Name, b.Name), func(t *harness.Trial) {
		queue, open := func() { a.Queue(s); b.Queue(s); a.Queue(s) }, t.Gate(s)
		queue()
		open()
		t.Expect(s, "the result behind a gate", a.Dst, a.Want)
		if t.Has(sdk.CapCapture) {
			t.RunAsGraph(s, queue)
			t.Expect(s, "the result in a graph", a.Dst, a.Want)
		}
	})
}
