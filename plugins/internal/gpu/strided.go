package gpu

import (
	"cmp"
	"slices"

	"github.com/backplane/backplane/sdk"
)

func (d *device) copyStrided(call *sdk.Call, c sdk.StridedCopy) error {
	dst, src := call.Regions[0], call.Regions[1]
	if err := c.Check(dst, src); err != nil {
		return err
	}
	return d.launchCopy(call.Stream, dst, src, &c)
}

func (d *device) launchCopy(s sdk.Stream, dst, src sdk.Region, c *sdk.StridedCopy) error {
	if err := d.LoadBuiltins(); err != nil { // The caller may have left out the operation that prepares.
		return err
	}
	const run = 8 // It is RUN in the kernel.
	dims := kernelDimensions(c)
	runs := c.Count() / dims[1].size * ((dims[1].size + run - 1) / run)
	args := append(make([]sdk.Arg, 0, 5+3*sdk.MaxCopyDims),
		sdk.Arg{Region: dst.Slice(c.Dst.First, c.Width)}, sdk.Arg{Region: src.Slice(c.Src.First, c.Width)},
		sdk.Arg{Bits: uint64(runs)}, sdk.Arg{Bits: uint64(c.Width)}, sdk.Arg{Bits: uint64(len(dims))})
	for _, dim := range dims {
		args = append(args, sdk.Arg{Bits: uint64(dim.size)}, sdk.Arg{Bits: uint64(dim.to)}, sdk.Arg{Bits: uint64(dim.from)})
	}
	return d.launchOver(s, d.builtins.copy, runs, args[:cap(args)])
}

type dimension struct{ size, to, from int64 }

// kernelDimensions returns at least two: the innermost, and then the others by how dense the source is.
func kernelDimensions(c *sdk.StridedCopy) []dimension {
	dims := make([]dimension, 0, sdk.MaxCopyDims)
	for i := c.Dims - 1; i >= 0; i-- {
		dims = append(dims, dimension{c.Shape[i], c.Dst.Step[i], c.Src.Step[i]})
	}
	if len(dims) == 1 {
		return append(dims, dimension{size: 1})
	}
	slices.SortFunc(dims[1:], func(a, b dimension) int { return cmp.Compare(max(a.from, -a.from), max(b.from, -b.from)) })
	return dims
}
