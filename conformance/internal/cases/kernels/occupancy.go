package kernels

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/conformance/internal/feature"
	"github.com/backplane/backplane/conformance/internal/harness"
	"github.com/backplane/backplane/conformance/internal/probes"
	"github.com/backplane/backplane/conformance/internal/sample"
	"github.com/backplane/backplane/dlpack"
	"github.com/backplane/backplane/sdk"
)

// declares reports whether the device has a property of that key that is not zero.
func declares(t *harness.Trial, key string) bool {
	value, _ := t.Info.Properties.Int(key)
	return value != 0
}

// residentBlocks returns how many blocks of k with that shape the whole device holds at once, or zero if that is unknown.
func residentBlocks(t *harness.Trial, k sdk.Kernel, block sdk.Dim, shared int64) uint32 {
	units, _ := t.Info.Properties.Int(sdk.PropComputeUnits)
	info := check.Get(harness.Ask(t, sdk.OpDescribeKernel, sdk.BlockShape{Threads: int64(block.Count()), SharedBytes: shared}, uint64(k)))
	return uint32(units * info.BlocksPerUnit)
}

// checkCooperative checks that a cooperative grid of blocks of that shape may have exactly what is resident.
func checkCooperative(t *harness.Trial, s sdk.Stream, k sdk.Kernel, block sdk.Dim, shared int64, args ...sdk.Arg) {
	resident := residentBlocks(t, k, block, shared)
	check.During(fmt.Sprintf("with blocks of %v and %d shared bytes, of which %d are resident", block, shared, resident), func() {
		check.That(resident > 0, "the device has cooperative launches, and no room for a block")
		launch := func(grid sdk.Dim) error {
			return launchWith(t, s, &sdk.Launch{Kernel: k, Grid: grid, Block: block, SharedBytes: uint32(shared), Args: args},
				sdk.LaunchAttributes{Cooperative: true})
		}
		for _, grid := range []sdk.Dim{probes.Line(2 * resident), probes.Line(resident + 1), {X: resident, Y: 2, Z: 1},
			{X: resident, Y: 1, Z: 2}} {
			t.ExpectMalformed(s, fmt.Sprint("a cooperative grid of ", grid), launch(grid))
		}
		check.OK(t.Refusal(s, launch(probes.Line(resident))))
		t.ExpectMalformed(s, "a cooperative grid that is too large, after one that fits,", launch(probes.Line(resident+1)))
	})
}

// expectNotRun checks that the device refuses l, both on a stream and in a capture, and does not take it for failed work.
func expectNotRun(t *harness.Trial, s sdk.Stream, what string, l *sdk.ExtendedLaunch) {
	queue := func() error { return t.QueueCall(s, l.Encode()) }
	judge := func(how string, err error) {
		check.That(err != nil && !errors.Is(err, sdk.ErrDeviceLost) && !errors.Is(err, sdk.ErrWorkFailed),
			"%s %s, of %v blocks with %+v, gave %v", how, what, l.Grid, l.LaunchAttributes, err)
	}
	judge("queueing", t.Refusal(s, queue()))
	if t.Has(sdk.CapCapture) {
		judge("capturing", t.TryAsGraph(s, queue))
	}
	if t.Rand.IntN(4) == 0 {
		t.ExpectHarmless(s, what, queue)
	}
}

// checkNotResident asks for more blocks to run together than the device holds, in each combination of attributes. No probe
// can tell which attributes it has, so these refusals are what shows that a backend has dropped none.
func checkNotResident(t *harness.Trial, s sdk.Stream, k sdk.Kernel) {
	block := probes.Line(32)
	resident := residentBlocks(t, k, block, 0)
	if resident == 0 || 4*int64(resident) > min(gridLimit(t, 0), gridLimit(t, 1), gridLimit(t, 2)) {
		return
	}
	for _, a := range everyAttribute() {
		l := &sdk.ExtendedLaunch{Launch: sdk.Launch{Kernel: k, Grid: sdk.Dim{X: 4 * resident, Y: 3, Z: 2}, Block: block}, LaunchAttributes: a}
		if a.Check(t.Info.Properties, l.Grid) != nil {
			continue
		}
		if a.Cooperative {
			expectNotRun(t, s, "a grid that cannot be resident", l)
		} else { // The limit is for cooperative launches alone, also when one of them came just before.
			check.During(fmt.Sprintf("a launch of %v blocks with %+v", l.Grid, a), func() { check.OK(t.Refusal(s, t.QueueCall(s, l.Encode()))) })
		}
		if a.Cluster == probes.Line(1) {
			for dimension := range 3 {
				l.Grid = along(dimension, 2*resident)
				l.Cluster = l.Grid
				expectNotRun(t, s, "a cluster that cannot be resident", l)
			}
		}
	}
	if declares(t, sdk.PropCooperativeLaunch) && t.HasFeature(feature.StructKernel) {
		l := withStructs(t.Probe("bp_struct"), t.Memory(structSize), sample.Noise(structSize, 1))
		l.Grid, l.Cooperative = probes.Line(2*residentBlocks(t, l.Kernel, l.Block, 0)+1), true
		expectNotRun(t, s, "a grid with structs that cannot be resident", l)
	}
}

// expectNoRoom checks that a compute unit is not said to hold a block that is beyond the limits of k or of the device.
func expectNoRoom(t *harness.Trial, k sdk.Kernel, limits sdk.KernelInfo) {
	var shapes []sdk.BlockShape
	if limits.MaxBlockThreads > 0 {
		shapes = append(shapes, sdk.BlockShape{Threads: 1<<16 + 32}, sdk.BlockShape{Threads: 1<<32 + 32})
	}
	if shared, _ := t.Info.Properties.Int(sdk.PropMaxSharedBytes); shared > 0 && t.Info.Accelerator {
		shapes = append(shapes, sdk.BlockShape{Threads: 32, SharedBytes: 16 * shared})
	}
	for _, shape := range shapes {
		if shape.Threads > limits.MaxBlockThreads || shape.SharedBytes > 0 {
			info, err := harness.Ask(t, sdk.OpDescribeKernel, shape, uint64(k))
			check.That(err != nil || info.BlocksPerUnit == 0, "a compute unit is said to hold %d blocks of %+v", info.BlocksPerUnit, shape)
		}
	}
}

// bounds are the launch bounds and the static shared memory of a kernel.
type bounds struct{ threads, shared int64 }

// boundedCUDA is a kernel with bounds, which stores how many threads its block has.
const boundedCUDA = `extern "C" __global__ void __launch_bounds__(%d) %s(unsigned *out) {
  __shared__ char room[%d];
  volatile char *at = room + threadIdx.x;
  *at = 7, *out = *at - 7 + blockDim.x;
}
`

// checkKernelLimits describes and launches two kernels of one module, and then those of a module in which they have changed
// places. A backend that keeps limits by the module, by the name or past an unload gives those of the wrong kernel.
func checkKernelLimits(t *harness.Trial) {
	s, out, names := t.Stream(), t.Memory(4), []string{"store", "store2"}
	for _, pair := range [][]bounds{{{64, 8192}, {128, 1024}}, {{128, 1024}, {64, 40960}}} {
		t.Apart(fmt.Sprintf("for kernels with %+v", pair), func(t *harness.Trial) {
			code := ""
			for i, b := range pair {
				code += fmt.Sprintf(boundedCUDA, b.threads, names[i], b.shared)
			}
			m := t.Load(probes.Source(sdk.FormatCUDA, code))
			for i, b := range pair {
				checkBounded(t, s, check.Get(t.Kernel(m, names[i], []sdk.Param{sdk.Out(dlpack.Uint32)})), b, out)
			}
		})
	}
}

// checkBounded checks the description of a kernel of boundedCUDA, and launches the kernel at its limits and past them.
func checkBounded(t *harness.Trial, s sdk.Stream, k sdk.Kernel, b bounds, out sdk.Region) {
	info := describeKernel(t, k, 32)
	check.That(cmp.Or(info.MaxBlockThreads, b.threads) == b.threads && cmp.Or(info.StaticSharedBytes, b.shared) == b.shared,
		"the description of the kernel with %+v is %+v", b, info)
	l := probes.Alone(k, sdk.Arg{Region: out})
	for _, launch := range []func() error{
		func() error { return t.Launch(s, l) }, func() error { return launchWith(t, s, l, sdk.LaunchAttributes{}) },
	} {
		l.Block.X, l.SharedBytes = uint32(2*b.threads), 0
		t.Set(s, out, 0)
		if err := t.Refusal(s, launch()); err == nil {
			harness.ExpectValues[uint32](t, s, "the threads of a block beyond the kernel's bounds", out, sample.Filled(4, l.Block.X, 4))
		}
		l.Block.X, l.SharedBytes = uint32(b.threads), uint32(info.MaxSharedBytes)
		check.OK(launch())
		harness.ExpectValues[uint32](t, s, "the output at the kernel's limits", out, sample.Filled(4, l.Block.X, 4))
	}
	if declares(t, sdk.PropCooperativeLaunch) {
		checkCooperative(t, s, k, probes.Line(32), 0, l.Args...)
	}
	later := describeKernel(t, k, 32)
	check.That(later == info, "the kernel was described as %+v, and after its launches as %+v", info, later)
}
