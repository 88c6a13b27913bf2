package host

import (
	"fmt"
	"math"

	"github.com/backplane/backplane/sdk"
)

// Geometry is the shape of a launch. A zero Y or Z counts as one. Devices
// without [sdk.CapGrids] take the shape from the code.
type Geometry struct {
	Grid, Block sdk.Dim
	SharedBytes uint32
}

// Threads returns a geometry of at least n threads in one dimension.
func Threads(n int) Geometry {
	const block = 256
	blocks := min((uint64(max(n, 1))+block-1)/block, math.MaxUint32)
	return Geometry{Grid: sdk.Dim{X: uint32(blocks)}, Block: sdk.Dim{X: block}}
}

func (d *Device) checkGeometry(g Geometry) (grid, block sdk.Dim, err error) {
	grid = sdk.Dim{X: g.Grid.X, Y: max(g.Grid.Y, 1), Z: max(g.Grid.Z, 1)}
	block = sdk.Dim{X: g.Block.X, Y: max(g.Block.Y, 1), Z: max(g.Block.Z, 1)}
	threads := float64(block.X) * float64(block.Y) * float64(block.Z)
	switch limit := d.info.MaxBlockThreads; {
	case grid.X == 0 || block.X == 0:
		err = sdk.Errorf(sdk.ErrInvalidArgument, "grid %v and block %v must not be empty", grid, block)
	case limit > 0 && threads > float64(limit):
		err = sdk.Errorf(sdk.ErrInvalidArgument, "block %v has more than the device's %d threads", block, limit)
	case threads*float64(grid.X)*float64(grid.Y)*float64(grid.Z) > 1<<62:
		err = sdk.Errorf(sdk.ErrInvalidArgument, "the threads of grid %v and block %v overflow", grid, block)
	}
	return grid, block, err
}

// Launch queues one run of k. It allocates nothing.
func (s *Stream) Launch(k *Kernel, g Geometry, args ...Arg) error {
	if k == nil || k.module == nil {
		return s.q.dev.fail("launch", errNil("kernel"))
	}
	if err := s.launch(k, g, args); err != nil {
		return s.q.dev.fail("launch "+k.name, err)
	}
	return nil
}

func (s *Stream) launch(k *Kernel, g Geometry, args []Arg) error {
	q, d, code := s.q, s.q.dev, k.module.code
	if code.dev != d {
		return d.errForeign("kernel", code.dev)
	}
	if len(args) != len(k.params) {
		return sdk.Errorf(sdk.ErrInvalidArgument, "%d arguments for the parameters %v", len(args), k.params)
	}
	grid, block, err := d.checkGeometry(g)
	if err != nil {
		return err
	}
	if !k.module.life.enter() {
		return errClosed("kernel's module")
	}
	var room [8]access
	accesses := room[:0]
	if len(args) >= len(room) {
		var more [sdk.MaxParams + 1]access
		accesses = more[:0]
	}
	accesses = append(accesses, access{resource: &code.resource, holder: code})
	entered := 0
	for ; entered < len(args); entered++ {
		a, p := &args[entered], k.params[entered]
		if err = a.enter(d, p); err != nil {
			err = inArgument(entered, err)
			break
		}
		if p.IsBuffer() {
			accesses = append(accesses, a.span.access(p.Access&sdk.Writes != 0))
		}
	}
	if err == nil {
		err = s.submit(accesses, func(*capture) error {
			l := &q.launch
			l.Kernel, l.Grid, l.Block, l.SharedBytes, l.Args = k.handle, grid, block, g.SharedBytes, l.Args[:0]
			for i := range args {
				l.Args = append(l.Args, args[i].lower())
			}
			return d.drv.Launch(q.handle, l)
		})
	}
	for i := range entered {
		if !args[i].scalar {
			args[i].span.exit()
		}
	}
	k.module.exit()
	return err
}

func inArgument(i int, err error) error {
	e := sdk.AsError(err)
	e.Err = fmt.Errorf("argument %d: %w", i, e.Err)
	return e
}
