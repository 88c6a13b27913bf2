package main

import (
	"context"
	"slices"
	"sync"

	"example.com/extension/acme"

	"github.com/backplane/backplane/sdk"
	"github.com/backplane/backplane/sdk/soft"
)

var provider = sdk.Provider{Name: "acme", New: func() sdk.Backend { return &backend{colour: "grey"} }}

// handlers is the whole of the extension's plumbing.
var handlers = sdk.Handlers[*device]{sdk.HandleQueued(acme.Roll, (*device).roll), sdk.HandleBlocking(acme.Sum, (*device).sum)}

func (d *device) Invoke(ctx context.Context, c *sdk.Call) error { return handlers.Invoke(ctx, d, c) }

func (d *device) roll(c *sdk.Call, args acme.RollArgs) error {
	dst, src := d.bytes(c.Regions[0]), d.bytes(c.Regions[1])
	if len(dst) != len(src) || args.Shift < 0 || args.Shift > int64(len(dst)) {
		return sdk.Errorf(sdk.ErrInvalidArgument, "%d bytes cannot be rolled by %d into %d", len(src), args.Shift, len(dst))
	}
	return d.Enqueue(c.Stream, func() error {
		copy(dst, src[copy(dst[args.Shift:], src):])
		return nil
	})
}

func (d *device) sum(_ context.Context, c *sdk.Call, _ struct{}) (t acme.Totals, _ error) {
	for _, b := range d.bytes(c.Regions[0]) {
		t.Sum, t.Largest = t.Sum+uint64(b), max(t.Largest, uint64(b))
	}
	return t, nil
}

// The rest is the least of a backend, on host memory.

type backend struct{ colour string }

func (b *backend) Configure(options map[string]string) error {
	for name, value := range options {
		if name != "colour" {
			return sdk.Errorf(sdk.ErrInvalidArgument, "it has no option %q", name)
		}
		b.colour = value
	}
	return nil
}

func (b *backend) Describe(context.Context) (sdk.Info, error) {
	return sdk.Info{Emulation: "host memory", Devices: []sdk.DeviceInfo{{
		Capabilities: soft.Capabilities, Operations: handlers.Operations(),
		Properties: sdk.Properties{"acme.colour": b.colour, sdk.PropComputeUnits: 3},
	}}}, nil
}

func (*backend) Open(context.Context, int) (sdk.Device, error) { return new(device), nil }

func (*backend) Close() error { return nil }

type device struct {
	soft.Queues
	// mu guards memory, whose index is one less than the handle.
	mu     sync.Mutex
	memory [][]byte
}

func (d *device) Alloc(size int64, _ sdk.AllocOptions) (sdk.Memory, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.memory = append(d.memory, make([]byte, size))
	return sdk.Memory(len(d.memory)), nil
}

func (d *device) Free(m sdk.Memory) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.memory[m-1] = nil
	return nil
}

func (d *device) bytes(r sdk.Region) []byte {
	if r.Size == 0 {
		return nil
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.memory[r.Memory-1][r.Offset:][:r.Size]
}

func (d *device) Write(ctx context.Context, s sdk.Stream, dst sdk.Region, src []byte) error {
	return d.Run(ctx, s, func() error { copy(d.bytes(dst), src); return nil })
}

func (d *device) Read(ctx context.Context, s sdk.Stream, dst []byte, src sdk.Region) error {
	return d.Run(ctx, s, func() error { copy(dst, d.bytes(src)); return nil })
}

func (d *device) Copy(s sdk.Stream, dst, src sdk.Region) error {
	return d.Enqueue(s, func() error { copy(d.bytes(dst), d.bytes(src)); return nil })
}

func (d *device) Fill(s sdk.Stream, dst sdk.Region, pattern uint32, width int) error {
	unit := []byte{byte(pattern), byte(pattern >> 8), byte(pattern >> 16), byte(pattern >> 24)}[:width]
	return d.Enqueue(s, func() error { copy(d.bytes(dst), slices.Repeat(unit, int(dst.Size)/width)); return nil })
}
