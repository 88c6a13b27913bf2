package main

import (
	"math"
	"slices"

	"github.com/x448/float16"
	"gonum.org/v1/gonum/blas/blas32"

	"github.com/backplane/backplane/dlpack"
	"github.com/backplane/backplane/plugins/cpu"
	"github.com/backplane/backplane/sdk"
)

func cpuModuleName(t dlpack.DType) string { return "llama-" + t.String() }

// cpuModules compiles the kernels into the CPU backend, so that its plugin process has them too.
func cpuModules() []cpu.Option {
	same := func(v float32) float32 { return v }
	return []cpu.Option{
		cpuKernels[float32]{same, same}.module(dlpack.Float32),
		cpuKernels[uint16]{
			func(bits uint16) float32 { return float16.Frombits(bits).Float32() },
			func(v float32) uint16 { return float16.Fromfloat32(v).Bits() },
		}.module(dlpack.Float16),
		cpuKernels[uint16]{func(bits uint16) float32 { return math.Float32frombits(uint32(bits) << 16) }, toBfloat16}.module(dlpack.Bfloat16),
	}
}

func toBfloat16(v float32) uint16 {
	if math.IsNaN(float64(v)) {
		return 0x7FC0
	}
	wide := math.Float32bits(v)
	return uint16((wide + 0x7FFF + wide>>16&1) >> 16)
}

// cpuKernels are those of kernels.cu, for weights that are stored as W. Each does its share of the blocks.
type cpuKernels[W float32 | uint16] struct {
	get func(W) float32
	set func(float32) W
}

func (k cpuKernels[W]) module(t dlpack.DType) cpu.Option {
	return cpu.WithModule(cpuModuleName(t), map[string]sdk.KernelFunc{
		"embed": k.embed, "matvec": k.matvec, "narrow": k.narrow, "gate": gate, "rotate": k.rotate, "attend": k.attend, "choose": choose,
		"wild": func(w *sdk.Work) error { w.Buffers[0][0]++; return nil },
	})
}

// widen fills dst from the start of src, and returns it.
func (k cpuKernels[W]) widen(dst []float32, src []W) []float32 {
	for i := range dst {
		dst[i] = k.get(src[i])
	}
	return dst
}

// normalized returns x, or if there is a norm its normalized copy.
func (k cpuKernels[W]) normalized(x []float32, norm []W, p product) []float32 {
	if len(norm) == 0 {
		return x
	}
	scale, out := 1/sqrt(dot(x, x)/float32(len(x))+p.Epsilon), k.widen(make([]float32, len(x)), norm)
	for i := range out {
		out[i] *= x[i] * scale
	}
	return out
}

func (k cpuKernels[W]) embed(w *sdk.Work) error {
	x, table, tokens, width := sdk.BufferArg[float32](w, 0), sdk.BufferArg[W](w, 1), sdk.BufferArg[int32](w, 2)[1:], sdk.ScalarArg[int32](w, 3)
	for i := w.First; i < w.End; i++ {
		k.widen(row(x, i, width), row(table, int(tokens[i]), width))
	}
	return nil
}

func (k cpuKernels[W]) matvec(w *sdk.Work) error {
	y, weights, p := sdk.BufferArg[float32](w, 0), sdk.BufferArg[W](w, 1), sdk.StructArg[product](w, 4)
	x, wide := k.normalized(sdk.BufferArg[float32](w, 2), sdk.BufferArg[W](w, 3), p), make([]float32, p.Inputs)
	output := func(i int) float32 { return dot(k.widen(wide, row(weights, i, p.Inputs)), x) }
	half := int(p.Outputs+1) / 2
	for first := w.First * pairs; first < min(w.End*pairs, half); first++ {
		if p.Mode == gated {
			y[first] = swiglu(output(first), output(first+half))
			continue
		}
		for i := first; i < int(p.Outputs); i += half {
			if p.Mode == store {
				y[i] = 0
			}
			y[i] += output(i)
		}
	}
	return nil
}

func (k cpuKernels[W]) narrow(w *sdk.Work) error {
	out, x, norm, p := sdk.BufferArg[W](w, 0), sdk.BufferArg[float32](w, 1), sdk.BufferArg[W](w, 2), sdk.StructArg[product](w, 3)
	for token := w.First; token < w.End; token++ {
		for i, v := range k.normalized(row(x, token, p.Inputs), norm, p) {
			row(out, token, p.Inputs)[i] = k.set(v)
		}
	}
	return nil
}

func gate(w *sdk.Work) error {
	y, x, width := sdk.BufferArg[float32](w, 0), sdk.BufferArg[float32](w, 1), sdk.ScalarArg[int32](w, 2)
	for token := w.First; token < w.End; token++ {
		for i, up := range row(x, 2*token+1, width) {
			row(y, token, width)[i] = swiglu(row(x, 2*token, width)[i], up)
		}
	}
	return nil
}

func (a attention) allHeads() int { return int(a.Heads + 2*a.KVHeads) }

// cached returns which row of the cache has a head of the keys and values.
func (a attention) cached(position, head int) int {
	return (position*int(a.Layers)+int(a.Layer))*2*int(a.KVHeads) + head
}

func (k cpuKernels[W]) rotate(w *sdk.Work) error {
	qkv, cache, angles, a := sdk.BufferArg[float32](w, 0), sdk.BufferArg[W](w, 1), sdk.BufferArg[float32](w, 2), sdk.StructArg[attention](w, 4)
	for block := w.First; block < w.End; block++ {
		position, head := int(sdk.BufferArg[int32](w, 3)[0])+block/a.allHeads(), block%a.allHeads()
		own, half := row(qkv, block, a.HeadSize), len(angles)
		for i := 0; i < half && head < int(a.Heads+a.KVHeads); i++ {
			sin, cos := math.Sincos(float64(float32(position) * angles[i]))
			s, c := a.Amplitude*float32(sin), a.Amplitude*float32(cos)
			own[i], own[half+i] = own[i]*c-own[half+i]*s, own[half+i]*c+own[i]*s
		}
		for i := 0; i < len(own) && head >= int(a.Heads); i++ {
			row(cache, a.cached(position, head-int(a.Heads)), a.HeadSize)[i] = k.set(own[i])
		}
	}
	return nil
}

func (k cpuKernels[W]) attend(w *sdk.Work) error {
	qkv, cache, a := sdk.BufferArg[float32](w, 1), sdk.BufferArg[W](w, 2), sdk.StructArg[attention](w, 4)
	wide := make([]float32, a.HeadSize)
	cached := func(position, head int) []float32 {
		return k.widen(wide, row(cache, a.cached(position, head), a.HeadSize))
	}
	for block := w.First; block < w.End; block++ {
		token, head := block/int(a.Heads), block%int(a.Heads)
		query, group := row(qkv, token*a.allHeads()+head, a.HeadSize), head/int(a.Heads/a.KVHeads)
		shares := make([]float32, int(sdk.BufferArg[int32](w, 3)[0])+token+1)
		for position := range shares {
			shares[position] = dot(query, cached(position, group)) / sqrt(float32(a.HeadSize))
		}
		softmax(shares)
		out := row(sdk.BufferArg[float32](w, 0), block, a.HeadSize)
		clear(out)
		for position, share := range shares {
			blas32.Axpy(share, vector(cached(position, int(a.KVHeads)+group)), vector(out))
		}
	}
	return nil
}

func choose(w *sdk.Work) error {
	state, best := sdk.BufferArg[int32](w, 0), float32(math.Inf(-1))
	state[0], state[1] = state[0]+sdk.ScalarArg[int32](w, 3), -1
	for i, logit := range sdk.BufferArg[float32](w, 1) {
		if logit > best {
			best, state[1] = logit, int32(i)
		}
	}
	return nil
}

func softmax(x []float32) {
	largest := slices.Max(x)
	for i := range x {
		x[i] = exp(x[i] - largest)
	}
	blas32.Scal(1/blas32.Asum(vector(x)), vector(x))
}

func row[T any](all []T, i int, width int32) []T { return all[i*int(width):][:width] }
func vector(x []float32) blas32.Vector           { return blas32.Vector{N: len(x), Data: x, Inc: 1} }
func dot(x, y []float32) float32                 { return blas32.Dot(vector(x), vector(y)) }
func swiglu(gate, up float32) float32            { return gate / (1 + exp(-gate)) * up }
func exp(x float32) float32                      { return float32(math.Exp(float64(x))) }
func sqrt(x float32) float32                     { return float32(math.Sqrt(float64(x))) }
