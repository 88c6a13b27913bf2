package wire

import (
	"fmt"

	"github.com/backplane/backplane/sdk"
	"github.com/backplane/backplane/sdk/proto"
)

// Op is the kind of a command.
type Op uint8

// The commands of the contract, and then those that only the ring carries.
const (
	OpCopy Op = 1 + iota
	OpFill
	OpLaunch
	OpNewEvent
	OpDestroyEvent
	OpRecordEvent
	OpWaitEvent
	OpDestroyStream
	OpCallback
	OpLaunchGraph

	OpQueryStream
	OpSyncStream
	OpQueryEvent
	OpSyncEvent
	// OpCancel ends the wait that answers in Slot.
	OpCancel

	// OpCall is a command of the contract too. It comes last, since the ring's numbers are fixed.
	OpCall
)

// Command is one pipelined operation. Which fields count depends on Op.
type Command struct {
	Op     Op
	Stream uint64
	// Handle is the event, the callback, the graph, or what a query or wait is for.
	Handle uint64

	Dst, Src sdk.Region
	Pattern  uint32
	Width    uint8
	Launch   *sdk.Launch
	Call     *Call

	Device int32
	Event  sdk.EventOptions

	// Slot is where the answer to a query or a wait goes.
	Slot    uint16
	Patient bool
}

// Proto returns c, which is a command of the contract, as a message.
func (c *Command) Proto() *proto.Command {
	m := &proto.Command{Stream: c.Stream}
	switch c.Op { // The rest are calls of their own in the contract.
	case OpCopy:
		m.Op = &proto.Command_Copy{Copy: &proto.Copy{Dst: RegionProto(c.Dst), Src: RegionProto(c.Src)}}
	case OpFill:
		m.Op = &proto.Command_Fill{Fill: &proto.Fill{Dst: RegionProto(c.Dst), Pattern: c.Pattern, Width: uint32(c.Width)}}
	case OpLaunch:
		l := c.Launch
		launch := &proto.Launch{
			Kernel: uint64(l.Kernel), Grid: dimProto(l.Grid), Block: dimProto(l.Block), SharedBytes: l.SharedBytes,
			Ticket: uint32(l.Ticket),
		}
		for _, a := range l.Args {
			launch.Args = append(launch.Args, &proto.Arg{Region: RegionProto(a.Region), Bits: a.Bits})
		}
		m.Op = &proto.Command_Launch{Launch: launch}
	case OpNewEvent:
		m.Op = &proto.Command_NewEvent{NewEvent: &proto.NewEvent{
			Device: c.Device, Event: c.Handle, Timing: c.Event.Timing, Shareable: c.Event.Shareable,
		}}
	case OpDestroyEvent:
		m.Op = &proto.Command_DestroyEvent{DestroyEvent: c.Handle}
	case OpRecordEvent:
		m.Op = &proto.Command_RecordEvent{RecordEvent: c.Handle}
	case OpWaitEvent:
		m.Op = &proto.Command_WaitEvent{WaitEvent: c.Handle}
	case OpDestroyStream:
		m.Op = &proto.Command_DestroyStream{DestroyStream: &proto.Empty{}}
	case OpCallback:
		m.Op = &proto.Command_Callback{Callback: c.Handle}
	case OpLaunchGraph:
		m.Op = &proto.Command_LaunchGraph{LaunchGraph: c.Handle}
	case OpCall:
		m.Op = &proto.Command_Call{Call: c.Call.Proto()}
	}
	return m
}

// CommandOf is the inverse of [Command.Proto].
func CommandOf(m *proto.Command) (Command, error) {
	c := Command{Stream: m.GetStream()}
	switch op := m.GetOp().(type) {
	case *proto.Command_Copy:
		c.Op, c.Dst, c.Src = OpCopy, RegionOf(op.Copy.GetDst()), RegionOf(op.Copy.GetSrc())
	case *proto.Command_Fill:
		c.Op, c.Dst, c.Pattern = OpFill, RegionOf(op.Fill.GetDst()), op.Fill.GetPattern()
		c.Width = uint8(min(op.Fill.GetWidth(), 255))
	case *proto.Command_Launch:
		l := op.Launch
		c.Op, c.Launch = OpLaunch, &sdk.Launch{
			Kernel: sdk.Kernel(l.GetKernel()), Grid: dimOf(l.GetGrid()), Block: dimOf(l.GetBlock()), SharedBytes: l.GetSharedBytes(),
			Ticket: sdk.Ticket(l.GetTicket()),
		}
		for _, a := range l.GetArgs() {
			c.Launch.Args = append(c.Launch.Args, sdk.Arg{Region: RegionOf(a.GetRegion()), Bits: a.GetBits()})
		}
	case *proto.Command_NewEvent:
		e := op.NewEvent
		c.Op, c.Device, c.Handle = OpNewEvent, e.GetDevice(), e.GetEvent()
		c.Event = sdk.EventOptions{Timing: e.GetTiming(), Shareable: e.GetShareable()}
	case *proto.Command_DestroyEvent:
		c.Op, c.Handle = OpDestroyEvent, op.DestroyEvent
	case *proto.Command_RecordEvent:
		c.Op, c.Handle = OpRecordEvent, op.RecordEvent
	case *proto.Command_WaitEvent:
		c.Op, c.Handle = OpWaitEvent, op.WaitEvent
	case *proto.Command_DestroyStream:
		c.Op = OpDestroyStream
	case *proto.Command_Callback:
		c.Op, c.Handle = OpCallback, op.Callback
	case *proto.Command_LaunchGraph:
		c.Op, c.Handle = OpLaunchGraph, op.LaunchGraph
	case *proto.Command_Call:
		c.Op, c.Call = OpCall, CallOf(op.Call)
	default:
		return c, fmt.Errorf("unknown command %v", m)
	}
	return c, nil
}
