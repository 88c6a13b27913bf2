package dlpack

import "structs"

// Version is DLPackVersion.
type Version struct {
	Major, Minor uint32
}

// The version that this package writes. It reads any with the same major number.
const (
	MajorVersion = 1
	MinorVersion = 3
)

// Flags are the bits of DLManagedTensorVersioned.flags.
type Flags uint64

const (
	// ReadOnly forbids the consumer to write.
	ReadOnly Flags = 1 << iota
	// Copied says that the producer made a copy, which the consumer alone owns.
	Copied
	// SubbytePadded says that elements narrower than a byte take a byte each.
	SubbytePadded
)

// Tensor is DLTensor. Its pointers lead to memory that Go does not manage.
type Tensor struct {
	_          structs.HostLayout
	Data       uintptr
	Device     Device
	NDim       int32
	DType      DType
	Shape      *int64
	Strides    *int64
	ByteOffset uint64
}

// ManagedTensor is DLManagedTensor, the legacy struct with no version or flags.
type ManagedTensor struct {
	_          structs.HostLayout
	Tensor     Tensor
	ManagerCtx uintptr
	Deleter    uintptr
}

// ManagedTensorVersioned is DLManagedTensorVersioned.
type ManagedTensorVersioned struct {
	_          structs.HostLayout
	Version    Version
	ManagerCtx uintptr
	Deleter    uintptr
	Flags      Flags
	Tensor     Tensor
}
