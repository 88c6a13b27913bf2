// Package strided plans a copy between two tensors with any strides. It finds the simplest copies that have the same
// effect: those with the fewest dimensions and the widest elements, which run in the order of the destination's memory.
package strided

import (
	"cmp"
	"iter"
	"slices"

	"github.com/backplane/backplane/sdk"
)

// Side is where one tensor's elements lie.
type Side struct {
	Region sdk.Region
	// First is the offset of the first element in the region, in bytes.
	First int64
	// Strides are in elements.
	Strides []int64
}

// dim is one dimension, with its steps in bytes.
type dim struct{ size, dst, src int64 }

// Plan returns the copies that together copy src to dst. That is one copy, unless more dimensions remain than a backend
// takes. The shape has no empty dimension, and an element has size bytes.
func Plan(shape []int64, size int64, dst, src Side) iter.Seq[sdk.StridedCopy] {
	// An element's own bytes are the innermost dimension, so that they merge like any other.
	dims := []dim{{size, 1, 1}}
	for i, n := range shape {
		d := dim{n, dst.Strides[i] * size, src.Strides[i] * size}
		if d.dst < 0 { // The order of the copy is free, so both sides can run the other way.
			dst.First, src.First = dst.First+(n-1)*d.dst, src.First+(n-1)*d.src
			d.dst, d.src = -d.dst, -d.src
		}
		if n > 1 {
			dims = append(dims, d)
		}
	}
	slices.SortStableFunc(dims[1:], func(a, b dim) int { return cmp.Compare(a.dst, b.dst) })
	dims = merge(dims)

	aligned := 16 | dims[0].size | dst.Region.Offset | dst.First | src.Region.Offset | src.First
	for _, d := range dims[1:] {
		aligned |= d.dst | d.src
	}
	c := sdk.StridedCopy{Width: aligned & -aligned, Dst: sdk.Strides{First: dst.First}, Src: sdk.Strides{First: src.First}}
	dims[0] = dim{dims[0].size / c.Width, c.Width, c.Width}
	if dims[0].size == 1 && len(dims) > 1 {
		dims = dims[1:]
	}
	c.Dims = int64(min(len(dims), sdk.MaxCopyDims))
	for i, d := range dims[:c.Dims] {
		at := int(c.Dims) - 1 - i
		c.Shape[at], c.Dst.Step[at], c.Src.Step[at] = d.size, d.dst, d.src
	}
	return func(yield func(sdk.StridedCopy) bool) { repeat(c, dims[c.Dims:], yield) }
}

// merge joins each dimension to the one inside it, if on both sides it only continues where the inner one ends.
func merge(dims []dim) []dim {
	merged := dims[:1]
	for _, d := range dims[1:] {
		if inner := &merged[len(merged)-1]; d.dst == inner.size*inner.dst && d.src == inner.size*inner.src {
			inner.size *= d.size
		} else {
			merged = append(merged, d)
		}
	}
	return merged
}

// repeat yields c at each index of the outer dimensions.
func repeat(c sdk.StridedCopy, outer []dim, yield func(sdk.StridedCopy) bool) bool {
	if len(outer) == 0 {
		return yield(c)
	}
	for range outer[0].size {
		if !repeat(c, outer[1:], yield) {
			return false
		}
		c.Dst.First, c.Src.First = c.Dst.First+outer[0].dst, c.Src.First+outer[0].src
	}
	return true
}
