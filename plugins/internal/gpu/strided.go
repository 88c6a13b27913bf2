package gpu

import (
	"cmp"
	"slices"

	"github.com/backplane/backplane/sdk"
)

// copyStrided handles [sdk.OpCopyStrided].
func (d *device) copyStrided(call *sdk.Call, c sdk.StridedCopy) error {
	dst, src := call.Regions[0], call.Regions[1]
	if err := c.Check(dst, src); err != nil {
		return err
	}
	return d.launchCopy(call.Stream, dst, src, &c)
}

// launchCopy queues the kernel bp_copy_strided for a copy that has been checked. Each of the kernel's threads copies a
// run of up to eight elements along the second of the kernelDimensions.
func (d *device) launchCopy(s sdk.Stream, dst, src sdk.Region, c *sdk.StridedCopy) error {
	if err := d.LoadBuiltins(); err != nil { // The caller need not have used OpPrepareCopy.
		return err
	}
	const run = 8 // This is RUN in strided.cu.
	dims := kernelDimensions(c)
	runs := c.Count() / dims[1].size * ((dims[1].size + run - 1) / run)
	args := append(make([]sdk.Arg, 0, 5+3*sdk.MaxCopyDims),
		sdk.Arg{Region: dst.Slice(c.Dst.First, c.Width)}, sdk.Arg{Region: src.Slice(c.Src.First, c.Width)},
		sdk.Arg{Bits: uint64(runs)}, sdk.Arg{Bits: uint64(c.Width)}, sdk.Arg{Bits: uint64(len(dims))})
	for _, dim := range dims {
		args = append(args, sdk.Arg{Bits: uint64(dim.size)}, sdk.Arg{Bits: uint64(dim.to)}, sdk.Arg{Bits: uint64(dim.from)})
	}
	// The kernel always takes the largest number of dimensions. Those that the copy does not have are passed as zeros.
	return d.launchOver(s, d.builtins.copy, runs, args[:cap(args)])
}

// dimension is one dimension of a copy: its size, and its step in bytes in the destination and in the source.
type dimension struct{ size, to, from int64 }

// kernelDimensions returns the dimensions of a copy in the order that the kernel wants. The innermost comes first, and
// the others follow from the smallest step in the source to the largest. The kernel needs two, so a copy of one
// dimension gets a second of size one.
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
