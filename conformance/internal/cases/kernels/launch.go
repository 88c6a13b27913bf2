package kernels

import (
	"cmp"
	"fmt"
	"math"

	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/conformance/internal/feature"
	"github.com/backplane/backplane/conformance/internal/harness"
	"github.com/backplane/backplane/conformance/internal/probes"
	"github.com/backplane/backplane/conformance/internal/sample"
	"github.com/backplane/backplane/sdk"
)

// blockLimit returns the most threads of a block that the suite tries.
func blockLimit(t *harness.Trial) int { return min(cmp.Or(t.Info.MaxBlockThreads, 4096), 4096) }

// along returns a grid or a block that has n in the given dimension, and 1 in the others.
func along(dimension int, n uint32) sdk.Dim {
	d := [3]uint32{1, 1, 1}
	d[dimension] = n
	return sdk.Dim{X: d[0], Y: d[1], Z: d[2]}
}

// An expectation checks that a launch's output holds want, and shows a difference in the output's own type.
type expectation func(t *harness.Trial, s sdk.Stream, what string, out sdk.Region, want []byte)

// checkInFlight has three launches of one kernel queued at once, first behind a gate and then in a graph. Each launch
// is overwritten as soon as it is queued. A backend that keeps the caller's arguments, or has one set for each kernel,
// gives the wrong results.
//
// The function launch returns a launch that writes size bytes to out, and those bytes.
func checkInFlight(t *harness.Trial, s sdk.Stream, size int64, expect expectation,
	launch func(out sdk.Region, round int) (*sdk.Launch, []byte)) {
	outs, elsewhere := []sdk.Region{t.Memory(size), t.Memory(size), t.Memory(size)}, t.Memory(size)
	var wants [][]byte
	queue := func() {
		for _, out := range outs {
			l, want := launch(out, len(wants))
			check.OK(t.Launch(s, l))
			probes.Spoil(l, l.Kernel, elsewhere)
			l.SharedBytes = 0
			wants = append(wants, want)
		}
	}
	expectOutputs := func(what string) {
		for i, out := range outs {
			expect(t, s, fmt.Sprintf("the output of %s launch number %d", what, i), out, wants[len(wants)-len(outs)+i])
		}
	}
	open := t.Gate(s)
	queue()
	open()
	expectOutputs("held")
	if t.Has(sdk.CapCapture) {
		t.RunAsGraph(s, queue)
		expectOutputs("captured")
	}
}

// checkMoreShared has a new kernel ask for more shared memory than it has had. A backend may set the kernel up anew for that. It
// must not wait for the stream then, nor keep a lower limit from a question about a smaller block.
func checkMoreShared(t *harness.Trial, s sdk.Stream, out sdk.Region, limit int64) {
	k := t.Probe("bp_iota")
	launch := func(bytes int64) *sdk.Launch {
		l := probes.Iota(k, out, uint32(bytes))
		l.SharedBytes = uint32(bytes)
		return l
	}
	t.ExpectLaunch(s, "the output with no shared memory", launch(0), probes.Counting(0))
	t.MeasurePace()
	open, issued := t.Gate(s), t.Issued()
	for _, bytes := range []int64{limit / 4, limit} {
		t.Promptly(fmt.Sprintf("a launch with %d bytes of shared memory", bytes), func() { check.OK(t.Launch(s, launch(bytes))); issued() })
	}
	open()
	harness.ExpectValues[uint32](t, s, "the output with the most shared memory", out, probes.Counting(uint32(limit)))
	if t.HasFeature(feature.KernelInfo) {
		check.Get(harness.Ask(t, sdk.OpDescribeKernel, sdk.BlockShape{Threads: 1, SharedBytes: limit / 4}, uint64(k)))
		t.ExpectLaunch(s, "the output after a question about a smaller block", launch(limit/2), probes.Counting(uint32(limit/2)))
	}
}

// Launches checks the corners of a launch: extreme arguments, offsets, shapes and shared memory.
var Launches = []harness.Case{
	harness.Rule("backend.launch.scalar-values", sdk.CapKernels,
		"Scalars arrive whole at the ends of their ranges, and when they are zero.", func(t *harness.Trial) {
			s, m := t.Stream(), t.ProbeModule()
			p, iota, counts := findScalarProbe(t, m), t.ProbeOf(m, "bp_iota"), t.Memory(small)
			values := []scalars{
				{math.MinInt8, math.MinInt64, 0x8000, -math.MaxFloat64, math.MinInt32, -math.MaxFloat32},
				{},
				{math.MaxInt8, 1<<53 - 1, math.MaxUint16, math.SmallestNonzeroFloat64, math.MaxInt32, 1e-30},
				{-1, -1, 1, math.Copysign(0, -1), -1, float32(math.Inf(1))},
				{1, 1 << 31, 0x100, math.Pi, 1<<24 + 1, 1.0 / 3},
				{1, 1<<32 + 1<<31, 0x100, math.Nextafter(math.Pi, 4), 1<<24 + 1, 1.0 / 3}, // It differs from the last in few bits.
			}
			for first := 0; first < len(values); first += 3 {
				checkInFlight(t, s, p.size(), p.expect, func(out sdk.Region, round int) (*sdk.Launch, []byte) {
					return p.launch(out, values[(first+round)%len(values)])
				})
			}
			// A backend may send only the arguments that differ from the last launch's, so each of these differs in little.
			v, out := scalars{}, t.Memory(p.size())
			for _, change := range []func(){
				func() {}, func() { v.f = float32(math.Copysign(0, -1)) }, func() { v.d = math.Copysign(0, -1) }, func() { v.f = 0 },
				func() { v.d = 0 }, func() { v.b = 1 << 32 }, func() { v.b = 1 << 52 }, func() { v.c = 1 << 8 }, func() { v.e = 1 << 16 },
				func() { v.a = math.MinInt8 }, func() { v.d = 1 }, func() { v.d = math.Nextafter(1, 2) }, func() { v.f = 1 },
				func() { v.f = math.Nextafter32(1, 2) }, func() { v = scalars{} },
			} {
				change()
				l, want := p.launch(out, v)
				check.OK(t.Launch(s, l))
				p.expect(t, s, fmt.Sprintf("what the kernel stored of %+v", v), out, want)
			}
			for _, start := range []uint32{1 << 31, 0, math.MaxUint32 - probes.Elements} {
				t.ExpectLaunch(s, fmt.Sprint("the numbers from ", start), probes.Iota(iota, counts, start), probes.Counting(start))
			}
		}),
	harness.Rule("backend.launch.arithmetic-stays", sdk.CapKernels,
		"No work changes how later kernels round, or what they make of subnormal numbers.", checkArithmeticStays),
	harness.Rule("backend.launch.offsets", sdk.CapKernels,
		"Buffer arguments may start at any offset that their type and the declared alignment allow.", func(t *harness.Trial) {
			s, k := t.Stream(), t.Probe("bp_axpy")
			offsets := []int64{4, 0, 8, 12, 16, 36, 128, 260, small + 4, 1<<16 + 4, 1 << 20}
			size := t.Aligned(1<<20) + 2*small
			ys, xs := t.Arena(s, size, 1), t.Arena(s, size, 2)
			for i := range t.Rounds(2, 2*len(offsets)) {
				y, x := t.Aligned(offsets[i%len(offsets)]), t.Aligned(harness.Pick(t, offsets...))
				check.OK(t.Write(t.Ctx, s, ys.Slice(y, small), probes.Ramp(1)))
				check.OK(t.Write(t.Ctx, s, xs.Slice(x, small), probes.Ramp(2)))
				check.OK(t.Launch(s, probes.Axpy(k, ys.Slice(y, small), xs.Slice(x, small), float32(i))))
				copy(ys.Mirror[y:], probes.Ramp(float32(1+2*i)))
				check.During(fmt.Sprintf("with y at offset %d and x at %d", y, x), func() { t.ExpectAround(s, ys, y, small) })
			}
		}),
	harness.Rule("backend.launch.owns-nothing", sdk.CapKernels,
		"A launch neither changes nor keeps its caller's struct, so that can be used again at once.", func(t *harness.Trial) {
			s, m := t.Stream(), t.ProbeModule()
			k, empty := t.ProbeOf(m, "bp_iota"), t.ProbeOf(m, "bp_empty")
			at := t.Aligned(small)
			outs, elsewhere := t.MemoryWith(s, make([]byte, 4*at)), t.Zeroed(s)
			l := probes.Iota(k, elsewhere, 0)
			open := t.Gate(s)
			for i := range int64(4) {
				l.Args[0].Region, l.Args[1].Bits = outs.Slice(i*at, small), uint64(i)
				before := fmt.Sprint(*l)
				check.OK(t.Launch(s, l))
				check.That(fmt.Sprint(*l) == before, "the launch was %s, and is %v after the call", before, *l)
			}
			probes.Spoil(l, empty, elsewhere)
			open()
			for i := range int64(4) {
				t.Expect(s, fmt.Sprintf("the output of launch number %d", i), outs.Slice(i*at, small), probes.Counting(uint32(i)))
			}
			t.Expect(s, "a buffer that no launch was given", elsewhere, sample.Repeat(small, 0))
		}),
	harness.Rule("backend.launch.geometries", sdk.CapKernels|sdk.CapGrids,
		"Grids and blocks of every shape run, up to the declared threads of a block.", func(t *harness.Trial) {
			s, k, limit := t.Stream(), t.Probe("bp_grid"), blockLimit(t)
			largest := sdk.Dim{X: uint32(min(limit, 16)), Y: uint32(min(max(limit/16, 1), 16)), Z: uint32(max(limit/256, 1))}
			shapes := [][2]sdk.Dim{{probes.Line(2), largest}, {probes.Line(1), probes.Line(1)}, {{X: 16, Y: 16, Z: 16}, probes.Line(1)}}
			for i := range 9 {
				shapes = append(shapes, [2]sdk.Dim{along(i%3, 7), along(i/3, uint32(min(limit, 3)))})
			}
			random := func() sdk.Dim {
				return sdk.Dim{
					X: harness.Pick[uint32](t, 1, 2, 3, 11, 16), Y: harness.Pick[uint32](t, 1, 1, 2, 5), Z: harness.Pick[uint32](t, 1, 1, 2, 3),
				}
			}
			for len(shapes) < 40 {
				if block := random(); block.Count() <= limit {
					shapes = append(shapes, [2]sdk.Dim{random(), block})
				}
			}
			out := t.Memory(4*240*240 + 64)
			checkInFlight(t, s, 4*24, harness.ExpectValues[uint32], func(out sdk.Region, round int) (*sdk.Launch, []byte) {
				grid, block := along(round%3, 6), along(round/3, 4)
				return probes.OverGrid(k, grid, block, out), probes.Coordinates(grid, block)
			})
			for i := range t.Rounds(3, len(shapes)) {
				grid, block := shapes[i][0], shapes[i][1]
				want := append(probes.Coordinates(grid, block), sample.Repeat(64, 0xFF)...)
				t.Set(s, out, 0xFF)
				check.OK(t.Launch(s, probes.OverGrid(k, grid, block, out)))
				t.Expect(s, fmt.Sprintf("the output of %v blocks of %v threads", grid, block), out.Slice(0, int64(len(want))), want)
			}
		}),
	harness.Rule("backend.launch.declared-shared", sdk.CapKernels|sdk.CapGrids,
		"A launch may ask for as much shared memory as the device declares, whether or not its kernel uses it.", func(t *harness.Trial) {
			s, k, out := t.Stream(), t.Probe("bp_iota"), t.Memory(small)
			limit, _ := t.Info.Properties.Int(sdk.PropMaxSharedBytes)
			for i, bytes := range []int64{min(limit, 4), limit, limit / 2, 0} {
				l := probes.Iota(k, out, uint32(i))
				l.SharedBytes = uint32(bytes)
				t.ExpectLaunch(s, fmt.Sprintf("the output with %d bytes of shared memory", bytes), l, probes.Counting(uint32(i)))
			}
			if limit == 0 {
				return
			}
			checkMoreShared(t, s, out, limit)
			l := probes.Iota(k, out, 0)
			l.SharedBytes = 1 << 31
			t.ExpectHarmless(s, "a launch with 2 GiB of shared memory", func() error { return t.Launch(s, l) })
			if t.HasFeature(feature.KernelInfo) {
				info := describeKernel(t, k, 256)
				check.That(cmp.Or(info.MaxSharedBytes, limit) >= limit && cmp.Or(info.MaxBlockThreads, 256) >= 256,
					"the kernel has run with %d shared bytes and 256 threads, and its description is %+v", limit, info)
			}
		}),
	// The sizes lie just past the points at which a count of blocks outgrows 8, 10, 15 and 16 bits. The kernel adds to
	// its output, so a thread that runs twice shows as well as one that does not run.
	harness.Rule("backend.launch.large-grids", sdk.CapKernels|sdk.CapGrids,
		"Every thread of a large grid runs exactly once, up to the declared limits.", func(t *harness.Trial) {
			t.OpenWindow(4 << 20)
			s, k, limit := t.Stream(), t.Probe("bp_index"), uint32(blockLimit(t))
			shapes := [][2]sdk.Dim{
				{probes.Line(3), probes.Line(limit)}, {probes.Line(17_000), probes.Line(min(limit, 256))}, {{X: 300, Y: 300, Z: 3}, probes.Line(2)},
				{probes.Line(1), probes.Line(limit - limit/3)},
			}
			for dimension := range gridKeys {
				most := uint32(min(gridLimit(t, dimension), 1<<20+1))
				for _, n := range []uint32{most, 1 << 16, 1<<16 + 1, 1<<15 + 1, 1025, 257} {
					shapes = append(shapes, [2]sdk.Dim{along(dimension, min(n, most)), probes.Line(harness.Pick[uint32](t, 1, 3))})
				}
			}
			for i := range t.Rounds(5, len(shapes)) {
				grid, block := shapes[i][0], shapes[i][1]
				t.Apart(fmt.Sprintf("%v blocks of %v threads", grid, block), func(t *harness.Trial) {
					n := grid.Count() * block.Count()
					out := t.Memory(4*int64(n) + small)
					t.Set(s, out, 0)
					check.OK(t.Launch(s, probes.OverGrid(k, grid, block, out)))
					t.Expect(s, "the output", out, append(sample.Series(n, func(i int) uint32 { return uint32(i + 1) }), make([]byte, small)...))
				})
			}
		}).With(feature.IndexKernel),
	harness.Rule("backend.launch.many-parameters", sdk.CapKernels,
		"A kernel can have 64 parameters, queued and in a graph.", func(t *harness.Trial) {
			s, k := t.Stream(), t.Probe("bp_wide")
			var inputs [sdk.MaxParams]sdk.Region
			for i := 2; i < sdk.MaxParams; i += 2 {
				at := t.Aligned(4) * int64(i%4)
				inputs[i] = t.Store(s, t.Memory(at+4).Slice(at, 4), sample.Filled(4, uint32(1000+i), 4))
			}
			checkInFlight(t, s, 4*(sdk.MaxParams-1), harness.ExpectValues[uint32], func(out sdk.Region, round int) (l *sdk.Launch, want []byte) {
				l = probes.Alone(k, sdk.Arg{Region: out})
				for i := 1; i < sdk.MaxParams; i++ {
					other := 2 + (i+2*round)%(sdk.MaxParams-2)
					arg, value := sdk.Arg{Region: inputs[other]}, uint32(1000+other)
					if i%2 == 1 {
						value = t.Rand.Uint32()
						arg = sdk.Arg{Bits: uint64(value)}
					}
					l.Args, want = append(l.Args, arg), append(want, sample.Filled(4, value, 4)...)
				}
				return l, want
			})
		}).With(feature.WideKernel),
	harness.Rule("backend.launch.empty-buffer", sdk.CapKernels,
		"A kernel runs with an empty buffer, and the arguments after it keep their places.", func(t *harness.Trial) {
			s, k, out := t.Stream(), t.Probe("bp_skip"), t.Memory(4)
			check.OK(t.Launch(s, probes.Alone(k, sdk.Arg{}, sdk.Arg{Region: out}, sdk.Arg{Bits: 7})))
			t.Expect(s, "the output", out, sample.Filled(4, 7, 4))
			if t.Has(sdk.CapCapture) {
				t.RunAsGraph(s, func() { check.OK(t.Launch(s, probes.Alone(k, sdk.Arg{}, sdk.Arg{Region: out}, sdk.Arg{Bits: 8}))) })
				t.Expect(s, "the output of a graph", out, sample.Filled(4, 8, 4))
			}
		}).With(feature.SkipKernel),
	harness.Rule("backend.launch.shared-memory", sdk.CapKernels,
		"A kernel gets the shared memory that its launch asks for, up to the declared limit.", func(t *harness.Trial) {
			s, k, out := t.Stream(), t.Probe("bp_shared"), t.Memory(4)
			limit, _ := t.Info.Properties.Int(sdk.PropMaxSharedBytes)
			most := uint32(cmp.Or(limit, 16<<10) / 4)
			for i, n := range []uint32{1, most, min(most, 48<<8+1), 100, most - 1} {
				l := probes.Alone(k, sdk.Arg{Region: out}, sdk.Arg{Bits: uint64(n)})
				l.SharedBytes = 4 * n
				if i >= 3 && t.Has(sdk.CapCapture) {
					t.RunAsGraph(s, func() { check.OK(t.Launch(s, l)) })
				} else {
					check.OK(t.Launch(s, l))
				}
				harness.ExpectValues[uint32](t, s, fmt.Sprintf("the sum of %d words", n), out, sample.Filled(4, uint32(uint64(n)*uint64(n+1)/2), 4))
			}
			streams := t.Streams(3)
			check.Together(len(streams), func(thread int) {
				checkInFlight(t, streams[thread], 4, harness.ExpectValues[uint32], func(out sdk.Region, round int) (*sdk.Launch, []byte) {
					n := most >> (round % 3 * (thread + 1))
					l := probes.Alone(k, sdk.Arg{Region: out}, sdk.Arg{Bits: uint64(n)})
					l.SharedBytes = 4 * n
					return l, sample.Filled(4, uint32(uint64(n)*uint64(n+1)/2), 4)
				})
			})
		}).With(feature.SharedKernel),
}
