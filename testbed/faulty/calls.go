package faulty

import (
	"context"
	"slices"

	"github.com/backplane/backplane/internal/base/plain"
	"github.com/backplane/backplane/sdk"
)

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

// onOperation replaces one operation. Its argument in is the payload, and run passes on the call with what in then holds.
func onOperation[In any](op sdk.Operation, replace func(d device, call *sdk.Call, in *In, run func() error) error) plant {
	return onCall(op.Extension, func(d device, call *sdk.Call, run func() error) error {
		in, ok := plain.Decode[In](call.Payload)
		if call.Op.Name != op.Name || !ok {
			return run()
		}
		return replace(d, call, &in, func() error {
			call.Payload = plain.Bytes(&in)
			return run()
		})
	})
}

// afterOperation calls fn with each call of op that has succeeded.
func afterOperation(f *hooks, op sdk.Operation, fn func(*sdk.Call)) {
	next := f.invoke
	f.invoke = func(ctx context.Context, call *sdk.Call) error {
		err := next(ctx, call)
		if err == nil && call.Op.Extension == op.Extension && call.Op.Name == op.Name {
			fn(call)
		}
		return err
	}
}
