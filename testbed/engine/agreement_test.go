package engine_test

import (
	"cmp"
	"maps"
	"slices"
	"testing"
	"time"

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

func TestRanksThatDisagreeAreToldOnWhat(t *testing.T) {
	for _, target := range gpus {
		t.Run(target, func(t *testing.T) {
			streams := devicesOf(t, target, 2)
			everyDisagreement(t, func(bool) []rank { return ranksOf(t, streams, patient) })
		})
	}
}

func TestEachReplayIsCheckedThoughTheNextOverwritesItsNotes(t *testing.T) {
	onRanks(t, 2, func(t *testing.T, ranks []rank) {
		var gates []*host.Gate
		for _, r := range ranks {
			x := r.tensor(t, dlpack.Int32, 4, r.own)
			graphs := map[collective.Reduction]*host.Graph{}
			for _, how := range []collective.Reduction{collective.Sum, collective.Max} {
				graphs[how] = Must(r.s.Capture(func() error { return r.AllReduce(r.s, x, x, how) }))
			}
			gates = append(gates, Must(r.s.Hold()))
			OK(t, r.s.Replay(graphs[[]collective.Reduction{collective.Sum, collective.Max}[r.Rank()]]), r.s.Replay(graphs[collective.Sum]))
		}
		OK(t, gates[0].Release(), gates[1].Release())
		for _, r := range ranks {
			Fails(t, r.s.Synchronize(t.Context()), sdk.ErrWorkFailed, "rank 0 has sum", "rank 1 has max")
		}
	})
}

func TestNoReplayOrReceiveSucceedsOnTheGarbageOfARankThatAborts(t *testing.T) {
	for name, call := range map[string]func(r rank, x *host.Tensor) error{
		"sum": rank.sum,
		"transfer": func(r rank, x *host.Tensor) error {
			return r.Exchange(r.s, []collective.Transfer{collective.Receive(x, 1), collective.Send(x, 0)}[r.Rank()])
		},
	} {
		t.Run(name, func(t *testing.T) {
			ranks, ctx := ranksOf(t, devicesOf(t, "cuda", 2), patient), t.Context()
			x, y := floats(t, ranks[0].s, []float32{1}, 1), floats(t, ranks[1].s, []float32{2}, 1)
			graph := Must(ranks[0].s.Capture(func() error { return call(ranks[0], x) }))
			OK(t, ranks[0].s.Replay(graph), call(ranks[1], y), ranks[0].s.Synchronize(ctx), ranks[1].s.Synchronize(ctx))
			OK(t, ranks[1].Abort(ctx), ranks[0].s.Replay(graph))
			Fails(t, ErrOf(x.ToBytes(ctx)), sdk.ErrWorkFailed, "rank 1 has given it up")
		})
	}
}

func TestClosingReportsACollectiveThatItGaveUp(t *testing.T) {
	NotShort(t)
	for _, target := range []string{"cuda", "cuda isolated"} {
		t.Run(target, func(t *testing.T) {
			streams := devicesOf(t, target, 2)
			r := ranksOf(t, streams, 2*time.Second)[0]
			OK(t, r.sum(floats(t, r.s, []float32{1}, 1)))
			Fails(t, r.Close(), sdk.ErrWorkFailed, "has waited for 2s")
			Fails(t, r.s.Synchronize(t.Context()), sdk.ErrWorkFailed)

			r = ranksOf(t, streams, patient)[0]
			OK(t, r.sum(floats(t, r.s, []float32{1}, 1)))
			Fails(t, r.Device().Runtime().Close(), sdk.ErrWorkFailed, "has waited for 3s")
		})
	}
}
