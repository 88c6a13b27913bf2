package main

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/nlpodyssey/safetensors"

	"github.com/backplane/backplane/dlpack"
	"github.com/backplane/backplane/host"
)

// model is a Llama's weights, one after another in sealed memory.
type model struct {
	*config
	dtype  dlpack.DType
	memory memory
}

// weights are a model's as one device sees them. A matrix has a row for each of its outputs.
type weights struct {
	embedding, norm, head *host.Tensor
	layers                []layer
}

// layer stacks the matrices that take the same input, so that each stack is one product.
type layer struct {
	attentionNorm, qkv, out *host.Tensor
	mlpNorm, gateUp, down   *host.Tensor
}

var dtypes = map[safetensors.DType]dlpack.DType{
	safetensors.F32: dlpack.Float32, safetensors.F16: dlpack.Float16, safetensors.BF16: dlpack.Bfloat16,
}

const embeddingName, headName = "model.embed_tokens", "lm_head"

// part names a weight, and the shape that the config gives it.
type part struct {
	name  string
	shape []int64
}

func weight(name string, shape ...int32) part {
	p := part{name: name + ".weight"}
	for _, n := range shape {
		p.shape = append(p.shape, int64(n))
	}
	return p
}

// walk calls visit for each stack of parts, with its offset in the memory, until that fails. It returns the
// tensors that visit gave, and the size of them all.
func (m *model) walk(visit func(offset int64, stack dlpack.Layout, parts []part) (*host.Tensor, error)) (w weights, size int64, err error) {
	load := func(parts ...part) (t *host.Tensor) {
		stack := dlpack.Layout{DType: m.dtype, Shape: slices.Clone(parts[0].shape)}
		for _, p := range parts[1:] {
			stack.Shape[0] += p.shape[0]
		}
		if err == nil {
			t, err = visit(size, stack, parts)
		}
		bytes := m.dtype.Size()
		for _, n := range stack.Shape {
			bytes *= n
		}
		size += (bytes + 255) &^ 255 // Libraries are fastest on aligned matrices.
		return t
	}
	c := m.config
	w.embedding, w.norm = load(weight(embeddingName, c.Vocabulary, c.Hidden)), load(weight("model.norm", c.Hidden))
	w.head = w.embedding
	if !c.Tied {
		w.head = load(weight(headName, c.Vocabulary, c.Hidden))
	}
	queries, keys := c.Heads*c.HeadSize, c.KVHeads*c.HeadSize
	for i := int32(0); i < c.Layers && err == nil; i++ {
		own := func(name string, shape ...int32) part {
			return weight(fmt.Sprintf("model.layers.%d.%s", i, name), shape...)
		}
		w.layers = append(w.layers, layer{
			attentionNorm: load(own("input_layernorm", c.Hidden)),
			qkv: load(own("self_attn.q_proj", queries, c.Hidden), own("self_attn.k_proj", keys, c.Hidden),
				own("self_attn.v_proj", keys, c.Hidden)),
			out:     load(own("self_attn.o_proj", c.Hidden, queries)),
			mlpNorm: load(own("post_attention_layernorm", c.Hidden)),
			gateUp:  load(own("mlp.gate_proj", c.Intermediate, c.Hidden), own("mlp.up_proj", c.Intermediate, c.Hidden)),
			down:    load(own("mlp.down_proj", c.Hidden, c.Intermediate)),
		})
	}
	return w, size, err
}

func loadModel(ctx context.Context, d *host.Device, folder string, c *config) (*model, error) {
	var file checkpoint
	defer file.close() // An upload has finished with its source when it returns.
	if err := file.open(folder, c.Weights); err != nil {
		return nil, err
	}
	c.Tied = c.Tied && file.tie()
	m := &model{config: c, dtype: dtypes[file.tensors[embeddingName+".weight"].DType()]}
	_, size, err := m.walk(func(_ int64, _ dlpack.Layout, parts []part) (_ *host.Tensor, err error) {
		for _, p := range parts {
			err = cmp.Or(err, m.check(&file, p))
		}
		return nil, err
	})
	if _, more := file.tensors[fmt.Sprintf("model.layers.%d.input_layernorm.weight", c.Layers)]; more && err == nil {
		err = fmt.Errorf("the model has more layers than the %d of config.json", c.Layers)
	}
	if err != nil {
		return nil, err
	}
	if m.memory, err = allocate(d, size, size); err != nil {
		return nil, err
	}
	whole, err := m.memory.Attach(d)
	if err != nil {
		return nil, err
	}
	_, _, err = m.walk(func(offset int64, _ dlpack.Layout, parts []part) (_ *host.Tensor, err error) {
		for _, p := range parts {
			data := file.tensors[p.name].Data()
			err = cmp.Or(err, d.DefaultStream().Upload(ctx, whole.Span(offset, int64(len(data))), data))
			offset += int64(len(data))
		}
		return nil, err
	})
	return m, cmp.Or(err, m.memory.Seal(ctx))
}

// on returns the weights on d, which is the device that loaded them, or a later one.
func (m *model) on(d *host.Device) (weights, error) {
	whole, err := m.memory.Attach(d)
	if err != nil {
		return weights{}, err
	}
	w, _, err := m.walk(func(offset int64, stack dlpack.Layout, _ []part) (*host.Tensor, error) {
		return whole.View(offset, stack)
	})
	return w, err
}

// check compares a weight with the config, and with the embedding, which sets the model's type.
func (m *model) check(file *checkpoint, p part) error {
	t, found := file.tensors[p.name]
	dtype, known := dtypes[t.DType()]
	switch {
	case !found:
		return fmt.Errorf("the safetensors lack %s", p.name)
	case !known || dtype != m.dtype:
		return fmt.Errorf("%s is %v, and the weights must be all BF16, all F16 or all F32", p.name, t.DType())
	case !slices.EqualFunc(t.Shape(), p.shape, func(has uint64, want int64) bool { return int64(has) == want }):
		return fmt.Errorf("%s has the shape %v, and config.json calls for %v", p.name, t.Shape(), p.shape)
	}
	return nil
}
