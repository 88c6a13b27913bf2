package main

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"slices"

	"github.com/backplane/backplane/blas"
	"github.com/backplane/backplane/dlpack"
	"github.com/backplane/backplane/host"
	"github.com/backplane/backplane/sdk"
)

const (
	// chunk is how many tokens of a prompt go through the model at once. It bounds the temporaries.
	chunk = 256
	// page is how many positions the cache grows by.
	page = 64
)

// engine continues one text on one device. All that changes from token to token lies in device memory, at addresses
// that never change. So one graph serves for every token, and the host only replays it and waits.
type engine struct {
	*model
	weights
	stream  *host.Stream
	blas    *blas.Library
	kernels map[string]*host.Kernel
	// attributes let each kernel start early, where the device can. See take_turn in kernels.cu.
	attributes sdk.LaunchAttributes

	// cache has the keys and values of each position, for all layers. That order lets it grow at its end.
	cache *host.Buffer
	// state is the position of a step's first token, and then its tokens. The step leaves there those of the next.
	state *host.Buffer
	// angles is a copy of lastAngles. Some kinds of rotary positions change them as the text gets longer.
	angles     *host.Buffer
	lastAngles []float32
	logits     *host.Tensor
	// token is pinned. The device copies each new token there, which spares the host a second round trip.
	token *host.Buffer
	graph *host.Graph

	// length counts the tokens in the cache.
	length int
}

// newEngine sets up the first device, a restarted one, or a spare. It runs nothing that writes the cache.
func newEngine(ctx context.Context, d *host.Device, m *model, cache memory) (*engine, error) {
	s := d.DefaultStream()
	e := &engine{model: m, stream: s}
	var errs [8]error
	e.blas, errs[0] = blas.Open(ctx, d)
	e.kernels, e.attributes.Dependent, errs[1] = loadKernels(ctx, d, m)
	e.cache, errs[2] = cache.Attach(d)
	e.state, errs[3] = s.Alloc(4 * (1 + chunk))
	e.angles, errs[4] = s.Alloc(4 * int64(m.HeadSize/2))
	e.logits, errs[5] = s.NewTensor(dlpack.Float32, 1, int64(m.Vocabulary))
	e.token, errs[6] = d.AllocPinned(4)
	e.weights, errs[7] = m.on(d)
	err := cmp.Or(errs[:]...)
	if err == nil {
		// The cache may still be empty. As it grows in place, the graph will reach all of it.
		e.graph, err = s.Capture(func() error { return e.step(1, true) })
	}
	if err != nil {
		return nil, cmp.Or(err, e.Close())
	}
	return e, e.resume(ctx, 0, 0) // The first upload pins memory, which a spare should have done.
}

// Close gives up the one thing that outlives a lost device. The runtime releases the rest.
func (e *engine) Close() error { return e.token.Close() }

// resume goes on from another engine, which has put length tokens in the cache and then chosen token.
func (e *engine) resume(ctx context.Context, length int, token int32) error {
	e.length = length
	return e.upload(ctx, e.state, []int32{int32(length), token})
}

// misbehave launches a kernel that writes the weights. They are sealed, so that loses the device.
func (e *engine) misbehave() error {
	return e.stream.Launch(e.kernels["wild"], host.Threads(1), e.embedding.Arg())
}

// cacheBytes returns the size of the pages that hold length tokens.
func (m *model) cacheBytes(length int) int64 {
	positions := int64((length + page - 1) / page * page)
	return positions * int64(m.Layers) * 2 * int64(m.KVHeads*m.HeadSize) * m.dtype.Size()
}

// prefill reads the prompt, and returns the token that follows it.
func (e *engine) prefill(ctx context.Context, prompt []int32) (int32, error) {
	if err := e.extend(ctx, len(prompt)); err != nil {
		return 0, err
	}
	for start := 0; start < len(prompt); start += chunk {
		end := min(start+chunk, len(prompt))
		state := append([]int32{int32(start)}, prompt[start:end]...)
		if err := cmp.Or(e.upload(ctx, e.state, state), e.step(end-start, end == len(prompt))); err != nil {
			return 0, err
		}
	}
	return e.readToken(ctx)
}

// decode reads the latest token, and returns the one that follows it.
func (e *engine) decode(ctx context.Context) (int32, error) {
	if err := e.extend(ctx, 1); err != nil {
		return 0, err
	}
	if err := e.stream.Replay(e.graph); err != nil {
		return 0, err
	}
	return e.readToken(ctx)
}

// extend prepares for n more tokens. Most of the time that calls no backend.
func (e *engine) extend(ctx context.Context, n int) error {
	e.length += n
	if size := e.cacheBytes(e.length); size > e.cache.Size() {
		grown, err := e.cache.Resize(size)
		if err != nil {
			return err
		}
		e.cache = grown
	}
	if angles := e.config.angles(e.length); !slices.Equal(angles, e.lastAngles) {
		e.lastAngles = angles
		return e.upload(ctx, e.angles, angles)
	}
	return nil
}

// upload copies a slice of numbers to the start of dst.
func (e *engine) upload(ctx context.Context, dst *host.Buffer, values any) error {
	data, err := binary.Append(nil, binary.NativeEndian, values)
	return cmp.Or(err, e.stream.Upload(ctx, dst.Span(0, int64(len(data))), data))
}

func (e *engine) readToken(ctx context.Context) (int32, error) {
	data, err := e.token.Bytes()
	if err = cmp.Or(err, e.stream.Synchronize(ctx)); err != nil {
		return 0, err
	}
	token := int32(binary.NativeEndian.Uint32(data))
	if token < 0 {
		return 0, errors.New("the logits are not numbers: the weights are damaged, or overflow their type")
	}
	return token, nil
}
