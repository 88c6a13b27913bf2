package dlpack

// Invariant: a Managed holds its C struct until the one Release or Detach that
// swaps the address out. The struct is read only before that.

import (
	"context"
	"fmt"
	"slices"
	"sync/atomic"
	"unsafe"

	"github.com/backplane/backplane/internal/sys/ffi"
)

// View describes a tensor in Go terms.
type View struct {
	// Data is the address of the first element, with any byte offset added.
	// It is zero if there are no elements.
	Data   uintptr
	Device Device
	Layout
	ReadOnly bool
	Copied   bool
	// HandleOffset is the part of Data that is byte_offset, where [DeviceType.HasHandles]. The
	// rest is the handle. It is zero on other devices.
	HandleOffset uintptr
}

// Validate reports a view that breaks DLPack's rules.
func (v *View) Validate() error {
	if err := v.Device.Validate(); err != nil {
		return err
	}
	lo, hi, err := extent(&v.Layout)
	switch {
	case err != nil || hi == 0:
		return err
	case v.Data <= v.HandleOffset:
		return fmt.Errorf("%w: NULL data for %d elements", ErrInvalid, v.Len())
	case v.Data <= uintptr(-lo) || v.Data+uintptr(hi) < v.Data:
		return fmt.Errorf("%w: the strides lead from %#x out of the address space", ErrInvalid, v.Data)
	}
	return nil
}

// Managed owns one DLManagedTensorVersioned or DLManagedTensor. Its holder must
// call Release or Detach; deferring Release is always right.
type Managed struct {
	// addr is read and swapped atomically. It is no atomic.Uintptr, whose first store would cost as
	// much as a lock.
	addr   uintptr
	legacy bool
}

// Take takes over the DLManagedTensorVersioned at addr.
func Take(addr uintptr) *Managed { return newManaged(addr, false) }

// TakeLegacy takes over the DLManagedTensor at addr.
func TakeLegacy(addr uintptr) *Managed { return newManaged(addr, true) }

func newManaged(addr uintptr, legacy bool) *Managed { return &Managed{addr, legacy} }

// IsLegacy reports whether the struct is a DLManagedTensor.
func (m *Managed) IsLegacy() bool { return m.legacy }

// View reads and validates the struct. The shape and strides of the result
// point into it, and are valid until it is released.
func (m *Managed) View() (v View, err error) {
	if err = m.read(&v); err != nil {
		v = View{}
	}
	return v, err
}

func (m *Managed) read(v *View) error {
	addr := atomic.LoadUintptr(&m.addr)
	if addr == 0 {
		return ErrConsumed
	}
	if m.legacy {
		return v.read(&ffi.Pointer[ManagedTensor](addr).Tensor, 0)
	}
	// Another major version promises only where the deleter is.
	c := ffi.Pointer[ManagedTensorVersioned](addr)
	if c.Version.Major != MajorVersion {
		return fmt.Errorf("%w: version %d.%d, and this reader understands %d.x",
			ErrUnsupported, c.Version.Major, c.Version.Minor, MajorVersion)
	}
	return v.read(&c.Tensor, c.Flags)
}

func (v *View) read(t *Tensor, flags Flags) error {
	v.Data = t.Data + uintptr(t.ByteOffset)
	switch {
	case t.NDim < 0 || t.NDim > MaxDims:
		return fmt.Errorf("%w: %d dimensions, and the range is 0 to %d", ErrInvalid, t.NDim, MaxDims)
	case t.NDim > 0 && t.Shape == nil:
		return fmt.Errorf("%w: NULL shape for %d dimensions", ErrInvalid, t.NDim)
	case v.Data < t.Data:
		return fmt.Errorf("%w: byte offset %d overflows the address", ErrInvalid, t.ByteOffset)
	case t.Data == 0:
		v.Data = 0
	case t.Device.Type.HasHandles():
		v.HandleOffset = uintptr(t.ByteOffset)
	}
	v.Device, v.DType, v.Shape = t.Device, t.DType, unsafe.Slice(t.Shape, t.NDim)
	v.Padded, v.ReadOnly, v.Copied = flags&SubbytePadded != 0, flags&ReadOnly != 0, flags&Copied != 0
	if t.Strides != nil {
		v.Strides = unsafe.Slice(t.Strides, t.NDim)
	}
	err := v.Validate()
	if err != nil {
		v.Strides = restoreSigns(v.Strides, v.DType.Size())
		if v.Validate() == nil {
			return nil
		}
	}
	return err
}

// restoreSigns undoes an unsigned division of negative byte strides by the element
// size, which CuPy 14 makes. Taken as they are, such strides span all of memory.
func restoreSigns(strides []int64, size int64) []int64 {
	const farthest = 1 << 48
	strides = slices.Clone(strides)
	for i, s := range strides {
		if bytes := s * size; s > 0 && bytes < 0 && bytes > -farthest && uint64(bytes)/uint64(size) == uint64(s) {
			strides[i] = bytes / size
		}
	}
	return strides
}

// Detach gives up the struct and returns its address. Whoever gets it must call
// its deleter.
func (m *Managed) Detach() (uintptr, error) {
	if addr := atomic.SwapUintptr(&m.addr, 0); addr != 0 {
		return addr, nil
	}
	return 0, ErrConsumed
}

// Release calls the deleter, unless the struct was released or detached before.
func (m *Managed) Release() {
	if atomic.LoadUintptr(&m.addr) == 0 {
		return
	}
	addr := atomic.SwapUintptr(&m.addr, 0)
	if addr == 0 {
		return
	}
	switch deleter := m.deleter(addr); {
	case deleter == 0:
	case deleter == exportDeleter.Load():
		releaseExport(addr) // Saves two crossings between Go and C.
	default:
		ffi.Func(deleter).Fast(addr)
	}
}

func (m *Managed) deleter(addr uintptr) uintptr {
	if m.legacy {
		return ffi.Pointer[ManagedTensor](addr).Deleter
	}
	return ffi.Pointer[ManagedTensorVersioned](addr).Deleter
}

// Owner returns the value that was given to [Export], or nil if the struct came
// from another library. It lets a producer recognize its own tensors.
func (m *Managed) Owner() Owner {
	addr := atomic.LoadUintptr(&m.addr)
	if ours := exportDeleter.Load(); addr == 0 || ours == 0 || m.deleter(addr) != ours {
		return nil
	}
	return slotAt(addr).owner
}

// DLPackDevice implements [Producer]. It is zero if the struct is not valid.
func (m *Managed) DLPackDevice() Device {
	v, _ := m.View()
	return v.Device
}

// DLPack implements [Producer] for a tensor that was exported already: it moves
// the struct into the result and ignores the request. Ordering the consumer
// after the producer is then up to the caller.
func (m *Managed) DLPack(context.Context, Request) (*Managed, error) {
	addr, err := m.Detach()
	if err != nil {
		return nil, err
	}
	return newManaged(addr, m.legacy), nil
}
