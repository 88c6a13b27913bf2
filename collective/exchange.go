package collective

import (
	"slices"

	"github.com/backplane/backplane/host"
	"github.com/backplane/backplane/sdk"
)

// MaxTransfers is the most sends in one [Group.Exchange], and the most receives.
const MaxTransfers = sdk.MaxRepeated / 2

// Transfer is one half of a copy between two ranks. Its peer makes the other, with as many bytes.
type Transfer struct {
	tensor *host.Tensor
	peer   int
	sends  bool
}

// Send returns the transfer of t to a rank, which may be the sender itself.
func Send(t *host.Tensor, to int) Transfer { return Transfer{t, to, true} }

// Receive returns the transfer into t from a rank.
func Receive(t *host.Tensor, from int) Transfer { return Transfer{t, from, false} }

// Exchange queues transfers that progress together, so ranks that send to each other cannot deadlock. The
// stream goes on when all are done. Only their peers take part, and those with one peer are matched in
// their order. Any type will do, and a tensor that is received into must overlap no other.
func (g *Group) Exchange(s *host.Stream, transfers ...Transfer) error {
	var tensors []*host.Tensor
	for _, t := range transfers {
		tensors = append(tensors, t.tensor)
	}
	return g.queue("exchange", s, tensors, func() error {
		receives, sends, err := g.split(transfers)
		if err != nil || len(receives)+len(sends) == 0 {
			return err
		}
		e := sdk.Exchange{Group: g.handle, Routes: make([]sdk.Route, max(len(receives), len(sends)))}
		operands := slices.Repeat([]host.Operand{host.NoMemory()}, 2*len(e.Routes))
		for i, t := range receives {
			e.Routes[i].From, operands[2*i] = t.route()
		}
		for i, t := range sends {
			e.Routes[i].To, operands[2*i+1] = t.route()
		}
		return host.Enqueue(s, sdk.OpExchange, e.Encode(), operands...)
	})
}

// route returns the peer and the operand as [sdk.OpExchange] takes them.
func (t Transfer) route() (peer int32, operand host.Operand) {
	if bytesOf(t.tensor) == 0 {
		return ^int32(t.peer), host.NoMemory()
	}
	return int32(t.peer), t.tensor
}

// split checks transfers, and leaves out the empty ones that no peer would compare.
func (g *Group) split(transfers []Transfer) (receives, sends []Transfer, err error) {
	for _, t := range transfers {
		switch err := checkRank(t.peer, g.size); {
		case err != nil:
			return nil, nil, err
		case bytesOf(t.tensor) == 0 && (t.peer == g.rank || !g.comparesEmpty()):
		case t.sends:
			sends = append(sends, t)
		default:
			receives = append(receives, t)
		}
	}
	if max(len(receives), len(sends)) > MaxTransfers {
		return nil, nil, sdk.Errorf(sdk.ErrInvalidArgument, "it has %d sends and %d receives, and the most of each is %d",
			len(sends), len(receives), MaxTransfers)
	}
	if sent, received := g.ownSizes(sends), g.ownSizes(receives); !slices.Equal(sent, received) {
		return nil, nil, sdk.Errorf(sdk.ErrInvalidArgument, "the rank sends itself the sizes %v in bytes, and receives %v", sent, received)
	}
	all := slices.Concat(receives, sends)
	for i, r := range receives {
		if slices.ContainsFunc(all[i+1:], func(other Transfer) bool { return r.tensor.Overlaps(other.tensor) }) {
			return nil, nil, sdk.Errorf(sdk.ErrInvalidArgument, "the tensor that is received from rank %d overlaps another", r.peer)
		}
	}
	return receives, sends, nil
}

// ownSizes returns the bytes of each transfer whose peer is this rank.
func (g *Group) ownSizes(transfers []Transfer) (sizes []int64) {
	for _, t := range transfers {
		if t.peer == g.rank {
			sizes = append(sizes, bytesOf(t.tensor))
		}
	}
	return sizes
}
