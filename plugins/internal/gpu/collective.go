package gpu

import (
	"cmp"
	"slices"

	"github.com/backplane/backplane/dlpack"
	"github.com/backplane/backplane/sdk"
)

// onGroup returns the handler of an operation with an output and an input.
func onGroup(queue func(g *group, s sdk.Stream, c sdk.Collective, out, in sdk.Region) error) func(*device, *sdk.Call, sdk.Collective) error {
	return func(d *device, call *sdk.Call, c sdk.Collective) error {
		g, err := d.group(c.Group)
		if err != nil {
			return err
		}
		return queue(g, call.Stream, c, call.Regions[0], call.Regions[1])
	}
}

// checkArray checks that r holds whole elements of t.
func checkArray(r sdk.Region, t dlpack.DType) error {
	if (r.Offset|r.Size)%t.Size() != 0 {
		return sdk.Errorf(sdk.ErrInvalidArgument, "%d bytes at offset %d are no array of %v", r.Size, r.Offset, t)
	}
	return nil
}

// checkPart checks that whole has n times the size of part, which is apart from it or else its part number i.
func checkPart(whole, part sdk.Region, i, n int32) error {
	apart := whole.Memory != part.Memory || part.Offset >= whole.Offset+whole.Size || whole.Offset >= part.Offset+part.Size
	switch {
	case whole.Size%int64(n) != 0 || whole.Size/int64(n) != part.Size:
		return sdk.Errorf(sdk.ErrInvalidArgument, "%d bytes are not %d times %d", whole.Size, n, part.Size)
	case !apart && part != whole.Slice(int64(i)*part.Size, part.Size):
		return sdk.Errorf(sdk.ErrInvalidArgument, "the input and the output overlap, and the operation is not in place")
	}
	return nil
}

func checkRank(rank, size int32) error {
	if rank < 0 || rank >= size {
		return sdk.Errorf(sdk.ErrInvalidArgument, "a group of %d has no rank %d", size, rank)
	}
	return nil
}

func (g *group) allReduce(s sdk.Stream, c sdk.Collective, out, in sdk.Region) error {
	return g.reduce(s, &g.lib.AllReduce, c, out, in, 0, 1)
}

func (g *group) reduceScatter(s sdk.Stream, c sdk.Collective, out, in sdk.Region) error {
	return g.reduce(s, &g.lib.ReduceScatter, c, out, in, g.member.Rank, g.member.Size)
}

// reduce calls f, which leaves part number i of the n parts of the result in out.
func (g *group) reduce(s sdk.Stream, f *Fn, c sdk.Collective, out, in sdk.Region, i, n int32) error {
	dtype := slices.Index(g.lib.types, c.DType) // It is NCCL's number.
	switch {
	case dtype < 0:
		return sdk.Errorf(sdk.ErrUnsupported, "%s cannot reduce %v", g.lib.name, c.DType)
	case c.Reduction > sdk.ReduceAverage:
		return sdk.Errorf(sdk.ErrInvalidArgument, "no reduction has the number %d", c.Reduction)
	}
	if err := cmp.Or(checkArray(in, c.DType), checkArray(out, c.DType), checkPart(in, out, i, n)); err != nil {
		return err
	}
	count := out.Size / c.DType.Size()
	return g.submit(s, func() error {
		return g.lib.call(f, address(in), address(out), uintptr(count), uintptr(dtype), uintptr(c.Reduction), g.handle, native(s))
	})
}

func (g *group) allGather(s sdk.Stream, _ sdk.Collective, out, in sdk.Region) error {
	if err := checkPart(out, in, g.member.Rank, g.member.Size); err != nil {
		return err
	}
	return g.submit(s, func() error {
		return g.lib.call(&g.lib.AllGather, address(in), address(out), uintptr(in.Size), ncclBytes, g.handle, native(s))
	})
}

func (d *device) broadcast(call *sdk.Call, c sdk.Collective) error {
	g, err := d.group(c.Group)
	if err != nil {
		return err
	}
	// Otherwise the host would take a write for a read.
	if reads := call.Op.Operands[0] == sdk.OperandIn; reads != (c.Root == g.member.Rank) {
		return sdk.Errorf(sdk.ErrInvalidArgument, "it is the wrong side of a broadcast from rank %d for rank %d", c.Root, g.member.Rank)
	}
	return g.broadcast(call.Stream, c.Root, call.Regions[0])
}

func (g *group) broadcast(s sdk.Stream, root int32, r sdk.Region) error {
	if err := checkRank(root, g.member.Size); err != nil {
		return err
	}
	return g.submit(s, func() error {
		return g.lib.call(&g.lib.Broadcast, address(r), address(r), uintptr(r.Size), ncclBytes, uintptr(root), g.handle, native(s))
	})
}

func (d *device) exchange(call *sdk.Call, _ []byte) error {
	e, err := sdk.DecodeExchange(call)
	if err != nil {
		return err
	}
	g, err := d.group(e.Group)
	if err != nil {
		return err
	}
	return g.exchange(call.Stream, e.Routes, call.Regions)
}

func (g *group) exchange(s sdk.Stream, routes []sdk.Route, regions []sdk.Region) error {
	for _, route := range routes {
		if err := cmp.Or(checkRank(route.From, g.member.Size), checkRank(route.To, g.member.Size)); err != nil {
			return err
		}
	}
	lib := g.lib
	transfer := func(f *Fn, r sdk.Region, peer int32) error {
		if r.Size == 0 {
			return nil
		}
		return lib.call(f, address(r), uintptr(r.Size), ncclBytes, uintptr(peer), g.handle, native(s))
	}
	return g.submit(s, func() error {
		err := lib.call(&lib.GroupStart)
		for i := 0; i < len(routes) && err == nil; i++ {
			err = cmp.Or(transfer(&lib.Recv, regions[2*i], routes[i].From), transfer(&lib.Send, regions[2*i+1], routes[i].To))
		}
		return cmp.Or(err, lib.call(&lib.GroupEnd))
	})
}

// submit has the library queue work on s. In a capture it is the replays that are watched.
func (g *group) submit(s sdk.Stream, calls func() error) error {
	d := g.device
	capture, err := d.CaptureID(s)
	switch {
	case err != nil:
		return err
	case capture == 0:
		return d.watched(s, []*group{g}, func() error { return g.call(calls) })
	case !d.captured.add(capture, g):
		return sdk.Errorf(sdk.ErrCapture, "a collective cannot go into another library's graph, whose replays no timeout could bound")
	}
	return g.call(calls)
}
