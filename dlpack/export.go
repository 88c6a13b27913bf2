package dlpack

// Invariant: exported structs lie in mappings that are never unmapped, since C
// may hold them while Go collects. A slot has an owner from Export until its
// deleter runs.

import (
	"fmt"
	"sync"
	"unsafe"

	"github.com/ebitengine/purego"

	"github.com/backplane/backplane/internal/ffi"
	"github.com/backplane/backplane/internal/shm"
)

// Owner keeps an exported tensor's data valid.
type Owner interface {
	// Release is called once, when the consumer calls the deleter. That may be
	// on any thread and inside a driver's callback, so it must not block.
	Release()
}

// slot is followed by the shape and the strides.
type slot struct {
	header ManagedTensorVersioned // Or the legacy struct, which is smaller.
	index  uint32
	class  uint32
}

const slotsPerMapping = 256

// Most tensors have few dimensions, so there are two sizes of slot.
var classDims = [...]int{8, MaxDims}

var slots struct {
	sync.Mutex
	free   [len(classDims)][]*slot
	owners []Owner
}

var exportDeleter = sync.OnceValue(func() uintptr { return purego.NewCallback(releaseExport) })

// Export puts v into a new C struct, the legacy one if asked, and always with
// strides. On success owner is released exactly once, by the deleter; on
// failure it is not.
func Export(v *View, legacy bool, owner Owner) (*Managed, error) {
	if err := v.Validate(); err != nil {
		return nil, err
	}
	flags := v.flags()
	switch {
	case owner == nil:
		return nil, fmt.Errorf("%w: an export needs an owner", ErrInvalid)
	case legacy && flags&ReadOnly != 0:
		return nil, fmt.Errorf("%w: the legacy struct cannot say that a tensor is read-only", ErrUnsupported)
	case legacy && flags&SubbytePadded != 0:
		return nil, fmt.Errorf("%w: the legacy struct cannot say that elements are padded", ErrUnsupported)
	}
	n := len(v.Shape)
	s, err := takeSlot(n, owner)
	if err != nil {
		return nil, err
	}
	dims := unsafe.Slice((*int64)(unsafe.Add(unsafe.Pointer(s), unsafe.Sizeof(*s))), 2*n+1)
	v.AppendStrides(append(dims[:0], v.Shape...))
	t := Tensor{Data: v.Data, Device: v.Device, NDim: int32(n), DType: v.DType, Shape: &dims[0], Strides: &dims[n]}
	if v.Len() == 0 {
		t.Data = 0
	}
	// The two structs keep pointers in different words; clear them as plain
	// data, so that the collector never takes an old number for a pointer.
	addr := uintptr(unsafe.Pointer(s))
	clear(ffi.Bytes(addr, int64(unsafe.Sizeof(s.header))))
	if legacy {
		*ffi.Pointer[ManagedTensor](addr) = ManagedTensor{Tensor: t, ManagerCtx: addr, Deleter: exportDeleter()}
	} else {
		s.header = ManagedTensorVersioned{
			Version: Version{MajorVersion, MinorVersion}, ManagerCtx: addr, Deleter: exportDeleter(), Flags: flags, Tensor: t,
		}
	}
	return newManaged(addr, legacy), nil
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

func takeSlot(ndim int, owner Owner) (*slot, error) {
	class := 0
	if ndim > classDims[0] {
		class = 1
	}
	slots.Lock()
	defer slots.Unlock()
	free := &slots.free[class]
	if len(*free) == 0 {
		size := int(unsafe.Sizeof(slot{})) + (2*classDims[class]+1)*8
		m, err := shm.Private(int64(size * slotsPerMapping))
		if err != nil {
			return nil, err
		}
		for i := range slotsPerMapping {
			s := (*slot)(unsafe.Pointer(&m.Bytes[i*size]))
			s.index, s.class = uint32(len(slots.owners)), uint32(class)
			slots.owners = append(slots.owners, nil)
			*free = append(*free, s)
		}
	}
	s := (*free)[len(*free)-1]
	*free = (*free)[:len(*free)-1]
	slots.owners[s.index] = owner
	return s, nil
}

func exportOwner(addr uintptr) Owner {
	slots.Lock()
	defer slots.Unlock()
	return slots.owners[ffi.Pointer[slot](addr).index]
}

func releaseExport(addr uintptr) {
	if addr == 0 {
		return
	}
	s := ffi.Pointer[slot](addr)
	slots.Lock()
	owner := slots.owners[s.index]
	if owner != nil {
		slots.owners[s.index] = nil
		slots.free[s.class] = append(slots.free[s.class], s)
	}
	slots.Unlock()
	if owner != nil {
		owner.Release()
	}
}
