package kernels

import (
	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/conformance/internal/feature"
	"github.com/backplane/backplane/conformance/internal/harness"
	"github.com/backplane/backplane/conformance/internal/probes"
	"github.com/backplane/backplane/conformance/internal/sample"
	"github.com/backplane/backplane/dlpack"
	"github.com/backplane/backplane/sdk"
)

// templated returns a source with two instances of a kernel template. Each stores base plus its own number, and base
// reaches it through two headers.
func templated(base string) sdk.Source {
	src := probes.Source(sdk.FormatCUDA, `#include "deep/outer.h"
namespace ns {
template <class T, int N> __global__ void store(T *out) { *out = BASE + N; }
}`)
	src.Headers = map[string][]byte{"deep/outer.h": []byte(`#include "base.h"`), "base.h": []byte("#define BASE " + base)}
	src.Names = []string{"ns::store<unsigned, 1>", "ns::store<unsigned, 2>"}
	return src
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
			check.Refused("a header that does not compile", check.ErrOf(t.LoadModule(t.Ctx, templated("missing_name"))), sdk.ErrCompile,
				"missing_name")
		}).With(feature.Format(sdk.FormatCUDA)).With(feature.Compiler),
	harness.Rule("backend.compiler.image", sdk.CapKernels,
		"A compiled module's image loads again, and has each template under its symbol.", func(t *harness.Trial) {
			src := templated("10")
			s, m := t.Stream(), t.Load(src)
			again := t.Load(sdk.Source{Format: sdk.Format(readModule(t, m, sdk.PartFormat)), Code: readModule(t, m, sdk.PartImage)})
			checkStores(t, s, again, check.Get(harness.Ask(t, sdk.OpSymbol, src.Names[1], uint64(m))), 12)
			check.Refused("asking for the symbol of another name", check.ErrOf(harness.Ask(t, sdk.OpSymbol, "other", uint64(m))), sdk.ErrNotFound)
		}).With(feature.Format(sdk.FormatCUDA)).With(feature.Compiler),
	harness.Rule("backend.compiler.globals", sdk.CapKernels,
		"A module's variable is read and written in the order of a stream, and each load of the module has its own.", func(t *harness.Trial) {
			src := probes.Source(sdk.FormatCUDA, `__device__ unsigned pair[2] = {3, 4};
extern "C" __global__ void store(unsigned *out) { *out = pair[0] * pair[1]; }`)
			s, m, twin := t.Stream(), t.Load(src), t.Load(src)
			size := check.Get(harness.Ask(t, sdk.OpFindGlobal, "pair", uint64(m))).Size
			check.That(size == 8, "a variable of 8 bytes is said to have %d", size)
			check.Refused("asking for a variable that the module lacks", check.ErrOf(harness.Ask(t, sdk.OpFindGlobal, "other", uint64(m))),
				sdk.ErrNotFound)
			in, out := t.MemoryWith(s, sample.Filled(12, 5, 4)), t.Memory(8)
			t.CheckQueued(s, out, sample.Series(2, func(i int) uint32 { return uint32(5 - i) }), func() {
				check.OK(harness.Enqueue(t, s, sdk.OpWriteGlobal, "pair", uint64(m), in.Slice(0, 4)))
				check.OK(harness.Enqueue(t, s, sdk.OpReadGlobal, "pair", uint64(m), out))
			})
			t.ExpectMalformed(s, "writing more than the variable holds", harness.Enqueue(t, s, sdk.OpWriteGlobal, "pair", uint64(m), in))
			checkStores(t, s, m, "store", 20)
			checkStores(t, s, twin, "store", 12)
		}).With(feature.Format(sdk.FormatCUDA)).With(feature.Compiler),
}
