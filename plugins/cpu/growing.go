package cpu

import (
	"context"
	"errors"
	"os"
	"slices"
	"sync/atomic"

	"github.com/backplane/backplane/internal/sys/scarce"
	"github.com/backplane/backplane/internal/sys/shm"
	"github.com/backplane/backplane/sdk"
)

// allocGrowing maps the whole capacity, and allows no access to it yet. Work that reaches past the usable part then
// faults, as it does on a GPU. Otherwise such work would succeed, and a piece that is placed there later would hide
// what the work wrote.
func (d *device) allocGrowing(capacity int64, opts sdk.AllocOptions) (_ sdk.Memory, err error) {
	var m *shm.Mapping
	switch {
	case opts.Address != 0:
		m, err = shm.SparseAt(uintptr(opts.Address), capacity)
		if err == nil && opts.Shareable {
			err = m.AddFile()
		}
	case opts.Shareable:
		m, err = shm.New(capacity)
	default:
		m, err = shm.Sparse(capacity)
	}
	if errors.Is(err, shm.ErrTaken) {
		return 0, sdk.Errorf(sdk.ErrOutOfRange, "%d bytes at %#x: %w", capacity, opts.Address, err)
	} else if err != nil {
		return 0, scarce.Error(err)
	}
	if err := shm.Forbid(m.Bytes); err != nil {
		return 0, errors.Join(scarce.Error(err), m.Close())
	}
	return d.memory.Add(allocation{bytes: m.Bytes, mapping: m, grown: new(atomic.Int64)}), nil
}

// grow handles [sdk.OpGrow]. It makes the whole region usable, and tries again if another goroutine has grown the
// memory meanwhile.
func (d *device) grow(_ context.Context, c *sdk.Call, none struct{}) (struct{}, error) {
	r := c.Regions[0]
	a, _ := d.memory.Get(r.Memory)
	if a.grown == nil || r.Offset != 0 {
		return none, sdk.Errorf(sdk.ErrInvalidArgument, "the region does not start an allocation that can grow")
	}
	for before := a.grown.Load(); before < r.Size; before = a.grown.Load() {
		if err := checkRoom(r.Size - before); err != nil {
			return none, err
		}
		// The pages that were usable already keep their protection.
		if err := shm.Protect(a.bytes[before&^int64(os.Getpagesize()-1):r.Size], true); err != nil {
			return none, scarce.Error(err)
		}
		if a.grown.CompareAndSwap(before, r.Size) {
			allocated.Add(r.Size - before)
		}
	}
	return none, nil
}

// growingArg is a kernel's argument that spans the capacity of growing memory.
type growingArg struct {
	index int
	// grown is how many bytes of the memory are usable.
	grown *atomic.Int64
}

// usable returns a kernel's buffers, with each growing one cut to the size that it has now. A Go kernel that asks for a
// buffer's length then gets a true answer. A kernel that reaches past the end panics, which fails only its own launch,
// where a fault would end the process.
func usable(buffers [][]byte, growing []growingArg) [][]byte {
	if len(growing) > 0 {
		buffers = slices.Clone(buffers) // A graph runs the same launch again, when the memory may be larger.
	}
	for _, g := range growing {
		size := min(g.grown.Load(), int64(len(buffers[g.index])))
		buffers[g.index] = buffers[g.index][:size:size]
	}
	return buffers
}

func (d *device) address(_ context.Context, c *sdk.Call, _ struct{}) (uint64, error) {
	if c.Regions[0].Memory == 0 {
		return 0, nil
	}
	address, err := d.locate(c.Regions[0])
	return uint64(address), err
}
