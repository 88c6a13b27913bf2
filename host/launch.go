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
	threads := float64(block.X) * float64(block.Y) * float64(block.Z)
	switch {
	case grid.X == 0 || block.X == 0:
		return sdk.Errorf(sdk.ErrInvalidArgument, "grid %v and block %v must not be empty; Threads takes a count from 1 to about 2^40", *grid, *block)
	case maxBlockThreads > 0 && threads > float64(maxBlockThreads):
		return sdk.Errorf(sdk.ErrInvalidArgument, "block %v has more than the device's %d threads", *block, maxBlockThreads)
	case threads*float64(grid.X)*float64(grid.Y)*float64(grid.Z) > 1<<62:
		return sdk.Errorf(sdk.ErrInvalidArgument, "the threads of grid %v and block %v overflow", *grid, *block)
	}
	return nil
}

// Launch queues one run of k. It allocates nothing.
func (s *Stream) Launch(k *Kernel, g Geometry, args ...Arg) error {
	d := s.q.dev
	if k == nil || k.module == nil {
		return d.fail("launch", errNil("kernel"))
	}
	var room [8]access
	accesses := room[:0]
	if len(args) > len(room) {
		var more [sdk.MaxParams]access
		accesses = more[:0]
	}
	entered, err := 0, k.check(d, &g, len(args))
	for ; err == nil && entered < len(args); entered++ {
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
		err = s.launch(k, &g, args, accesses)
	}
	for i := range entered {
		if !args[i].scalar {
			args[i].span.exit()
		}
	}
	if err != nil {
		return d.fail("launch "+k.name, err)
	}
	return nil
}

func (k *Kernel) check(d *Device, g *Geometry, args int) error {
	if owner := k.module.code.dev; owner != d {
		return d.errForeign("kernel", owner)
	}
	if args != len(k.params) {
		return sdk.Errorf(sdk.ErrInvalidArgument, "%d arguments for the parameters %v", args, k.params)
	}
	return g.check(d.info.MaxBlockThreads)
}

// launch is submit written out. Code around a driver's launch was measured at several
// times its usual cost, so there is no closure and few frames.
func (s *Stream) launch(k *Kernel, g *Geometry, args []Arg, accesses []access) error {
	q := s.q
	if err := q.fence(accesses); err != nil {
		return err
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	c, err := q.ready(s)
	if err == nil {
		err = q.useCode(c, k.module)
	}
	if err != nil {
		return err
	}
	l := &q.launch
	l.Kernel, l.SharedBytes, l.Args = k.handle, g.SharedBytes, l.Args[:0]
	l.Grid.X, l.Grid.Y, l.Grid.Z, l.Block.X, l.Block.Y, l.Block.Z = g.Grid.X, g.Grid.Y, g.Grid.Z, g.Block.X, g.Block.Y, g.Block.Z
	for i := range args {
		l.Args = append(l.Args, args[i].lower())
	}
	q.before(c, accesses)
	return q.after(c, accesses, q.dev.drv.Launch(q.handle, l))
}

// useCode keeps m's code for the operation that is being issued. It needs q's lock.
func (q *queue) useCode(c *capture, m *Module) error {
	if u := q.launched; c == nil && u != nil && u.code == m.code {
		// Either this sees the module closed, or whoever unloads it sees this use.
		if u.seq.Store(q.issued.Load() + 1); !m.life.closed() {
			return nil
		}
	}
	if !m.life.enter() {
		return errClosed("kernel's module")
	}
	if c != nil {
		c.keep(q, []access{{resource: &m.code.resource, holder: m.code}})
	} else {
		q.launched = m.code.launchesOn(q)
		q.launched.seq.Store(q.issued.Load() + 1)
	}
	m.exit()
	return nil
}

func inArgument(i int, err error) error {
	e := sdk.AsError(err)
	e.Err = fmt.Errorf("argument %d: %w", i, e.Err)
	return e
}
