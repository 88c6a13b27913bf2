package serve

import (
	"cmp"
	"context"

	"github.com/backplane/backplane/internal/driver"
	"github.com/backplane/backplane/internal/transport/wire"
	"github.com/backplane/backplane/sdk"
	"github.com/backplane/backplane/sdk/proto"
)

func (s *server) LoadModule(ctx context.Context, req *proto.LoadModuleRequest) (*proto.Empty, error) {
	return empty, s.create(req.GetDevice(), req.GetModule(), func(d *device) (*object, error) {
		m, err := d.LoadModule(ctx, wire.SourceOf(req.GetSource()))
		if err == nil && ctx.Err() != nil {
			return nil, cmp.Or(d.UnloadModule(m), ctx.Err()) // The host will never ask for that.
		}
		o := &object{kind: moduleKind, device: d, handle: uint64(m)}
		o.destroy = func() error {
			for id := range o.kernels.Drain() {
				s.forget(id)
			}
			return d.UnloadModule(m)
		}
		return o, err
	})
}

func (s *server) UnloadModule(_ context.Context, req *proto.Handle) (*proto.Empty, error) {
	return empty, s.remove(req.GetHandle(), moduleKind)
}

func (s *server) Kernel(_ context.Context, req *proto.KernelRequest) (*proto.Empty, error) {
	m, err := s.get(req.GetModule(), moduleKind)
	if err != nil {
		return nil, err
	}
	if err := driver.CheckParams(m.device.properties, len(req.GetParams())); err != nil {
		return nil, err
	}
	var params []sdk.Param
	for _, p := range req.GetParams() {
		params = append(params, sdk.Param{DType: wire.DTypeOf(p.GetDtype()), Access: sdk.Access(p.GetAccess())})
	}
	k, err := m.device.Kernel(sdk.Module(m.handle), req.GetName(), params)
	if err == nil {
		err = s.add(req.GetKernel(), &object{kind: kernelKind, device: m.device, handle: uint64(k), name: req.GetName(), params: params})
	}
	if err == nil {
		m.kernels.Put(req.GetKernel(), struct{}{})
	}
	return empty, err
}

func (s *server) Probes(_ context.Context, req *proto.DeviceRequest) (*proto.Source, error) {
	d, err := s.device(req.GetDevice())
	if err != nil {
		return nil, err
	}
	src, err := d.Probes()
	return wire.SourceProto(src), err
}

func (s *server) BeginCapture(ctx context.Context, req *proto.Handle) (*proto.Empty, error) {
	stream, err := s.get(req.GetHandle(), streamKind)
	if err == nil {
		err = stream.awaitAbandoned(ctx)
	}
	if err != nil {
		return nil, err
	}
	if err = stream.device.BeginCapture(stream.stream()); err == nil {
		// A failure from before is not the capture's.
		stream.earlier.Store(stream.failure.Swap(nil))
		stream.capture.Store(new(capture))
	}
	return empty, err
}

func (s *server) EndCapture(_ context.Context, req *proto.StreamRequest) (*proto.Empty, error) {
	stream, err := s.get(req.GetStream(), streamKind)
	if err != nil {
		return nil, err
	}
	d := stream.device
	g, err := d.EndCapture(stream.stream())
	c := cmp.Or(stream.inCapture(), new(capture))
	c.ended.Store(true)
	// A graph that lacks a command is no graph.
	failed := stream.failure.Swap(stream.earlier.Swap(nil))
	if failed != nil {
		if err == nil {
			_ = d.DestroyGraph(g) // The command's error is the one to report.
		}
		return nil, *failed
	}
	if err != nil {
		return nil, err
	}
	graph := &object{kind: graphKind, device: d, handle: uint64(g), destroy: func() error { return d.DestroyGraph(g) }}
	graph.capture.Store(c)
	return empty, s.add(req.GetHandle(), graph)
}

func (s *server) DestroyGraph(_ context.Context, req *proto.Handle) (*proto.Empty, error) {
	return empty, s.remove(req.GetHandle(), graphKind)
}
