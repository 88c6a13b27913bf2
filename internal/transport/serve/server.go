// Package serve is the plugin's end of the process transport.
package serve

import (
	"context"
	"errors"
	"math"
	"os"
	"sync"
	"sync/atomic"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/go-plugin"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc"

	"github.com/backplane/backplane/internal/base/handle"
	"github.com/backplane/backplane/internal/driver"
	"github.com/backplane/backplane/internal/transport/wire"
	"github.com/backplane/backplane/sdk"
	"github.com/backplane/backplane/sdk/proto"
)

// Run serves backend until the host stops the plugin.
func Run(backend sdk.Backend) {
	s := &server{backend: backend, due: make(chan uint64, 64)}
	// go-plugin forwards the standard files over gRPC, where the last words before
	// a crash are lost. It swaps them just before the first call.
	stdout, stderr := os.Stdout, os.Stderr
	s.restoreOutput = sync.OnceFunc(func() {
		os.Stdout, os.Stderr = stdout, stderr
		_ = os.Unsetenv(wire.Handshake.MagicCookieKey) // Children are not plugins.
	})
	if kind, err := unix.GetsockoptInt(wire.FilesFD, unix.SOL_SOCKET, unix.SO_TYPE); err == nil && kind == unix.SOCK_SEQPACKET {
		unix.CloseOnExec(wire.FilesFD)
		s.files = wire.NewFiles(os.NewFile(wire.FilesFD, "files"))
	}
	plugin.Serve(&plugin.ServeConfig{
		HandshakeConfig: wire.Handshake,
		Plugins:         wire.Plugins(s, extensions{server: s}),
		Logger:          hclog.New(&hclog.LoggerOptions{Level: hclog.Error, Output: stderr}),
		GRPCServer: func(opts []grpc.ServerOption) *grpc.Server {
			return grpc.NewServer(append(opts, grpc.MaxRecvMsgSize(math.MaxInt32), grpc.UnaryInterceptor(s.intercept),
				grpc.StaticStreamWindowSize(wire.FlowWindow), grpc.StaticConnWindowSize(wire.FlowWindow), grpc.NumStreamWorkers(2))...)
		},
	})
	if s.devices.Len() == 0 {
		if err := backend.Close(); err != nil {
			_, _ = stderr.WriteString(err.Error() + "\n") // There is nobody else to tell.
		}
	}
}

type server struct {
	proto.UnimplementedPluginServer
	backend       sdk.Backend
	files         *wire.Files
	restoreOutput func()
	info          atomic.Pointer[sdk.Info]
	// lost is the first error that the plugin cannot go on from.
	lost atomic.Pointer[error]

	devices handle.Table[uint64, *device]
	objects handle.Table[uint64, *object]
	// recent finds most objects without the table's lock.
	recent [256]atomic.Pointer[object]
	// due carries the callbacks that streams have reached, to Submit.
	due       chan uint64
	callbacks handle.Table[uint64, chan struct{}]
	// interrupts has what ends each running call that the host has named.
	interrupts handle.Table[uint64, context.CancelFunc]
}

type device struct {
	driver.Device
	ordinal     int
	accelerator bool
	operations  []sdk.Operation
	properties  sdk.Properties
}

var empty = &proto.Empty{}

func (s *server) intercept(ctx context.Context, req any, _ *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
	resp, err := handler(ctx, req)
	if lost := s.err(); err != nil && lost != nil {
		err = lost // It explains whatever else goes wrong.
	}
	return resp, wire.Status(ctx, err)
}

// fatal makes the host give the plugin up, at its next ping or wait.
func (s *server) fatal(err error) {
	if !errors.Is(err, sdk.ErrDeviceLost) {
		err = sdk.Errorf(sdk.ErrDeviceLost, "the plugin cannot go on: %w", err)
	}
	s.lost.CompareAndSwap(nil, &err)
}

func (s *server) err() error {
	if err := s.lost.Load(); err != nil {
		return *err
	}
	return nil
}

func (s *server) Ping(context.Context, *proto.Empty) (*proto.Empty, error) { return empty, s.err() }

func (s *server) Describe(ctx context.Context, _ *proto.Empty) (*proto.Info, error) {
	s.restoreOutput()
	info, err := driver.Describe(ctx, s.backend)
	if err != nil {
		return nil, err
	}
	s.info.Store(&info)
	m := wire.InfoProto(info)
	m.Files, m.Interrupts = s.files != nil, true
	return m, nil
}

func (s *server) Open(ctx context.Context, req *proto.DeviceRequest) (*proto.Empty, error) {
	ordinal, info := int(req.GetDevice()), s.info.Load()
	if info == nil || ordinal < 0 || ordinal >= len(info.Devices) {
		return nil, sdk.Errorf(sdk.ErrNotFound, "no device %d was described", ordinal)
	}
	if _, open := s.devices.Get(uint64(ordinal)); open {
		return nil, sdk.Errorf(sdk.ErrInvalidArgument, "device %d is open already", ordinal)
	}
	d, err := driver.Open(ctx, s.backend, ordinal, info.Devices[ordinal])
	if err != nil {
		return nil, err
	}
	s.devices.Put(uint64(ordinal), &device{
		Device: d, ordinal: ordinal, accelerator: info.Devices[ordinal].Accelerator,
		operations: info.Devices[ordinal].Operations, properties: info.Devices[ordinal].Properties,
	})
	return empty, nil
}

func (s *server) device(ordinal int32) (*device, error) {
	d, ok := s.devices.Get(uint64(ordinal))
	if !ok {
		return nil, sdk.Errorf(sdk.ErrInvalidArgument, "device %d is not open", ordinal)
	}
	return d, nil
}

func (s *server) Close(_ context.Context, req *proto.DeviceRequest) (*proto.Empty, error) {
	d, err := s.device(req.GetDevice())
	if err != nil {
		return nil, err
	}
	s.devices.Remove(uint64(d.ordinal))
	return empty, d.Close()
}
