package sdk

import "github.com/backplane/backplane/internal/base/plain"

// HostModule is a module of library calls. A library call is a function that runs on the host's processor, in the
// backend's own process, and queues a vendor library's work on the device. A program finds and launches library calls
// as it does kernels.
//
// The HostModule function is called each time that the module is loaded on a device, with that device current. What
// the function makes there, such as a cuBLAS handle, belongs to the HostFuncs that it returns.
type HostModule func(ordinal int) (HostFuncs, error)

// HostFuncs is a [HostModule] that has been loaded on a device. Its functions are called one at a time.
type HostFuncs struct {
	// Funcs has the library calls, under the names by which a program finds them.
	Funcs map[string]HostFunc
	// Close, if set, runs once the module's work has finished, with the device current.
	Close func() error
}

// HostFunc is one library call. An error or a panic fails the launch, and leaves the device usable.
//
// On a GPU the function runs when it is launched, with the device current, and only queues work on the stream. A
// capture records that work, so a replay does not call the function again.
//
// On the CPU there is no other queue to put work on. There the function runs in the order of the stream, and again at
// each replay, and does the work itself.
type HostFunc func(c *HostCall) error

// HostCall is one launch of a [HostFunc]. It is valid only until that function returns.
type HostCall struct {
	// Stream is the vendor's handle of the stream, such as a cudaStream_t. It is zero on the CPU.
	Stream uintptr
	Args   []HostArg
}

// HostArg is one argument of a [HostCall].
type HostArg struct {
	// Address is where the device sees a buffer, and Size is the buffer's length in bytes. Both are zero for a null
	// pointer.
	Address uintptr
	Size    int64
	// Value has the bytes of a scalar or a struct.
	Value []byte
}

// HostValue returns the argument a as a T, which must have no pointers. The argument must be a scalar or a struct
// with the size of a T, or else HostValue panics.
func HostValue[T any](a HostArg) T {
	v, ok := plain.Decode[T](a.Value)
	if !ok {
		panic(Errorf(ErrInvalidArgument, "an argument of %d bytes is no %T", len(a.Value), v))
	}
	return v
}
