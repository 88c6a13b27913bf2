// Package exchange lends a device's memory to other libraries through DLPack, and borrows theirs.
// It moves references and orders streams. What a tensor is, and when to copy one, is left to
// package host.
package exchange

import (
	"context"

	"github.com/backplane/backplane/dlpack"
	"github.com/backplane/backplane/host/internal/memory"
	"github.com/backplane/backplane/host/internal/order"
	"github.com/backplane/backplane/sdk"
)

// HostMemory is the identity of the processor's own memory.
var HostMemory = dlpack.Device{Type: dlpack.CPU}

// Port is where one device exchanges memory.
type Port struct {
	Device *order.Device
	// Heap is the device's own memory, in which imports are listed.
	Heap *memory.Heap
	// OpenImporter returns the same hardware, opened in this process. It is for a device that is
	// mapped, and blocks the first time.
	OpenImporter func(ctx context.Context) (*order.Device, error)
	// FindNative returns the same hardware under a linked backend that can wait for a consumer's
	// stream, or nil. It is for a device that cannot do so itself, such as XLA's.
	FindNative func(ctx context.Context) (*order.Device, error)
}

// SameMemory reports whether a device of identity ours can address theirs.
func SameMemory(ours, theirs dlpack.Device) bool {
	if theirs.Type == dlpack.CUDAManaged {
		theirs.Type = dlpack.CUDA
	}
	return ours == theirs || (ours.Type.IsHost() && theirs.Type.IsHost())
}

// Local returns a stream in this process on the hardware of s, which is s itself if it is one.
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

// ErrNeedsCopy is for an exchange that cannot share the memory, where copying was forbidden.
func ErrNeedsCopy(why string) error {
	return sdk.Errorf(sdk.ErrUnsupported, "%s, and copying was forbidden", why)
}
