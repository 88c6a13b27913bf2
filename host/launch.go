package host

import (
	"fmt"
	"math"
	"math/bits"

	"github.com/backplane/backplane/host/internal/memory"
	"github.com/backplane/backplane/host/internal/order"
	"github.com/backplane/backplane/sdk"
)

// Geometry is the shape of a launch. A zero Y or Z counts as one. Devices
// without [sdk.CapGrids] take the shape from the code, and a library call needs none.
type Geometry struct {
	Grid, Block sdk.Dim
	SharedBytes uint32
	// Attributes are for the devices that have them. Another refuses the launch.
	Attributes sdk.LaunchAttributes
}

// Threads returns a geometry of at least n threads in one dimension. If n is less
// than one or more than a grid can hold, the grid is empty, which a launch refuses.
func Threads(n int) Geometry {
	const block = 256
	blocks := (uint64(max(n, 0)) + block - 1) / block
	if blocks > math.MaxUint32 {
		blocks = 0
	}
	return Geometry{Grid: sdk.Dim{X: uint32(blocks)}, Block: sdk.Dim{X: block}}
}

// check fills in the zeros that count as one.
func (g *Geometry) check(maxBlockThreads int) error {
	grid, block := &g.Grid, &g.Block
	grid.Y, grid.Z, block.Y, block.Z = max(grid.Y, 1), max(grid.Z, 1), max(block.Y, 1), max(block.Z, 1)
	// Neither count of a plane overflows, since its two factors have 32 bits.
	blockHigh, threads := bits.Mul64(uint64(block.X)*uint64(block.Y), uint64(block.Z))
	gridHigh, blocks := bits.Mul64(uint64(grid.X)*uint64(grid.Y), uint64(grid.Z))
	totalHigh, total := bits.Mul64(threads, blocks)
	switch {
	case grid.X == 0 || block.X == 0:
		return sdk.Errorf(sdk.ErrInvalidArgument, "grid %v and block %v must not be empty; Threads takes a count from 1 to about 2^40", *grid, *block)
	case maxBlockThreads > 0 && (blockHigh != 0 || threads > uint64(maxBlockThreads)):
		return sdk.Errorf(sdk.ErrInvalidArgument, "block %v has more than the device's %d threads", *block, maxBlockThreads)
	case blockHigh|gridHigh|totalHigh != 0 || total > 1<<62:
		return sdk.Errorf(sdk.ErrInvalidArgument, "the threads of grid %v and block %v overflow", *grid, *block)
	}
	return nil
}

// Launch queues one run of k. Without attributes and structs it allocates nothing.
func (s *Stream) Launch(k *Kernel, g Geometry, args ...Arg) error {
	if k == nil || k.module == nil {
		return s.dev.fail("launch", errNil("kernel"))
	}
	err := k.check(s.dev, &g, len(args))
	if err == nil {
		err = s.checkOpen()
	}
	// Clearing room for arguments takes time, so a launch gets little more than it needs.
	l := sdk.Launch{Kernel: k.handle, Grid: g.Grid, Block: g.Block, SharedBytes: g.SharedBytes}
	switch {
	case err != nil:
	case len(args) == 0 && g.Attributes == sdk.LaunchAttributes{}:
		err = s.core.Launch(s.dev.lifetime, k.module.core, &l, nil)
	case len(args) <= fewArgs:
		l.Args = make([]sdk.Arg, 0, fewArgs)
		err = s.launch(k, &l, &g.Attributes, args, make([]order.Access, 0, fewArgs))
	default:
		l.Args = make([]sdk.Arg, 0, sdk.MaxParams)
		err = s.launch(k, &l, &g.Attributes, args, make([]order.Access, 0, sdk.MaxParams))
	}
	if err != nil {
		return s.dev.fail("launch "+k.name, err)
	}
	return nil
}

const fewArgs = 8

func (k *Kernel) check(d *Device, g *Geometry, args int) error {
	if owner := k.module.dev; owner != d {
		return d.errForeign("kernel", owner)
	}
	if args != len(k.params) {
		return sdk.Errorf(sdk.ErrInvalidArgument, "%d arguments for the parameters %v", args, k.params)
	}
	if k.module.onHost {
		*g = Threads(1)
	}
	return g.check(d.info.MaxBlockThreads)
}

// launch checks args, and keeps their buffers while it submits l. l.Args and accesses are empty,
// with room for them all.
func (s *Stream) launch(k *Kernel, l *sdk.Launch, attributes *sdk.LaunchAttributes, args []Arg, accesses []order.Access) (err error) {
	for i := range args {
		a, p := &args[i], k.params[i]
		var arg sdk.Arg
		if err = a.check(p); err == nil && !a.scalar {
			var data memory.Span
			mode := a.span.modeOf(p.Access)
			if data, err = a.enter(s, p, mode); err == nil {
				arg.Region, accesses = data.Region(), append(accesses, data.Access(mode))
			}
		}
		if err != nil {
			err = inArgument(i, err)
			break
		}
		arg.Bits = a.bits
		l.Args = l.Args[:i+1]
		l.Args[i] = arg
	}
	switch {
	case err != nil:
	case k.hasStructs || *attributes != sdk.LaunchAttributes{}:
		err = s.submitExtended(k, l, *attributes, args, accesses)
	default:
		err = s.core.Launch(s.dev.lifetime, k.module.core, l, accesses)
	}
	for i := range l.Args {
		if !args[i].scalar {
			args[i].span.exit()
		}
	}
	return err
}

func inArgument(i int, err error) error {
	e := sdk.AsError(err)
	e.Err = fmt.Errorf("argument %d: %w", i, e.Err)
	return e
}
