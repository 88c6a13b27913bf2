package faulty

import (
	"context"
	"errors"
	"slices"

	"github.com/backplane/backplane/internal/base/plain"
	"github.com/backplane/backplane/sdk"
)

// extensionBugs are in matrix products, extended launches, addresses, growing memory and placement.
var extensionBugs = []Bug{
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

	aimed("struct-copied-in-words", "A launch's second struct loses the bytes after its first word.",
		"backend.launch.structs", editExtendedLaunch(func(l *sdk.ExtendedLaunch) { clear(l.Structs[1][8:]) })),
	aimed("launch-ignores-attributes", "A launch's attributes are dropped.",
		"backend.launch.attributes", editExtendedLaunch(func(l *sdk.ExtendedLaunch) { l.LaunchAttributes = sdk.LaunchAttributes{} })),

	aimed("address-drops-offset", "The address of a region leaves out the region's offset.",
		"backend.address.table", onCall(sdk.ExtMemory, func(_ device, call *sdk.Call, run func() error) error {
			call.Regions[0].Offset = 0
			return run()
		})),
	aimed("grow-loses-contents", "Memory that grows moves to fresh pages, and loses its bytes.",
		"backend.growing.keeps", onCall(sdk.ExtMemory, func(d device, call *sdk.Call, run func() error) error {
			if err := run(); err != nil || call.Op.Name != sdk.OpGrow.Name {
				return err
			}
			return zero(d, call.Regions[0])
		})),

	aimed("placement-grows-instead", "Placing a piece grows the memory, and does not map that piece.",
		"backend.placement.pieces", onCall(sdk.ExtPlacement, func(_ device, call *sdk.Call, run func() error) error {
			at, piece := call.Regions[0], call.Regions[1]
			call.Op, call.Payload, call.Regions = &sdk.OpGrow.Operation, nil, []sdk.Region{{Memory: at.Memory, Size: at.Offset + piece.Size}}
			return run()
		})),
	aimed("protect-loses-contents", "Protecting memory lets go of its bytes.",
		"backend.placement.protect", onCall(sdk.ExtPlacement, func(d device, call *sdk.Call, run func() error) error {
			if call.Op.Name != sdk.OpProtect.Name {
				return run()
			}
			call.Payload = make([]byte, 4)
			return errors.Join(run(), zero(d, call.Regions[0]))
		})),
	aimed("read-only-fill-not-captured", "A fill of read-only memory is refused even in a capture, where it does not run yet.",
		"backend.placement.capture", func(f *hooks, d device) {
			var readOnly sdk.Memory
			onCall(sdk.ExtPlacement, func(_ device, call *sdk.Call, run func() error) error {
				if p, _ := plain.Decode[sdk.Protection](call.Payload); p == sdk.ReadOnly {
					readOnly = call.Regions[0].Memory
				}
				return run()
			})(f, d)
			f.fill = func(s sdk.Stream, dst sdk.Region, pattern uint32, width int) error {
				if dst.Memory == readOnly {
					return sdk.Errorf(sdk.ErrInvalidArgument, "the memory is read-only")
				}
				return d.Fill(s, dst, pattern, width)
			}
		}),
	aimed("address-taken-for-hint", "If Alloc cannot have the address that it is given, it takes another.",
		"backend.placement.address", func(f *hooks, d device) {
			f.alloc = func(size int64, opts sdk.AllocOptions) (sdk.Memory, error) {
				if m, err := d.Alloc(size, opts); err == nil {
					return m, nil
				}
				opts.Address = 0
				return d.Alloc(size, opts)
			}
		}),
}

// onCall replaces the operations of one extension. replace gets a copy of the call that it may change, and run passes that copy on.
func onCall(e sdk.Extension, replace func(d device, call *sdk.Call, run func() error) error) plant {
	return func(f *hooks, d device) {
		f.invoke = func(ctx context.Context, call *sdk.Call) error {
			if call.Op.Extension != e {
				return d.Invoke(ctx, call)
			}
			own := *call
			own.Payload, own.Regions = slices.Clone(call.Payload), slices.Clone(call.Regions)
			defer func() { call.Result = own.Result }()
			return replace(d, &own, func() error { return d.Invoke(ctx, &own) })
		}
	}
}

// editGemm changes each matrix product.
func editGemm(edit func(*sdk.Gemm)) plant {
	return onCall(sdk.ExtBLAS, func(_ device, call *sdk.Call, run func() error) error {
		if g, ok := plain.Decode[sdk.Gemm](call.Payload); ok {
			edit(&g)
			call.Payload = plain.Bytes(&g)
		}
		return run()
	})
}

// editExtendedLaunch changes each launch that has structs or attributes.
func editExtendedLaunch(edit func(*sdk.ExtendedLaunch)) plant {
	return onCall(sdk.ExtLaunch, func(_ device, call *sdk.Call, run func() error) error {
		l := must(sdk.DecodeLaunch(call))
		edit(l)
		call.Payload = l.Encode().Payload
		return run()
	})
}
