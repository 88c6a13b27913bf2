package kernels

import (
	"cmp"
	"encoding/binary"
	"slices"

	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/conformance/internal/feature"
	"github.com/backplane/backplane/conformance/internal/harness"
	"github.com/backplane/backplane/conformance/internal/probes"
	"github.com/backplane/backplane/conformance/internal/sample"
	"github.com/backplane/backplane/sdk"
)

// launchWith queues a launch with attributes on s, and returns the backend's error.
func launchWith(t *harness.Trial, s sdk.Stream, l *sdk.Launch, attributes sdk.LaunchAttributes) error {
	return t.QueueCall(s, (&sdk.ExtendedLaunch{Launch: *l, LaunchAttributes: attributes}).Encode())
}

// describeKernel returns the limits of k, and its occupancy with blocks of so many threads.
func describeKernel(t *harness.Trial, k sdk.Kernel, threads int64) sdk.KernelInfo {
	return check.Get(harness.Ask(t, sdk.OpDescribeKernel, sdk.BlockShape{Threads: threads}, uint64(k)))
}

// attributesByProperty has each attribute of a launch, under the property by which a device declares it.
var attributesByProperty = map[string]sdk.LaunchAttributes{
	sdk.PropCooperativeLaunch: {Cooperative: true}, sdk.PropDependentLaunch: {Dependent: true},
	sdk.PropClusterLaunch: {Cluster: probes.Line(2)},
}

// ExtendedLaunches checks the extension for structs, attributes and occupancy, and calls of library functions.
var ExtendedLaunches = []harness.Case{
	harness.Rule("backend.launch.structs", sdk.CapKernels,
		"A kernel gets each struct whole, as it was when the launch was queued or captured.", func(t *harness.Trial) {
			const size = probes.SmallStruct + 4 + probes.LargeStruct
			s, k, outs := t.Stream(), t.Probe("bp_struct"), []sdk.Region{t.Memory(size), t.Memory(size)}
			for round := range t.Rounds(4, 20) {
				want := func(i int) []byte { return sample.Noise(size, byte(2*round+i)) }
				queue := func() {
					for i, out := range outs {
						a, b, c := want(i)[:probes.SmallStruct], want(i)[probes.SmallStruct:], want(i)[probes.SmallStruct+4:]
						l := probes.Alone(k, sdk.Arg{Region: out}, sdk.Arg{}, sdk.Arg{Bits: uint64(binary.LittleEndian.Uint32(b))}, sdk.Arg{})
						check.OK(t.QueueCall(s, (&sdk.ExtendedLaunch{Launch: *l, Structs: [][]byte{nil, a, nil, c}}).Encode()))
					}
				}
				t.HeldOrCaptured(s, queue)
				for i, out := range outs {
					t.Expect(s, "what the kernel stored", out, want(i))
				}
			}
		}).With(feature.ExtendedLaunches).With(feature.StructKernel),
	harness.Rule("backend.launch.attributes", sdk.CapKernels,
		"A launch with an attribute runs if the device declares it, and is refused if not.", func(t *harness.Trial) {
			s, k, out := t.Stream(), t.Probe("bp_iota"), t.Memory(small)
			for key, attributes := range attributesByProperty {
				t.Set(s, out, 0)
				t.Sync(s) // A dependent launch need not wait for it.
				err := cmp.Or(launchWith(t, s, probes.Iota(k, out, 3), attributes), t.SyncStream(t.Ctx, s))
				want := probes.Counting(3)
				if declared, _ := t.Info.Properties.Int(key); declared == 0 {
					check.Refused("a launch that needs "+key, err, sdk.ErrUnsupported)
					want, err = sample.Repeat(small, 0), nil
				}
				check.OK(err)
				t.Expect(s, "the output of a launch that needs "+key, out, want)
			}
		}).With(feature.ExtendedLaunches),
	harness.Rule("backend.launch.malformed", sdk.CapKernels,
		"A launch whose payload is cut short or too long is refused, and writes nothing.", func(t *harness.Trial) {
			s, k := t.Stream(), t.Probe("bp_iota")
			out := t.Zeroed(s)
			whole := (&sdk.ExtendedLaunch{Launch: *probes.Iota(k, out, 1)}).Encode
			for _, payload := range [][]byte{whole().Payload[:8], whole().Payload[:len(whole().Payload)-1], append(whole().Payload, 0)} {
				c := whole()
				c.Payload = payload
				t.ExpectMalformed(s, "a launch with a payload of the wrong length", t.QueueCall(s, c))
			}
			t.Expect(s, "the output", out, sample.Repeat(small, 0))
		}).With(feature.ExtendedLaunches),
	harness.Rule("backend.launch.occupancy", sdk.CapKernels|sdk.CapGrids,
		"A kernel's limits fit the device's, and its occupancy is what bounds a cooperative grid.", func(t *harness.Trial) {
			s, k := t.Stream(), t.Probe("bp_empty")
			few, many := describeKernel(t, k, 64), describeKernel(t, k, 256)
			check.That(many.MaxBlockThreads <= int64(cmp.Or(t.Info.MaxBlockThreads, 1<<30)),
				"the kernel takes blocks of %d, and the device of %d", many.MaxBlockThreads, t.Info.MaxBlockThreads)
			check.That(slices.Min([]int64{many.Registers, many.LocalBytes, many.StaticSharedBytes, many.MaxSharedBytes}) >= 0,
				"the kernel's description is %+v", many)
			check.That(few.BlocksPerUnit >= many.BlocksPerUnit,
				"a compute unit holds %d blocks of 64 threads, and %d of 256", few.BlocksPerUnit, many.BlocksPerUnit)
			units, _ := t.Info.Properties.Int(sdk.PropComputeUnits)
			if declared, _ := t.Info.Properties.Int(sdk.PropCooperativeLaunch); declared != 0 {
				resident := uint32(units * many.BlocksPerUnit)
				check.That(resident > 0, "the device has cooperative launches, and no room for a block")
				launch := func(blocks uint32) error {
					return launchWith(t, s, &sdk.Launch{Kernel: k, Grid: probes.Line(blocks), Block: probes.Line(256)},
						sdk.LaunchAttributes{Cooperative: true})
				}
				t.ExpectMalformed(s, "a cooperative grid of twice what is resident", launch(2*resident))
				check.OK(launch(resident))
				t.Sync(s)
			}
		}).With(feature.KernelInfo),
	harness.Rule("backend.library.order", sdk.CapKernels,
		"A library call gets its stream, its buffers and its scalars, keeps the order of that stream, and can be captured.",
		func(t *harness.Trial) {
			s, out := t.Stream(), t.Memory(2*small).Slice(t.Aligned(1024), small)
			k := t.ProbeOf(t.Load(probes.Library), "bp_fill")
			t.CheckQueued(s, out, sample.Filled(small, 0x01020304, 4), func() {
				check.OK(t.Launch(s, probes.Alone(k, sdk.Arg{Region: out}, sdk.Arg{Bits: 0x01020304})))
			})
		}).With(feature.LibraryCalls),
	harness.Rule("backend.library.failure", sdk.CapKernels,
		"A library call that fails is reported by the launch or the next wait, and leaves the device usable.", func(t *harness.Trial) {
			s, m := t.Stream(), t.Load(probes.Library)
			check.Refused("asking for a function that the module lacks", check.ErrOf(t.Kernel(m, "bp_none", nil)), sdk.ErrNotFound)
			check.Refused("a call that fails", cmp.Or(t.Launch(s, probes.Alone(t.ProbeOf(m, "bp_fail"))), t.SyncStream(t.Ctx, s)), sdk.ErrWorkFailed)
			out := t.Zeroed(s)
			check.OK(t.Launch(s, probes.Alone(t.ProbeOf(m, "bp_fill"), sdk.Arg{Region: out}, sdk.Arg{Bits: 9})))
			t.Expect(s, "the output of the next call", out, sample.Filled(small, 9, 4))
		}).With(feature.LibraryCalls),
}
