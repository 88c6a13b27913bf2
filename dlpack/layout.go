package dlpack

import (
	"fmt"
	"math"
	"math/bits"
	"slices"
)

// MaxDims is the most dimensions that a tensor may have.
const MaxDims = 64

// Layout says where a tensor's elements lie, relative to its first one.
type Layout struct {
	DType DType
	Shape []int64
	// Strides are in elements and may be zero or negative. Nil means row-major.
	Strides []int64
	// Padded says that elements narrower than a byte take a byte each.
	Padded bool
}

// ElementBits returns the distance between adjacent elements.
func (l Layout) ElementBits() int64 { return elementBits(l.DType, l.Padded) }

func elementBits(t DType, padded bool) int64 {
	if padded {
		return t.Size() * 8
	}
	return int64(t.Bits) * int64(t.Lanes)
}

// Len returns the number of elements of a valid layout.
func (l Layout) Len() int64 {
	n := int64(1)
	for _, size := range l.Shape {
		n *= size
	}
	return n
}

// Extent validates the layout and returns the bytes that it touches: from lo,
// which is zero or less, up to but not including hi. Both are zero if it has
// no elements.
func (l Layout) Extent() (lo, hi int64, err error) { return extent(&l) }

func extent(l *Layout) (lo, hi int64, err error) {
	shape, strides := l.Shape, l.Strides
	if !l.DType.valid() || len(shape) > MaxDims || (strides != nil && len(strides) != len(shape)) {
		return 0, 0, l.invalid()
	}
	// Empty dimensions are left out of the product, so that the row-major
	// strides of an empty tensor cannot overflow either.
	elements, smallest := int64(1), int64(1)
	var misfits int64 // It stays zero if the strides are row-major.
	for i := len(shape) - 1; i >= 0; i-- {
		if i < len(strides) {
			misfits |= strides[i] ^ elements
		}
		smallest = min(smallest, shape[i])
		var ok bool
		elements, ok = multiply(elements, max(shape[i], 1))
		if !ok {
			return 0, 0, l.invalid()
		}
	}
	bitCount, ok := multiply(elements, elementBits(l.DType, l.Padded))
	switch {
	case smallest < 0 || !ok:
		return 0, 0, l.invalid()
	case smallest == 0:
		return 0, 0, nil
	case misfits == 0:
		return 0, wholeBytes(bitCount), nil
	}
	return l.stridedExtent()
}

// stridedExtent is Extent for a layout that has elements, and strides that are not row-major.
func (l *Layout) stridedExtent() (lo, hi int64, err error) {
	width := elementBits(l.DType, l.Padded)
	below, above := int64(0), int64(1)
	for i, stride := range l.Strides {
		reach, ok := multiply(l.Shape[i]-1, max(stride, -stride))
		if stride < 0 {
			below += reach
		} else {
			above += reach
		}
		if !ok || below < 0 || above < 0 {
			return 0, 0, l.invalid()
		}
	}
	if _, ok := multiply(below+above, width); !ok {
		return 0, 0, l.invalid()
	}
	return -wholeBytes(below * width), wholeBytes(above * width), nil
}

// invalid says what is wrong with a layout that has no extent.
func (l Layout) invalid() error {
	negative := slices.IndexFunc(l.Shape, func(size int64) bool { return size < 0 })
	switch {
	case !l.DType.valid():
		return l.DType.Validate()
	case len(l.Shape) > MaxDims:
		return fmt.Errorf("%w: %d dimensions, and the most is %d", ErrInvalid, len(l.Shape), MaxDims)
	case l.Strides != nil && len(l.Strides) != len(l.Shape):
		return fmt.Errorf("%w: %d strides for %d dimensions", ErrInvalid, len(l.Strides), len(l.Shape))
	case negative >= 0:
		return fmt.Errorf("%w: dimension %d has the negative size %d", ErrInvalid, negative, l.Shape[negative])
	}
	// Copies keep the caller's slices from escaping to the heap.
	shape, strides := append([]int64{}, l.Shape...), append([]int64{}, l.Strides...)
	return fmt.Errorf("%w: the size of %v with shape %v and strides %v overflows", ErrInvalid, l.DType, shape, strides)
}

// IsContiguous reports whether the elements of a valid layout lie in row-major
// order with no gaps.
func (l Layout) IsContiguous() bool {
	if l.Strides == nil || l.Len() == 0 {
		return true
	}
	want := int64(1)
	for i := len(l.Shape) - 1; i >= 0; i-- {
		if l.Shape[i] != 1 && l.Strides[i] != want {
			return false
		}
		want *= l.Shape[i]
	}
	return true
}

// AppendStrides appends the strides to dst, working them out if they are nil.
func (l Layout) AppendStrides(dst []int64) []int64 {
	if l.Strides != nil {
		return append(dst, l.Strides...)
	}
	start := len(dst)
	dst = append(dst, l.Shape...)
	step := int64(1)
	for i := len(l.Shape) - 1; i >= 0; i-- {
		dst[start+i] = step
		step *= max(l.Shape[i], 1)
	}
	return dst
}

// Gather returns the elements of a valid layout in row-major order. extent
// holds the bytes that [Layout.Extent] names, and is the result itself if they
// are in that order already.
func (l Layout) Gather(extent []byte) []byte {
	if l.IsContiguous() {
		return extent
	}
	lo, _, _ := l.Extent()
	width, count := l.ElementBits(), l.Len()
	out := make([]byte, wholeBytes(count*width))
	index := make([]int64, len(l.Shape))
	from := -lo * 8
	for to := int64(0); to < count*width; to += width {
		copyBits(out, to, extent, from, width)
		for d := len(index) - 1; d >= 0; d-- {
			index[d]++
			if index[d] < l.Shape[d] {
				from += l.Strides[d] * width
				break
			}
			from -= (l.Shape[d] - 1) * l.Strides[d] * width
			index[d] = 0
		}
	}
	return out
}

// copyBits fills zeroed bits of dst. Packed elements start at the low bit.
func copyBits(dst []byte, to int64, src []byte, from, n int64) {
	if n%8 == 0 {
		copy(dst[to/8:], src[from/8:(from+n)/8])
		return
	}
	for i := range n {
		dst[(to+i)/8] |= (src[(from+i)/8] >> ((from + i) % 8) & 1) << ((to + i) % 8)
	}
}

func wholeBytes(nbits int64) int64 { return int64((uint64(nbits) + 7) / 8) }

// multiply treats a negative factor, which is an earlier overflow, as one too.
func multiply(a, b int64) (int64, bool) {
	hi, lo := bits.Mul64(uint64(a), uint64(b))
	return int64(lo), hi == 0 && lo <= math.MaxInt64
}
