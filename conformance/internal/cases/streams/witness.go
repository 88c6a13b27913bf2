package streams

import (
	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/conformance/internal/harness"
	"github.com/backplane/backplane/sdk"
)

// A witness is work of every kind that can be captured. Its results show whether a call has disturbed it.
type witness struct {
	*harness.Trial
	jobs []harness.Job
	// results has [sample.Small] bytes for each job.
	results sdk.Region
}

// newWitness prepares a witness through s.
func newWitness(t *harness.Trial, s sdk.Stream) witness {
	jobs := t.CapturableJobs(s, small)
	return witness{t, jobs, t.MemoryWith(s, make([]byte, len(jobs)*small))}
}

// queue queues each job on s, and a copy of its result.
func (w witness) queue(s sdk.Stream) {
	for i, j := range w.jobs {
		j.Queue(s)
		check.OK(w.Copy(s, w.results.Slice(int64(i)*small, j.Dst.Size), j.Dst))
	}
}

// expect waits for s, checks each job's result, and clears the results for the next time.
func (w witness) expect(s sdk.Stream, when string) {
	got := w.Contents(s, w.results)
	for i, j := range w.jobs {
		check.Same("the result of "+j.Name+" "+when, got[i*small:][:j.Dst.Size], j.Want)
	}
	w.Set(s, w.results, 0)
}
