package collectives

import (
	"context"
	"sync/atomic"

	"github.com/backplane/backplane/plugins/internal/gpu/driverapi"
	"github.com/backplane/backplane/plugins/internal/gpu/pinned"
	"github.com/backplane/backplane/sdk"
)

type GPU interface {
	sdk.Device
	MemoryInfo() (free, total int64, err error)
	CaptureID(s sdk.Stream) (uint64, error)

	Address(r sdk.Region) uintptr
	Native(s sdk.Stream) uintptr

	LoadBuiltins() error
	CopyByKernel(s sdk.Stream, dst, src sdk.Region) error
	FillByKernel(s sdk.Stream, dst sdk.Region, pattern uint32, width int) error
	LaunchRelay(s sdk.Stream, count int64, args []sdk.Arg) error
}

type Device struct {
	backend      *Backend
	gpu          GPU
	calls        *driverapi.Caller
	pinned       *pinned.Memory
	architecture string

	paper      paper
	liveGroups atomic.Int32
	captured   capturedGroups
}

func (b *Backend) NewDevice(gpu GPU, calls *driverapi.Caller, memory *pinned.Memory, architecture string) *Device {
	return &Device{backend: b, gpu: gpu, calls: calls, pinned: memory, architecture: architecture}
}

var handlers = sdk.Handlers[*Device]{
	sdk.HandleBlocking(sdk.OpPrepareCollectives, (*Device).prepareCollectives),
	sdk.HandleBlocking(sdk.OpNewGroupID, (*Device).newGroupID),
	sdk.HandleBlocking(sdk.OpJoinGroup, (*Device).joinGroup),
	sdk.HandleBlocking(sdk.OpCheckGroup, (*Device).checkGroup),
	sdk.HandleBlocking(sdk.OpAbortGroup, (*Device).abortGroup),
	sdk.HandleBlocking(sdk.OpLeaveGroup, (*Device).leaveGroup),
	sdk.HandleBlocking(sdk.OpCloseGroups, (*Device).finishGroups),
	sdk.HandleQueued(sdk.OpEmptyCollective, (*Device).emptyCollective),
	sdk.HandleQueued(sdk.OpAllReduce, onGroup((*group).allReduce)),
	sdk.HandleQueued(sdk.OpAllGather, onGroup((*group).allGather)),
	sdk.HandleQueued(sdk.OpReduceScatter, onGroup((*group).reduceScatter)),
	sdk.HandleQueued(sdk.OpBroadcast, (*Device).broadcast),
	sdk.HandleQueued(sdk.OpReceiveBroadcast, (*Device).broadcast),
	sdk.HandleQueued(sdk.OpExchange, (*Device).exchange),
}

func Operations() []sdk.Operation { return handlers.Operations() }

func (d *Device) Invoke(ctx context.Context, c *sdk.Call) error { return handlers.Invoke(ctx, d, c) }

func (d *Device) group(h sdk.Group) (*group, error) {
	g, ok := d.backend.handles.Get(h)
	if !ok || g.device != d {
		return nil, sdk.Errorf(sdk.ErrInvalidArgument, "the device has no group with the handle %d", h)
	}
	return g, nil
}

func (d *Device) key(s sdk.Stream) StreamKey { return StreamKey{d, d.gpu.Native(s)} }
