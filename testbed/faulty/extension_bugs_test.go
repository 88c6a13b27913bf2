package faulty_test

import (
	"context"
	"errors"
	"slices"

	"github.com/backplane/backplane/internal/base/plain"
	. "github.com/backplane/backplane/internal/testenv"
	"github.com/backplane/backplane/sdk"
)

// onCall replaces the operations of one extension. call is a copy, and run passes it on.
func onCall(e sdk.Extension, replace func(d device, call *sdk.Call, run func() error) error) func(*faulty, device) {
	return func(f *faulty, d device) {
		f.invoke = func(c ctx, call *sdk.Call) error {
			if call.Op.Extension != e {
				return d.Invoke(c, call)
			}
			own := *call
			own.Payload, own.Regions = slices.Clone(call.Payload), slices.Clone(call.Regions)
			defer func() { call.Result = own.Result }()
			return replace(d, &own, func() error { return d.Invoke(c, &own) })
		}
	}
}

func onGemm(edit func(*sdk.Gemm)) func(*faulty, device) {
	return onCall(sdk.ExtBLAS, func(_ device, call *sdk.Call, run func() error) error {
		if g, ok := plain.Decode[sdk.Gemm](call.Payload); ok {
			edit(&g)
			call.Payload = plain.Bytes(&g)
		}
		return run()
	})
}

func onExtendedLaunch(edit func(*sdk.ExtendedLaunch)) func(*faulty, device) {
	return onCall(sdk.ExtLaunch, func(_ device, call *sdk.Call, run func() error) error {
		l := Must(sdk.DecodeLaunch(call))
		edit(l)
		call.Payload = l.Encode().Payload
		return run()
	})
}

var extensionBugs = []bug{
	planted("backend.blas.products", "reads C although beta is zero", onGemm(func(g *sdk.Gemm) { g.Beta += 1e-30 })),
	planted("backend.blas.precision", "sums no more than float16 can count", onGemm(func(g *sdk.Gemm) { g.K = min(g.K, 2048) })),
	planted("backend.blas.malformed", "repairs a stride", onGemm(func(g *sdk.Gemm) { g.C.Stride = max(g.C.Stride, g.N) })),
	planted("backend.blas.order", "leaves its library on a stream of its own", onCall(sdk.ExtBLAS, func(d device, call *sdk.Call, run func() error) error {
		call.Stream = Must(d.NewStream(sdk.StreamOptions{}))
		return errors.Join(run(), d.SyncStream(context.Background(), call.Stream), d.DestroyStream(call.Stream))
	})),
	planted("backend.launch.structs", "copies structs in whole words", onExtendedLaunch(func(l *sdk.ExtendedLaunch) { clear(l.Structs[1][8:]) })),
	planted("backend.launch.attributes", "ignores attributes", onExtendedLaunch(func(l *sdk.ExtendedLaunch) { l.LaunchAttributes = sdk.LaunchAttributes{} })),
	planted("backend.address.table", "leaves the offset out of an address", onCall(sdk.ExtMemory, func(_ device, call *sdk.Call, run func() error) error {
		call.Regions[0].Offset = 0
		return run()
	})),
	planted("backend.growing.keeps", "grows into fresh memory", onCall(sdk.ExtMemory, func(d device, call *sdk.Call, run func() error) error {
		if err := run(); err != nil || call.Op.Name != sdk.OpGrow.Name {
			return err
		}
		s := Must(d.NewStream(sdk.StreamOptions{}))
		return errors.Join(d.Fill(s, call.Regions[0], 0, 1), d.SyncStream(context.Background(), s), d.DestroyStream(s))
	})),
	planted("backend.placement.pieces", "grows in place of mapping a piece", onCall(sdk.ExtPlacement, func(_ device, call *sdk.Call, run func() error) error {
		at := call.Regions[0]
		call.Op, call.Payload, call.Regions = &sdk.OpGrow.Operation, nil, []sdk.Region{{Memory: at.Memory, Size: at.Offset + call.Regions[1].Size}}
		return run()
	})),
	planted("backend.placement.protect", "lets go of memory when it protects it", onCall(sdk.ExtPlacement, func(d device, call *sdk.Call, run func() error) error {
		if call.Op.Name != sdk.OpProtect.Name {
			return run()
		}
		s := Must(d.NewStream(sdk.StreamOptions{}))
		call.Payload = make([]byte, 4)
		return errors.Join(run(), d.Fill(s, call.Regions[0], 0, 1), d.SyncStream(context.Background(), s), d.DestroyStream(s))
	})),
	planted("backend.placement.capture", "refuses to capture a fill of read-only memory", func(f *faulty, d device) {
		var readOnly sdk.Memory
		onCall(sdk.ExtPlacement, func(_ device, call *sdk.Call, run func() error) error {
			if p, _ := plain.Decode[sdk.Protection](call.Payload); p == sdk.ReadOnly {
				readOnly = call.Regions[0].Memory
			}
			return run()
		})(f, d)
		f.fill = func(s stream, dst region, pattern uint32, width int) error {
			if dst.Memory == readOnly {
				return sdk.Errorf(sdk.ErrInvalidArgument, "the memory is read-only")
			}
			return d.Fill(s, dst, pattern, width)
		}
	}),
	planted("backend.placement.address", "takes the address for a hint", func(f *faulty, d device) {
		f.alloc = func(size int64, opts sdk.AllocOptions) (sdk.Memory, error) {
			if m, err := d.Alloc(size, opts); err == nil {
				return m, nil
			}
			opts.Address = 0
			return d.Alloc(size, opts)
		}
	}),
	planted("backend.library.order", "gives a library call the start of the allocation", onLaunch(func(l *sdk.Launch) { l.Args[0].Region.Offset = 0 })),
}
