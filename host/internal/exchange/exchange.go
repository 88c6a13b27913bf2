// Package exchange lends a device's memory to other libraries through DLPack, and borrows their memory. It passes
// references between the two sides, and makes each side's stream wait for the other's work. What a tensor is, and when
// to copy one, is left to package host.
package exchange

import (
	"context"

	"github.com/backplane/backplane/dlpack"
	"github.com/backplane/backplane/host/internal/memory"
	"github.com/backplane/backplane/host/internal/order"
	"github.com/backplane/backplane/sdk"
)

// HostMemory is DLPack's name for the processor's own memory.
var HostMemory = dlpack.Device{Type: dlpack.CPU}

// Port exchanges the memory of one device.
type Port struct {
	Device *order.Device
	// Heap is the device's own memory, in which imports are listed.
	Heap *memory.Heap
	// OpenImporter is for a device in a plugin process. It returns the same hardware, opened in this process, where
	// other libraries can reach its memory. It blocks the first time.
	OpenImporter func(ctx context.Context) (*order.Device, error)
	// FindNative is for a device that cannot make a consumer's stream wait, such as XLA's. It returns the same hardware
	// under a linked backend that can, or nil.
	FindNative func(ctx context.Context) (*order.Device, error)
}

// SameMemory reports whether a device that DLPack calls ours can address memory on the device that it calls theirs.
func SameMemory(ours, theirs dlpack.Device) bool {
	if theirs.Type == dlpack.CUDAManaged {
		theirs.Type = dlpack.CUDA
	}
	return ours == theirs || (ours.Type.IsHost() && theirs.Type.IsHost())
}

// Local returns a stream in this process on the same hardware as s. That is s itself unless s is in a plugin process.
// The caller gets no reference.
func (p *Port) Local(ctx context.Context, s *order.Stream) (*order.Stream, error) {
	if !p.Device.Mapped {
		return s, nil
	}
	d, err := p.OpenImporter(ctx)
	if err != nil {
		return nil, err
	}
	return d.Default, nil
}

// ErrNeedsCopy returns the error for an exchange that cannot share the memory, if the caller has forbidden a copy.
func ErrNeedsCopy(why string) error {
	return sdk.Errorf(sdk.ErrUnsupported, "%s, and copying was forbidden", why)
}
