package kernels

import (
	"slices"

	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/conformance/internal/harness"
	"github.com/backplane/backplane/conformance/internal/probes"
	"github.com/backplane/backplane/conformance/internal/sample"
	"github.com/backplane/backplane/sdk"
)

// Basics checks each rule of kernels once.
var Basics = []harness.Case{
	harness.Rule("backend.kernel.empty", sdk.CapKernels,
		"A kernel with no parameters runs.", func(t *harness.Trial) {
			s := t.Stream()
			check.OK(t.Launch(s, probes.OverArray(t.Probe("bp_empty"))))
			t.Sync(s)
		}),
	harness.Rule("backend.kernel.writes", sdk.CapKernels,
		"A kernel writes every element of its output.", func(t *harness.Trial) {
			s, out := t.Stream(), t.Memory(small)
			t.ExpectLaunch(s, "the output", probes.Iota(t.Probe("bp_iota"), out, 5), probes.Counting(5))
			if !t.Has(sdk.CapGrids) {
				l := probes.Iota(t.Probe("bp_iota"), out, 6)
				l.Grid, l.Block = sdk.Dim{X: 3, Y: 70_001, Z: 2}, probes.Line(uint32(blockLimit(t)))
				t.ExpectLaunch(s, "the output with a geometry that a device without grids ignores", l, probes.Counting(6))
			}
		}),
	harness.Rule("backend.kernel.updates", sdk.CapKernels,
		"Each launch updates its in-out buffer once, and leaves its input alone.", func(t *harness.Trial) {
			s, k := t.Stream(), t.Probe("bp_axpy")
			y, x := t.MemoryWith(s, probes.Ramp(1)), t.MemoryWith(s, probes.Ramp(2))
			for range 3 {
				check.OK(t.Launch(s, probes.Axpy(k, y, x, 0.5)))
			}
			harness.ExpectValues[float32](t, s, "y", y, probes.Ramp(4))
			harness.ExpectValues[float32](t, s, "x", x, probes.Ramp(2))
		}),
	harness.Rule("backend.kernel.same-buffer", sdk.CapKernels,
		"One buffer may be passed for two parameters.", func(t *harness.Trial) {
			s := t.Stream()
			y := sdk.Arg{Region: t.MemoryWith(s, probes.Ramp(1))}
			check.OK(t.Launch(s, probes.OverArray(t.Probe("bp_axpy"), y, y, probes.Float(2))))
			harness.ExpectValues[float32](t, s, "y", y.Region, probes.Ramp(3))
		}),
	harness.Rule("backend.kernel.offsets", sdk.CapKernels,
		"A buffer argument starts at its region's offset, and nothing around it changes.", func(t *harness.Trial) {
			y := t.Aligned(64)
			x := t.Aligned(y + small + 64)
			s, before := t.Stream(), slices.Concat(sample.Repeat(y, 1), probes.Ramp(1), sample.Repeat(x-y-small, 2), probes.Ramp(2))
			r := t.MemoryWith(s, before)
			check.OK(t.Launch(s, probes.Axpy(t.Probe("bp_axpy"), r.Slice(y, small), r.Slice(x, small), 1)))
			harness.ExpectValues[float32](t, s, "the buffer", r, sample.Spliced(before, y, probes.Ramp(3)))
		}),
	harness.Rule("backend.kernel.scalars", sdk.CapKernels,
		"Scalars of every width arrive with their values.", func(t *harness.Trial) {
			s, p := t.Stream(), findScalarProbe(t, t.ProbeModule())
			out := t.Memory(p.size())
			l, want := p.launch(out, scalars{-3, 1<<40 + 1, 0xFFFE, 0.1, -7, 2.5})
			check.OK(t.Launch(s, l))
			p.expect(t, s, "what the kernel stored of its scalars", out, want)
		}),
	harness.Rule("backend.kernel.in-order", sdk.CapKernels,
		"A launch runs in the order of its stream.", func(t *harness.Trial) {
			s, side, k := t.Stream(), t.Stream(), t.Probe("bp_iota")
			out, open := t.HeldFill(s, 9)
			check.OK(t.Launch(s, probes.Iota(k, out, 1)))
			t.ExpectBlocked(s, "it is held")
			t.Expect(side, "the output of a held launch", out, sample.Repeat(small, 0))
			open()
			t.Expect(s, "the output", out, probes.Counting(1))
		}),
	harness.Rule("backend.kernel.copies-arguments", sdk.CapKernels,
		"A launch keeps the arguments that it was queued with.", func(t *harness.Trial) {
			s, k := t.Stream(), t.Probe("bp_iota")
			l := probes.Iota(k, t.Zeroed(s), 1)
			open := t.Gate(s)
			check.OK(t.Launch(s, l))
			l.Args[1].Bits = 2
			open()
			t.Expect(s, "the output", l.Args[0].Region, probes.Counting(1))
		}),
	harness.Rule("backend.kernel.unknown", sdk.CapKernels,
		"Asking for a kernel that the module lacks gives the not-found error.", func(t *harness.Trial) {
			check.Refused("an unknown kernel", check.ErrOf(t.Kernel(t.ProbeModule(), "bp_absent", nil)), sdk.ErrNotFound)
		}),
	harness.Rule("backend.kernel.bad-code", sdk.CapKernels,
		"Code that is not valid gives the compile error, in every format, and the device stays usable.", func(t *harness.Trial) {
			for _, format := range t.Info.Formats {
				if format != sdk.FormatGo {
					check.Refused("rubbish as "+string(format), check.ErrOf(t.LoadModule(t.Ctx, sdk.Source{Format: format, Code: []byte("not code")})),
						sdk.ErrCompile)
				}
			}
			t.Probe("bp_empty")
		}),
	harness.Rule("backend.kernel.modules-apart", sdk.CapKernels,
		"Unloading a module leaves another with the same code usable.", func(t *harness.Trial) {
			s, out := t.Stream(), t.Memory(small)
			first, k := check.Get(t.LoadModule(t.Ctx, check.Get(t.Probes()))), t.Probe("bp_iota")
			check.OK(t.UnloadModule(first))
			t.ExpectLaunch(s, "the output", probes.Iota(k, out, 3), probes.Counting(3))
		}),
	harness.Rule("backend.kernel.grid", sdk.CapKernels|sdk.CapGrids,
		"A kernel runs once for every thread of a grid in three dimensions.", func(t *harness.Trial) {
			grid, block := sdk.Dim{X: 2, Y: 3, Z: 4}, sdk.Dim{X: 5, Y: 3, Z: 2}
			n := grid.Count() * block.Count()
			s := t.Stream()
			out := t.MemoryWith(s, sample.Repeat(int64(4*n), 0xFF))
			t.ExpectLaunch(s, "the threads' coordinates", probes.OverGrid(t.Probe("bp_grid"), grid, block, out), probes.Coordinates(grid, block))
		}),
}
