package collectives

import (
	"time"

	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/conformance/internal/harness"
	"github.com/backplane/backplane/dlpack"
	"github.com/backplane/backplane/sdk"
)

// disagreements has calls in which the ranks 0 and 1 differ. Both move the same number of bytes, so a library that does not
// compare the calls completes them, and stays inside its memory. The regions have 128 bytes.
var disagreements = []struct {
	about string
	queue func(r *rank, c sdk.Collective, out, in sdk.Region) error
}{
	{"the reduction of a reduce-scatter", func(r *rank, c sdk.Collective, out, in sdk.Region) error {
		c.Reduction = reductions[r.number]
		return r.queue(sdk.OpReduceScatter, c, out.Slice(0, 64), in)
	}},
	{"the type of an all-gather", func(r *rank, _ sdk.Collective, out, in sdk.Region) error {
		return r.queue(sdk.OpAllGather, sdk.Collective{DType: []dlpack.DType{dlpack.Int32, dlpack.Float32}[r.number]}, out, in.Slice(0, 64))
	}},
	{"the reduction of an all-reduce", func(r *rank, c sdk.Collective, out, in sdk.Region) error {
		c.Reduction = reductions[r.number]
		return r.queue(sdk.OpAllReduce, c, out, in)
	}},
	{"the kind of an empty operation", func(r *rank, c sdk.Collective, _, _ sdk.Region) error {
		return r.queueEmpty(sdk.KindAllReduce+sdk.CollectiveKind(r.number), c)
	}},
}

// checkDisagreements checks that work on which two ranks differ fails. The contract only advises that, but the operation for
// empty tensors has no other purpose, so a device that lists it has taken the advice.
func checkDisagreements(t *harness.Trial) {
	if !t.Offers(&sdk.OpEmptyCollective.Operation) || len(members(t)) < 2 {
		return
	}
	c := sum(t)
	for i := range t.Rounds(1, len(disagreements)) {
		t.Apart("when the ranks disagree on "+disagreements[i].about, func(t *harness.Trial) {
			joinPair(t, withTimeout(time.Second)).each(func(r *rank) {
				out, in := r.Zeroed(r.stream).Slice(0, 128), r.Zeroed(r.stream).Slice(0, 128)
				check.Refused("a wait for the work", r.Refusal(r.stream, disagreements[i].queue(r, c, out, in)), sdk.ErrWorkFailed)
			})
		})
	}
}
