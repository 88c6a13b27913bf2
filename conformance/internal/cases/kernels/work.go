package kernels

import (
	"encoding/binary"
	"fmt"
	"slices"

	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/conformance/internal/feature"
	"github.com/backplane/backplane/conformance/internal/harness"
	"github.com/backplane/backplane/conformance/internal/probes"
	"github.com/backplane/backplane/conformance/internal/sample"
	"github.com/backplane/backplane/sdk"
)

// These have the work with which package variants checks the rules of all queued work.
var (
	ExtendedWork = harness.Work{
		Name: "extended", Noun: "Extended launches", Needs: sdk.CapKernels, Features: []string{feature.ExtendedLaunches},
		Jobs: extendedJobs, Steps: extendedSteps,
	}
	LibraryWork = harness.Work{
		Name: "library", Noun: "Library calls", Needs: sdk.CapKernels, Features: []string{feature.LibraryCalls},
		Jobs: libraryJobs, Steps: librarySteps,
	}
	VariableWork = harness.Work{
		Name: "variable", Noun: "Copies of a module's variables", Needs: sdk.CapKernels,
		Features: []string{feature.Format(sdk.FormatCUDA), feature.Compiler}, Jobs: variableJobs, Steps: variableSteps,
	}
)

// structSize is how many bytes bp_struct stores.
const structSize = probes.SmallStruct + 4 + probes.LargeStruct

// withStructs returns a launch of bp_struct that stores data in out.
func withStructs(k sdk.Kernel, out sdk.Region, data []byte) *sdk.ExtendedLaunch {
	first, word, second := data[:probes.SmallStruct], binary.LittleEndian.Uint32(data[probes.SmallStruct:]), data[probes.SmallStruct+4:]
	l := probes.Alone(k, sdk.Arg{Region: out}, sdk.Arg{}, sdk.Arg{Bits: uint64(word)}, sdk.Arg{})
	return &sdk.ExtendedLaunch{Launch: *l, Structs: [][]byte{nil, first, nil, second}}
}

// launchStructs queues the launch of [withStructs].
func launchStructs(t *harness.Trial, s sdk.Stream, k sdk.Kernel, out sdk.Region, data []byte) {
	check.OK(t.QueueCall(s, withStructs(k, out, data).Encode()))
}

// extendedJobs returns a plain extended launch, and those with structs, in clusters and dependent that the backend has.
func extendedJobs(t *harness.Trial, _ sdk.Stream, dst sdk.Region) []harness.Job {
	if dst.Size != small {
		return nil
	}
	m, start := t.ProbeModule(), t.Rand.Uint32()>>1
	iota := t.ProbeOf(m, "bp_iota")
	jobs := []harness.Job{{
		Name: "an extended launch", Dst: dst, Want: probes.Counting(start),
		Queue: func(s sdk.Stream) { check.OK(launchWith(t, s, probes.Iota(iota, dst, start), sdk.LaunchAttributes{})) },
	}}
	if declares(t, sdk.PropClusterLaunch) {
		jobs = append(jobs, harness.Job{
			Name: "a launch in clusters", Dst: dst, Want: probes.Counting(start + 1), Queue: func(s sdk.Stream) {
				check.OK(launchWith(t, s, probes.Iota(iota, dst, start+1), sdk.LaunchAttributes{Cluster: probes.Line(2)}))
			},
		})
	}
	if declares(t, sdk.PropDependentLaunch) {
		// The probes do not wait for the kernel before them, so that is one which does nothing. All other work comes first.
		empty := t.ProbeOf(m, "bp_empty")
		jobs = append(jobs, harness.Job{
			Name: "a dependent launch", Dst: dst, Want: probes.Counting(start + 2), Calls: 2, Queue: func(s sdk.Stream) {
				check.OK(t.Launch(s, probes.Alone(empty)))
				check.OK(launchWith(t, s, probes.Iota(iota, dst, start+2), sdk.LaunchAttributes{Dependent: true}))
			},
		})
	}
	if t.HasFeature(feature.StructKernel) {
		k, out, data := t.ProbeOf(m, "bp_struct"), dst.Slice(0, structSize), t.Scramble(sample.Noise(structSize, 1))
		jobs = append(jobs, harness.Job{
			Name: "a launch with structs", Dst: out, Want: data, Calls: 1 + structSize/2048,
			Queue: func(s sdk.Stream) { launchStructs(t, s, k, out, data) },
		})
	}
	return jobs
}

// randomPart returns size bytes of one of the buffers at which a kernel's argument may start, and says where they are.
func randomPart(t *harness.Trial, buffers []harness.Arena, size int64) (harness.Arena, string) {
	i, offset := t.Rand.IntN(len(buffers)), t.Aligned(harness.Pick[int64](t, 0, 0, 4, 256, small))
	return buffers[i].Part(offset, size), fmt.Sprintf("b%d+%d", i, offset)
}

// extendedSteps returns the extended launches of random programs. The structs of each differ from the last in one byte at
// most, so a backend that keeps them under too short a key shows it.
func extendedSteps(t *harness.Trial, _ sdk.Stream) func([]harness.Arena) harness.Step {
	m, latest := t.ProbeModule(), sample.Noise(structSize, 1)
	iota, structs := t.ProbeOf(m, "bp_iota"), sdk.Kernel(0)
	if t.HasFeature(feature.StructKernel) {
		structs = t.ProbeOf(m, "bp_struct")
	}
	return func(buffers []harness.Arena) harness.Step {
		if structs == 0 || t.Rand.IntN(3) == 0 {
			out, where := randomPart(t, buffers, small)
			start := t.Pattern()
			return harness.Step{
				Name: fmt.Sprintf("count from %#x at %s with an extended launch", start, where),
				Queue: func(s sdk.Stream) {
					check.OK(launchWith(t, s, probes.Iota(iota, out.Region, start), sdk.LaunchAttributes{}))
				},
				Mirror: func() { copy(out.Mirror, probes.Counting(start)) },
			}
		}
		changed := harness.Pick(t, t.Rand.IntN(16), t.Rand.IntN(structSize), structSize-1)
		latest[changed] += byte(t.Rand.IntN(3))
		data := slices.Clone(latest)
		out, where := randomPart(t, buffers, structSize)
		return harness.Step{
			Name:   fmt.Sprintf("store structs at %s, with %#x in byte %d", where, data[changed], changed),
			Queue:  func(s sdk.Stream) { launchStructs(t, s, structs, out.Region, data) },
			Mirror: func() { copy(out.Mirror, data) },
		}
	}
}

// callFill queues the library call bp_fill.
func callFill(t *harness.Trial, s sdk.Stream, k sdk.Kernel, out sdk.Region, value uint32) {
	check.OK(t.Launch(s, probes.Alone(k, sdk.Arg{Region: out}, sdk.Arg{Bits: uint64(value)})))
}

// libraryJobs returns a call of bp_fill.
func libraryJobs(t *harness.Trial, _ sdk.Stream, dst sdk.Region) []harness.Job {
	if dst.Size%4 != 0 {
		return nil
	}
	k, value := t.ProbeOf(t.Load(probes.Library), "bp_fill"), t.Rand.Uint32()|0x10101010
	return []harness.Job{{
		Name: fmt.Sprintf("a library call on %d bytes", dst.Size), Dst: dst, Want: sample.Filled(dst.Size, value, 4),
		Queue: func(s sdk.Stream) { callFill(t, s, k, dst, value) },
	}}
}

// librarySteps returns the library calls of random programs.
func librarySteps(t *harness.Trial, _ sdk.Stream) func([]harness.Arena) harness.Step {
	k := t.ProbeOf(t.Load(probes.Library), "bp_fill")
	return func(buffers []harness.Arena) harness.Step {
		out, where := randomPart(t, buffers, harness.Pick[int64](t, 4, 12, 260, small, small))
		value := t.Pattern()
		return harness.Step{
			Name:   fmt.Sprintf("call bp_fill with %#x on %d bytes at %s", value, out.Size, where),
			Queue:  func(s sdk.Stream) { callFill(t, s, k, out.Region, value) },
			Mirror: func() { copy(out.Mirror, sample.Filled(out.Size, value, 4)) },
		}
	}
}

// variableSize is the size of each variable of the source variables, in bytes.
const variableSize = 1 << 17

// variables has two variables, of which one's name starts the other's. The kernel keeps a compiler from dropping them.
var variables = probes.Source(sdk.FormatCUDA, fmt.Sprintf(`__device__ unsigned char table[%[1]d], table2[%[1]d];
extern "C" __global__ void store(unsigned *out) { *out = table[*out] + table2[*out]; }`, variableSize))

// variableJobs returns a copy to dst by way of a module's variable.
func variableJobs(t *harness.Trial, s sdk.Stream, dst sdk.Region) []harness.Job {
	if dst.Size > variableSize {
		return nil
	}
	m, src := uint64(t.Load(variables)), t.Arena(s, dst.Size+3, byte(t.Rand.Uint32())).Part(3, dst.Size)
	return []harness.Job{{
		Name: fmt.Sprintf("a copy of %d bytes through a variable", dst.Size), Dst: dst, Want: src.Mirror, Inputs: []sdk.Region{src.Region},
		Calls: 2, Queue: func(s sdk.Stream) {
			check.OK(harness.Enqueue(t, s, sdk.OpWriteGlobal, "table", m, src.Region))
			check.OK(harness.Enqueue(t, s, sdk.OpReadGlobal, "table", m, dst))
		},
	}}
}

// variableSteps returns the copies of random programs to and from the variables of two loads of one module.
func variableSteps(t *harness.Trial, _ sdk.Stream) func([]harness.Arena) harness.Step {
	modules, names := []sdk.Module{t.Load(variables), t.Load(variables)}, []string{"table", "table2"}
	var mirrors [2][2][small]byte
	return func(buffers []harness.Arena) harness.Step {
		m, v := t.Rand.IntN(2), t.Rand.IntN(2)
		part, where := randomPart(t, buffers, harness.Pick[int64](t, 1, 7, 260, small))
		op, to, from := sdk.OpReadGlobal, part.Mirror, mirrors[m][v][:]
		if t.Rand.IntN(2) == 0 {
			op, to, from = sdk.OpWriteGlobal, from, to
		}
		return harness.Step{
			Name:   fmt.Sprintf("%s of %s in module %d, with %d bytes at %s", op.Name, names[v], m, part.Size, where),
			Queue:  func(s sdk.Stream) { check.OK(harness.Enqueue(t, s, op, names[v], uint64(modules[m]), part.Region)) },
			Mirror: func() { copy(to, from) },
		}
	}
}
