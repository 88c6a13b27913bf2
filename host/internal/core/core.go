// Package core opens a device, with all the parts that the host keeps for it, and destroys it again.
//
// The parts are packages of their own, and their imports run one way:
//
//	order  ←  memory  ←  graph and durable
//
// Package order keeps streams in order and knows how far their work has come. Package memory allocates, and frees
// memory once that work allows. Package graph makes graphs from captures, and package durable has the memory that
// outlives a plugin. Package host checks all arguments before it calls any of them. docs/design.md traces a launch,
// a free and a takeover through these packages step by step.
package core

import (
	"context"
	"errors"
	"sync/atomic"

	"github.com/backplane/backplane/host/internal/durable"
	"github.com/backplane/backplane/host/internal/memory"
	"github.com/backplane/backplane/host/internal/order"
	"github.com/backplane/backplane/sdk"
)

// Config says which device to open, and how.
type Config struct {
	order.Config
	// Limit is where the limit on device memory is kept, so that the limit outlasts a loss. It may be nil.
	Limit *atomic.Int64
	// OnLeak is told of each buffer that the program forgot to close. It may be nil.
	OnLeak func(memory.Leak)
}

// Device is an open device. It implements supervise.Device, through which its instance shuts it down.
type Device struct {
	*order.Device
	// Memory is the heap of device memory. Pinned is the host memory that the program allocates for copies, and
	// Staging is the host memory through which copies of Go slices pass.
	Memory, Pinned, Staging memory.Heap
	// Durable is the device as durable memory knows it.
	Durable durable.Device
}

// Open opens a device, and blocks meanwhile. The device's instance owns the result.
func Open(ctx context.Context, config Config) (*Device, error) {
	d := new(Device)
	ordered, err := order.Open(ctx, config.Config, d.Memory.NewCache)
	if err != nil {
		return nil, err
	}
	d.Device = ordered
	d.Memory.Init(ordered, memory.DeviceMemory, config.Limit, config.OnLeak)
	d.Pinned.Init(ordered, memory.PinnedMemory, nil, config.OnLeak)
	d.Staging.Init(ordered, memory.StagingMemory, nil, config.OnLeak)
	d.Durable.Heap = &d.Memory
	return d, nil
}

func (d *Device) heaps() []*memory.Heap { return []*memory.Heap{&d.Memory, &d.Pinned, &d.Staging} }

// EmptyCache gives all cached memory back to the backend. It blocks for the work that still uses that memory. The
// caller has entered the device.
func (d *Device) EmptyCache(ctx context.Context) (err error) {
	if d.AnyCapture() {
		return sdk.Errorf(sdk.ErrCapture, "memory cannot be freed during a capture")
	}
	for _, h := range d.heaps() {
		err = errors.Join(err, h.Empty(ctx))
	}
	return err
}

// TakeOver makes the device of a spare the owner of the durable memory that it has attached.
func (d *Device) TakeOver() error { return d.Durable.TakeOver() }

// Destroy gives up all that the device has. Memory that was lent to another library stays until it is returned.
func (d *Device) Destroy() {
	d.Durable.Close()
	d.Device.Destroy()
	for _, h := range d.heaps() {
		h.Close()
	}
}
