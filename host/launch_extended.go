package host

import (
	"context"
	"slices"

	"github.com/backplane/backplane/host/internal/order"
	"github.com/backplane/backplane/sdk"
)

// submitExtended queues a launch that has attributes or large structs, as an operation of an extension. The caller has
// checked and entered the arguments. submitExtended keeps none of the slices, or the compiler would move those of every
// plain launch to the heap too.
func (s *Stream) submitExtended(k *Kernel, l *sdk.Launch, attributes sdk.LaunchAttributes, args []Arg, accesses []order.Access) error {
	d := s.dev
	if c := &attributes.Cluster; *c != (sdk.Dim{}) {
		c.Y, c.Z = max(c.Y, 1), max(c.Z, 1)
	}
	if err := attributes.Check(d.info.Properties, l.Grid); err != nil {
		return err
	}
	extended := sdk.ExtendedLaunch{
		Launch: sdk.Launch{Kernel: l.Kernel, Grid: l.Grid, Block: l.Block, SharedBytes: l.SharedBytes,
			Args: append([]sdk.Arg{}, l.Args...)},
		LaunchAttributes: attributes, Structs: make([][]byte, len(args)),
	}
	for i, p := range k.params {
		if !p.IsStruct() {
			continue
		}
		if args[i].large == nil {
			return inArgument(i, sdk.Errorf(sdk.ErrInvalidArgument, "a %v does not fit a scalar's bits; pass it with Struct", p))
		}
		extended.Structs[i] = args[i].large.bytes
	}
	if err := d.offers(&sdk.OpLaunch.Operation); err != nil {
		return err
	}
	if err := k.module.retainOn(d); err != nil {
		return err
	}
	defer k.module.core.Release()
	return s.core.Invoke(d.lifetime, extended.Encode(), slices.Concat(accesses, []order.Access{k.module.core.Access()}), "")
}

// checkStructs returns an error if the device cannot take a signature that has large structs.
func (d *Device) checkStructs(params []sdk.Param) error {
	if err := d.offers(&sdk.OpLaunch.Operation); err != nil {
		return sdk.Errorf(sdk.ErrUnsupported, "a struct of over eight bytes cannot be passed by value: %w", sdk.AsError(err).Err)
	}
	var total int64
	for _, p := range params {
		total += p.Size()
	}
	limit, declared := d.info.Properties.Int(sdk.PropMaxParameterBytes)
	if !declared || limit > sdk.MaxParameterBytes {
		limit = sdk.MaxParameterBytes
	}
	if total > limit {
		return sdk.Errorf(sdk.ErrInvalidArgument, "the parameters have %d bytes, and the device takes %d", total, limit)
	}
	return nil
}

// Info returns the kernel's registers and limits. If g has a block, the result also has the kernel's occupancy with
// that block and with g's shared memory. Info needs [sdk.OpDescribeKernel]. It blocks, but does not wait for queued
// work.
func (k *Kernel) Info(ctx context.Context, g Geometry) (sdk.KernelInfo, error) {
	if k == nil || k.module == nil {
		return sdk.KernelInfo{}, errNil("kernel")
	}
	d, shape := k.module.dev, sdk.BlockShape{SharedBytes: int64(g.SharedBytes)}
	if g.Block.X != 0 {
		g.Grid = sdk.Dim{X: 1}
		if err := g.check(d.info.MaxBlockThreads); err != nil {
			return sdk.KernelInfo{}, d.fail("describe "+k.name, err)
		}
		shape.Threads = int64(g.Block.Count())
	}
	return ask(ctx, d, sdk.OpDescribeKernel, shape, k)
}
