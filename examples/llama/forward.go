package main

import (
	"cmp"

	"github.com/backplane/backplane/blas"
	"github.com/backplane/backplane/dlpack"
	"github.com/backplane/backplane/host"
	"github.com/backplane/backplane/sdk"
)

// pass queues the work for some tokens, each of which is a row of the activations. Those are float32.
// It keeps the first error, as a bufio.Writer does, so that the model reads as its formula.
type pass struct {
	*engine
	rows int32
	err  error
}

// step queues the tokens in the state, and if choose is set the choice of the next one. It does not
// block, so it can be captured.
//
// A temporary is closed as soon as its last use is queued. The host keeps it for that work, and gives
// its memory to a later one, in a graph too.
func (e *engine) step(tokens int, choose bool) error {
	p := &pass{engine: e, rows: int32(tokens)}
	x := p.temporary(dlpack.Float32, e.Hidden)
	p.launch("embed", p.rows, threads, x.Arg(), e.embedding.Arg(), e.state.Arg(), host.Scalar(e.Hidden))
	for i, l := range e.layers {
		heads := host.Struct(attention{int32(i), e.Layers, e.Heads, e.KVHeads, e.HeadSize, float32(e.Rope.Amplitude)})
		qkv, mixed := p.temporary(dlpack.Float32, (e.Heads+2*e.KVHeads)*e.HeadSize), p.temporary(dlpack.Float32, e.Heads*e.HeadSize)
		p.linear(store, qkv, l.qkv, x, l.attentionNorm)
		p.launch("rotate", p.rows*(e.Heads+2*e.KVHeads), threads, qkv.Arg(), e.cache.Arg(), e.angles.Arg(), e.state.Arg(), heads)
		p.launch("attend", p.rows*e.Heads, threads, mixed.Arg(), qkv.Arg(), e.cache.Arg(), e.state.Arg(), heads)
		p.linear(add, x, l.out, mixed, nil)
		p.close(qkv, mixed)

		inner := p.temporary(dlpack.Float32, e.Intermediate)
		p.linear(gated, inner, l.gateUp, x, l.mlpNorm)
		p.linear(add, x, l.down, inner, nil)
		p.close(inner)
	}
	if choose && p.err == nil {
		all, _ := x.Buffer()
		last := all.Span(all.Size()-4*int64(e.Hidden), 4*int64(e.Hidden))
		p.matvec(store, e.logits, e.head, last.Arg(), e.norm)
		p.launch("choose", 1, mostThreads, e.state.Arg(), e.logits.Arg(), host.Scalar(e.Vocabulary), host.Scalar(p.rows))
		p.err = cmp.Or(p.err, e.stream.Copy(e.token, e.state.Span(4, 4)))
	}
	p.close(x)
	return p.err
}

// linear multiplies each row of x by w, after normalizing it if there is a norm. The mode says how
// that gets to y.
func (p *pass) linear(m mode, y, w, x, norm *host.Tensor) {
	// For one token the time goes to reading the weights, and a kernel that does all of this beats a library.
	if p.rows == 1 {
		p.matvec(m, y, w, x.Arg(), norm)
		return
	}
	shape := p.productOf(m, w)
	in, out, beta := p.temporary(p.dtype, shape.Inputs), y, float32(0)
	defer p.close(in)
	switch m {
	case add:
		beta = 1
	case gated:
		out = p.temporary(dlpack.Float32, shape.Outputs)
		defer p.close(out)
	}
	p.launch("narrow", p.rows, threads, in.Arg(), x.Arg(), optional(norm), host.Struct(shape))
	p.err = cmp.Or(p.err, p.blas.Gemm(p.stream, blas.NoTrans, blas.Trans, 1, in, w, beta, out))
	if m == gated {
		p.launch("gate", p.rows, threads, y.Arg(), out.Arg(), host.Scalar(shape.Outputs/2))
	}
}

func (p *pass) matvec(m mode, y, w *host.Tensor, x host.Arg, norm *host.Tensor) {
	shape := p.productOf(m, w)
	p.launch("matvec", (shape.Outputs+2*pairs-1)/(2*pairs), threads, y.Arg(), w.Arg(), x, optional(norm), host.Struct(shape))
}

func (p *pass) productOf(m mode, w *host.Tensor) product {
	shape := w.Layout().Shape
	return product{int32(shape[0]), int32(shape[1]), m, p.Epsilon}
}

func optional(t *host.Tensor) host.Arg {
	if t == nil {
		return host.Null()
	}
	return t.Arg()
}

func (p *pass) launch(kernel string, blocks int32, blockSize uint32, args ...host.Arg) {
	if p.err == nil {
		geometry := host.Geometry{Grid: sdk.Dim{X: uint32(blocks)}, Block: sdk.Dim{X: blockSize}, Attributes: p.attributes}
		p.err = p.stream.Launch(p.kernels[kernel], geometry, args...)
	}
}

func (p *pass) temporary(dtype dlpack.DType, columns int32) *host.Tensor {
	t, err := p.stream.NewTensor(dtype, int64(p.rows), int64(columns))
	p.err = cmp.Or(p.err, err)
	return t
}

func (p *pass) close(temporaries ...*host.Tensor) {
	for _, t := range temporaries {
		p.err = cmp.Or(p.err, t.Close())
	}
}
