package gpu

import (
	"context"
	"slices"

	"github.com/backplane/backplane/sdk"
)

var handlers = sdk.Handlers[*device]{
	sdk.HandleQueued(sdk.OpCopyStrided, (*device).copyStrided),
	sdk.HandleBlocking(sdk.OpPrepareCopy, func(d *device, _ context.Context, _ *sdk.Call, none struct{}) (struct{}, error) {
		return none, d.compileCopier()
	}),
	sdk.HandleQueued(sdk.OpLaunch, (*device).launchExtended),
	sdk.HandleBlocking(sdk.OpDescribeKernel, (*device).describeKernel),
	sdk.HandleBlocking(sdk.OpAddress, (*device).address),
	sdk.HandleBlocking(sdk.OpGrow, (*device).grow),
	sdk.HandleBlocking(sdk.OpPlace, (*device).place),
	sdk.HandleBlocking(sdk.OpProtect, (*device).protect),
	sdk.HandleBlocking(sdk.OpReadModule, (*device).readModule),
	sdk.HandleBlocking(sdk.OpSymbol, (*device).findSymbol),
	sdk.HandleBlocking(sdk.OpFindGlobal, (*device).findGlobal),
	sdk.HandleQueued(sdk.OpWriteGlobal, (*device).copyGlobal),
	sdk.HandleQueued(sdk.OpReadGlobal, (*device).copyGlobal),
	sdk.HandleBlocking(sdk.OpPrepareBLAS, (*device).prepareBLAS),
	sdk.HandleQueued(sdk.OpGemm, (*device).gemm),
	sdk.HandleQueued(sdk.OpGemmInto, (*device).gemm),
	sdk.HandleBlocking(sdk.OpPrepareCollectives, (*device).prepareCollectives),
	sdk.HandleBlocking(sdk.OpNewGroupID, (*device).newGroupID),
	sdk.HandleBlocking(sdk.OpJoinGroup, (*device).joinGroup),
	sdk.HandleBlocking(sdk.OpCheckGroup, (*device).checkGroup),
	sdk.HandleBlocking(sdk.OpAbortGroup, (*device).abortGroup),
	sdk.HandleBlocking(sdk.OpLeaveGroup, (*device).leaveGroup),
	sdk.HandleBlocking(sdk.OpCloseGroups, (*device).finishGroups),
	sdk.HandleQueued(sdk.OpEmptyCollective, (*device).emptyCollective),
	sdk.HandleQueued(sdk.OpAllReduce, onGroup((*group).allReduce)),
	sdk.HandleQueued(sdk.OpAllGather, onGroup((*group).allGather)),
	sdk.HandleQueued(sdk.OpReduceScatter, onGroup((*group).reduceScatter)),
	sdk.HandleQueued(sdk.OpBroadcast, (*device).broadcast),
	sdk.HandleQueued(sdk.OpReceiveBroadcast, (*device).broadcast),
	sdk.HandleQueued(sdk.OpExchange, (*device).exchange),
}

// operations leaves out those that the driver or the device cannot do.
func (b *backend) operations(device int32, caps sdk.Capabilities) []sdk.Operation {
	lacks := map[string]bool{
		sdk.OpGrow.String():           !b.canGrow(device),
		sdk.OpPlace.String():          !b.hasDurableMemory(device),
		sdk.OpProtect.String():        !b.hasDurableMemory(device),
		sdk.OpDescribeKernel.String(): !have(&b.api.FuncAttribute, &b.api.Occupancy),
	}
	canWatch := have(&b.api.WriteValue) && caps.Has(sdk.CapGates|sdk.CapForeignCapture)
	return slices.DeleteFunc(handlers.Operations(), func(op sdk.Operation) bool {
		return lacks[op.String()] || (op.Extension == sdk.ExtCollective && !canWatch)
	})
}

func (d *device) Invoke(ctx context.Context, c *sdk.Call) error { return handlers.Invoke(ctx, d, c) }
