package kernels

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"slices"
	"strings"

	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/conformance/internal/feature"
	"github.com/backplane/backplane/conformance/internal/harness"
	"github.com/backplane/backplane/conformance/internal/probes"
	"github.com/backplane/backplane/conformance/internal/sample"
	"github.com/backplane/backplane/dlpack"
	"github.com/backplane/backplane/sdk"
)

// templated returns a source with two instances of a kernel template. Each stores base plus its own number, and base
// reaches it through two headers. The source also needs a header that is empty, and an option.
func templated(base string) sdk.Source {
	src := probes.Source(sdk.FormatCUDA, `#include "deep/outer.h"
#include "empty.h"
namespace ns {
template <class T, int N> __global__ void store(T *out) { *out = BASE + N * STEP; }
}`, "-DSTEP=1")
	src.Headers = map[string][]byte{
		"deep/outer.h": []byte(`#include "base.h"`), "base.h": []byte("#define BASE " + base), "empty.h": {},
	}
	src.Names = []string{"ns::store<unsigned, 1>", "ns::store<unsigned, 2>"}
	return src
}

// checkManyInputs compiles a source that needs twenty headers and options, and has no names. No header ends where a C string
// would, and some headers' names differ only in their folder.
func checkManyInputs(t *harness.Trial, s sdk.Stream) {
	src, sum := sdk.Source{Format: sdk.FormatCUDA, Headers: map[string][]byte{}}, "0"
	for i := range 20 {
		text := fmt.Sprintf("#define HEADER%d %[1]d\n", i)
		name := fmt.Sprintf("%sh%d.h", []string{"", "a/", "b/", "b/a/"}[i%4], i/4)
		src.Headers[name] = []byte(text + "#error past the end")[:len(text)]
		src.Options = append(src.Options, fmt.Sprintf("-DOPTION%d=%[1]d", i))
		src.Code, sum = fmt.Appendf(src.Code, "#include %q\n", name), sum+fmt.Sprintf(" + HEADER%d + OPTION%[1]d", i)
	}
	src.Code = fmt.Appendf(src.Code, `extern "C" __global__ void store(unsigned *out) { *out = %s; }`, sum)
	checkStores(t, s, t.Load(src), "store", 380)
}

// checkStores launches the kernel of that name, whose only parameter is its output, and checks that it stores want.
func checkStores(t *harness.Trial, s sdk.Stream, m sdk.Module, name string, want uint32) {
	out := t.Memory(4)
	check.OK(t.Launch(s, probes.Alone(check.Get(t.Kernel(m, name, []sdk.Param{sdk.Out(dlpack.Uint32)})), sdk.Arg{Region: out})))
	t.Expect(s, "the output of "+name, out, sample.Filled(4, want, 4))
}

// readModule returns a part of a compiled module, which it reads one page after another.
func readModule(t *harness.Trial, m sdk.Module, part sdk.ModulePart) (all []byte) {
	for {
		page := check.Get(harness.Ask(t, sdk.OpReadModule, sdk.ModulePage{Part: part, Offset: int64(len(all))}, uint64(m)))
		all = append(all, page...)
		if len(page) < sdk.MaxPayload {
			return all
		}
	}
}

// counter has a kernel that changes a variable, and a constant whose size is no multiple of a word. It has a name and no
// header.
var counter = sdk.Source{Format: sdk.FormatCUDA, Names: []string{"&ns::steps"}, Code: []byte(`__device__ unsigned pair[5];
namespace ns { __constant__ unsigned char steps[5] = {1, 1, 1, 1, 1}; }
extern "C" __global__ void store(unsigned *out) { *out = pair[4], pair[4] += ns::steps[4 - threadIdx.x]; }`)}

// checkCounter copies to and from the variables of m, which is a load of counter, with launches in between. A backend that
// skips a repeated copy, or keeps the variable's bytes elsewhere, misses what the kernel has done.
func checkCounter(t *harness.Trial, s sdk.Stream, m sdk.Module) {
	for _, name := range []string{"pai", "pair2", "PAIR", "store"} {
		check.Refused("asking for the variable "+name, check.ErrOf(harness.Ask(t, sdk.OpFindGlobal, name, uint64(m))), sdk.ErrNotFound)
	}
	check.Refused("asking for a variable as a kernel", check.ErrOf(t.Kernel(m, "pair", nil)), sdk.ErrNotFound)
	size := check.Get(harness.Ask(t, sdk.OpFindGlobal, "&ns::steps", uint64(m))).Size
	check.That(size == 5, "a constant of 5 bytes is said to have %d", size)
	k := check.Get(t.Kernel(m, "store", []sdk.Param{sdk.Out(dlpack.Uint32)}))
	start, steps := t.MemoryWith(s, sample.Filled(20, 100, 4)), t.MemoryWith(s, sample.Repeat(8, 3))
	out, before := t.Memory(20), t.Memory(4)
	t.ExpectMalformed(s, "writing a byte more than a constant holds",
		harness.Enqueue(t, s, sdk.OpWriteGlobal, "&ns::steps", uint64(m), steps.Slice(0, 6)))
	check.OK(harness.Enqueue(t, s, sdk.OpWriteGlobal, "&ns::steps", uint64(m), steps.Slice(0, 5)))
	t.CheckQueued(s, out, append(sample.Filled(16, 100, 4), sample.Filled(4, 106, 4)...), func() {
		for range 2 {
			check.OK(harness.Enqueue(t, s, sdk.OpWriteGlobal, "pair", uint64(m), start))
			for range 2 {
				check.OK(t.Launch(s, probes.Alone(k, sdk.Arg{Region: before})))
				check.OK(harness.Enqueue(t, s, sdk.OpReadGlobal, "pair", uint64(m), out))
			}
		}
	})
}

// Compiler checks the extension for headers, templates, images and a module's variables.
var Compiler = []harness.Case{
	// The two modules differ only in a header, so a cache of compiled code that leaves headers out of its key gives the
	// wrong one.
	harness.Rule("backend.compiler.templates", sdk.CapKernels,
		"Each named template is found under its name, and is compiled with the headers that came with it.", func(t *harness.Trial) {
			s, first, second := t.Stream(), t.Load(templated("10")), t.Load(templated("20"))
			names := templated("").Names
			checkStores(t, s, first, names[0], 11)
			checkStores(t, s, first, names[1], 12)
			checkStores(t, s, second, names[0], 21)
			check.Refused("asking for an instance that was not named", check.ErrOf(t.Kernel(first, "ns::store<unsigned, 3>", nil)), sdk.ErrNotFound)
			other := templated("10")
			other.Names = append(sample.List(10, func(i int) string { return fmt.Sprintf("ns::store<unsigned int, %d>", i+3) }), names[0])
			third := t.Load(other)
			checkStores(t, s, third, other.Names[0], 13)
			checkStores(t, s, third, names[0], 11)
			other.Headers["base2.h"] = other.Headers["base.h"]
			delete(other.Headers, "base.h")
			check.Refused("code whose header has another name", check.ErrOf(t.LoadModule(t.Ctx, other)), sdk.ErrCompile)
			checkManyInputs(t, s)
			other = templated("10")
			other.Names = append(other.Names, "ns::absent<1>")
			check.Refused("a name that the code lacks", check.ErrOf(t.LoadModule(t.Ctx, other)), sdk.ErrCompile)
			check.Refused("a header that does not compile", check.ErrOf(t.LoadModule(t.Ctx, templated("missing_name"))), sdk.ErrCompile,
				"missing_name")
		}).With(feature.Format(sdk.FormatCUDA)).With(feature.Compiler),
	harness.Rule("backend.compiler.image", sdk.CapKernels,
		"A compiled module's image loads again, and has each template under its symbol.", func(t *harness.Trial) {
			// The two modules are loaded together, and have one of their names in common.
			s, sources := t.Stream(), []sdk.Source{templated("10"), templated("20")}
			sources[1].Names = []string{sources[0].Names[1], "ns::store<unsigned, 21>"}
			first := check.Get(t.LoadModule(t.Ctx, sources[0]))
			unload := t.AtEnd(harness.Release, func() { check.OK(t.UnloadModule(first)) })
			modules, wants := []sdk.Module{first, t.Load(sources[1])}, [][]uint32{{11, 12}, {22, 41}}
			var images []sdk.Source
			for i, m := range modules {
				images = append(images, sdk.Source{Format: sdk.Format(readModule(t, m, sdk.PartFormat)), Code: readModule(t, m, sdk.PartImage)})
				again := t.Load(images[i])
				for j, name := range sources[i].Names {
					checkStores(t, s, again, check.Get(harness.Ask(t, sdk.OpSymbol, name, uint64(m))), wants[i][j])
				}
				for _, name := range []string{"other", "ns::store", "ns::store<unsigned, 2", sources[1-i].Names[1-i]} {
					check.Refused("asking for the symbol of "+name, check.ErrOf(harness.Ask(t, sdk.OpSymbol, name, uint64(m))), sdk.ErrNotFound)
				}
			}
			unload()
			successor := t.Load(images[1]) // It may get the handle of the module that is gone.
			check.That(len(readModule(t, successor, sdk.PartImage)) == 0, "a binary that was loaded after a source was unloaded has an image")
			check.Refused("asking a binary for a name of a source that was unloaded",
				check.ErrOf(harness.Ask(t, sdk.OpSymbol, sources[0].Names[0], uint64(successor))), sdk.ErrNotFound)
		}).With(feature.Format(sdk.FormatCUDA)).With(feature.Compiler),
	harness.Rule("backend.compiler.parts", sdk.CapKernels,
		"Each part of a compiled module is read whole from any offset, and a module that was loaded as a binary has none.",
		func(t *harness.Trial) {
			// The numbers make an image of several pages, and the warnings make a log of more than one.
			warnings := strings.Repeat("#warning "+strings.Repeat("long ", 100)+"\n", 80)
			numbers := strings.Join(sample.List(sdk.MaxPayload, func(i int) string { return fmt.Sprint(uint32(i)*2654435761, "u") }), ",")
			s, src := t.Stream(), probes.Source(sdk.FormatCUDA, warnings+`#warning bp_warns
__device__ unsigned numbers[] = {`+numbers+`};
extern "C" __global__ void store(unsigned *out) { *out = numbers[threadIdx.x + 1]; }`)
			t.Apart("loading the source for the first time", func(t *harness.Trial) { readModule(t, t.Load(src), sdk.PartLog) })
			m := t.Load(src)
			log, image := readModule(t, m, sdk.PartLog), readModule(t, m, sdk.PartImage)
			check.That(bytes.Contains(log, []byte("bp_warns")), "the log of %d bytes lacks the compiler's last warning", len(log))
			for _, part := range []sdk.ModulePart{sdk.PartLog, sdk.PartFormat} {
				whole := readModule(t, m, part)
				for _, offset := range []int{min(1, len(whole)), max(len(whole)-1, 0), len(whole)} {
					page := check.Get(harness.Ask(t, sdk.OpReadModule, sdk.ModulePage{Part: part, Offset: int64(offset)}, uint64(m)))
					check.Same(fmt.Sprintf("part %d at offset %d", part, offset), page, whole[offset:min(offset+sdk.MaxPayload, len(whole))])
				}
			}
			for _, offset := range []int{1, sdk.MaxPayload - 1, sdk.MaxPayload + 7, len(image) - 1, len(image)} {
				offset = min(offset, len(image))
				page := check.Get(harness.Ask(t, sdk.OpReadModule, sdk.ModulePage{Part: sdk.PartImage, Offset: int64(offset)}, uint64(m)))
				check.Same(fmt.Sprint("the page at offset ", offset), page, image[offset:min(offset+sdk.MaxPayload, len(image))])
			}
			for _, offset := range []int64{int64(len(image)) + 1, 1 << 32, -1} {
				page, err := harness.Ask(t, sdk.OpReadModule, sdk.ModulePage{Part: sdk.PartImage, Offset: offset}, uint64(m))
				check.That(err != nil || len(page) == 0, "an image of %d bytes has a page at offset %d", len(image), offset)
			}
			again := t.Load(sdk.Source{Format: sdk.Format(readModule(t, m, sdk.PartFormat)), Code: image})
			checkStores(t, s, again, "store", 2654435761)
			for _, part := range []sdk.ModulePart{sdk.PartLog, sdk.PartImage, sdk.PartFormat} {
				check.That(len(readModule(t, again, part)) == 0, "part %d of a module that was loaded as a binary is not empty", part)
			}
			clean := readModule(t, t.Load(templated("10")), sdk.PartLog)
			check.That(!bytes.Contains(clean, []byte("bp_warns")), "a module's log has the warning of another: %q", clean)
			check.Same("the log, after another module was compiled,", readModule(t, m, sdk.PartLog), log)
			check.Same("the image, after another module was compiled,", readModule(t, m, sdk.PartImage), image)
		}).With(feature.Format(sdk.FormatCUDA)).With(feature.Compiler).Slowly(),
	harness.Rule("backend.compiler.named-variables", sdk.CapKernels,
		"A variable is found under the name that the source gave, at the address where kernels see it, and keeps to its size.",
		func(t *harness.Trial) {
			src := probes.Source(sdk.FormatCUDA, `#include "size.h"
namespace ns { __device__ unsigned first[SIZE], second = 7; }
extern "C" __global__ void store(unsigned long long *out) {
  out[0] = (unsigned long long)ns::first, out[1] = (unsigned long long)&ns::second;
}`)
			s, out := t.Stream(), t.Memory(16)
			for size, names := range [][]string{{"&ns::first", "&ns::second"}, {"&ns::second", "&ns::first"}, {"&ns::first", "&ns::second"}} {
				src.Headers, src.Names = map[string][]byte{"size.h": fmt.Append(nil, "#define SIZE ", size+2)}, slices.Clone(names)
				m := check.Get(t.LoadModule(t.Ctx, src))
				unload := t.AtEnd(harness.Release, func() { check.OK(t.UnloadModule(m)) })
				clear(src.Headers["size.h"])
				clear(src.Names)
				first := check.Get(harness.Ask(t, sdk.OpFindGlobal, "&ns::first", uint64(m)))
				second := check.Get(harness.Ask(t, sdk.OpFindGlobal, "&ns::second", uint64(m)))
				check.That(first.Size == int64(4*size+8) && second.Size == 4, "the variables are described as %+v and %+v", first, second)
				check.OK(t.Launch(s, probes.Alone(check.Get(t.Kernel(m, "store", []sdk.Param{sdk.Out(dlpack.Uint64)})), sdk.Arg{Region: out})))
				t.Expect(s, "the addresses that a kernel sees", out,
					check.Get(binary.Append(nil, binary.LittleEndian, []uint64{first.Address, second.Address})))
				for _, op := range []sdk.QueuedOp[string]{sdk.OpReadGlobal, sdk.OpWriteGlobal} {
					t.ExpectMalformed(s, op.Name+" of a byte too many", harness.Enqueue(t, s, op, "&ns::second", uint64(m), out.Slice(0, 5)))
					t.ExpectRefused(s, op.Name+" of an unknown variable", harness.Enqueue(t, s, op, "&ns::third", uint64(m), out), sdk.ErrNotFound)
				}
				check.OK(harness.Enqueue(t, s, sdk.OpReadGlobal, "&ns::second", uint64(m), out.Slice(4, 4)))
				harness.ExpectValues[uint32](t, s, "the variable", out.Slice(4, 4), sample.Filled(4, 7, 4))
				if size == 0 {
					image := t.Load(sdk.Source{Format: sdk.Format(readModule(t, m, sdk.PartFormat)), Code: readModule(t, m, sdk.PartImage)})
					symbol := check.Get(harness.Ask(t, sdk.OpSymbol, "&ns::second", uint64(m)))
					check.OK(harness.Enqueue(t, s, sdk.OpReadGlobal, symbol, uint64(image), out.Slice(8, 4)))
					harness.ExpectValues[uint32](t, s, "the variable of the module's image", out.Slice(8, 4), sample.Filled(4, 7, 4))
				}
				check.OK(harness.Enqueue(t, s, sdk.OpWriteGlobal, "&ns::second", uint64(m), out.Slice(0, 4)))
				t.Sync(s)
				unload() // The next module may get its handle.
			}
		}).With(feature.Format(sdk.FormatCUDA)).With(feature.Compiler),
	harness.Rule("backend.compiler.globals", sdk.CapKernels,
		"A module's variable is read and written in the order of a stream, and each load of the module has its own.", func(t *harness.Trial) {
			src := probes.Source(sdk.FormatCUDA, `__device__ unsigned pair[2] = {3, 4};
extern "C" __global__ void store(unsigned *out) { *out = pair[0] * pair[1]; }`)
			s, m, twin := t.Stream(), t.Load(src), t.Load(src)
			longer := t.Load(counter)
			addresses := map[uint64]bool{}
			for i, module := range []sdk.Module{m, twin, longer} {
				found, want := check.Get(harness.Ask(t, sdk.OpFindGlobal, "pair", uint64(module))), []int64{8, 8, 20}[i]
				check.That(found.Size == want, "a variable of %d bytes is said to have %d", want, found.Size)
				check.That(!addresses[found.Address], "the variables of two modules are both said to lie at %#x", found.Address)
				addresses[found.Address] = true
			}
			check.Refused("asking for a variable that the module lacks", check.ErrOf(harness.Ask(t, sdk.OpFindGlobal, "other", uint64(m))),
				sdk.ErrNotFound)
			in, out := t.MemoryWith(s, sample.Filled(12, 5, 4)), t.Memory(8)
			t.CheckQueued(s, out, sample.Series(2, func(i int) uint32 { return uint32(5 - i) }), func() {
				check.OK(harness.Enqueue(t, s, sdk.OpWriteGlobal, "pair", uint64(m), in.Slice(0, 4)))
				check.OK(harness.Enqueue(t, s, sdk.OpReadGlobal, "pair", uint64(m), out))
			})
			t.ExpectMalformed(s, "writing more than the variable holds", harness.Enqueue(t, s, sdk.OpWriteGlobal, "pair", uint64(m), in))
			t.ExpectHarmless(s, "a write of more than the variable holds",
				func() error { return harness.Enqueue(t, s, sdk.OpWriteGlobal, "pair", uint64(m), in) })
			for _, op := range []sdk.QueuedOp[string]{sdk.OpReadGlobal, sdk.OpWriteGlobal} {
				check.During(op.Name+" of no bytes", func() { check.OK(t.Refusal(s, harness.Enqueue(t, s, op, "pair", uint64(m), sdk.Region{}))) })
			}
			checkStores(t, s, m, "store", 20)
			checkStores(t, s, twin, "store", 12)
			checkCounter(t, s, longer)
		}).With(feature.Format(sdk.FormatCUDA)).With(feature.Compiler),
}
