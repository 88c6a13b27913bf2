package sdk

import "math/bits"

// ExtCopy is the extension for copies between tensors that are not contiguous. On a device without it, the host makes
// such a copy through the host's own memory.
var ExtCopy = Extension{Name: "backplane.copy", Version: 1}

var (
	// OpCopyStrided copies elements from its second operand to its first, and leaves the other bytes of the first alone.
	// The two regions do not overlap.
	OpCopyStrided = NewQueuedOp[StridedCopy](ExtCopy, "strided", OperandOut, OperandIn)
	// OpPrepareCopy is for a backend that must compile or load something before it can copy. Any other backend need not
	// offer it. The host calls it before the first copy.
	OpPrepareCopy = NewBlockingOp[struct{}, struct{}](ExtCopy, "prepare")
)

// MaxCopyDims is the most dimensions of a [StridedCopy]. The host splits a copy that has more.
const MaxCopyDims = 8

// StridedCopy is the payload of [OpCopyStrided], and says where the elements of the copy lie. Shape counts elements.
// Width, Dst and Src are in bytes, and are multiples of Width, as the offsets of the two regions are.
type StridedCopy struct {
	// Width is the size of an element: 1, 2, 4, 8 or 16. It need not be the size of the tensor's own elements.
	Width int64
	// Dims is how many entries of Shape and of each Step count, at least one. The last dimension runs fastest.
	Dims     int64
	Shape    [MaxCopyDims]int64
	Dst, Src Strides
}

// Strides is one side of a [StridedCopy].
type Strides struct {
	// First is the offset of the first element in the region.
	First int64
	// Step is the distance from one element to the next in each dimension. It may be zero or negative.
	Step [MaxCopyDims]int64
}

// Count returns the number of elements of a copy that has passed Check.
func (c *StridedCopy) Count() int64 {
	count := int64(1)
	for _, size := range c.Shape[:c.Dims] {
		count *= size
	}
	return count
}

// Check returns an error for a copy that is malformed, or reaches outside its regions. A backend calls Check before
// it copies anything, since a program can send any payload.
func (c *StridedCopy) Check(dst, src Region) error {
	if c.Dims < 1 || c.Dims > MaxCopyDims || c.Width < 1 || c.Width > 16 || c.Width&(c.Width-1) != 0 {
		return Errorf(ErrInvalidArgument, "a strided copy cannot have %d dimensions and elements of %d bytes", c.Dims, c.Width)
	}
	bytes := uint64(c.Width)
	for _, size := range c.Shape[:c.Dims] {
		high, low := bits.Mul64(bytes, uint64(size))
		if size < 1 || high != 0 || low > 1<<62 {
			return Errorf(ErrInvalidArgument, "a strided copy cannot have the shape %v", c.Shape[:c.Dims])
		}
		bytes = low
	}
	if err := c.checkSide(&c.Dst, dst); err != nil {
		return err
	}
	return c.checkSide(&c.Src, src)
}

// checkSide returns an error unless every element of one side of the copy is aligned, and lies inside r.
func (c *StridedCopy) checkSide(side *Strides, r Region) error {
	misaligned := side.First | r.Offset
	// below is the room that is left before the lowest element, and above the room after the highest.
	below, above := side.First, r.Size-c.Width-side.First
	for i := 0; i < int(c.Dims) && below >= 0 && above >= 0; i++ {
		step, room := side.Step[i], &above
		if step < 0 {
			step, room = -step, &below
		}
		high, reach := bits.Mul64(uint64(step), uint64(c.Shape[i]-1))
		if high != 0 || reach > uint64(*room) {
			reach = uint64(*room) + 1
		}
		*room -= int64(reach)
		misaligned |= step
	}
	switch {
	case below < 0 || above < 0:
		return Errorf(ErrOutOfRange, "the shape %v with steps %v from byte %d does not fit a region of %d",
			c.Shape[:c.Dims], side.Step[:c.Dims], side.First, r.Size)
	case misaligned&(c.Width-1) != 0:
		return Errorf(ErrInvalidArgument, "the steps %v from byte %d are not aligned to elements of %d bytes",
			side.Step[:c.Dims], r.Offset+side.First, c.Width)
	}
	return nil
}
