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

// launchWith queues a launch with attributes on s, and returns the backend's error.
func launchWith(t *harness.Trial, s sdk.Stream, l *sdk.Launch, attributes sdk.LaunchAttributes) error {
	return t.QueueCall(s, (&sdk.ExtendedLaunch{Launch: *l, LaunchAttributes: attributes}).Encode())
}

// describeKernel returns the limits of k, and its occupancy with blocks of so many threads.
func describeKernel(t *harness.Trial, k sdk.Kernel, threads int64) sdk.KernelInfo {
	return check.Get(harness.Ask(t, sdk.OpDescribeKernel, sdk.BlockShape{Threads: threads}, uint64(k)))
}

// everyAttribute returns each combination of attributes, with clusters along each dimension. They suit a grid of 4×3×2.
func everyAttribute() (all []sdk.LaunchAttributes) {
	for _, cluster := range []sdk.Dim{{}, probes.Line(1), along(0, 4), along(1, 3), along(2, 2), {X: 2, Y: 3, Z: 1}, {X: 4, Y: 1, Z: 2}} {
		for flags := range 4 {
			all = append(all, sdk.LaunchAttributes{Cooperative: flags&1 != 0, Dependent: flags&2 != 0, Cluster: cluster})
		}
	}
	return all
}

// checkAttributes makes a launch with each of everyAttribute, and with clusters that do not divide the grid. Each must
// run whole, or be refused with the error that the device's properties call for.
func checkAttributes(t *harness.Trial) {
	s, out := t.Stream(), t.Memory(small)
	l, want := probes.Iota(t.Probe("bp_iota"), out, 3), probes.Counting(3)
	l.Grid, l.Block = probes.Line(8), probes.Line(probes.Elements/8)
	if t.Has(sdk.CapGrids) {
		l = probes.OverGrid(t.Probe("bp_grid"), sdk.Dim{X: 4, Y: 3, Z: 2}, sdk.Dim{X: 4, Y: 4, Z: 2}, out.Slice(0, 4*24*32))
		out = l.Args[0].Region
		want = probes.Coordinates(l.Grid, l.Block)
	}
	all := everyAttribute()
	for _, cluster := range []sdk.Dim{along(0, 3), along(1, 2), along(2, 3), along(2, 4), {X: 2}, {Y: 2, Z: 1}, {X: 1, Y: 1}} {
		for flags := range 4 {
			all = append(all, sdk.LaunchAttributes{Cooperative: flags&1 != 0, Dependent: flags&2 != 0, Cluster: cluster})
		}
	}
	for _, a := range all {
		t.Set(s, out, 0)
		t.Sync(s) // A dependent launch need not wait for it.
		what, expected := fmt.Sprintf("a launch of %v blocks with %+v", l.Grid, a), a.Check(t.Info.Properties, l.Grid)
		err := t.Refusal(s, launchWith(t, s, l, a))
		switch combined := a.Cooperative && (a.Dependent || a.Cluster != sdk.Dim{}); {
		case errors.Is(expected, sdk.ErrUnsupported) && slices.Contains(everyAttribute(), a):
			check.Refused(what, err, sdk.ErrUnsupported)
		case errors.Is(expected, sdk.ErrUnsupported): // It is malformed too.
			check.That(errors.Is(err, sdk.ErrUnsupported) || errors.Is(err, sdk.ErrInvalidArgument), "%s gave %v", what, err)
		case expected != nil:
			check.Refused(what, err, sdk.ErrInvalidArgument)
		case !combined: // A device need not take a cooperative launch together with another attribute.
			check.That(err == nil, "%s gave %v", what, err)
		}
		if expected != nil {
			expectNotRun(t, s, "a launch a second time", &sdk.ExtendedLaunch{Launch: *l, LaunchAttributes: a})
		}
		if err != nil {
			t.Expect(s, "the output of "+what+", which was refused,", out, sample.Repeat(out.Size, 0))
			continue
		}
		harness.ExpectValues[uint32](t, s, "the output of "+what, out, want)
		check.During(what, func() { checkAccepted(t, s, l, want, a) })
	}
}

// checkAccepted checks more of a launch whose attributes the device takes: that it keeps its stream's order, that it gets
// all its arguments, and that its attributes do not stay with the kernel.
func checkAccepted(t *harness.Trial, s sdk.Stream, l *sdk.Launch, want []byte, a sdk.LaunchAttributes) {
	t.Apart("it was accepted", func(t *harness.Trial) {
		out, other, side := l.Args[0].Region, t.Stream(), t.Stream()
		if !a.Dependent { // Such a launch may overtake a fill, which may be a kernel.
			t.CheckQueued(s, out, want, func() { check.OK(launchWith(t, s, l, a)) })
		} else if t.Has(sdk.CapCapture) {
			t.Store(s, out, make([]byte, out.Size))
			g := t.Capture(s, func() { check.OK(launchWith(t, s, l, a)) })
			t.Expect(s, "the output, before a replay,", out, make([]byte, out.Size))
			check.OK(t.LaunchGraph(s, g))
			t.Expect(s, "the output of a replay", out, want)
		}
		for _, gated := range []sdk.Stream{s, other} {
			t.Store(s, out, make([]byte, out.Size))
			open := t.Gate(gated)
			if gated != s {
				t.Follow(s, gated)
			}
			check.OK(launchWith(t, s, l, a))
			t.ExpectBlocked(s, "it is held")
			t.Expect(side, "the output, behind a gate or a wait,", out, make([]byte, out.Size))
			open()
			t.Expect(s, "the output", out, want)
		}
		if !t.Has(sdk.CapGrids) {
			return
		}
		checkGridOnce(t, s, l.Kernel, probes.Line(5), probes.Line(1), false, false)
		odd := probes.OverGrid(l.Kernel, probes.Line(5), l.Block, out)
		if a.Cluster.Count() > 1 {
			t.ExpectMalformed(s, "the same cluster in a grid that it does not divide", launchWith(t, s, odd, a))
		}
		check.OK(launchWith(t, s, odd, sdk.LaunchAttributes{}))
		placed := probes.Coordinates(odd.Grid, odd.Block)
		harness.ExpectValues[uint32](t, s, "the output of a later launch with no attribute", out.Slice(0, int64(len(placed))), placed)
		grid := cmp.Or(a.Cluster, probes.Line(1))
		if limit, _ := t.Info.Properties.Int(sdk.PropMaxSharedBytes); limit >= 4000 && t.HasFeature(feature.SharedKernel) && grid.Count() == 1 {
			sum := probes.Alone(t.Probe("bp_shared"), sdk.Arg{Region: out}, sdk.Arg{Bits: 1000})
			sum.SharedBytes = 4000
			check.OK(launchWith(t, s, sum, a))
			harness.ExpectValues[uint32](t, s, "the sum in shared memory", out.Slice(0, 4), sample.Filled(4, 500_500, 4))
		}
		if greedy := *l; declares(t, sdk.PropMaxSharedBytes) {
			greedy.SharedBytes = 1 << 31
			check.That(t.Refusal(s, launchWith(t, s, &greedy, a)) != nil, "a launch with %d bytes of shared memory succeeded", greedy.SharedBytes)
		}
		if t.HasFeature(feature.StructKernel) {
			data := sample.Noise(structSize, 1)
			extended := withStructs(t.Probe("bp_struct"), out, data)
			extended.Grid, extended.LaunchAttributes = grid, a
			check.OK(t.QueueCall(s, extended.Encode()))
			t.Expect(s, "what a kernel stored of its structs", out.Slice(0, structSize), data)
		}
	})
}

// ExtendedLaunches checks the extension for structs, attributes and occupancy, and calls of library functions.
var ExtendedLaunches = []harness.Case{
	harness.Rule("backend.launch.structs", sdk.CapKernels,
		"A kernel gets each struct whole, as it was when the launch was queued or captured.", func(t *harness.Trial) {
			s, k, outs := t.Stream(), t.Probe("bp_struct"), []sdk.Region{t.Memory(structSize), t.Memory(structSize)}
			for round := range t.Rounds(4, 20) {
				want := func(i int) []byte {
					if round%2 == 0 {
						return sample.Noise(structSize, byte(2*round+i))
					}
					// The two launches have the same words in another order, and so any sum of the words is the same.
					data := sample.Noise(structSize, byte(2*round))
					for _, words := range [][]byte{data[:8], data[1024:1040]} {
						half := i * len(words) / 2
						copy(words, slices.Concat(words[half:], words[:half]))
					}
					return data
				}
				queue := func() {
					for i, out := range outs {
						launchStructs(t, s, k, out, want(i))
					}
				}
				t.HeldOrCaptured(s, queue)
				for i, out := range outs {
					t.Expect(s, "what the kernel stored", out, want(i))
				}
			}
		}).With(feature.ExtendedLaunches).With(feature.StructKernel),
	harness.Rule("backend.launch.attributes", sdk.CapKernels,
		"A launch with attributes runs if the device declares them and its cluster divides its grid, and is refused if not.",
		checkAttributes).With(feature.ExtendedLaunches),
	harness.Rule("backend.launch.malformed", sdk.CapKernels,
		"A launch whose payload is cut short or too long is refused, and writes nothing.", func(t *harness.Trial) {
			s, k := t.Stream(), t.Probe("bp_iota")
			out := t.Zeroed(s)
			whole := (&sdk.ExtendedLaunch{Launch: *probes.Iota(k, out, 1)}).Encode
			payloads := [][]byte{append(whole().Payload, 0), append(whole().Payload, whole().Payload[len(whole().Payload)-12:]...)}
			for length := range len(whole().Payload) {
				payloads = append(payloads, whole().Payload[:length])
			}
			for _, size := range []uint32{0, 4, 9, 1 << 31, math.MaxUint32} { // This is the size of the last argument, which has 8 bytes.
				payload := whole().Payload
				binary.NativeEndian.PutUint32(payload[len(payload)-12:], size)
				payloads = append(payloads, payload)
			}
			for _, payload := range payloads {
				check.OK(t.QueueCall(s, whole()))
				t.Set(s, out, 0)
				c := whole()
				c.Payload = payload
				t.ExpectMalformed(s, fmt.Sprintf("a launch with the payload %x", payload), t.QueueCall(s, c))
				t.Expect(s, "the output", out, sample.Repeat(small, 0))
			}
			t.ExpectHarmless(s, "a launch whose payload is cut short", func() error {
				c := whole()
				c.Payload = c.Payload[:len(c.Payload)-1]
				return t.QueueCall(s, c)
			})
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
			check.That(describeKernel(t, k, 64) == few, "the kernel was described as %+v, and then otherwise", few)
			blocks := few.BlocksPerUnit
			few.BlocksPerUnit = many.BlocksPerUnit
			check.That(few == many, "with 64 threads the kernel's limits are %+v, and with 256 %+v", few, many)
			shared, declared := t.Info.Properties.Int(sdk.PropMaxSharedBytes)
			check.That(!declared || many.StaticSharedBytes+many.MaxSharedBytes <= shared,
				"the device has %d bytes of shared memory for a block, and the kernel's description is %+v", shared, many)
			if many.MaxSharedBytes > 0 && blocks > 0 {
				// No GPU's compute unit has room for more than two blocks that each take all that a block can have.
				full := check.Get(harness.Ask(t, sdk.OpDescribeKernel, sdk.BlockShape{Threads: 64, SharedBytes: many.MaxSharedBytes}, uint64(k)))
				check.That(full.BlocksPerUnit > 0 && (full.BlocksPerUnit < blocks || blocks <= 2 || !t.Info.Accelerator),
					"a compute unit holds %d blocks with no shared memory, and %d with the most", blocks, full.BlocksPerUnit)
			}
			for _, shape := range []sdk.BlockShape{{}, {Threads: 1, SharedBytes: 1}, {Threads: 64, SharedBytes: many.MaxSharedBytes / 2},
				{Threads: many.MaxBlockThreads, SharedBytes: many.MaxSharedBytes}} {
				shape.SharedBytes = min(shape.SharedBytes, many.MaxSharedBytes)
				limits := check.Get(harness.Ask(t, sdk.OpDescribeKernel, shape, uint64(k)))
				limits.BlocksPerUnit = many.BlocksPerUnit
				check.That(limits == many, "for blocks of %+v the kernel's limits are %+v, and otherwise %+v", shape, limits, many)
			}
			expectNoRoom(t, k, many)
			describeKernel(t, k, 1) // A backend that sets the kernel up for the shape in question must not leave it so.
			largest := probes.Alone(k)
			largest.Block.X, largest.SharedBytes = uint32(max(many.MaxBlockThreads, 1)), uint32(many.MaxSharedBytes)
			check.During(fmt.Sprintf("a launch at the limits %+v", many), func() { check.OK(t.Refusal(s, t.Launch(s, largest))) })
			if declares(t, sdk.PropCooperativeLaunch) {
				checkCooperative(t, s, k, probes.Line(256), 0)
				checkCooperative(t, s, k, probes.Line(64), 0)
				checkCooperative(t, s, k, sdk.Dim{X: 16, Y: 8, Z: 4}, 0)
				checkCooperative(t, s, k, probes.Line(64), many.MaxSharedBytes/2)
			}
			checkNotResident(t, s, k)
			later := describeKernel(t, k, 256)
			check.That(later == many, "the kernel was described as %+v, and after its launches as %+v", many, later)
		}).With(feature.KernelInfo),
	harness.Rule("backend.launch.kernel-limits", sdk.CapKernels|sdk.CapGrids,
		"A kernel's description has its own bounds and shared memory, and a launch at those limits runs.",
		checkKernelLimits).With(feature.Format(sdk.FormatCUDA)).With(feature.KernelInfo),
	harness.Rule("backend.library.order", sdk.CapKernels,
		"A library call gets its stream, its buffers and its scalars, keeps the order of that stream, and can be captured.",
		func(t *harness.Trial) {
			s, out := t.Stream(), t.Memory(2*small).Slice(t.Aligned(1024), small)
			k := t.ProbeOf(t.Load(probes.Library), "bp_fill")
			t.CheckQueued(s, out, sample.Filled(small, 0x01020304, 4), func() {
				check.OK(t.Launch(s, probes.Alone(k, sdk.Arg{Region: out}, sdk.Arg{Bits: 0x01020304})))
			})
		}).With(feature.LibraryCalls),
	harness.Rule("backend.library.modules", sdk.CapKernels,
		"Each load of a library stands alone, its calls ignore a launch's geometry, and it takes an empty buffer.", func(t *harness.Trial) {
			s, out := t.Stream(), t.Memory(small)
			first := check.Get(t.LoadModule(t.Ctx, probes.Library))
			callFill(t, s, t.ProbeOf(first, "bp_fill"), out, 1)
			m := t.Load(probes.Library)
			k := t.ProbeOf(m, "bp_fill")
			t.Sync(s)
			check.OK(t.UnloadModule(first))
			for i, geometry := range []sdk.Dim{probes.Line(1), probes.Line(7), {X: 4, Y: 3, Z: 2}} {
				l := probes.Alone(k, sdk.Arg{Region: out}, sdk.Arg{Bits: uint64(i + 2)})
				l.Grid, l.Block = geometry, geometry
				t.ExpectLaunch(s, fmt.Sprint("the output with a grid and a block of ", geometry), l, sample.Filled(small, uint32(i+2), 4))
			}
			checkLibraryLaunches(t, s, k)
			checkCallCounts(t, s, m, t.Load(probes.Library))
			for range 3 {
				t.Apart("after another load was unloaded", func(t *harness.Trial) { checkCallCounts(t, s, t.Load(probes.Library)) })
			}
			for _, name := range []string{"bp_fil", "bp_fill2", "BP_FILL"} {
				check.Refused("asking for "+name, check.ErrOf(t.Kernel(m, name, probes.Signatures["bp_fill"])), sdk.ErrNotFound)
			}
			callFill(t, s, k, sdk.Region{}, 9)
			t.Expect(s, "the earlier output, after a call with an empty buffer,", out, sample.Filled(small, 4, 4))
			for _, name := range []string{"backplane-probe", "backplane-probes2", "backplane-probes\x002"} {
				check.Refused(fmt.Sprintf("the unknown library %q", name),
					check.ErrOf(t.LoadModule(t.Ctx, probes.Source(sdk.FormatHostBuiltin, name))), sdk.ErrCompile)
			}
			t.ChurnCostly(func() {
				t.Apart("loading a library", func(t *harness.Trial) {
					callFill(t, s, t.ProbeOf(t.Load(probes.Library), "bp_fill"), out, 1)
					t.Sync(s)
				})
			})
		}).With(feature.LibraryCalls),
	harness.Rule("backend.library.failure", sdk.CapKernels,
		"A library call that fails is reported by the launch or the next wait, and leaves the device usable.", func(t *harness.Trial) {
			s, m := t.Stream(), t.Load(probes.Library)
			check.Refused("asking for a function that the module lacks", check.ErrOf(t.Kernel(m, "bp_none", nil)), sdk.ErrNotFound)
			check.Refused("a call that fails", cmp.Or(t.Launch(s, probes.Alone(t.ProbeOf(m, "bp_fail"))), t.SyncStream(t.Ctx, s)), sdk.ErrWorkFailed)
			if t.Has(sdk.CapCapture) { // A backend may make the call once, in the capture, or in each replay.
				check.OK(t.BeginCapture(s))
				launchErr := t.Launch(s, probes.Alone(t.ProbeOf(m, "bp_fail")))
				g, endErr := t.EndCapture(s)
				if endErr == nil {
					t.AtEnd(harness.Release, func() { check.OK(t.DestroyGraph(g)) })
					check.OK(t.LaunchGraph(s, g))
				}
				check.Refused("a captured call that fails", errors.Join(launchErr, endErr, t.SyncStream(t.Ctx, s)), sdk.ErrWorkFailed)
			}
			out := t.Zeroed(s)
			// A library call has no signature that the backend could see. Its failure shows that it was made.
			if k, err := t.Kernel(m, "bp_fail", []sdk.Param{sdk.In(dlpack.Uint8), sdk.Out(dlpack.Uint8)}); err == nil {
				for _, args := range [][]sdk.Arg{{{}, {}}, {{}, {Region: out}}, {{Region: out}, {}}} {
					check.Refused("such a call with an empty buffer", t.Refusal(s, t.Launch(s, probes.Alone(k, args...))), sdk.ErrWorkFailed)
				}
			}
			check.OK(t.Launch(s, probes.Alone(t.ProbeOf(m, "bp_fill"), sdk.Arg{Region: out}, sdk.Arg{Bits: 9})))
			t.Expect(s, "the output of the next call", out, sample.Filled(small, 9, 4))
			// The module's functions take turns, and that must not pass the failure of one to the stream of the next.
			other, fail, fill := t.Stream(), t.ProbeOf(m, "bp_fail"), t.ProbeOf(m, "bp_fill")
			for round := range uint32(2) {
				err := t.Launch(s, probes.Alone(fail))
				callFill(t, s, fill, out, round)
				done := t.Recorded(s)
				err = errors.Join(err, t.SyncEvent(t.Ctx, done))
				callFill(t, other, fill, out.Slice(0, 4), 7)
				t.Sync(other)
				check.Refused("a call that fails before one that works", errors.Join(err, t.SyncStream(t.Ctx, s)), sdk.ErrWorkFailed)
				t.Expect(s, "the output of the later calls", out, sample.Spliced(sample.Filled(small, round, 4), 0, sample.Filled(4, 7, 4)))
			}
		}).With(feature.LibraryCalls),
}
