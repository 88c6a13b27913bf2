package kernels

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/conformance/internal/feature"
	"github.com/backplane/backplane/conformance/internal/harness"
	"github.com/backplane/backplane/conformance/internal/probes"
	"github.com/backplane/backplane/conformance/internal/sample"
	"github.com/backplane/backplane/dlpack"
	"github.com/backplane/backplane/sdk"
)

// gridKeys has the property for each dimension of a grid.
var gridKeys = [3]string{sdk.PropMaxGridX, sdk.PropMaxGridY, sdk.PropMaxGridZ}

// gridLimit returns the most blocks that the device takes in a dimension, which is the default if it declares none.
func gridLimit(t *harness.Trial, dimension int) int64 {
	limit, declared := t.Info.Properties.Int(gridKeys[dimension])
	switch {
	case declared:
		return min(limit, math.MaxUint32)
	case t.Info.Accelerator:
		return 65535 // Every GPU takes that.
	}
	return 70_000
}

// checkGrid launches bp_grid, and checks that every thread ran and knew its place. A grid that mayRefuse may give an error
// instead. A coordinate past 15 spills into the digits above its own, so those are not compared.
func checkGrid(t *harness.Trial, s sdk.Stream, k sdk.Kernel, grid, block sdk.Dim, mayRefuse bool) {
	checkGridOnce(t, s, k, grid, block, mayRefuse, false)
	if t.Has(sdk.CapCapture) && grid.Count() < 1<<20 {
		checkGridOnce(t, s, k, grid, block, mayRefuse, true)
	}
}

// checkGridOnce is checkGrid for a launch that is either queued or captured.
func checkGridOnce(t *harness.Trial, s sdk.Stream, k sdk.Kernel, grid, block sdk.Dim, mayRefuse, captured bool) {
	t.Apart(fmt.Sprintf("%v blocks of %v threads, captured: %t", grid, block, captured), func(t *harness.Trial) {
		n := grid.Count() * block.Count()
		out := t.Memory(4*int64(n) + 64)
		t.Set(s, out, 0xFF)
		launch := func() error { return t.Launch(s, probes.OverGrid(k, grid, block, out)) }
		var err error
		if captured {
			err = t.TryAsGraph(s, launch)
		} else {
			err = t.Refusal(s, launch())
		}
		if mayRefuse && err != nil && !errors.Is(err, sdk.ErrDeviceLost) && !errors.Is(err, sdk.ErrWorkFailed) {
			t.Expect(s, "the output of a launch that was refused", out.Slice(0, 64), sample.Repeat(64, 0xFF))
			return
		}
		check.OK(err)
		sizes := []uint32{block.X, block.Y, block.Z, grid.X, grid.Y, grid.Z}
		mask := uint32(math.MaxUint32)
		if i := slices.IndexFunc(sizes, func(size uint32) bool { return size > 16 }); i >= 0 {
			mask = 1<<(4*i+4) - 1
		}
		got, want := t.Contents(s, out), probes.Coordinates(grid, block)
		for i := range n {
			has, wanted := binary.LittleEndian.Uint32(got[4*i:]), binary.LittleEndian.Uint32(want[4*i:])
			if has == math.MaxUint32 || (has^wanted)&mask != 0 {
				check.Failf("thread %d of %d left %#x in the output, and its place is %#x", i, n, has, wanted)
			}
		}
		check.Same("what follows the output", got[4*n:], sample.Repeat(64, 0xFF))
	})
}

// probeRule returns the case by which a profile needs the optional probes that any device with it could run.
func probeRule(profile string, needs sdk.Capabilities, text string, run func(t *harness.Trial, m sdk.Module)) harness.Case {
	return harness.Rule("backend.probes."+profile, needs|sdk.CapKernels, text, func(t *harness.Trial) { run(t, t.ProbeModule()) })
}

// Limits checks the limits of a launch at their edges, with no optional probe, and that a backend has left out no probe
// that it could run.
var Limits = []harness.Case{
	harness.Rule("backend.launch.grid-limits", sdk.CapKernels|sdk.CapGrids,
		"A grid at the device's limits runs whole, and one past them runs whole or is refused.", func(t *harness.Trial) {
			s, m := t.Stream(), t.ProbeModule()
			k, threads, one := t.ProbeOf(m, "bp_grid"), uint32(blockLimit(t)), probes.Line(1)
			most := map[bool]int64{true: 1<<24 + 1, false: 1<<17 + 1}[t.IsDeep()]
			checkGrid(t, s, k, probes.Line(3), probes.Line(threads), false)
			checkGrid(t, s, k, sdk.Dim{X: 300, Y: 300, Z: 3}, probes.Line(2), false)
			if limit := uint32(t.Info.MaxBlockThreads); limit > 0 && limit <= 1<<16 {
				for _, block := range []sdk.Dim{probes.Line(limit + 1), {X: limit, Y: 2, Z: 1}, {X: limit/4 + 1, Y: 2, Z: 2}} {
					checkGrid(t, s, k, one, block, true)
				}
				// Counted in 32 or 64 bits, these blocks have one thread or none. No device could run them, so each must be refused.
				for _, block := range []sdk.Dim{{X: 641, Y: 6_700_417, Z: 1}, {X: 1, Y: 1 << 16, Z: 1 << 16}, {X: 1 << 22, Y: 1 << 21, Z: 1 << 21}} {
					l := &sdk.Launch{Kernel: t.ProbeOf(m, "bp_empty"), Grid: one, Block: block}
					err := t.Refusal(s, t.Launch(s, l))
					check.That(err != nil && !errors.Is(err, sdk.ErrWorkFailed), "a block of %v threads gave %v, and the limit is %d", block, err, limit)
					t.ExpectHarmless(s, fmt.Sprint("a block of ", block), func() error { return t.Launch(s, l) })
				}
			}
			for dimension := range gridKeys {
				limit := gridLimit(t, dimension)
				for _, n := range []int64{257, 1<<15 + 1, 1<<16 + 1, limit} {
					checkGrid(t, s, k, along(dimension, uint32(min(n, limit, most))), one, false)
				}
				if limit < most {
					checkGrid(t, s, k, along(dimension, uint32(limit+1)), one, true)
				} else if t.Emulation() == "" && t.IsDeep() { // No output could have an element for each block.
					l := &sdk.Launch{Kernel: t.ProbeOf(m, "bp_empty"), Grid: along(dimension, uint32(limit)), Block: one}
					check.During(fmt.Sprint("a grid of ", l.Grid), func() { check.OK(t.Refusal(s, t.Launch(s, l))) })
				}
				if dimension > 0 { // The contract lets an accelerator have lower limits for these dimensions of a block.
					checkGrid(t, s, k, one, along(dimension, min(threads, 256>>dimension)), false)
					checkGrid(t, s, k, one, along(dimension, threads), t.Info.Accelerator)
				}
			}
		}).Slowly(),
	harness.Rule("backend.launch.once-each", sdk.CapKernels|sdk.CapGrids,
		"Every thread of a long grid runs exactly once, whatever the size of its blocks.", func(t *harness.Trial) {
			s, k, threads := t.Stream(), t.Probe("bp_axpy"), uint32(blockLimit(t))
			shapes := [][2]uint32{{3, threads}, {1<<16 + 1, 3}, {17_000, min(threads, 256)}, {257, 33}, {1, 1}, {7, threads - threads/3}, {1025, 1}}
			for i := range t.Rounds(2, len(shapes)) {
				grid, block := probes.Line(uint32(min(int64(shapes[i][0]), gridLimit(t, 0)))), probes.Line(shapes[i][1])
				t.Apart(fmt.Sprintf("%v blocks of %v threads", grid, block), func(t *harness.Trial) {
					n := grid.Count() * block.Count()
					ramp := sample.Series(n, func(i int) float32 { return float32(i + 1) })
					y, x := t.MemoryWith(s, make([]byte, len(ramp)+small)), t.MemoryWith(s, append(ramp, sample.Repeat(small, 1)...))
					l := probes.Axpy(k, y, x, 1)
					l.Grid, l.Block = grid, block
					check.OK(t.Launch(s, l))
					harness.ExpectValues[float32](t, s, "y", y, append(ramp, make([]byte, small)...))
				})
			}
		}),
	// No output could have an element for each thread, so the kernel shows that it ran by failing.
	harness.Rule("backend.launch.huge-grid", sdk.CapKernels|sdk.CapGrids,
		"A grid runs also if its threads or its blocks are too many to count in 32 bits.", func(t *harness.Trial) {
			s, k := t.Stream(), t.Probe("bp_fail")
			for _, shape := range [][2]sdk.Dim{{{X: 1 << 12, Y: 1 << 12, Z: 1}, probes.Line(256)},
				{{X: 1 << 11, Y: 1 << 11, Z: 1 << 10}, probes.Line(1)},
				{{X: 1 << 12, Y: 1 << 11, Z: 1}, probes.Line(256)}} {
				if shape[1].Count() <= blockLimit(t) && min(gridLimit(t, 0), gridLimit(t, 1), gridLimit(t, 2)) >= 1<<12 {
					err := t.Refusal(s, t.Launch(s, &sdk.Launch{Kernel: k, Grid: shape[0], Block: shape[1]}))
					check.That(err != nil, "%v blocks of %v threads of bp_fail did not fail", shape[0], shape[1])
				}
			}
		}).With(feature.FailKernel).Slowly(),
	harness.Rule("backend.launch.not-finite", sdk.CapKernels,
		"A kernel computes with NaN and infinity as IEEE 754 says, also when its scalar is zero.", func(t *harness.Trial) {
			s, k := t.Stream(), t.Probe("bp_axpy")
			values := []float32{1, 0, float32(math.Inf(1)), float32(math.NaN()), -2}
			x := t.MemoryWith(s, sample.Series(probes.Elements, func(i int) float32 { return values[i%len(values)] }))
			for _, a := range values {
				y := t.MemoryWith(s, probes.Ramp(1))
				check.OK(t.Launch(s, probes.Axpy(k, y, x, a)))
				got := t.Contents(s, y)
				for i := range len(values) {
					has, want := sample.FloatAt(got[4*i:], dlpack.Float32), float32(i)+a*values[i]
					check.That(fmt.Sprint(has) == fmt.Sprint(want), "%d + %v × %v gave %v, not %v", i, a, values[i], has, want)
				}
			}
		}),
	harness.Rule("backend.launch.beyond-shared", sdk.CapKernels|sdk.CapGrids,
		"A launch that asks for more shared memory than the device declares gets it, or is refused.", func(t *harness.Trial) {
			s, k, out := t.Stream(), t.Probe("bp_shared"), t.Memory(4)
			limit, _ := t.Info.Properties.Int(sdk.PropMaxSharedBytes)
			n := uint32(cmp.Or(limit, 16<<10)/4 + 1)
			l := probes.Alone(k, sdk.Arg{Region: out}, sdk.Arg{Bits: uint64(n)})
			fitting := probes.Alone(k, sdk.Arg{Region: out}, sdk.Arg{Bits: uint64(n - 1)})
			fitting.SharedBytes = 4 * (n - 1)
			// A launch that fits comes before every other try, so a backend that remembers either verdict shows it.
			for i, bytes := range []uint32{4 * n, 4 * n, 1 << 31, math.MaxUint32, 4 * n, 1 << 31, 4 * n} {
				if i%2 == 0 {
					t.Set(s, out, 0)
					t.ExpectLaunch(s, "the sum of a launch that fits", fitting, sample.Filled(4, uint32(uint64(n)*uint64(n-1)/2), 4))
				}
				l.SharedBytes = bytes
				var err error
				if (i == 4 || i == 5) && t.Has(sdk.CapCapture) {
					err = t.TryAsGraph(s, func() error { return t.Launch(s, l) })
				} else {
					err = t.Refusal(s, t.Launch(s, l))
				}
				check.That(!errors.Is(err, sdk.ErrWorkFailed), "a launch with %d bytes of shared memory was accepted, and gave %v", l.SharedBytes, err)
				if err == nil {
					check.That(l.SharedBytes == 4*n || limit == 0, "a launch with %d bytes of shared memory succeeded", l.SharedBytes)
					harness.ExpectValues[uint32](t, s, "the sum", out, sample.Filled(4, uint32(uint64(n)*uint64(n+1)/2), 4))
				}
			}
			t.NewKit().Round(0)
		}).With(feature.SharedKernel),

	probeRule("kernels", harness.Core, "A backend with kernels has the probes bp_wide and bp_skip.", func(t *harness.Trial, m sdk.Module) {
		check.That(t.ProbeOf(m, "bp_wide") != t.ProbeOf(m, "bp_skip"), "two kernels have one handle")
	}).With(feature.KernelProbes),
	probeRule("grids", sdk.CapGrids, "A backend with grids has the probe bp_index, and bp_shared if it declares shared memory.",
		func(t *harness.Trial, m sdk.Module) { t.ProbeOf(m, "bp_index") }).With(feature.GridProbes),
	probeRule("launch-attributes", harness.Core, "A backend with the extension for launches has the probe bp_struct.",
		func(t *harness.Trial, m sdk.Module) { t.ProbeOf(m, "bp_struct") }).With(feature.ExtendedLaunches).With(feature.LaunchProbes),
	probeRule("growing-memory", sdk.CapGrids, "A backend with grids, addresses and growing memory has the probe bp_gather.",
		func(t *harness.Trial, m sdk.Module) { t.ProbeOf(m, "bp_gather") }).
		With(feature.DeviceAddresses).With(feature.GrowingMemory).With(feature.MemoryProbes),
}
