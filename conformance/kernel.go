package conformance

import (
	"math"
	"slices"

	"github.com/backplane/backplane/sdk"
)

var kernelCases = []Case{
	rule("backend.kernel.empty", sdk.CapKernels, "A kernel with no parameters runs.", func(t *trial) {
		s := t.stream()
		ok(t.Launch(s, over(t.kernel("bp_empty"))))
		t.sync(s)
	}),
	rule("backend.kernel.writes", sdk.CapKernels, "A kernel writes every element of its output.", func(t *trial) {
		s, out := t.stream(), t.alloc(small)
		ok(t.Launch(s, over(t.kernel("bp_iota"), sdk.Arg{Region: out}, sdk.Arg{Bits: 5})))
		t.holds(s, "the output", out, counting(5))
	}),
	rule("backend.kernel.updates", sdk.CapKernels, "Each launch updates its in-out buffer once, and leaves its input alone.", func(t *trial) {
		s, k := t.stream(), t.kernel("bp_axpy")
		y, x := t.holding(s, ramp(1)), t.holding(s, ramp(2))
		for range 3 {
			ok(t.Launch(s, over(k, sdk.Arg{Region: y}, sdk.Arg{Region: x}, float(0.5))))
		}
		t.holds(s, "y", y, ramp(4))
		t.holds(s, "x", x, ramp(2))
	}),
	rule("backend.kernel.same-buffer", sdk.CapKernels, "One buffer may be passed for two parameters.", func(t *trial) {
		s := t.stream()
		y := sdk.Arg{Region: t.holding(s, ramp(1))}
		ok(t.Launch(s, over(t.kernel("bp_axpy"), y, y, float(2))))
		t.holds(s, "y", y.Region, ramp(3))
	}),
	rule("backend.kernel.offsets", sdk.CapKernels, "A buffer argument starts at its region's offset, and nothing around it changes.", func(t *trial) {
		y := t.aligned(64)
		x := t.aligned(y + small + 64)
		s, before := t.stream(), slices.Concat(repeat(y, 1), ramp(1), repeat(x-y-small, 2), ramp(2))
		r := t.holding(s, before)
		ok(t.Launch(s, over(t.kernel("bp_axpy"), sdk.Arg{Region: r.Slice(y, small)}, sdk.Arg{Region: r.Slice(x, small)}, float(1))))
		t.holds(s, "the buffer", r, spliced(before, y, ramp(3)))
	}),
	rule("backend.kernel.scalars", sdk.CapKernels, "Scalars of every width arrive with their values.", func(t *trial) {
		s, out := t.stream(), t.alloc(48)
		ok(t.Launch(s, &sdk.Launch{Kernel: t.kernel("bp_scalars"), Grid: line(1), Block: line(1), Args: []sdk.Arg{
			{Region: out}, {Bits: 0xFD}, {Bits: 1<<40 + 1}, {Bits: 0xFFFE}, {Bits: math.Float64bits(0.1)}, {Bits: 0xFFFFFFF9}, float(2.5),
		}}))
		want := []float64{-3, 1<<40 + 1, 0xFFFE, 0.1, -7, 2.5}
		t.holds(s, "the scalars as doubles", out, series(len(want), func(i int) float64 { return want[i] }))
	}),
	rule("backend.kernel.in-order", sdk.CapKernels, "A launch runs in the order of its stream.", func(t *trial) {
		s, side, k := t.stream(), t.stream(), t.kernel("bp_iota")
		out := t.zeroed(s)
		open := t.hold(s)
		t.set(s, out, 9)
		ok(t.Launch(s, over(k, sdk.Arg{Region: out}, sdk.Arg{Bits: 1})))
		t.blocked(s, "it is held")
		t.holds(side, "the output of a held launch", out, repeat(small, 0))
		open()
		t.holds(s, "the output", out, counting(1))
	}),
	rule("backend.kernel.copies-arguments", sdk.CapKernels, "A launch keeps the arguments that it was queued with.", func(t *trial) {
		s, k := t.stream(), t.kernel("bp_iota")
		l := over(k, sdk.Arg{Region: t.zeroed(s)}, sdk.Arg{Bits: 1})
		open := t.hold(s)
		ok(t.Launch(s, l))
		l.Args[1].Bits = 2
		open()
		t.holds(s, "the output", l.Args[0].Region, counting(1))
	}),
	rule("backend.kernel.unknown", sdk.CapKernels, "Asking for a kernel that the module lacks gives the not-found error.", func(t *trial) {
		refused("an unknown kernel", errOf(t.Kernel(t.module(), "bp_absent", nil)), sdk.ErrNotFound)
	}),
	rule("backend.kernel.bad-code", sdk.CapKernels, "Code that is not valid gives the compile error, in every format, and the device stays usable.", func(t *trial) {
		for _, format := range t.info.Formats {
			if format != sdk.FormatGo {
				refused("rubbish as "+string(format), errOf(t.LoadModule(t.ctx, sdk.Source{Format: format, Code: []byte("not code")})), sdk.ErrCompile)
			}
		}
		t.kernel("bp_empty")
	}),
	rule("backend.kernel.modules-apart", sdk.CapKernels, "Unloading a module leaves another with the same code usable.", func(t *trial) {
		s, out := t.stream(), t.alloc(small)
		first, k := get(t.LoadModule(t.ctx, get(t.Probes()))), t.kernel("bp_iota")
		ok(t.UnloadModule(first))
		ok(t.Launch(s, over(k, sdk.Arg{Region: out}, sdk.Arg{Bits: 3})))
		t.holds(s, "the output", out, counting(3))
	}),
	rule("backend.kernel.grid", sdk.CapKernels|sdk.CapGrids, "A kernel runs once for every thread of a grid in three dimensions.", func(t *trial) {
		grid, block := sdk.Dim{X: 2, Y: 3, Z: 4}, sdk.Dim{X: 5, Y: 3, Z: 2}
		n := grid.Count() * block.Count()
		s := t.stream()
		out := t.holding(s, repeat(int64(4*n), 0xFF))
		ok(t.Launch(s, &sdk.Launch{Kernel: t.kernel("bp_grid"), Grid: grid, Block: block, Args: []sdk.Arg{{Region: out}}}))
		t.holds(s, "the threads' coordinates", out, coordinates(grid, block))
	}),
}
