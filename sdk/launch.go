package sdk

import (
	"encoding/binary"
	"slices"

	"github.com/backplane/backplane/internal/base/plain"
)

// ExtLaunch is the extension for what a plain [Launch] cannot say: structs that are passed by value, and
// [LaunchAttributes]. The device's properties tell which attributes it has.
var ExtLaunch = Extension{Name: "backplane.launch", Version: 1}

var (
	// OpLaunch queues an [ExtendedLaunch]. A backend reads the call with [DecodeLaunch].
	OpLaunch = NewQueuedOp[[]byte](ExtLaunch, "launch", OperandKernel, OperandArguments)
	// OpDescribeKernel tells how much of the device's resources a kernel takes. The kernel may be running meanwhile.
	OpDescribeKernel = NewBlockingOp[BlockShape, KernelInfo](ExtLaunch, "describe", OperandKernel)
)

// LaunchAttributes change how a grid is scheduled. The zero value changes nothing.
type LaunchAttributes struct {
	// Cooperative makes all blocks resident at once, so that the whole grid can synchronize. It needs
	// [PropCooperativeLaunch], and a grid that fits on the device: see [KernelInfo.BlocksPerUnit].
	Cooperative bool
	// Dependent lets the kernel start before the previous kernel on the stream has ended. The kernel must then wait for
	// the previous one itself, as with CUDA's griddepcontrol.wait. It needs [PropDependentLaunch].
	Dependent bool
	// Cluster groups blocks that run together and reach each other's shared memory. Each of its dimensions divides that
	// of the grid. It needs [PropClusterLaunch].
	Cluster Dim
}

// Check returns [ErrUnsupported] for an attribute that a device with the given properties lacks, and
// [ErrInvalidArgument] for a cluster that does not divide the grid.
func (a LaunchAttributes) Check(device Properties, grid Dim) error {
	clustered := a.Cluster != Dim{}
	for i, used := range [...]bool{a.Cooperative, a.Dependent, clustered} {
		key := [...]string{PropCooperativeLaunch, PropDependentLaunch, PropClusterLaunch}[i]
		if has, _ := device.Int(key); used && has == 0 {
			return Errorf(ErrUnsupported, "the device lacks %s", key)
		}
	}
	if c := a.Cluster; clustered && (min(c.X, c.Y, c.Z) == 0 || grid.X%c.X != 0 || grid.Y%c.Y != 0 || grid.Z%c.Z != 0) {
		return Errorf(ErrInvalidArgument, "the cluster %v does not divide the grid %v", c, grid)
	}
	return nil
}

// ExtendedLaunch is a launch with attributes and structs.
type ExtendedLaunch struct {
	Launch
	LaunchAttributes
	// Structs is indexed by parameter. It has the value of each parameter that is over eight bytes, and so does not fit
	// in [Arg.Bits]. It may be nil.
	Structs [][]byte
}

// launchConfig starts the payload of OpLaunch. It mirrors bp_launch_config in backplane_plugin.h, whose comment
// describes the rest of the payload.
type launchConfig struct {
	Grid, Block, Cluster   Dim
	SharedBytes            uint32
	Cooperative, Dependent uint32
}

// Encode returns l as a call of [OpLaunch], whose stream is not set yet. The call shares no memory with l.
func (l *ExtendedLaunch) Encode() *Call {
	config := launchConfig{Grid: l.Grid, Block: l.Block, Cluster: l.Cluster, SharedBytes: l.SharedBytes}
	if l.Cooperative {
		config.Cooperative = 1
	}
	if l.Dependent {
		config.Dependent = 1
	}
	c := &Call{Op: &OpLaunch.Operation, Handles: []uint64{uint64(l.Kernel)}, Regions: make([]Region, len(l.Args)), Ticket: l.Ticket}
	c.Payload = append(make([]byte, 0, 256), plain.Bytes(&config)...)
	for i := range l.Args {
		value := plain.Bytes(&l.Args[i].Bits)
		if l.Structs != nil && l.Structs[i] != nil {
			value = l.Structs[i]
		}
		c.Regions[i] = l.Args[i].Region
		c.Payload = append(binary.NativeEndian.AppendUint32(c.Payload, uint32(len(value))), value...)
	}
	return c
}

// DecodeLaunch is the inverse of [ExtendedLaunch.Encode]. The result shares no memory with c, so queued work may keep
// it. A malformed payload gives [ErrInvalidArgument].
func DecodeLaunch(c *Call) (*ExtendedLaunch, error) {
	rest := slices.Clone(c.Payload)
	next := func(size uint32) []byte {
		n := min(int(size), len(rest))
		part := rest[:n:n]
		rest = rest[n:]
		return part
	}
	config, ok := plain.Decode[launchConfig](next(launchConfigSize))
	l := &ExtendedLaunch{
		Launch:           Launch{Kernel(c.Handles[0]), config.Grid, config.Block, config.SharedBytes, make([]Arg, len(c.Regions)), c.Ticket},
		LaunchAttributes: LaunchAttributes{config.Cooperative != 0, config.Dependent != 0, config.Cluster},
		Structs:          make([][]byte, len(c.Regions)),
	}
	for i := 0; ok && i < len(c.Regions); i++ {
		size, _ := plain.Decode[uint32](next(4)) // A size that is cut short reads as zero.
		value := next(size)
		l.Args[i].Region = c.Regions[i]
		ok = size >= 8 && len(value) == int(size)
		if size > 8 {
			l.Structs[i] = value
		} else {
			l.Args[i].Bits, _ = plain.Decode[uint64](value)
		}
	}
	if !ok || len(rest) > 0 {
		return nil, Errorf(ErrInvalidArgument, "%d bytes are no launch with %d arguments", len(c.Payload), len(c.Regions))
	}
	return l, nil
}

var launchConfigSize = uint32(sizeOf[launchConfig]())

// BlockShape is the payload of [OpDescribeKernel]: the part of a launch on which [KernelInfo.BlocksPerUnit] depends.
type BlockShape struct {
	Threads, SharedBytes int64
}

// KernelInfo says how much of its device's resources a kernel takes. A field that the backend does not know is zero.
type KernelInfo struct {
	// Registers and LocalBytes are for each thread. LocalBytes includes registers that spilled.
	Registers, LocalBytes int64
	// MaxBlockThreads is the largest block that the kernel's registers and launch bounds allow.
	MaxBlockThreads int64
	// StaticSharedBytes is the shared memory that the code declares, and MaxSharedBytes is the most that a launch may
	// add.
	StaticSharedBytes, MaxSharedBytes int64
	// BlocksPerUnit is the occupancy: how many blocks of the given shape one compute unit holds at once. A cooperative
	// grid may have at most BlocksPerUnit times [PropComputeUnits] blocks.
	BlocksPerUnit int64
}
