package collective

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/backplane/backplane/host"
	"github.com/backplane/backplane/sdk"
)

// Reduction says how the ranks' elements are combined.
type Reduction = sdk.Reduction

// The average of integers is rounded toward zero.
const (
	Sum     = sdk.ReduceSum
	Product = sdk.ReduceProduct
	Max     = sdk.ReduceMax
	Min     = sdk.ReduceMin
	Average = sdk.ReduceAverage
)

// AllReduce queues combining the ranks' in, element by element, into each rank's out. The two may be the
// same tensor.
//
// Like all operations, it takes contiguous tensors of one type, whose shapes matter only for their number
// of elements. They may be closed as soon as it returns. It does not block, except as [Config.Eager] says.
func (g *Group) AllReduce(s *host.Stream, out, in *host.Tensor, r Reduction) error {
	return g.reduce("all-reduce", sdk.KindAllReduce, sdk.OpAllReduce, s, out, in, 1, r)
}

// ReduceScatter queues combining the ranks' in, which has Size parts, and leaves part i in rank i's out.
// That may be a view of its own part of in.
func (g *Group) ReduceScatter(s *host.Stream, out, in *host.Tensor, r Reduction) error {
	if g == nil {
		return errNoGroup
	}
	return g.reduce("reduce-scatter", sdk.KindReduceScatter, sdk.OpReduceScatter, s, out, in, g.size, r)
}

func (g *Group) reduce(
	name string, kind sdk.CollectiveKind, op sdk.QueuedOp[sdk.Collective], s *host.Stream, out, in *host.Tensor, parts int,
	r Reduction,
) error {
	return g.queue(name, s, []*host.Tensor{out, in}, func() error {
		dtype := in.Layout().DType
		switch err := checkParts("in", in, "out", out, parts); {
		case err != nil:
			return err
		case !slices.Contains(g.types, dtype):
			return sdk.Errorf(sdk.ErrUnsupported, "%s cannot reduce %v; it has %v", g.library, dtype, g.types)
		case r > Average:
			return sdk.Errorf(sdk.ErrInvalidArgument, "no reduction has the number %d", r)
		}
		return g.enqueue(s, kind, op, sdk.Collective{Reduction: r}, out, in)
	})
}

// AllGather queues putting rank i's in into part i of each rank's out, which has Size parts. in may be a
// view of its own part. Any type will do.
func (g *Group) AllGather(s *host.Stream, out, in *host.Tensor) error {
	return g.queue("all-gather", s, []*host.Tensor{out, in}, func() error {
		if err := checkParts("out", out, "in", in, g.size); err != nil {
			return err
		}
		return g.enqueue(s, sdk.KindAllGather, sdk.OpAllGather, sdk.Collective{}, out, in)
	})
}

// Broadcast queues copying root's t into that of each other rank. Any type will do, and root's may be read-only.
func (g *Group) Broadcast(s *host.Stream, t *host.Tensor, root int) error {
	return g.queue("broadcast", s, []*host.Tensor{t}, func() error {
		if err := checkRank(root, g.size); err != nil {
			return err
		}
		op := sdk.OpReceiveBroadcast
		if root == g.rank {
			op = sdk.OpBroadcast
		}
		return g.enqueue(s, sdk.KindBroadcast, op, sdk.Collective{Root: int32(root)}, t)
	})
}

// queue makes the checks that all operations share, and then calls call.
func (g *Group) queue(name string, s *host.Stream, tensors []*host.Tensor, call func() error) error {
	if g == nil {
		return errNoGroup
	}
	err := cmp.Or(g.checkOpen(), g.checkStream(s))
	for _, t := range tensors {
		err = cmp.Or(err, checkTensor(t))
	}
	if err == nil {
		err = call()
	}
	return describe(g.device, name, err)
}

func (g *Group) checkStream(s *host.Stream) error {
	switch {
	case s == nil:
		return sdk.Errorf(sdk.ErrInvalidArgument, "the stream is nil")
	case s.Device() != g.device:
		return sdk.Errorf(sdk.ErrWrongDevice, "the stream belongs to %v", s.Device())
	}
	return nil
}

func checkTensor(t *host.Tensor) error {
	if t == nil {
		return sdk.Errorf(sdk.ErrInvalidArgument, "a tensor is nil")
	}
	if l := t.Layout(); !l.IsContiguous() {
		return sdk.Errorf(sdk.ErrInvalidArgument, "a tensor of shape %v and strides %v is not contiguous", l.Shape, l.Strides)
	}
	return nil
}

// checkParts checks that whole is made of n tensors such as part.
func checkParts(wholeName string, whole *host.Tensor, partName string, part *host.Tensor, n int) error {
	w, p := whole.Layout(), part.Layout()
	if w.DType == p.DType && bytesOf(whole) == int64(n)*bytesOf(part) {
		return nil
	}
	need := "as many elements"
	if n > 1 {
		need = fmt.Sprintf("%d times as many elements, a part for each rank", n)
	}
	return sdk.Errorf(sdk.ErrInvalidArgument,
		"%s is %v%v and %s is %v%v, so the size or the type is wrong: %[1]s needs the same type and %[7]s",
		wholeName, w.DType, w.Shape, partName, p.DType, p.Shape, need)
}

func bytesOf(t *host.Tensor) int64 {
	b, _ := t.Buffer()
	return b.Size()
}

// enqueue completes c and queues op. An operation on nothing moves no data, and is queued only so that the ranks can
// compare their calls.
func (g *Group) enqueue(
	s *host.Stream, kind sdk.CollectiveKind, op sdk.QueuedOp[sdk.Collective], c sdk.Collective, first *host.Tensor,
	others ...host.Operand,
) error {
	c.Group, c.DType = g.handle, first.Layout().DType
	switch {
	case bytesOf(first) > 0:
		return host.Enqueue(s, op, c, append([]host.Operand{first}, others...)...)
	case g.comparesEmpty():
		return host.Enqueue(s, sdk.OpEmptyCollective, sdk.EmptyCollective{Collective: c, Kind: kind})
	}
	return nil
}

// comparesEmpty reports whether the backend takes operations and transfers that have no data.
func (g *Group) comparesEmpty() bool { return g.device.Supports(sdk.OpEmptyCollective.Operation) }
