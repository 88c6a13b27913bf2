package kernels

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"maps"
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

// readParameters returns the parameters of a function from the one with the index first on. It reads page after page.
func readParameters(t *harness.Trial, m sdk.Module, name string, first int) (all []sdk.Parameter) {
	for room := 0; ; {
		page := check.Get(askParameters(t, m, name, first+len(all)))
		if len(page) == 0 {
			return all
		}
		check.That(len(page) < 40 || room < 40+8*int(binary.LittleEndian.Uint64(page[32:])), "a page had room for the next parameter")
		room = sdk.MaxPayload - len(page)
		check.That(len(page)%8 == 0 && len(all) <= sdk.MaxDeclaredParams, "after %d parameters came a page of %d bytes", len(all), len(page))
		words := sample.List(len(page)/8, func(i int) int64 { return int64(binary.LittleEndian.Uint64(page[8*i:])) })
		for len(words) > 0 {
			check.That(len(words) >= 5 && words[4] >= 0 && words[4] <= int64(len(words)-5), "a page ends within a parameter")
			dtype := dlpack.DType{Code: dlpack.TypeCode(words[0]), Bits: uint8(words[1]), Lanes: uint16(words[2])}
			all = append(all, sdk.Parameter{Param: sdk.Param{DType: dtype, Access: sdk.Access(words[3])}, Shape: words[5 : 5+words[4]]})
			words = words[5+words[4]:]
		}
	}
}

// askParameters returns one page of a function's parameters, or the backend's error.
func askParameters(t *harness.Trial, m sdk.Module, name string, first int) ([]byte, error) {
	return harness.Ask(t, sdk.OpParameters, append(binary.LittleEndian.AppendUint64(nil, uint64(first)), name...), uint64(m))
}

// passingOn returns StableHLO whose function "last" takes arrays of those types, and returns the last of them.
func passingOn(types ...string) sdk.Source {
	arguments := sample.List(len(types), func(i int) string { return fmt.Sprintf("%%a%d: tensor<%s>", i, types[i]) })
	last := len(types) - 1
	return probes.Source(sdk.FormatStableHLO, fmt.Sprintf("module {\nfunc.func @last(%s) -> tensor<%s> {\nreturn %%a%d : tensor<%[2]s>\n}\n}",
		strings.Join(arguments, ", "), types[last], last))
}

// expectParameters checks that got, which are a function's parameters from the one with the index first, equal want.
func expectParameters(got, want []sdk.Parameter, first int) {
	check.That(len(got) == len(want)-first, "from number %d on, the function has %d parameters, not %d", first, len(got), len(want)-first)
	for i, p := range got {
		w := want[first+i]
		check.That(p.Param == w.Param && slices.Equal(p.Shape, w.Shape), "parameter %d is a %v %v with access %d, not a %v %v with access %d",
			first+i, p.DType, p.Shape, p.Access, w.DType, w.Shape, w.Access)
	}
}

// checkSeveralResults describes and runs a function that returns its three arguments, which differ in type and shape.
func checkSeveralResults(t *harness.Trial) {
	const types = "tensor<2x3xf32>, tensor<5xi8>, tensor<4x1x2xbf16>"
	m := t.Load(probes.Source(sdk.FormatStableHLO, `module {
func.func @main(%a: tensor<2x3xf32>, %b: tensor<5xi8>, %c: tensor<4x1x2xbf16>) -> (`+types+`) {
return %a, %b, %c : `+types+"\n}\n}"))
	want := slices.Repeat([]sdk.Parameter{
		{Param: sdk.In(dlpack.Float32), Shape: []int64{2, 3}}, {Param: sdk.In(dlpack.Int8), Shape: []int64{5}},
		{Param: sdk.In(dlpack.Bfloat16), Shape: []int64{4, 1, 2}},
	}, 2)
	for i := 3; i < len(want); i++ {
		want[i].Access = sdk.Writes
	}
	expectParameters(readParameters(t, m, "main", 0), want, 0)
	s, k := t.Stream(), check.Get(t.Kernel(m, "main", sample.List(len(want), func(i int) sdk.Param { return want[i].Param })))
	data := func(i int) []byte {
		return sample.List(int(want[i].Layout().Len()*want[i].DType.Size()), func(at int) byte { return byte(0x30 + at + i) })
	}
	args := sample.List(len(want), func(i int) sdk.Arg { return sdk.Arg{Region: t.MemoryWith(s, data(i))} })
	check.OK(t.Launch(s, probes.Alone(k, slices.Clone(args)...)))
	for i, result := range args[3:] {
		t.Expect(s, fmt.Sprint("result number ", i), result.Region, data(i))
	}
}

// parameterBytes returns the most bytes that the parameters of one of the device's kernels may have.
func parameterBytes(t *harness.Trial) int {
	declared, _ := t.Info.Properties.Int(sdk.PropMaxParameterBytes)
	return int(min(cmp.Or(declared, sdk.MaxParameterBytes), sdk.MaxParameterBytes))
}

// Parameters checks the extension for signatures, and the limits on a kernel's parameters at their edges.
var Parameters = []harness.Case{
	harness.Rule("backend.signature.probes", sdk.CapKernels,
		"A function's parameters are described from any index on, and an unknown function gives the not-found error.", func(t *harness.Trial) {
			m := t.ProbeModule()
			for _, name := range []string{"bp_iota", "bp_axpy", "bp_empty"} {
				check.During("for "+name, func() {
					all := readParameters(t, m, name, 0)
					check.That(len(all) == len(probes.Signatures[name]), "there are %d parameters, not %d", len(all), len(probes.Signatures[name]))
					for _, want := range probes.Signatures[name] { // The code may have the buffers in another order, and a scalar as an array.
						check.That(slices.ContainsFunc(all, func(p sdk.Parameter) bool {
							return p.DType == want.DType && p.Access&sdk.Writes == want.Access&sdk.Writes
						}),
							"no parameter is a %v with access %d", want, want.Access)
					}
					t.ProbeOf(m, name) // That must not change the answers.
					for first := range len(all) + 1 {
						expectParameters(readParameters(t, m, name, first), all, first)
					}
					check.That(len(readParameters(t, m, name, 1<<32)) == 0, "there are parameters far past the last")
				})
			}
			for _, name := range []string{"bp_absent", "bp_iot", "bp_iota2"} {
				check.Refused("asking about "+name, check.ErrOf(askParameters(t, m, name, 0)), sdk.ErrNotFound)
			}
			check.Refused("a payload with no index", check.ErrOf(harness.Ask(t, sdk.OpParameters, []byte{0}, uint64(m))), sdk.ErrInvalidArgument)
		}).With(feature.Signatures),
	harness.Rule("backend.signature.pages", sdk.CapKernels,
		"Each parameter has the type and the shape that its own module gives it, also past the first page.", func(t *harness.Trial) {
			kinds := map[string]sdk.Parameter{
				"2x3xf32": {Param: sdk.In(dlpack.Float32), Shape: []int64{2, 3}}, "5xi8": {Param: sdk.In(dlpack.Int8), Shape: []int64{5}},
				"4x1x3x2xbf16":          {Param: sdk.In(dlpack.Bfloat16), Shape: []int64{4, 1, 3, 2}},
				"1x2x1x2x1x2x1x2x3xf64": {Param: sdk.In(dlpack.Float64), Shape: []int64{1, 2, 1, 2, 1, 2, 1, 2, 3}},
				"6xi1":                  {Param: sdk.In(dlpack.Bool), Shape: []int64{6}},
				"2xcomplex<f32>":        {Param: sdk.In(dlpack.Complex64), Shape: []int64{2}},
				"70000xui16":            {Param: sdk.In(dlpack.Uint16), Shape: []int64{70000}},
				"3x0xi64":               {Param: sdk.In(dlpack.Int64), Shape: []int64{3, 0}},
				"f32":                   {Param: sdk.In(dlpack.Float32)},
				"1x7xf16":               {Param: sdk.In(dlpack.Float16), Shape: []int64{1, 7}},
			}
			declared, _ := t.Info.Properties.Int(sdk.PropMaxParams)
			for _, count := range []int{9, min(max(int(declared), sdk.MaxParams)-2, 1300), 9} {
				types := append(sample.List(count, func(int) string { return harness.Pick(t, slices.Sorted(maps.Keys(kinds))...) }), "2x3xf32")
				want := sample.List(len(types), func(i int) sdk.Parameter { return kinds[types[i]] })
				want = append(want, sdk.Parameter{Param: sdk.Out(dlpack.Float32), Shape: []int64{2, 3}})
				t.Apart("with a module that may get the last one's handle", func(t *harness.Trial) {
					m := t.Load(passingOn(types...))
					for _, first := range []int{0, count / 2} {
						expectParameters(readParameters(t, m, "last", first), want, first)
					}
				})
			}
			checkSeveralResults(t)
			// These modules are loaded together, and their functions have one name.
			types := map[string]dlpack.DType{
				"ui8": dlpack.Uint8, "i16": dlpack.Int16, "i32": dlpack.Int32, "ui64": dlpack.Uint64, "complex<f64>": dlpack.Complex128,
			}
			lists := [][]string{{"ui8", "i16", "i32"}, {"complex<f64>", "ui64", "ui8"}}
			modules := sample.List(len(lists), func(i int) sdk.Module {
				return t.Load(passingOn(sample.List(3, func(j int) string { return "3x" + lists[i][j] })...))
			})
			for _, i := range []int{0, 1, 0} {
				want := sample.List(4, func(j int) sdk.Parameter {
					return sdk.Parameter{Param: sdk.In(types[lists[i][min(j, 2)]]), Shape: []int64{3}}
				})
				want[3].Access = sdk.Writes
				expectParameters(readParameters(t, modules[i], "last", 0), want, 0)
			}
		}).With(feature.Format(sdk.FormatStableHLO)).With(feature.Signatures),
	harness.Rule("backend.launch.most-parameters", sdk.CapKernels,
		"A function can have as many parameters as the device declares.", func(t *harness.Trial) {
			declared, _ := t.Info.Properties.Int(sdk.PropMaxParams)
			inputs := int(min(max(declared, sdk.MaxParams), sdk.MaxDeclaredParams)) - 1
			s, m := t.Stream(), t.Load(passingOn(slices.Repeat([]string{"1xui32"}, inputs)...))
			k := check.Get(t.Kernel(m, "last", append(slices.Repeat([]sdk.Param{sdk.In(dlpack.Uint32)}, inputs), sdk.Out(dlpack.Uint32))))
			others, last, out := t.MemoryWith(s, make([]byte, 4)), t.Arena(s, 4, 1), t.Memory(4)
			args := append(slices.Repeat([]sdk.Arg{{Region: others}}, inputs-1), sdk.Arg{Region: last.Region}, sdk.Arg{Region: out})
			check.OK(t.Launch(s, probes.Alone(k, args...)))
			harness.ExpectValues[uint32](t, s, "the output", out, last.Mirror)
		}).With(feature.Format(sdk.FormatStableHLO)).With(feature.FullDepth).Slowly(),
	harness.Rule("backend.launch.cuda-structs", sdk.CapKernels,
		"A kernel in CUDA C gets structs of any alignment, up to the bytes that the device declares.", func(t *harness.Trial) {
			// The parameters before the last take 48 bytes, with the padding that their alignments need.
			size := parameterBytes(t) - 48
			s, m := t.Stream(), t.Load(probes.Source(sdk.FormatCUDA, fmt.Sprintf(`struct Odd { unsigned char b[9]; };
struct alignas(8) Wide { unsigned char b[24]; };
struct Rest { unsigned char b[%d]; };
extern "C" __global__ void store(unsigned char *out, Odd odd, Wide wide, Rest rest) {
  for (unsigned char b : odd.b) *out++ = b;
  for (unsigned char b : wide.b) *out++ = b;
  for (unsigned char b : rest.b) *out++ = b;
}
template <int N> struct Few { unsigned char b[N]; };
extern "C" __global__ void store_small(unsigned char *out, Few<3> three, Few<8> eight) {
  for (unsigned char b : three.b) *out++ = b;
  for (unsigned char b : eight.b) *out++ = b;
}`, size)))
			k := check.Get(t.Kernel(m, "store", []sdk.Param{sdk.Out(dlpack.Uint8), sdk.Struct(9), sdk.Struct(24), sdk.Struct(size)}))
			out := t.Memory(int64(33 + size))
			data := sample.Noise(out.Size, 1)
			t.CheckQueued(s, out, data, func() {
				l := probes.Alone(k, sdk.Arg{Region: out}, sdk.Arg{}, sdk.Arg{}, sdk.Arg{})
				check.OK(t.QueueCall(s, (&sdk.ExtendedLaunch{Launch: *l, Structs: [][]byte{nil, data[:9], data[9:33], data[33:]}}).Encode()))
			})
			k = check.Get(t.Kernel(m, "store_small", []sdk.Param{sdk.Out(dlpack.Uint8), sdk.Struct(3), sdk.Struct(8)}))
			check.OK(t.Launch(s, probes.Alone(k, sdk.Arg{Region: out}, sdk.Arg{Bits: 0x030201}, sdk.Arg{Bits: 0x8b0a090807060504})))
			t.Expect(s, "the structs that fit into the bits of an argument", out.Slice(0, 11), []byte{1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 0x8b})
		}).With(feature.Format(sdk.FormatCUDA)).With(feature.ExtendedLaunches).Slowly(),
	harness.Rule("backend.launch.go-structs", sdk.CapKernels,
		"A kernel in Go gets any number of structs of any size, up to the bytes that the device declares.", func(t *harness.Trial) {
			var got sdk.Work
			s, m := t.Stream(), t.Load(sdk.Source{Format: sdk.FormatGo, Funcs: map[string]sdk.KernelFunc{"keep": func(w *sdk.Work) error {
				got.Scalars, got.Structs = slices.Clone(w.Scalars),
					sample.List(len(w.Structs), func(i int) []byte { return slices.Clone(w.Structs[i]) })
				return nil
			}}})
			for round := range t.Rounds(6, 60) {
				sizes := sample.List(1+t.Rand.IntN(harness.Pick(t, 3, sdk.MaxParams)), func(int) int {
					return harness.Pick(t, 3, 8, 8, 9, 13, 16, 17, 255, 256, 257)
				})
				sizes[t.Rand.IntN(len(sizes))] = []int{9, 128, 4095, 4097, 9000}[round%5]
				switch round {
				case 1:
					sizes = []int{parameterBytes(t)}
				case 2, 3:
					sizes = []int{1, 2, 3, 4, 5, 6, 7, 8}
				}
				l := sdk.ExtendedLaunch{Launch: *probes.Alone(0, make([]sdk.Arg, len(sizes))...), Structs: make([][]byte, len(sizes))}
				total := 0
				for i, size := range sizes {
					l.Structs[i], total = sample.Noise(int64(size), byte(round+i)), total+(size+7)/8*8
					if size <= 8 {
						l.Args[i].Bits, l.Structs[i] = t.Rand.Uint64()>>(64-8*size), nil
					}
				}
				if round != 1 && total > parameterBytes(t) {
					continue
				}
				l.Kernel = check.Get(t.Kernel(m, "keep", sample.List(len(sizes), func(i int) sdk.Param { return sdk.Struct(sizes[i]) })))
				t.HeldOrCaptured(s, func() {
					if round == 2 { // Structs that fit into the bits of an argument need no extension.
						check.OK(t.Launch(s, &l.Launch))
					} else {
						check.OK(t.QueueCall(s, l.Encode()))
					}
				})
				t.Sync(s)
				for i, size := range sizes {
					if what := fmt.Sprintf("struct number %d among the sizes %v", i, sizes); size > 8 {
						check.Same(what, got.Structs[i], l.Structs[i])
					} else {
						check.That(i >= len(got.Structs) || got.Structs[i] == nil, "%s is small, and has an entry in Structs", what)
						check.That(got.Scalars[i] == l.Args[i].Bits, "%s is %#x, not %#x", what, got.Scalars[i], l.Args[i].Bits)
					}
				}
			}
		}).With(feature.Format(sdk.FormatGo)).With(feature.ExtendedLaunches),
}
