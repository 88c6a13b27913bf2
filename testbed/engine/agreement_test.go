package engine_test

import (
	"cmp"
	"maps"
	"slices"
	"testing"

	"github.com/backplane/backplane/collective"
	"github.com/backplane/backplane/dlpack"
	"github.com/backplane/backplane/host"
	. "github.com/backplane/backplane/internal/testenv"
	"github.com/backplane/backplane/sdk"
)

// disagreements has a call that differs between ranks 0 and 1, by the words that the error must have.
var disagreements = map[string]func(r rank, of func(dlpack.DType, int) *host.Tensor) error{
	"the reduction in an all-reduce": func(r rank, of func(dlpack.DType, int) *host.Tensor) error {
		return r.AllReduce(r.s, of(dlpack.Int32, 4), of(dlpack.Int32, 4), collective.Reduction(r.Rank()))
	},
	"the type in an all-reduce": func(r rank, of func(dlpack.DType, int) *host.Tensor) error {
		return r.sum(of([]dlpack.DType{dlpack.Int32, dlpack.Float32}[r.Rank()], 4))
	},
	"the size in an all-gather": func(r rank, of func(dlpack.DType, int) *host.Tensor) error {
		n := 4 << (16 * r.Rank())
		return r.AllGather(r.s, of(dlpack.Int32, 2*n), of(dlpack.Int32, n))
	},
	"has 0 bytes": func(r rank, of func(dlpack.DType, int) *host.Tensor) error {
		return r.sum(of(dlpack.Int32, 4*r.Rank()))
	},
	"the root in a broadcast": func(r rank, of func(dlpack.DType, int) *host.Tensor) error {
		return r.Broadcast(r.s, of(dlpack.Int32, 4), r.Rank())
	},
	"has a reduce-scatter": func(r rank, of func(dlpack.DType, int) *host.Tensor) error {
		if r.Rank() == 0 {
			return r.sum(of(dlpack.Int32, 4))
		}
		return r.ReduceScatter(r.s, of(dlpack.Int32, 2), of(dlpack.Int32, 4), collective.Sum)
	},
	"the size in a transfer": func(r rank, of func(dlpack.DType, int) *host.Tensor) error {
		n, peer := 4+4*r.Rank(), 1-r.Rank()
		return r.Exchange(r.s, collective.Send(of(dlpack.Int32, n), peer), collective.Receive(of(dlpack.Int32, n), peer))
	},
}

// everyDisagreement gives each disagreement a new group, and makes it as a call and then in a graph. A call on which
// the ranks agree follows it, and must not hide it.
func everyDisagreement(t *testing.T, newRanks func(eager bool) []rank) {
	for _, want := range slices.Sorted(maps.Keys(disagreements)) {
		for _, inGraph := range []bool{false, true} {
			ranks, errs := newRanks(inGraph), map[int]error{} // A capture that connects would wait for the same call from its peer.
			var sums []*host.Tensor
			var graphs []*host.Graph
			for i, r := range ranks {
				x := r.tensor(t, dlpack.Int32, 4, r.own)
				queue := func() error {
					return disagreements[want](r, func(dtype dlpack.DType, n int) *host.Tensor { return Must(r.s.NewTensor(dtype, int64(n))) })
				}
				if sums = append(sums, x); inGraph {
					graphs = append(graphs, Must(r.s.Capture(queue)))
					queue = func() error { return r.s.Replay(graphs[i]) }
				}
				errs[i] = cmp.Or(queue(), r.sum(x))
			}
			for i, r := range ranks {
				Fails(t, cmp.Or(r.s.Synchronize(t.Context()), errs[i]), sdk.ErrWorkFailed, "the ranks disagree", want)
				if errs[i] == nil {
					Fails(t, ErrOf(sums[i].ToBytes(t.Context())), sdk.ErrWorkFailed, "the ranks disagree")
				}
				if inGraph {
					OK(t, graphs[i].Close())
				}
				OK(t, r.Close())
			}
		}
	}
}
