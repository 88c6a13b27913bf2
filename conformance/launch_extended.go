package conformance

import (
	"cmp"
	"encoding/binary"
	"slices"

	"github.com/backplane/backplane/sdk"
)

func (t *trial) launchWith(s sdk.Stream, l *sdk.Launch, attributes sdk.LaunchAttributes) error {
	return t.invoke(s, (&sdk.ExtendedLaunch{Launch: *l, LaunchAttributes: attributes}).Encode())
}

func (t *trial) describeKernel(k sdk.Kernel, threads int64) sdk.KernelInfo {
	return get(ask(t, sdk.OpDescribeKernel, sdk.BlockShape{Threads: threads}, uint64(k)))
}

var attributesByProperty = map[string]sdk.LaunchAttributes{
	sdk.PropCooperativeLaunch: {Cooperative: true}, sdk.PropDependentLaunch: {Dependent: true}, sdk.PropClusterLaunch: {Cluster: line(2)},
}

var extendedLaunchCases = []Case{
	rule("backend.launch.structs", sdk.CapKernels, "A kernel gets each struct whole, as it was when the launch was queued or captured.", func(t *trial) {
		const size = smallStruct + 4 + largeStruct
		s, k, outs := t.stream(), t.kernel("bp_struct"), []sdk.Region{t.alloc(size), t.alloc(size)}
		for round := range t.rounds(4, 20) {
			want := func(i int) []byte { return noise(size, byte(2*round+i)) }
			queue := func() {
				for i, out := range outs {
					a, b, c := want(i)[:smallStruct], want(i)[smallStruct:], want(i)[smallStruct+4:]
					l := alone(k, sdk.Arg{Region: out}, sdk.Arg{}, sdk.Arg{Bits: uint64(binary.LittleEndian.Uint32(b))}, sdk.Arg{})
					ok(t.invoke(s, (&sdk.ExtendedLaunch{Launch: *l, Structs: [][]byte{nil, a, nil, c}}).Encode()))
				}
			}
			t.heldOrCaptured(s, queue)
			for i, out := range outs {
				t.holds(s, "what the kernel stored", out, want(i))
			}
		}
	}).with(extendedLaunches).with(structKernel),
	rule("backend.launch.attributes", sdk.CapKernels, "A launch with an attribute runs if the device declares it, and is refused if not.", func(t *trial) {
		s, k, out := t.stream(), t.kernel("bp_iota"), t.alloc(small)
		for key, attributes := range attributesByProperty {
			t.set(s, out, 0)
			t.sync(s) // A dependent launch need not wait for it.
			err := cmp.Or(t.launchWith(s, iota32(k, out, 3), attributes), t.SyncStream(t.ctx, s))
			want := counting(3)
			if declared, _ := t.info.Properties.Int(key); declared == 0 {
				refused("a launch that needs "+key, err, sdk.ErrUnsupported)
				want, err = repeat(small, 0), nil
			}
			ok(err)
			t.holds(s, "the output of a launch that needs "+key, out, want)
		}
	}).with(extendedLaunches),
	rule("backend.launch.malformed", sdk.CapKernels, "A launch whose payload is cut short or too long is refused, and writes nothing.", func(t *trial) {
		s, k := t.stream(), t.kernel("bp_iota")
		out := t.zeroed(s)
		whole := (&sdk.ExtendedLaunch{Launch: *iota32(k, out, 1)}).Encode
		for _, payload := range [][]byte{whole().Payload[:8], whole().Payload[:len(whole().Payload)-1], append(whole().Payload, 0)} {
			c := whole()
			c.Payload = payload
			t.malformed(s, "a launch with a payload of the wrong length", t.invoke(s, c))
		}
		t.holds(s, "the output", out, repeat(small, 0))
	}).with(extendedLaunches),
	rule("backend.launch.occupancy", sdk.CapKernels|sdk.CapGrids, "A kernel's limits fit the device's, and its occupancy is what bounds a cooperative grid.", func(t *trial) {
		s, k := t.stream(), t.kernel("bp_empty")
		few, many := t.describeKernel(k, 64), t.describeKernel(k, 256)
		expect(many.MaxBlockThreads <= int64(cmp.Or(t.info.MaxBlockThreads, 1<<30)), "the kernel takes blocks of %d, and the device of %d", many.MaxBlockThreads, t.info.MaxBlockThreads)
		expect(slices.Min([]int64{many.Registers, many.LocalBytes, many.StaticSharedBytes, many.MaxSharedBytes}) >= 0, "the kernel's description is %+v", many)
		expect(few.BlocksPerUnit >= many.BlocksPerUnit, "a compute unit holds %d blocks of 64 threads, and %d of 256", few.BlocksPerUnit, many.BlocksPerUnit)
		units, _ := t.info.Properties.Int(sdk.PropComputeUnits)
		if declared, _ := t.info.Properties.Int(sdk.PropCooperativeLaunch); declared != 0 {
			resident := uint32(units * many.BlocksPerUnit)
			expect(resident > 0, "the device has cooperative launches, and no room for a block")
			launch := func(blocks uint32) error {
				return t.launchWith(s, &sdk.Launch{Kernel: k, Grid: line(blocks), Block: line(256)}, sdk.LaunchAttributes{Cooperative: true})
			}
			t.malformed(s, "a cooperative grid of twice what is resident", launch(2*resident))
			ok(launch(resident))
			t.sync(s)
		}
	}).with(kernelInfo),
	rule("backend.library.order", sdk.CapKernels, "A library call gets its stream, its buffers and its scalars, keeps the order of that stream, and can be captured.", func(t *trial) {
		s, out := t.stream(), t.alloc(2*small).Slice(t.aligned(1024), small)
		k := t.kernelOf(t.load(libraryProbes), "bp_fill")
		t.checkQueued(s, out, filled(small, 0x01020304, 4), func() { ok(t.Launch(s, alone(k, sdk.Arg{Region: out}, sdk.Arg{Bits: 0x01020304}))) })
	}).with(libraryCalls),
	rule("backend.library.failure", sdk.CapKernels, "A library call that fails is reported by the launch or the next wait, and leaves the device usable.", func(t *trial) {
		s, m := t.stream(), t.load(libraryProbes)
		refused("asking for a function that the module lacks", errOf(t.Kernel(m, "bp_none", nil)), sdk.ErrNotFound)
		refused("a call that fails", cmp.Or(t.Launch(s, alone(t.kernelOf(m, "bp_fail"))), t.SyncStream(t.ctx, s)), sdk.ErrWorkFailed)
		out := t.zeroed(s)
		ok(t.Launch(s, alone(t.kernelOf(m, "bp_fill"), sdk.Arg{Region: out}, sdk.Arg{Bits: 9})))
		t.holds(s, "the output of the next call", out, filled(small, 9, 4))
	}).with(libraryCalls),
}
