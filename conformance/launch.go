package conformance

import (
	"cmp"
	"fmt"
	"math"

	"github.com/backplane/backplane/sdk"
)

// blockLimit returns the most threads of a block that the suite tries.
func (t *trial) blockLimit() int { return min(cmp.Or(t.info.MaxBlockThreads, 4096), 4096) }

// gridLimits returns the most blocks in each dimension that the suite tries.
func (t *trial) gridLimits() (limits [3]uint32) {
	for i, key := range []string{sdk.PropMaxGridX, sdk.PropMaxGridY, sdk.PropMaxGridZ} {
		limit, declared := t.info.Properties.Int(key)
		switch {
		case declared:
		case t.info.Accelerator:
			limit = 65535 // Every GPU takes that.
		default:
			limit = 70_000
		}
		limits[i] = uint32(min(limit, 1<<20+1))
	}
	return limits
}

// along returns a size of n in one dimension.
func along(dimension int, n uint32) sdk.Dim {
	d := [3]uint32{1, 1, 1}
	d[dimension] = n
	return sdk.Dim{X: d[0], Y: d[1], Z: d[2]}
}

// checkInFlight has several launches of one kernel queued at once, and then captured. launch
// returns one that writes size bytes to out, and those bytes.
func (t *trial) checkInFlight(s sdk.Stream, size int64, launch func(out sdk.Region, round int) (*sdk.Launch, []byte)) {
	outs, elsewhere := []sdk.Region{t.alloc(size), t.alloc(size), t.alloc(size)}, t.alloc(size)
	var wants [][]byte
	queue := func() {
		for _, out := range outs {
			l, want := launch(out, len(wants))
			ok(t.Launch(s, l))
			spoil(l, l.Kernel, elsewhere)
			wants = append(wants, want)
		}
	}
	check := func(what string) {
		for i, out := range outs {
			t.holds(s, fmt.Sprintf("the output of %s launch number %d", what, i), out, wants[len(wants)-len(outs)+i])
		}
	}
	open := t.hold(s)
	queue()
	open()
	check("held")
	if t.has(sdk.CapCapture) {
		ok(t.LaunchGraph(s, t.capture(s, queue)))
		check("captured")
	}
}

var launchCases = []Case{
	rule("backend.launch.scalar-values", sdk.CapKernels, "Scalars arrive whole at the ends of their ranges, and when they are zero.", func(t *trial) {
		s, m := t.stream(), t.module()
		k, iota, counts := t.kernelOf(m, "bp_scalars"), t.kernelOf(m, "bp_iota"), t.alloc(small)
		values := []struct {
			a int8
			b int64
			c uint16
			d float64
			e int32
			f float32
		}{
			{math.MinInt8, math.MinInt64, 0x8000, -math.MaxFloat64, math.MinInt32, -math.MaxFloat32},
			{},
			{math.MaxInt8, 1<<53 - 1, math.MaxUint16, math.SmallestNonzeroFloat64, math.MaxInt32, 1e-30},
			{-1, -1, 1, math.Copysign(0, -1), -1, float32(math.Inf(1))},
			{1, 1 << 31, 0x100, math.Pi, 1<<24 + 1, 1.0 / 3},
			{1, 1<<32 + 1<<31, 0x100, math.Nextafter(math.Pi, 4), 1<<24 + 1, 1.0 / 3}, // It differs from the last in few bits.
		}
		for first := 0; first < len(values); first += 3 {
			t.checkInFlight(s, 48, func(out sdk.Region, round int) (*sdk.Launch, []byte) {
				c := values[(first+round)%len(values)]
				want := []float64{float64(c.a), float64(c.b), float64(c.c), c.d, float64(c.e), float64(c.f)}
				return alone(k, sdk.Arg{Region: out}, sdk.Arg{Bits: uint64(uint8(c.a))}, sdk.Arg{Bits: uint64(c.b)}, sdk.Arg{Bits: uint64(c.c)},
					sdk.Arg{Bits: math.Float64bits(c.d)}, sdk.Arg{Bits: uint64(uint32(c.e))}, float(c.f)), series(len(want), func(i int) float64 { return want[i] })
			})
		}
		for _, start := range []uint32{1 << 31, 0, math.MaxUint32 - probeElements} {
			ok(t.Launch(s, iota32(iota, counts, start)))
			t.holds(s, fmt.Sprint("the numbers from ", start), counts, counting(start))
		}
	}),
	rule("backend.launch.offsets", sdk.CapKernels, "Buffer arguments may start at any offset that their type and the declared alignment allow.", func(t *trial) {
		s, k := t.stream(), t.kernel("bp_axpy")
		offsets := []int64{4, 0, 8, 12, 16, 36, 128, 260, small + 4, 1<<16 + 4, 1 << 20}
		size := t.aligned(1<<20) + 2*small
		ys, xs := t.arena(s, size, 1), t.arena(s, size, 2)
		for i := range t.rounds(2, 2*len(offsets)) {
			y, x := t.aligned(offsets[i%len(offsets)]), t.aligned(pick(t, offsets...))
			ok(t.Write(t.ctx, s, ys.Slice(y, small), ramp(1)))
			ok(t.Write(t.ctx, s, xs.Slice(x, small), ramp(2)))
			ok(t.Launch(s, over(k, sdk.Arg{Region: ys.Slice(y, small)}, sdk.Arg{Region: xs.Slice(x, small)}, float(float32(i)))))
			copy(ys.mirror[y:], ramp(float32(1+2*i)))
			during(fmt.Sprintf("with y at offset %d and x at %d", y, x), func() { t.check(s, ys, y, small) })
		}
	}),
	rule("backend.launch.owns-nothing", sdk.CapKernels, "A launch neither changes nor keeps its caller's struct, so that can be used again at once.", func(t *trial) {
		s, m := t.stream(), t.module()
		k, empty := t.kernelOf(m, "bp_iota"), t.kernelOf(m, "bp_empty")
		at := t.aligned(small)
		outs, elsewhere := t.holding(s, make([]byte, 4*at)), t.zeroed(s)
		l := iota32(k, elsewhere, 0)
		open := t.hold(s)
		for i := range int64(4) {
			l.Args[0].Region, l.Args[1].Bits = outs.Slice(i*at, small), uint64(i)
			before := fmt.Sprint(*l)
			ok(t.Launch(s, l))
			expect(fmt.Sprint(*l) == before, "the launch was %s, and is %v after the call", before, *l)
		}
		spoil(l, empty, elsewhere)
		open()
		for i := range int64(4) {
			t.holds(s, fmt.Sprintf("the output of launch number %d", i), outs.Slice(i*at, small), counting(uint32(i)))
		}
		t.holds(s, "a buffer that no launch was given", elsewhere, repeat(small, 0))
	}),
	rule("backend.launch.geometries", sdk.CapKernels|sdk.CapGrids, "Grids and blocks of every shape run, up to the declared threads of a block.", func(t *trial) {
		s, k, limit := t.stream(), t.kernel("bp_grid"), t.blockLimit()
		largest := sdk.Dim{X: uint32(min(limit, 16)), Y: uint32(min(max(limit/16, 1), 16)), Z: uint32(max(limit/256, 1))}
		shapes := [][2]sdk.Dim{{line(2), largest}, {line(1), line(1)}, {{X: 16, Y: 16, Z: 16}, line(1)}}
		for i := range 9 {
			shapes = append(shapes, [2]sdk.Dim{along(i%3, 7), along(i/3, uint32(min(limit, 3)))})
		}
		random := func() sdk.Dim {
			return sdk.Dim{X: pick[uint32](t, 1, 2, 3, 11, 16), Y: pick[uint32](t, 1, 1, 2, 5), Z: pick[uint32](t, 1, 1, 2, 3)}
		}
		for len(shapes) < 40 {
			if block := random(); block.Count() <= limit {
				shapes = append(shapes, [2]sdk.Dim{random(), block})
			}
		}
		out := t.alloc(4*240*240 + 64)
		t.checkInFlight(s, 4*24, func(out sdk.Region, round int) (*sdk.Launch, []byte) {
			grid, block := along(round%3, 6), along(round/3, 4)
			return &sdk.Launch{Kernel: k, Grid: grid, Block: block, Args: []sdk.Arg{{Region: out}}}, coordinates(grid, block)
		})
		for i := range t.rounds(3, len(shapes)) {
			grid, block := shapes[i][0], shapes[i][1]
			want := append(coordinates(grid, block), repeat(64, 0xFF)...)
			t.set(s, out, 0xFF)
			ok(t.Launch(s, &sdk.Launch{Kernel: k, Grid: grid, Block: block, Args: []sdk.Arg{{Region: out}}}))
			t.holds(s, fmt.Sprintf("the output of %v blocks of %v threads", grid, block), out.Slice(0, int64(len(want))), want)
		}
	}),
	rule("backend.launch.declared-shared", sdk.CapKernels|sdk.CapGrids, "A launch may ask for as much shared memory as the device declares, whether or not its kernel uses it.", func(t *trial) {
		s, k, out := t.stream(), t.kernel("bp_iota"), t.alloc(small)
		limit, _ := t.info.Properties.Int(sdk.PropMaxSharedBytes)
		for i, bytes := range []int64{min(limit, 4), limit, limit / 2, 0} {
			l := iota32(k, out, uint32(i))
			l.SharedBytes = uint32(bytes)
			ok(t.Launch(s, l))
			t.holds(s, fmt.Sprintf("the output with %d bytes of shared memory", bytes), out, counting(uint32(i)))
		}
	}),
	rule("backend.launch.large-grids", sdk.CapKernels|sdk.CapGrids, "Every thread of a large grid runs exactly once, up to the declared limits.", func(t *trial) {
		t.openWindow(4 << 20)
		s, k, limit := t.stream(), t.kernel("bp_index"), uint32(t.blockLimit())
		shapes := [][2]sdk.Dim{{line(3), line(limit)}, {line(17_000), line(min(limit, 256))}, {{X: 300, Y: 300, Z: 3}, line(2)}, {line(1), line(limit - limit/3)}}
		for dimension, most := range t.gridLimits() {
			for _, n := range []uint32{most, 1 << 16, 1<<16 + 1, 1<<15 + 1, 1025, 257} {
				shapes = append(shapes, [2]sdk.Dim{along(dimension, min(n, most)), line(pick[uint32](t, 1, 3))})
			}
		}
		for i := range t.rounds(5, len(shapes)) {
			grid, block := shapes[i][0], shapes[i][1]
			t.apart(fmt.Sprintf("%v blocks of %v threads", grid, block), func(t *trial) {
				n := grid.Count() * block.Count()
				out := t.alloc(4*int64(n) + small)
				t.set(s, out, 0)
				ok(t.Launch(s, &sdk.Launch{Kernel: k, Grid: grid, Block: block, Args: []sdk.Arg{{Region: out}}}))
				t.holds(s, "the output", out, append(series(n, func(i int) uint32 { return uint32(i + 1) }), make([]byte, small)...))
			})
		}
	}).with(indexKernel),
	rule("backend.launch.many-parameters", sdk.CapKernels, "A kernel can have 64 parameters, queued and in a graph.", func(t *trial) {
		s, k := t.stream(), t.kernel("bp_wide")
		var inputs [sdk.MaxParams]sdk.Region
		for i := 2; i < sdk.MaxParams; i += 2 {
			inputs[i] = t.holding(s, filled(4, uint32(1000+i), 4))
		}
		t.checkInFlight(s, 4*(sdk.MaxParams-1), func(out sdk.Region, round int) (l *sdk.Launch, want []byte) {
			l = alone(k, sdk.Arg{Region: out})
			for i := 1; i < sdk.MaxParams; i++ {
				other := 2 + (i+2*round)%(sdk.MaxParams-2)
				arg, value := sdk.Arg{Region: inputs[other]}, uint32(1000+other)
				if i%2 == 1 {
					value = t.rng.Uint32()
					arg = sdk.Arg{Bits: uint64(value)}
				}
				l.Args, want = append(l.Args, arg), append(want, filled(4, value, 4)...)
			}
			return l, want
		})
	}).with(wideKernel),
	rule("backend.launch.empty-buffer", sdk.CapKernels, "A kernel runs with an empty buffer, and the arguments after it keep their places.", func(t *trial) {
		s, k, out := t.stream(), t.kernel("bp_skip"), t.alloc(4)
		ok(t.Launch(s, alone(k, sdk.Arg{}, sdk.Arg{Region: out}, sdk.Arg{Bits: 7})))
		t.holds(s, "the output", out, filled(4, 7, 4))
		if t.has(sdk.CapCapture) {
			ok(t.LaunchGraph(s, t.capture(s, func() { ok(t.Launch(s, alone(k, sdk.Arg{}, sdk.Arg{Region: out}, sdk.Arg{Bits: 8}))) })))
			t.holds(s, "the output of a graph", out, filled(4, 8, 4))
		}
	}).with(skipKernel),
	rule("backend.launch.shared-memory", sdk.CapKernels, "A kernel gets the shared memory that its launch asks for, up to the declared limit.", func(t *trial) {
		s, k, out := t.stream(), t.kernel("bp_shared"), t.alloc(4)
		limit, _ := t.info.Properties.Int(sdk.PropMaxSharedBytes)
		most := uint32(cmp.Or(limit, 16<<10) / 4)
		for i, n := range []uint32{1, most, min(most, 48<<8+1), 100, most - 1} {
			l := alone(k, sdk.Arg{Region: out}, sdk.Arg{Bits: uint64(n)})
			if l.SharedBytes = 4 * n; i >= 3 && t.has(sdk.CapCapture) {
				ok(t.LaunchGraph(s, t.capture(s, func() { ok(t.Launch(s, l)) })))
			} else {
				ok(t.Launch(s, l))
			}
			t.holds(s, fmt.Sprintf("the sum of %d words", n), out, filled(4, uint32(uint64(n)*uint64(n+1)/2), 4))
		}
	}).with(sharedKernel),
}
