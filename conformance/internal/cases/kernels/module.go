package kernels

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"slices"
	"strings"
	"sync/atomic"

	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/conformance/internal/feature"
	"github.com/backplane/backplane/conformance/internal/harness"
	"github.com/backplane/backplane/conformance/internal/probes"
	"github.com/backplane/backplane/conformance/internal/sample"
	"github.com/backplane/backplane/dlpack"
	"github.com/backplane/backplane/sdk"
)

// checkTwins loads source(1) and source(2), whose kernels are both called "store" and store that value, and launches
// them in turn. A backend that finds or caches a kernel by its name alone runs the wrong one.
func checkTwins(t *harness.Trial, source func(value int) sdk.Source) {
	s, out := t.Stream(), t.Memory(4)
	var kernels []sdk.Kernel
	for value := 1; value <= 2; value++ {
		kernels = append(kernels, check.Get(t.Kernel(t.Load(source(value)), "store", []sdk.Param{sdk.Out(dlpack.Uint32)})))
	}
	for _, i := range []int{0, 1, 0} {
		check.OK(t.Launch(s, probes.Alone(kernels[i], sdk.Arg{Region: out})))
		t.Expect(s, fmt.Sprintf("the output of module number %d", i+1), out, sample.Filled(4, uint32(i+1), 4))
	}
}

// expectOptionRefused checks that src, which is valid, does not load with an option that no compiler has.
func expectOptionRefused(t *harness.Trial, src sdk.Source) {
	src.Options = append(src.Options, "--none-such")
	m, err := t.LoadModule(t.Ctx, src)
	if err == nil {
		check.OK(t.UnloadModule(m))
	}
	check.That(err != nil && strings.Contains(err.Error(), "none-such"), "loading with the option --none-such gave %v", err)
}

// sourceWith returns a module with a kernel for each name, which stores its index. ok is false if the suite cannot write
// code for the device.
func sourceWith(t *harness.Trial, names []string) (src sdk.Source, ok bool) {
	formats := []sdk.Format{sdk.FormatGo, sdk.FormatCUDA, sdk.FormatStableHLO}
	which := slices.IndexFunc(formats, func(f sdk.Format) bool { return slices.Contains(t.Info.Formats, f) })
	if which < 0 {
		return src, false
	}
	src = sdk.Source{Format: formats[which]}
	funcs := map[string]sdk.KernelFunc{}
	for i, name := range names {
		funcs[name] = func(w *sdk.Work) error { sdk.BufferArg[uint32](w, 0)[0] = uint32(i); return nil }
		src.Code = fmt.Appendf(src.Code, map[bool]string{true: namedCUDA, false: namedStableHLO}[src.Format == sdk.FormatCUDA], name, i)
	}
	switch src.Format {
	case sdk.FormatGo:
		src.Code, src.Funcs = nil, funcs
	case sdk.FormatStableHLO:
		src.Code = fmt.Appendf(nil, "module {\n%s}", src.Code)
	}
	return src, true
}

// checkManyNames finds and runs each kernel of a module whose names a careless table would confuse.
func checkManyNames(t *harness.Trial) {
	names := []string{"store", "Store", "store_", "Aa", "BB", "ab", "ba"}
	for _, length := range []int{31, 63, 127, 255, 1023} {
		stem := strings.Repeat("k", length)
		names = append(names, stem, stem+"a", stem+"b")
	}
	if !slices.Contains(t.Info.Formats, sdk.FormatCUDA) { // JAX gives every function this name, which C reserves.
		names = append(names, "main")
	}
	for i := range t.CostlyRounds(1, 260) {
		names = append(names, fmt.Sprint("store", i))
	}
	src, ok := sourceWith(t, names)
	if !ok {
		return
	}
	s, m := t.Stream(), t.Load(src)
	kernels := sample.List(len(names), func(i int) sdk.Kernel { return check.Get(t.Kernel(m, names[i], []sdk.Param{sdk.Out(dlpack.Uint32)})) })
	out := t.Memory(4)
	for i, k := range kernels {
		t.ExpectLaunch(s, fmt.Sprintf("the output of the kernel %.20q with %d letters", names[i], len(names[i])),
			probes.Alone(k, sdk.Arg{Region: out}), sample.Filled(4, uint32(i), 4))
	}
}

// askAbout makes each call on the probes' module m that its work may be running during.
func askAbout(t *harness.Trial, m sdk.Module) {
	for _, name := range []string{"bp_iota", "bp_axpy", "bp_empty"} {
		if k := t.ProbeOf(m, name); t.HasFeature(feature.KernelInfo) {
			describeKernel(t, k, 1)
		}
		if t.HasFeature(feature.Signatures) {
			readParameters(t, m, name, 0)
		}
	}
	if t.HasFeature(feature.Compiler) {
		readModule(t, m, sdk.PartImage)
	}
}

// The sources of the cases that bring their own code.
const (
	storeCUDA      = `extern "C" __global__ void store(unsigned *out) { *out = FIRST + SECOND; }`
	storeStableHLO = `module {
  func.func @store() -> tensor<1xui32> {
    %%out = stablehlo.constant dense<%d> : tensor<1xui32>
    return %%out : tensor<1xui32>
  }
}`
	namedCUDA      = "extern \"C\" __global__ void %s(unsigned *out) { *out = %d; }\n"
	namedStableHLO = "func.func @%s() -> tensor<1xui32> {\n%%n = stablehlo.constant dense<%d> : tensor<1xui32>\n" +
		"return %%n : tensor<1xui32>\n}\n"
	emptyPTX = ".version 4.0\n.target sm_50\n.address_size 64\n.visible .entry nothing()\n{\nret;\n}\n"
)

// Modules checks loading modules and finding their kernels, and each common format of code.
var Modules = []harness.Case{
	harness.Rule("backend.module.names", sdk.CapKernels,
		"A kernel is found by its whole name and no other, any number of times.", func(t *harness.Trial) {
			t.OpenWindow(small)
			s, m, out := t.Stream(), t.ProbeModule(), t.Memory(small)
			// A backend need not notice a wrong signature, but what it has been asked before must not change its answer.
			wrong := func() error { return check.ErrOf(t.Kernel(m, "bp_iota", probes.Signatures["bp_axpy"])) }
			before, first, after := wrong(), t.ProbeOf(m, "bp_iota"), wrong()
			check.That((before == nil) == (after == nil), "asking with a wrong signature gave %v, and after the right one %v", before, after)
			for _, name := range []string{"bp_iot", "bp_iota2", "BP_IOTA", "iota", "bp_", "bp_iota" + strings.Repeat("x", 300)} {
				check.Refused(fmt.Sprintf("asking for %.20q", name), check.ErrOf(t.Kernel(m, name, probes.Signatures["bp_iota"])), sdk.ErrNotFound)
			}
			for i := range t.Rounds(3, harness.Many) {
				t.ProbeOf(m, harness.Pick(t, "bp_empty", "bp_axpy"))
				check.OK(t.Launch(s, probes.Iota(harness.Pick(t, first, t.ProbeOf(m, "bp_iota")), out, uint32(i))))
				t.Expect(s, "the output", out, probes.Counting(uint32(i)))
			}
			open := t.Gate(s)
			check.OK(t.Launch(s, probes.Iota(first, out, 1)))
			harness.WhileHeld(open, func() { askAbout(t, m) })
			t.Expect(s, "the output of a launch that was queued while its module was asked about", out, probes.Counting(1))
		}),
	harness.Rule("backend.module.signatures", sdk.CapKernels,
		"A wrong signature that the backend can see is refused each time, and none changes a kernel that was found.", checkSignatures),
	harness.Rule("backend.module.lookalikes", sdk.CapKernels,
		"Modules whose code differs in little each have their own kernels, and none of the other's.", checkLookalikes),
	harness.Rule("backend.module.many-names", sdk.CapKernels,
		"A module may have many kernels, whose names are long and differ only at their ends or in their case.", checkManyNames),
	harness.Rule("backend.module.owns-nothing", sdk.CapKernels,
		"A module and a kernel keep none of the slices that they were made from.", func(t *harness.Trial) {
			s, out := t.Stream(), t.Memory(small)
			src, params := check.Get(t.Probes()), slices.Clone(probes.Signatures["bp_iota"])
			// A backend that takes the code for a C string reads the bytes after its end too.
			src.Code, src.Options = slices.Concat(src.Code, []byte("not code"))[:len(src.Code)], slices.Clone(src.Options)
			m := t.Load(src)
			clear(src.Code)
			clear(src.Options)
			k := check.Get(t.Kernel(m, "bp_iota", params))
			slices.Reverse(params)
			t.ExpectLaunch(s, "the output", probes.Iota(k, out, 5), probes.Counting(5))
		}),
	harness.Rule("backend.module.lifetimes", sdk.CapKernels,
		"Modules can be loaded and unloaded in any order, and the kernels of those that are left still run.", func(t *harness.Trial) {
			t.OpenWindow(small)
			s, out, src := t.Stream(), t.Memory(small), check.Get(t.Probes())
			type loaded struct {
				kernel sdk.Kernel
				unload func()
			}
			var live []loaded
			for round := range t.CostlyRounds(4, harness.Many) {
				m := check.Get(t.LoadModule(t.Ctx, src))
				unload := t.AtEnd(harness.Release, func() { check.OK(t.UnloadModule(m)) })
				t.ProbeOf(m, harness.Pick(t, "bp_empty", "bp_axpy"))
				live = append(live, loaded{t.ProbeOf(m, "bp_iota"), unload})
				// At first few are loaded at once, and at times none. Later they pile up.
				for len(live) > 0 && t.Rand.IntN(2+round/20) == 0 {
					i := t.Rand.IntN(len(live))
					live[i].unload()
					live = slices.Delete(live, i, i+1)
				}
				for _, i := range []int{0, len(live) - 1}[:min(len(live), 2)] {
					t.ExpectLaunch(s, "the output", probes.Iota(live[i].kernel, out, uint32(round+i)), probes.Counting(uint32(round+i)))
				}
			}
		}),
	// The good code is loaded first. A backend whose cache goes by the length of the code, or by a part of it, then takes
	// the bad code for the good.
	harness.Rule("backend.module.near-misses", sdk.CapKernels,
		"Code that only begins or ends like loaded code gives the compile error, and that says why.", func(t *harness.Trial) {
			t.ProbeModule()
			good := check.Get(t.Probes())
			codes := map[string][]byte{
				"other code of the same length": sample.Repeat(int64(len(good.Code)), '?'),
				"code after rubbish":            append([]byte("not code\n"), good.Code...),
			}
			if good.Format == sdk.FormatBuiltin { // Other code may stay valid when it is cut or extended.
				codes["a name that is cut short"], codes["a longer name"] = good.Code[:len(good.Code)-1], append(slices.Clone(good.Code), '2')
				codes["a name that goes on after a zero byte"] = append(slices.Clone(good.Code), 0, '2')
			}
			for name, code := range codes {
				m, err := t.LoadModule(t.Ctx, sdk.Source{Format: good.Format, Code: code, Options: good.Options})
				if err == nil {
					check.OK(t.UnloadModule(m))
				}
				check.Refused(name, err, sdk.ErrCompile)
				details := sdk.AsError(err).Err
				check.That(details != nil && strings.TrimSpace(strings.ReplaceAll(details.Error(), sdk.ErrCompile.Error(), "")) != "",
					"the error for %s has no log", name)
			}
		}),
	harness.Rule("backend.module.cuda", sdk.CapKernels,
		"CUDA C is compiled with all its options, and an error carries the compiler's log.", func(t *harness.Trial) {
			checkTwins(t, func(value int) sdk.Source {
				return probes.Source(sdk.FormatCUDA, storeCUDA, "-DFIRST=1", fmt.Sprint("-DSECOND=", value-1))
			})
			check.Refused("code that lacks a definition", check.ErrOf(t.LoadModule(t.Ctx, probes.Source(sdk.FormatCUDA, storeCUDA, "-DFIRST=1"))),
				sdk.ErrCompile, "SECOND")
			expectOptionRefused(t, probes.Source(sdk.FormatCUDA, storeCUDA, "-DFIRST=1", "-DSECOND=0"))
			// The code has now failed twice. These options differ from some that it was loaded with only in the first.
			checkStores(t, t.Stream(), t.Load(probes.Source(sdk.FormatCUDA, storeCUDA, "-DFIRST=5", "-DSECOND=0")), "store", 5)
			for _, format := range []sdk.Format{sdk.FormatPTX, sdk.FormatCubin, sdk.FormatCodeObject} {
				if slices.Contains(t.Info.Formats, format) {
					check.Refused("the same code as "+string(format),
						check.ErrOf(t.LoadModule(t.Ctx, probes.Source(format, storeCUDA, "-DFIRST=5", "-DSECOND=0"))), sdk.ErrCompile)
				}
			}
		}).With(feature.Format(sdk.FormatCUDA)),
	// The bytes after the end of the slice are not PTX. A backend that passes the slice to its driver as a C string reads
	// on into them.
	harness.Rule("backend.module.ptx", sdk.CapKernels,
		"A device that declares PTX loads and runs it, with no NUL after the text.", func(t *harness.Trial) {
			s, src := t.Stream(), probes.Source(sdk.FormatPTX, emptyPTX+"not code")
			src.Code = src.Code[:len(emptyPTX)]
			check.OK(t.Launch(s, probes.Alone(check.Get(t.Kernel(t.Load(src), "nothing", nil)))))
			t.Sync(s)
		}).With(feature.Format(sdk.FormatPTX)),
	harness.Rule("backend.module.stablehlo", sdk.CapKernels,
		"A device that declares StableHLO runs modules other than its probes, and keeps them apart.", func(t *harness.Trial) {
			checkTwins(t, func(value int) sdk.Source {
				return probes.Source(sdk.FormatStableHLO, fmt.Sprintf(storeStableHLO, value))
			})
			expectOptionRefused(t, probes.Source(sdk.FormatStableHLO, fmt.Sprintf(storeStableHLO, 1)))
		}).With(feature.Format(sdk.FormatStableHLO)),
	harness.Rule("backend.module.go-arguments", sdk.CapKernels,
		"A kernel in Go gets every bit of scalars of every type, and exactly its buffers.", func(t *harness.Trial) {
			var got sdk.Work
			s, r := t.Stream(), t.Memory(small)
			m := t.Load(sdk.Source{Format: sdk.FormatGo, Funcs: map[string]sdk.KernelFunc{"keep": func(w *sdk.Work) error {
				got = sdk.Work{Scalars: slices.Clone(w.Scalars), Buffers: slices.Clone(w.Buffers)}
				return nil
			}}})
			types := slices.DeleteFunc(dlpack.DTypes(), func(d dlpack.DType) bool { return d.Size() > 8 || d.Bits < 8 || d == dlpack.Bool })
			for range t.Rounds(20, 200) {
				params, args := make([]sdk.Param, t.Rand.IntN(harness.Pick(t, 4, 20, sdk.MaxParams)+1)), []sdk.Arg{}
				for i := range params {
					params[i] = sdk.Value(harness.Pick(t, types...))
					unused := 64 - 8*params[i].DType.Size()
					arg := sdk.Arg{
						Bits: harness.Pick(t, 1, 1<<63>>unused, math.MaxUint64, t.Rand.Uint64(), t.Rand.Uint64()>>(unused+12)) << unused >> unused,
					}
					if t.Rand.IntN(4) == 0 {
						params[i], arg = sdk.In(dlpack.Uint8), sdk.Arg{Region: harness.Pick(t, sdk.Region{}, r, r.Slice(0, 1), r.Slice(t.Aligned(4), 7))}
					}
					args = append(args, arg)
				}
				check.OK(t.Launch(s, probes.Alone(check.Get(t.Kernel(m, "keep", params)), slices.Clone(args)...)))
				t.Sync(s)
				for i, p := range params {
					if p.IsBuffer() {
						check.That(int64(len(got.Buffers[i])) == args[i].Region.Size,
							"argument %d has %d bytes, not %d", i, len(got.Buffers[i]), args[i].Region.Size)
					} else {
						unused := 64 - 8*p.DType.Size()
						check.That(got.Scalars[i]<<unused>>unused == args[i].Bits, "argument %d, a %v, is %#x, not %#x", i, p, got.Scalars[i], args[i].Bits)
					}
				}
			}
			checkChangingArguments(t)
		}).With(feature.Format(sdk.FormatGo)),
	harness.Rule("backend.module.go", sdk.CapKernels,
		"A device that declares Go keeps its own map of the functions, and takes an error or a panic in one for failed work.",
		func(t *harness.Trial) {
			var blocks atomic.Int64
			// A backend may take the first two errors for no failure, or for the end of a wait.
			failures := []func() error{
				func() error { return io.EOF }, func() error { return context.Canceled }, func() error { panic("on purpose") },
			}
			funcs := map[string]sdk.KernelFunc{
				"fails":  func(*sdk.Work) error { return errors.New("on purpose") },
				"panics": func(*sdk.Work) error { panic("on purpose") },
				"fails in one block": func(w *sdk.Work) error {
					if block := int(w.Scalars[0]); w.First <= block && block < w.End {
						return failures[w.Scalars[1]]()
					}
					return nil
				},
				"counts": func(w *sdk.Work) error { blocks.Add(int64(w.End - w.First)); return nil },
			}
			checkTwins(t, func(value int) sdk.Source {
				funcs["store"] = func(w *sdk.Work) error { sdk.BufferArg[uint32](w, 0)[0] = uint32(value); return nil }
				return sdk.Source{Format: sdk.FormatGo, Funcs: funcs}
			})
			s, m := t.Stream(), t.Load(sdk.Source{Format: sdk.FormatGo, Funcs: funcs})
			clear(funcs)
			for _, name := range []string{"fails", "panics"} {
				check.OK(t.Launch(s, probes.OverArray(check.Get(t.Kernel(m, name, nil)))))
				check.Refused("a kernel that "+name, t.SyncStream(t.Ctx, s), sdk.ErrWorkFailed, "on purpose")
			}
			if !t.Has(sdk.CapGrids) {
				return
			}
			partly := check.Get(t.Kernel(m, "fails in one block", []sdk.Param{sdk.Value(dlpack.Uint64), sdk.Value(dlpack.Uint64)}))
			for round := range t.Rounds(15, 150) {
				c, how := [][2]uint32{{1, 0}, {2, 1}, {1000, 0}, {1000, 500}, {1000, 999}}[round%5], round%len(failures)
				l := probes.OverArray(partly, sdk.Arg{Bits: uint64(c[1])}, sdk.Arg{Bits: uint64(how)})
				l.Grid.X = c[0]
				check.OK(t.Launch(s, l))
				check.Refused(fmt.Sprintf("a kernel that fails in block %d of %d, in way number %d,", c[1], c[0], how), t.SyncStream(t.Ctx, s),
					sdk.ErrWorkFailed)
			}
			grid := sdk.Dim{X: 1<<15 + 1, Y: 1 << 15, Z: 4}
			err := t.Refusal(s, t.Launch(s, &sdk.Launch{Kernel: check.Get(t.Kernel(m, "counts", nil)), Grid: grid, Block: probes.Line(2)}))
			check.That(err != nil || blocks.Load() == int64(grid.Count()), "of the grid %v, %d blocks ran", grid, blocks.Load())
		}).With(feature.Format(sdk.FormatGo)),
}
