package kernels

import (
	"fmt"
	"slices"
	"sync"

	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/conformance/internal/harness"
	"github.com/backplane/backplane/conformance/internal/probes"
	"github.com/backplane/backplane/conformance/internal/sample"
	"github.com/backplane/backplane/dlpack"
	"github.com/backplane/backplane/sdk"
)

// An argument is one value for a parameter, with the bytes that a kernel must then find.
type argument struct {
	sdk.Arg
	bytes []byte
}

// scalarArguments returns values for a scalar that a backend may take for something else: for no value at all, for a
// handle, or for a number that is equal to another or to none.
func scalarArguments(dtype dlpack.DType, handle sdk.Memory) []argument {
	values := []uint64{1, 0, 1 << (8*dtype.Size() - 1), 0, uint64(handle)}
	// These are the bits of infinity. Adding to them gives signalling NaNs, which a conversion would make quiet.
	infinity, isFloat := map[dlpack.DType]uint64{
		dlpack.Float16: 0x7C00, dlpack.Bfloat16: 0x7F80, dlpack.Float32: 0xFF << 23, dlpack.Float64: 0x7FF << 52,
	}[dtype]
	switch {
	case isFloat:
		values = append(values, infinity, infinity+1, infinity+2)
	case dtype == dlpack.Bool:
		values = []uint64{1, 0, 1}
	}
	return sample.List(len(values), func(i int) argument {
		unused := 64 - 8*dtype.Size()
		return argument{sdk.Arg{Bits: values[i] << unused >> unused}, lowBytes(values[i], dtype.Size())}
	})
}

// lowBytes returns the first size bytes of a scalar's bits.
func lowBytes(bits uint64, size int64) []byte {
	return sample.List(int(size), func(i int) byte { return byte(bits >> (8 * i)) })
}

// checkChangingArguments launches one kernel in Go many times, and changes a single argument from each launch to the next.
// A backend that binds only what has changed, or that skips a null or a zero, leaves the kernel with an earlier argument.
func checkChangingArguments(t *harness.Trial) {
	s := t.Stream()
	a, b := t.Arena(s, t.Aligned(64)+small, 1), t.Arena(s, small, 2)
	step, _ := t.Info.Properties.Int(sdk.PropArgumentAlignment)
	var buffers []argument
	for _, part := range []harness.Arena{a.Part(0, 64), {}, a.Part(0, 64), a.Part(0, 3), a.Part(0, 65), a.Part(t.Aligned(4), 65),
		a.Part(max(step, 1), 65), a.Part(t.Aligned(64), 65), b.Part(0, 64), a.Part(0, 64), b.Part(0, small), b.Part(0, 1), {}} {
		buffers = append(buffers, argument{sdk.Arg{Region: part.Region}, part.Mirror})
	}
	var params []sdk.Param
	var choices [][]argument
	for _, dtype := range []dlpack.DType{dlpack.Bool, dlpack.Uint64, dlpack.Float16, dlpack.Float32, dlpack.Int8, dlpack.Float64,
		dlpack.Bfloat16, dlpack.Int64, dlpack.Complex64} {
		params, choices = append(params, sdk.In(dlpack.Uint8), sdk.Value(dtype)), append(choices, buffers, scalarArguments(dtype, a.Memory))
	}
	withStruct := t.ExtendedLaunches
	if withStruct {
		structs := []argument{{bytes: sample.Noise(21, 1)}, {bytes: make([]byte, 21)}, {bytes: append(make([]byte, 20), 1)}}
		params, choices = slices.Insert(params, 3, sdk.Struct(21)), slices.Insert(choices, 3, structs)
	}

	var mu sync.Mutex // It guards got, which the backend's goroutines add to.
	var got [][][]byte
	m := t.Load(sdk.Source{Format: sdk.FormatGo, Funcs: map[string]sdk.KernelFunc{"keep": func(w *sdk.Work) error {
		mu.Lock()
		defer mu.Unlock()
		got = append(got, sample.List(len(params), func(i int) []byte {
			switch {
			case params[i].IsBuffer():
				return slices.Clone(w.Buffers[i])
			case params[i].IsStruct():
				return slices.Clone(w.Structs[i])
			}
			return lowBytes(w.Scalars[i], params[i].Size())
		}))
		return nil
	}}})
	k := check.Get(t.Kernel(m, "keep", params))
	// A function in Go takes any signature. Finding it under another one must leave the first kernel as it is.
	check.Get(t.Kernel(m, "keep", slices.Repeat([]sdk.Param{sdk.Value(dlpack.Int8)}, len(params))))

	current := sample.List(len(params), func(i int) argument { return choices[i][0] })
	launch := func() {
		l := probes.Alone(k, sample.List(len(params), func(i int) sdk.Arg { return current[i].Arg })...)
		if !withStruct {
			check.OK(t.Launch(s, l))
			return
		}
		structs := make([][]byte, len(params))
		structs[3] = current[3].bytes
		check.OK(t.QueueCall(s, (&sdk.ExtendedLaunch{Launch: *l, Structs: structs}).Encode()))
	}
	for _, captured := range slices.Compact([]bool{false, t.Has(sdk.CapCapture)}) {
		for changed := range params {
			var wants [][]argument
			queue := func() {
				for _, current[changed] = range choices[changed] {
					launch()
					wants = append(wants, slices.Clone(current))
				}
			}
			if captured {
				t.RunAsGraph(s, queue)
			} else {
				queue()
			}
			t.Sync(s)
			mu.Lock()
			ran := got
			got = nil
			mu.Unlock()
			check.That(len(ran) == len(wants), "of %d launches, %d ran", len(wants), len(ran))
			for n, want := range wants {
				for i, p := range params {
					check.That(slices.Equal(ran[n][i], want[i].bytes), "%s: argument %d, a %v, has the %d bytes %.16x, not the %d bytes %.16x",
						fmt.Sprintf("in change %d of argument %d, captured: %t", n, changed, captured),
						i, p, len(ran[n][i]), ran[n][i], len(want[i].bytes), want[i].bytes)
				}
			}
			current[changed] = choices[changed][0]
		}
	}
}
