package faulty

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/backplane/backplane/internal/base/plain"
	"github.com/backplane/backplane/sdk"
)

// productBugs are in matrix products.
var productBugs = []Bug{
	aimed("gemm-always-reads-c", "A matrix product reads C although beta is zero.",
		"backend.blas.products", editGemm(func(g *sdk.Gemm) { g.Beta += 1e-30 })),
	aimed("gemm-sums-2048-terms", "A matrix product sums no more terms than float16 can count.",
		"backend.blas.precision", editGemm(func(g *sdk.Gemm) { g.K = min(g.K, 2048) })),
	aimed("gemm-repairs-stride", "A matrix product widens a stride that is too short, and does not refuse it.",
		"backend.blas.malformed", editGemm(func(g *sdk.Gemm) { g.C.Stride = max(g.C.Stride, g.N) })),
	aimed("gemm-ignores-stream", "A matrix product runs on a stream of the library's own.",
		"backend.blas.order", onCall(sdk.ExtBLAS, func(d device, call *sdk.Call, run func() error) error {
			return aside(d, func(side sdk.Stream) error {
				call.Stream = side
				return run()
			})
		})),
	blind("empty-product-is-not-scaled", "A product whose K is zero clears C if Beta is zero, and otherwise leaves C unscaled.",
		"backend.blas.products", editGemm(func(g *sdk.Gemm) {
			if g.K == 0 && g.Beta != 0 {
				g.Beta = 1
			}
		})),
	blind("split-sums-are-rounded-twice", "A product whose K is over 1,024 runs in two halves, and rounds to the type of C between them.",
		"backend.blas.precision", onValidGemm(func(_ device, call *sdk.Call, g *sdk.Gemm, run func() error) error {
			if g.K <= 1024 {
				return run()
			}
			whole := g.K
			g.K /= 2
			if err := run(); err != nil {
				return err
			}
			_, stepA := g.A.Steps()
			stepB, _ := g.B.Steps()
			for i, step := range []int64{stepA, stepB} {
				r, skip := call.Regions[i+1], g.K*step*g.A.DType.Size()
				call.Regions[i+1] = r.Slice(skip, r.Size-skip)
			}
			g.K, g.Beta, call.Op = whole-g.K, 1, &sdk.OpGemm.Operation
			return run()
		})),
	blind("folded-batch-ignores-gaps-in-c", "A batch with one B and a dense A is folded into one product, which ignores the gaps in C.",
		"backend.blas.batches", onValidGemm(func(_ device, _ *sdk.Call, g *sdk.Gemm, run func() error) error {
			if g.B.BatchStride == 0 && g.A.ColumnMajor == 0 && g.A.BatchStride == g.M*g.A.Stride && g.C.BatchStride > g.M*g.C.Stride {
				g.M, g.Batch = g.M*g.Batch, 1
			}
			return run()
		})),
	blind("captured-product-takes-latest-alpha", "A captured product keeps a pointer to Alpha, and replays with the latest product's.",
		"backend.blas.programs", func(f *hooks, d device) {
			var latest table[int, float32]
			onValidGemm(func(d device, call *sdk.Call, g *sdk.Gemm, run func() error) error {
				latest.put(0, g.Alpha)
				if !capturing(d, call.Stream) {
					return run()
				}
				kept, op := *call, *call.Op
				return later(d, call.Stream, func(side sdk.Stream) error {
					replay, product := kept, *g
					product.Alpha = latest.at(0)
					replay.Op, replay.Stream, replay.Payload = &op, side, plain.Bytes(&product)
					return d.Invoke(context.Background(), &replay)
				})
			})(f, d)
		}),
	blind("packed-weights-miss-strided-copy", "The packed copy of a product's B is reused although a strided copy has written B since.",
		"backend.blas.in-order",
		func(f *hooks, d device) {
			type packing struct {
				stream sdk.Stream
				of     sdk.Region
			}
			var packed table[sdk.Memory, sdk.Region]
			valid, private := tableUntil[packing](&f.free), tableUntil[bool](&f.free)
			afterAlloc(f, func(r sdk.Region, o sdk.AllocOptions) {
				private.put(r.Memory, !o.Shareable && !o.Growing && r.Size <= 1<<20)
			})
			before(&f.free, func(m sdk.Memory) {
				if r, ok := packed.take(m); ok {
					_ = d.Free(r.Memory)
				}
			})
			watch(f, d, func(c command) error {
				if c.kind == cmdGraph {
					valid.takeIf(func(sdk.Memory, packing) bool { return true })
				}
				for _, r := range c.regions {
					valid.take(r.Memory)
				}
				return c.queue()
			})
			watched := f.invoke
			var mu sync.Mutex
			onCall(sdk.ExtBLAS, func(_ device, c *sdk.Call, run func() error) error {
				if len(c.Regions) != 3 {
					return run()
				}
				mu.Lock()
				defer mu.Unlock()
				valid.take(c.Regions[0].Memory)
				b := c.Regions[2]
				if !private.at(b.Memory) || capturing(d, c.Stream) {
					return run()
				}
				if valid.at(b.Memory) == (packing{c.Stream, b}) {
					c.Regions[2] = packed.at(b.Memory)
					return run()
				}
				if _, ok := packed.get(b.Memory); !ok { // Each allocation is packed once.
					if m, err := d.Alloc(b.Size, sdk.AllocOptions{}); err == nil {
						pack := sdk.Region{Memory: m, Size: b.Size}
						packed.put(b.Memory, pack)
						if d.Copy(c.Stream, pack, b) == nil {
							valid.put(b.Memory, packing{c.Stream, b})
						}
					}
				}
				return run()
			})(f, d)
			unwatched := f.invoke
			f.invoke = func(ctx context.Context, c *sdk.Call) error {
				if c.Op.Extension == sdk.ExtCopy || c.Op.Extension == sdk.ExtBLAS {
					return unwatched(ctx, c)
				}
				return watched(ctx, c)
			}
		}),
	aimed("product-stores-all-of-c", "A product loads the whole region of C, and stores all of it back with its result.",
		"backend.blas.halves", onValidGemm(func(d device, call *sdk.Call, g *sdk.Gemm, _ func() error) error {
			op, payload, c, a, b := call.Op, *g, call.Regions[0], call.Regions[1], call.Regions[2]
			return later(d, call.Stream, func(side sdk.Stream) error {
				ctx, loaded := context.Background(), slices.Clone(must(view(d, c)))
				tile := sdk.Region{Memory: must(d.Alloc(c.Size, sdk.AllocOptions{})), Size: c.Size}
				time.Sleep(time.Millisecond)
				product := sdk.Call{Op: op, Stream: side, Regions: []sdk.Region{tile, a, b}, Payload: plain.Bytes(&payload)}
				return errors.Join(d.Write(ctx, side, tile, loaded), d.Invoke(ctx, &product), d.Copy(side, c, tile),
					d.SyncStream(ctx, side), d.Free(tile.Memory))
			})
		})),
}

// onValidGemm replaces each product that is well formed. run passes on the call with what g then holds.
func onValidGemm(replace func(d device, call *sdk.Call, g *sdk.Gemm, run func() error) error) plant {
	return onCall(sdk.ExtBLAS, func(d device, call *sdk.Call, run func() error) error {
		g, ok := plain.Decode[sdk.Gemm](call.Payload)
		if !ok || g.Check(call.Regions[0], call.Regions[1], call.Regions[2]) != nil {
			return run()
		}
		return replace(d, call, &g, func() error {
			call.Payload = plain.Bytes(&g)
			return run()
		})
	})
}
