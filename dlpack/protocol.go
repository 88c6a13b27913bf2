package dlpack

import (
	"context"
	"fmt"
	"strconv"
)

// Producer is a tensor that can be shared: the Go form of __dlpack_device__
// and __dlpack__.
type Producer interface {
	// DLPackDevice says where the data lies.
	DLPackDevice() Device
	// DLPack shares the tensor. The caller owns the result. It may block.
	DLPack(ctx context.Context, req Request) (*Managed, error)
}

// CopyPolicy says whether sharing may copy the data.
type CopyPolicy uint8

// The values of the protocol's copy argument.
const (
	CopyIfNeeded CopyPolicy = iota // None
	CopyAlways                     // True
	CopyNever                      // False
)

// Request holds the arguments of __dlpack__. The zero Request asks for the
// versioned struct, in place, on the producer's own stream.
type Request struct {
	// Stream is the consumer's stream, which the producer orders after its work.
	Stream Stream
	// Legacy asks for DLManagedTensor, for a consumer older than DLPack 1.0.
	Legacy bool
	Copy   CopyPolicy
	// Device asks for the data on that device. Zero means where it is.
	Device Device
}

// Stream is the protocol's stream argument. The zero Stream is -1: keep the
// producer's stream and do not synchronize.
type Stream struct {
	number int64
	kind   uint8
}

const (
	keep uint8 = iota
	none
	numbered
)

// CUDA's handles for the streams that are not created.
const (
	cudaLegacy    = 1
	cudaPerThread = 2
)

// DefaultStream returns the protocol's None: the legacy default stream of a GPU,
// and the usual value for host memory.
func DefaultStream() Stream { return Stream{kind: none} }

// StreamNumber returns the Stream that the protocol writes as n.
func StreamNumber(n int64) Stream {
	if n == -1 {
		return Stream{}
	}
	return Stream{number: n, kind: numbered}
}

// NativeStream returns the Stream for a vendor's handle on devices of type t.
func NativeStream(t DeviceType, native uintptr) Stream {
	switch {
	case t.IsHost():
		return DefaultStream()
	case native == 0 && t != ROCM:
		return StreamNumber(cudaLegacy)
	}
	return StreamNumber(int64(native))
}

// Number returns the protocol's integer, or false for None.
func (s Stream) Number() (int64, bool) {
	if s.kind == keep {
		return -1, true
	}
	return s.number, s.kind == numbered
}

func (s Stream) String() string {
	if n, ok := s.Number(); ok {
		return strconv.FormatInt(n, 10)
	}
	return "None"
}

// Resolve checks s against the numbers that devices of type t use, and returns
// the vendor's handle of the stream to order. order is false if there is none.
//
// CUDA's per-thread stream resolves to the legacy stream: a goroutine cannot name
// another thread's stream, and every per-thread stream follows the legacy one.
func (s Stream) Resolve(t DeviceType) (native uintptr, order bool, err error) {
	cuda := t == CUDA || t == CUDAManaged
	var rule string
	switch {
	case s.kind == keep, s.kind == none && !cuda && t != ROCM:
		return 0, false, nil
	case cuda && (s.kind == none || s.number == cudaPerThread):
		return cudaLegacy, true, nil
	case t.IsHost():
		rule = "host memory has no streams; pass None"
	case s.number < 0:
		rule = "the only negative number is -1"
	case cuda && s.number == 0:
		rule = "0 is ambiguous; pass 1 for the legacy default stream or 2 for the per-thread one"
	case t == ROCM && (s.number == cudaLegacy || s.number == cudaPerThread):
		rule = "1 and 2 belong to CUDA; pass 0 for the default stream"
	case s.number > cudaPerThread && s.number < 4096:
		rule = "it is too small to be a stream handle"
	default:
		return uintptr(s.number), true, nil
	}
	return 0, false, fmt.Errorf("%w: stream %d on %v: %s", ErrInvalid, s.number, t, rule)
}
