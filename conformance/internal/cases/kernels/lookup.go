package kernels

import (
	"errors"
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

// A claim is a wrong signature for one of the probes.
type claim struct {
	name   string
	params []sdk.Param
	// resized is set if the claim has the right number of parameters, and one of them has another size.
	resized bool
}

// wrongClaims returns signatures that each differ a little from that of the named probe.
func wrongClaims(name string) []claim {
	right := probes.Signatures[name]
	claims := []claim{{name, append(slices.Clone(right), sdk.Value(dlpack.Uint32)), false}}
	with := func(i int, p sdk.Param) {
		claims = append(claims, claim{name, slices.Replace(slices.Clone(right), i, i+1, p), p.Size() != right[i].Size()})
	}
	for i, p := range right {
		switch {
		case len(right) == sdk.MaxParams && i < len(right)-2: // The other probes stand for the first parameters.
		case p.IsStruct():
			with(i, sdk.Struct(int(p.Size())-1))
			with(i, sdk.Struct(int(p.Size())+4))
		case p.IsBuffer():
			with(i, sdk.Value(dlpack.Uint16))
			with(i, sdk.Param{DType: dlpack.Int32, Access: p.Access})
			with(i, sdk.Param{DType: dlpack.DType{Code: p.DType.Code, Bits: 16, Lanes: 1}, Access: p.Access})
			if name == "bp_iota" || name == "bp_axpy" { // A scalar may stand for the arrays of one element that other probes have.
				with(i, sdk.Value(p.DType))
			}
		default:
			for _, dtype := range []dlpack.DType{dlpack.Int8, dlpack.Int32, dlpack.Int64} {
				if dtype != p.DType {
					with(i, sdk.Value(dtype))
				}
			}
		}
	}
	if len(right) > 0 {
		claims = append(claims, claim{name, right[:len(right)-1], false}, claim{name, nil, false})
	}
	return slices.DeleteFunc(claims, func(c claim) bool { return len(c.params) > sdk.MaxParams })
}

// checkSignatures asks for probes with wrong signatures, before and after it has asked with the right ones. A backend need
// not see a mistake, but what it was asked earlier must change neither its answer nor the kernels that it has given out.
func checkSignatures(t *harness.Trial) {
	s, m, known := t.Stream(), t.ProbeModule(), t.ProbeModule()
	format, names := check.Get(t.Probes()).Format, []string{"bp_iota", "bp_axpy", "bp_empty"}
	for _, name := range []string{"bp_wide", "bp_struct"} {
		if t.HasFeature("kernel:" + name) {
			names = append(names, name)
		}
	}
	iota, axpy, p := t.ProbeOf(known, "bp_iota"), t.ProbeOf(known, "bp_axpy"), findScalarProbe(t, known)
	names = append(names, map[bool]string{true: "bp_scalars", false: "bp_bits"}[p.hasFloat64])
	var seen, unseen []claim
	for _, name := range names {
		claims := wrongClaims(name)
		if t.Info.Accelerator && format != sdk.FormatCUDA && !t.HasFeature(feature.Signatures) {
			// Such a backend may build a pipeline from the signature, and its driver may crash on one with other bindings.
			claims = slices.DeleteFunc(claims, func(c claim) bool {
				return !slices.EqualFunc(c.params, probes.Signatures[name], func(a, b sdk.Param) bool {
					return a.Access == b.Access && a.Size() == b.Size()
				})
			})
		}
		ask := func(m sdk.Module, c claim) error { t.Progress(); return check.ErrOf(t.Kernel(m, name, c.params)) }
		first := sample.List(len(claims), func(i int) error { return ask(m, claims[i]) })
		for i, c := range claims {
			what := fmt.Sprintf("asking for %s with %v", name, c.params)
			for _, module := range []sdk.Module{m, known} {
				t.ProbeOf(module, name)
				for range 2 {
					again := ask(module, c)
					check.That((first[i] == nil) == (again == nil), "%s gave %v, and after the right signature %v", what, first[i], again)
				}
			}
			if first[i] == nil {
				// A device that describes a function's parameters sees how many there are, and their types.
				check.That(!t.HasFeature(feature.Signatures), "%s succeeded, on a device that knows the function's parameters", what)
				unseen = append(unseen, c)
			} else if !errors.Is(first[i], sdk.ErrUnsupported) { // The device may lack the type altogether.
				check.Refused(what, first[i], sdk.ErrInvalidArgument)
				seen = append(seen, c)
			}
		}
	}
	if format == sdk.FormatCUDA {
		expectSizesSeen(seen, unseen)
	}
	t.ExpectLaunch(s, "the output of a kernel that was found earlier", probes.Iota(iota, t.Memory(small), 1<<20), probes.Counting(1<<20))
	y, x, out := t.MemoryWith(s, probes.Ramp(1)), t.MemoryWith(s, probes.Ramp(2)), t.Memory(p.size())
	check.OK(t.Launch(s, probes.Axpy(axpy, y, x, 2)))
	harness.ExpectValues[float32](t, s, "y, from a kernel that was found earlier,", y, probes.Ramp(5))
	l, want := p.launch(out, scalars{-3, 1<<40 + 1, 0xFFFE, 0.1, -7, 2.5})
	check.OK(t.Launch(s, l))
	p.expect(t, s, "what a kernel that was found earlier stored of its scalars", out, want)
}

// expectSizesSeen judges which wrong signatures a backend has refused for code in CUDA C. An int8 in place of bp_scalars'
// uint16 moves no parameter and leaves their total as it is. So a backend that refuses this claim has the list of the
// parameters' sizes, and can see every signature that disagrees with that list.
func expectSizesSeen(seen, unseen []claim) {
	if !slices.ContainsFunc(seen, func(c claim) bool {
		return c.name == "bp_scalars" && c.resized && c.params[3] == sdk.Value(dlpack.Int8)
	}) {
		return
	}
	for _, c := range unseen {
		check.That(!c.resized && len(c.params) == len(probes.Signatures[c.name]),
			"asking for %s with %v succeeded, on a backend that sees the size of each parameter", c.name, c.params)
	}
}

// checkLookalikes loads two modules whose code has one length and differs only in its middle, first at once and then one
// after the other. Each has a kernel "store", and a kernel that the other lacks.
func checkLookalikes(t *harness.Trial) {
	names := [][]string{{"store", "first"}, {"other", "store"}}
	var sources [2]sdk.Source
	for i := range sources {
		src, ok := sourceWith(t, names[i])
		if !ok {
			return
		}
		if src.Format != sdk.FormatGo {
			comments := []byte(strings.Repeat("// This line is the same in both modules.\n", 2000))
			src.Code = slices.Concat(comments, src.Code, []byte("\n"), comments)
		}
		sources[i] = src
	}
	s := t.Stream()
	expectOwn := func(t *harness.Trial, m sdk.Module, which int) {
		for i, name := range names[which] {
			checkStores(t, s, m, name, uint32(i))
		}
		foreign := names[1-which][which]
		check.Refused("asking for the kernel "+foreign+" of another module",
			check.ErrOf(t.Kernel(m, foreign, []sdk.Param{sdk.Out(dlpack.Uint32)})), sdk.ErrNotFound)
	}
	t.Apart("with modules that were loaded at once", func(t *harness.Trial) {
		var modules [2]sdk.Module
		check.Together(len(modules), func(i int) { modules[i] = t.Load(sources[i]) })
		for _, which := range []int{0, 1, 0} {
			expectOwn(t, modules[which], which)
		}
	})
	for _, which := range []int{0, 1, 0} {
		t.Apart("with a module that may get the last one's handle", func(t *harness.Trial) { expectOwn(t, t.Load(sources[which]), which) })
	}
}
