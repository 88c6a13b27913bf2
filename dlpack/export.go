package dlpack

import "fmt"

// Owner keeps an exported tensor's data valid.
type Owner interface {
	// Release is called once, when the consumer calls the deleter. That may be
	// on any thread and inside a driver's callback, so it must not block.
	Release()
}

// Export puts v into a new C struct, the legacy one if asked, and always with
// strides. On success owner is released exactly once, by the deleter; on
// failure it is not.
func Export(v *View, legacy bool, owner Owner) (*Managed, error) {
	if err := v.Validate(); err != nil {
		return nil, err
	}
	switch {
	case owner == nil:
		return nil, fmt.Errorf("%w: an export needs an owner", ErrInvalid)
	case legacy && v.ReadOnly:
		return nil, fmt.Errorf("%w: the legacy struct cannot say that a tensor is read-only", ErrUnsupported)
	case legacy && v.Padded:
		return nil, fmt.Errorf("%w: the legacy struct cannot say that elements are padded", ErrUnsupported)
	}
	s, err := takeSlot(len(v.Shape))
	if err != nil {
		return nil, err
	}
	s.owner = owner
	v.write(s.header(legacy, v.flags()), s.dims)
	return newManaged(s.addr, legacy), nil
}

func (v *View) write(t *Tensor, dims []int64) {
	n := len(v.Shape)
	t.Data, t.ByteOffset = v.Data-v.HandleOffset, uint64(v.HandleOffset)
	t.Device, t.NDim, t.DType, t.Shape, t.Strides = v.Device, int32(n), v.DType, &dims[0], &dims[n]
	for i, size := range v.Shape {
		dims[i] = size
		if size == 0 {
			t.Data, t.ByteOffset = 0, 0
		}
	}
	if v.Strides == nil {
		v.AppendStrides(dims[:n])
	}
	for i, stride := range v.Strides {
		dims[n+i] = stride
	}
}

func (v *View) flags() (f Flags) {
	if v.ReadOnly {
		f |= ReadOnly
	}
	if v.Copied {
		f |= Copied
	}
	if v.Padded {
		f |= SubbytePadded
	}
	return f
}
