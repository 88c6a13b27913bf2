package conformance

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/backplane/backplane/dlpack"
	"github.com/backplane/backplane/sdk"
)

// checkTwins loads two modules whose kernels have one name. The first's stores 1, and the second's 2.
func (t *trial) checkTwins(source func(value int) sdk.Source) {
	s, out := t.stream(), t.alloc(4)
	var kernels []sdk.Kernel
	for value := 1; value <= 2; value++ {
		kernels = append(kernels, get(t.Kernel(t.load(source(value)), "store", []sdk.Param{sdk.Out(dlpack.Uint32)})))
	}
	for _, i := range []int{0, 1, 0} {
		ok(t.Launch(s, alone(kernels[i], sdk.Arg{Region: out})))
		t.holds(s, fmt.Sprintf("the output of module number %d", i+1), out, filled(4, uint32(i+1), 4))
	}
}

const (
	storeCUDA      = `extern "C" __global__ void store(unsigned *out) { *out = FIRST + SECOND; }`
	storeStableHLO = `module {
  func.func @store() -> tensor<1xui32> {
    %%out = stablehlo.constant dense<%d> : tensor<1xui32>
    return %%out : tensor<1xui32>
  }
}`
	emptyPTX = ".version 4.0\n.target sm_50\n.address_size 64\n.visible .entry nothing()\n{\nret;\n}\n"
)

var moduleCases = []Case{
	rule("backend.module.names", sdk.CapKernels, "A kernel is found by its whole name and no other, any number of times.", func(t *trial) {
		t.openWindow(small)
		s, m, out := t.stream(), t.module(), t.alloc(small)
		first := t.kernelOf(m, "bp_iota")
		for _, name := range []string{"bp_iot", "bp_iota2", "BP_IOTA", "iota", "bp_", "bp_iota" + strings.Repeat("x", 300)} {
			refused(fmt.Sprintf("asking for %.20q", name), errOf(t.Kernel(m, name, signatures["bp_iota"])), sdk.ErrNotFound)
		}
		for i := range t.rounds(3, many) {
			t.kernelOf(m, pick(t, "bp_empty", "bp_axpy", "bp_scalars"))
			ok(t.Launch(s, iota32(pick(t, first, t.kernelOf(m, "bp_iota")), out, uint32(i))))
			t.holds(s, "the output", out, counting(uint32(i)))
		}
	}),
	rule("backend.module.owns-nothing", sdk.CapKernels, "A module and a kernel keep none of the slices that they were made from.", func(t *trial) {
		s, out := t.stream(), t.alloc(small)
		src, params := get(t.Probes()), slices.Clone(signatures["bp_iota"])
		src.Code, src.Options = slices.Clone(src.Code), slices.Clone(src.Options)
		m := t.load(src)
		clear(src.Code)
		clear(src.Options)
		k := get(t.Kernel(m, "bp_iota", params))
		slices.Reverse(params)
		ok(t.Launch(s, iota32(k, out, 5)))
		t.holds(s, "the output", out, counting(5))
	}),
	rule("backend.module.lifetimes", sdk.CapKernels, "Modules can be loaded and unloaded in any order, and the kernels of those that are left still run.", func(t *trial) {
		t.openWindow(small)
		s, out, src := t.stream(), t.alloc(small), get(t.Probes())
		type loaded struct {
			kernel sdk.Kernel
			unload func()
		}
		var live []loaded
		for round := range t.rounds(4, many) {
			m := get(t.LoadModule(t.ctx, src))
			unload := t.atEnd(release, func() { ok(t.UnloadModule(m)) })
			t.kernelOf(m, pick(t, "bp_empty", "bp_axpy"))
			live = append(live, loaded{t.kernelOf(m, "bp_iota"), unload})
			// At first few are loaded at once, and at times none. Later they pile up.
			for len(live) > 0 && t.rng.IntN(2+round/20) == 0 {
				i := t.rng.IntN(len(live))
				live[i].unload()
				live = slices.Delete(live, i, i+1)
			}
			for _, i := range []int{0, len(live) - 1}[:min(len(live), 2)] {
				ok(t.Launch(s, iota32(live[i].kernel, out, uint32(round+i))))
				t.holds(s, "the output", out, counting(uint32(round+i)))
			}
		}
	}),
	rule("backend.module.near-misses", sdk.CapKernels, "Code that only begins or ends like loaded code gives the compile error, and that says why.", func(t *trial) {
		t.module()
		good := get(t.Probes())
		for name, code := range map[string][]byte{"other code of the same length": repeat(int64(len(good.Code)), '?'), "code after rubbish": append([]byte("not code\n"), good.Code...)} {
			m, err := t.LoadModule(t.ctx, sdk.Source{Format: good.Format, Code: code, Options: good.Options})
			if err == nil {
				ok(t.UnloadModule(m))
			}
			refused(name, err, sdk.ErrCompile)
			details := sdk.AsError(err).Err
			expect(details != nil && strings.TrimSpace(strings.ReplaceAll(details.Error(), sdk.ErrCompile.Error(), "")) != "", "the error for %s has no log", name)
		}
	}),
	rule("backend.module.cuda", sdk.CapKernels, "CUDA C is compiled with all its options, and an error carries the compiler's log.", func(t *trial) {
		t.checkTwins(func(value int) sdk.Source {
			return text(sdk.FormatCUDA, storeCUDA, "-DFIRST=1", fmt.Sprint("-DSECOND=", value-1))
		})
		refused("code that lacks a definition", errOf(t.LoadModule(t.ctx, text(sdk.FormatCUDA, storeCUDA, "-DFIRST=1"))), sdk.ErrCompile, "SECOND")
	}).with(formatFeature(sdk.FormatCUDA)),
	rule("backend.module.ptx", sdk.CapKernels, "A device that declares PTX loads and runs it, with no NUL after the text.", func(t *trial) {
		s, src := t.stream(), text(sdk.FormatPTX, emptyPTX+"not code")
		src.Code = src.Code[:len(emptyPTX)]
		ok(t.Launch(s, alone(get(t.Kernel(t.load(src), "nothing", nil)))))
		t.sync(s)
	}).with(formatFeature(sdk.FormatPTX)),
	rule("backend.module.stablehlo", sdk.CapKernels, "A device that declares StableHLO runs modules other than its probes, and keeps them apart.", func(t *trial) {
		t.checkTwins(func(value int) sdk.Source { return text(sdk.FormatStableHLO, fmt.Sprintf(storeStableHLO, value)) })
	}).with(formatFeature(sdk.FormatStableHLO)),
	rule("backend.module.go-arguments", sdk.CapKernels, "A kernel in Go gets every bit of scalars of every type, and exactly its buffers.", func(t *trial) {
		var got sdk.Work
		s, r := t.stream(), t.alloc(small)
		m := t.load(sdk.Source{Format: sdk.FormatGo, Funcs: map[string]sdk.KernelFunc{"keep": func(w *sdk.Work) error {
			got = sdk.Work{Scalars: slices.Clone(w.Scalars), Buffers: slices.Clone(w.Buffers)}
			return nil
		}}})
		types := slices.DeleteFunc(dlpack.DTypes(), func(d dlpack.DType) bool { return d.Size() > 8 || d.Bits < 8 || d == dlpack.Bool })
		for range t.rounds(20, 200) {
			params, args := make([]sdk.Param, t.rng.IntN(pick(t, 4, 20, sdk.MaxParams)+1)), []sdk.Arg{}
			for i := range params {
				params[i] = sdk.Value(pick(t, types...))
				unused := 64 - 8*params[i].DType.Size()
				arg := sdk.Arg{Bits: pick(t, 1, 1<<63>>unused, math.MaxUint64, t.rng.Uint64(), t.rng.Uint64()>>(unused+12)) << unused >> unused}
				if t.rng.IntN(4) == 0 {
					params[i], arg = sdk.In(dlpack.Uint8), sdk.Arg{Region: pick(t, sdk.Region{}, r, r.Slice(0, 1), r.Slice(t.aligned(4), 7))}
				}
				args = append(args, arg)
			}
			ok(t.Launch(s, alone(get(t.Kernel(m, "keep", params)), slices.Clone(args)...)))
			t.sync(s)
			for i, p := range params {
				if p.IsBuffer() {
					expect(int64(len(got.Buffers[i])) == args[i].Region.Size, "argument %d has %d bytes, not %d", i, len(got.Buffers[i]), args[i].Region.Size)
				} else {
					unused := 64 - 8*p.DType.Size()
					expect(got.Scalars[i]<<unused>>unused == args[i].Bits, "argument %d, a %v, is %#x, not %#x", i, p, got.Scalars[i], args[i].Bits)
				}
			}
		}
	}).with(formatFeature(sdk.FormatGo)),
	rule("backend.module.go", sdk.CapKernels, "A device that declares Go keeps its own map of the functions, and takes an error or a panic in one for failed work.", func(t *trial) {
		funcs := map[string]sdk.KernelFunc{
			"fails":  func(*sdk.Work) error { return errors.New("on purpose") },
			"panics": func(*sdk.Work) error { panic("on purpose") },
		}
		t.checkTwins(func(value int) sdk.Source {
			funcs["store"] = func(w *sdk.Work) error { sdk.BufferArg[uint32](w, 0)[0] = uint32(value); return nil }
			return sdk.Source{Format: sdk.FormatGo, Funcs: funcs}
		})
		s, m := t.stream(), t.load(sdk.Source{Format: sdk.FormatGo, Funcs: funcs})
		clear(funcs)
		for _, name := range []string{"fails", "panics"} {
			ok(t.Launch(s, over(get(t.Kernel(m, name, nil)))))
			refused("a kernel that "+name, t.SyncStream(t.ctx, s), sdk.ErrWorkFailed, "on purpose")
		}
	}).with(formatFeature(sdk.FormatGo)),
}
