package host

import (
	"context"

	"github.com/backplane/backplane/dlpack"
	"github.com/backplane/backplane/host/internal/damage"
	"github.com/backplane/backplane/host/internal/exchange"
	"github.com/backplane/backplane/host/internal/graph"
	"github.com/backplane/backplane/host/internal/memory"
	"github.com/backplane/backplane/sdk"
)

// DLPackDevice returns where the data really lies. A HIP device that poses as CUDA thus gives kDLROCM.
func (t *Tensor) DLPackDevice() dlpack.Device {
	if t.buffer.pinned {
		return exchange.HostMemory
	}
	return t.buffer.dev.info.DLPack
}

// DLPack shares the tensor with another library, which is called the consumer. The caller owns the result, and the
// memory stays valid until the result's deleter has run. DLPack needs [sdk.CapDLPack], unless the request asks for a
// copy in host memory. A request that would ruin a capture is refused.
//
// If the request names no stream, the consumer must carry on in the stream that [Buffer.Producer] returns, and nothing
// waits, even in a capture. If the request names a stream, that stream is made to wait for the work on t. Soon after
// the deleter has run, the memory waits for that stream in turn. So the stream must exist until a [Device.Synchronize]
// after the deleter has returned.
//
// DLPack blocks for the work queued so far only where the consumer cannot be ordered by a stream:
//
//   - The tensor is in host memory.
//   - The request has [dlpack.DefaultStream], and the device is neither CUDA nor ROCm.
//   - The device is in a plugin process, and the request names no stream.
//   - The device lacks [sdk.CapStableAddresses]. Its exports are read-only too.
func (t *Tensor) DLPack(ctx context.Context, req dlpack.Request) (m *dlpack.Managed, err error) {
	const op = "export"
	b := &t.buffer
	if err := b.dev.core.Instance.Err(); err != nil {
		return nil, b.dev.fail(op, err)
	}
	if _, err := b.span().enter(b.dev, graph.Use{}); err != nil {
		return nil, b.dev.fail(op, err)
	}
	defer b.exit()
	inPlace := req.Device == t.DLPackDevice() && (b.pinned || b.dev.Has(sdk.CapDLPack))
	switch {
	case req.Device != dlpack.Device{} && !inPlace, b.pinned && req.Copy == dlpack.CopyAlways:
		m, err = t.exportToHost(ctx, req)
	case req.Copy == dlpack.CopyAlways:
		m, err = t.exportCopy(ctx, req)
	default:
		m, err = t.export(ctx, req, false)
	}
	if err != nil {
		return nil, b.dev.fail(op, coded(err))
	}
	return m, nil
}

// export lends the memory of t, which the caller has entered. copied says that t is a copy which was made for this
// export.
func (t *Tensor) export(ctx context.Context, req dlpack.Request, copied bool) (*dlpack.Managed, error) {
	b := &t.buffer
	if !b.pinned && !b.dev.Has(sdk.CapDLPack) {
		return nil, b.dev.need(sdk.CapDLPack)
	}
	var view dlpack.View // A literal would be built aside and copied.
	view.Data, view.Device, view.Layout, view.ReadOnly, view.Copied = uintptr(t.first()), t.DLPackDevice(), t.layout(), b.isReadOnly(), copied
	return b.dev.port.Export(ctx, memory.Span{Storage: b.memory(), Offset: b.offset, Size: b.size}, &view, req)
}

// exportCopy lends a copy of t on the same device. The caller has entered t.
func (t *Tensor) exportCopy(ctx context.Context, req dlpack.Request) (m *dlpack.Managed, err error) {
	err = t.buffer.with("export", func(data memory.Span) error {
		clone, err := t.copyForExport(ctx, data, req)
		if err != nil {
			return err
		}
		defer clone.buffer.drop()
		if _, err := clone.buffer.span().enter(t.buffer.dev, graph.Use{}); err != nil {
			return err
		}
		defer clone.buffer.exit()
		m, err = clone.export(ctx, req, true)
		return coded(err)
	})
	return m, err
}

// copyForExport makes the copy for exportCopy. If the producer's stream is capturing, the copy goes into that capture
// only if the data or the consumer is in the capture too.
func (t *Tensor) copyForExport(ctx context.Context, data memory.Span, req dlpack.Request) (clone *Tensor, err error) {
	producer, err := t.buffer.Producer()
	if err != nil {
		return nil, err
	}
	defer producer.core.Release()
	native, named, _ := req.Stream.Resolve(t.DLPackDevice().Type) // The export reports a stream that is not valid.
	if data.Access(damage.Reads).WrittenInCapture() || (named && producer.core.Is(native)) {
		return t.CopyTo(ctx, producer)
	}
	err = t.buffer.onProducer(ctx, func(s *Stream) error {
		if clone, err = t.CopyTo(ctx, s); err != nil || s.core == producer.core {
			return err
		}
		// A consumer that names no stream carries on in the producer's, which knows nothing of this one.
		if err = s.Synchronize(ctx); err != nil {
			clone.buffer.drop()
		}
		return err
	})
	return clone, err
}

// exportToHost lends a copy of t in host memory.
func (t *Tensor) exportToHost(ctx context.Context, req dlpack.Request) (*dlpack.Managed, error) {
	if req.Device != (dlpack.Device{}) && req.Device != exchange.HostMemory {
		if err := req.Device.Validate(); err != nil {
			return nil, err
		}
		return nil, sdk.Errorf(sdk.ErrUnsupported, "a tensor on %v can be exported there or to %v, not to %v",
			t.DLPackDevice(), exchange.HostMemory, req.Device)
	}
	if req.Copy == dlpack.CopyNever {
		return nil, exchange.ErrNeedsCopy("the tensor is on " + t.DLPackDevice().String())
	}
	if _, _, err := req.Stream.Resolve(dlpack.CPU); err != nil {
		return nil, err
	}
	bytes, err := t.ToBytes(ctx)
	if err != nil {
		return nil, err
	}
	return exchange.ExportCopy(bytes, t.layout(), req.Legacy)
}
