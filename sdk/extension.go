package sdk

import (
	"context"
	"fmt"

	"github.com/backplane/backplane/internal/base/plain"
)

// Extension names a set of operations beyond those of [Device]. A vendor's own is named
// "VENDOR.TOPIC". Operations can be added to a version; changing one takes a new version, and
// a device may have several.
type Extension struct {
	Name    string
	Version int
}

// Operand says what an operation takes in one place. The values are part of the C ABI and the
// gRPC contract.
type Operand uint8

// The first three are regions of memory, and the next three are handles.
const (
	OperandIn Operand = 1 + iota
	OperandOut
	OperandInOut
	OperandModule
	OperandKernel
	OperandGraph
	// OperandArguments is a region for each parameter of a kernel, used as its signature says. An
	// operation that has it has exactly that kernel and this. Only the host's launches pass it.
	OperandArguments
	// OperandRepeat ends a list of regions that a call gives once or more, up to [MaxRepeated]
	// regions in all. Any of them may be empty.
	OperandRepeat
)

// Access says how a region is used. It is zero for anything but a single region.
func (o Operand) Access() Access {
	if o > OperandInOut {
		return 0
	}
	return Access(o)
}

// OpMode says when an operation runs. The values are part of the C ABI and the gRPC contract.
type OpMode uint8

const (
	// Queued work runs in the order of a stream, or is captured if that is capturing.
	Queued OpMode = 1 + iota
	// QueuedOutsideCapture is queued work that a capturing stream refuses.
	QueuedOutsideCapture
	// Blocking calls have no stream, and may return a result. Their regions are idle.
	Blocking
)

const (
	// VariableSize stands for a payload or a result of any size up to MaxPayload.
	VariableSize = plain.Variable
	// MaxPayload is the most bytes that a payload or a result has. It holds CUDA's largest launch.
	MaxPayload = 33 << 10
	// MaxRepeated is the most regions in a call of an operation with [OperandRepeat].
	MaxRepeated = 1024
)

// Operation describes one operation, so that the host can check, pass on, trace and capture
// it without knowing what it does. Go code gets one from [NewQueuedOp] or [NewBlockingOp].
type Operation struct {
	Extension Extension
	Name      string
	Mode      OpMode
	// Operands has up to [MaxParams] entries.
	Operands []Operand
	// PayloadSize and ResultSize are in bytes, or [VariableSize].
	PayloadSize, ResultSize int
}

// TakesArguments reports whether the operands are a kernel and its arguments.
func (op *Operation) TakesArguments() bool {
	return len(op.Operands) == 2 && op.Operands[0] == OperandKernel && op.Operands[1] == OperandArguments
}

// HostOnly reports whether the operation is one of the host's own means, which no program may call.
func (op *Operation) HostOnly() bool {
	is := func(other *Operation) bool { return op.Extension == other.Extension && op.Name == other.Name }
	return op.Extension == ExtPlacement || is(&OpGrow.Operation) || is(&OpCloseGroups.Operation)
}

func (op Operation) String() string { return op.Extension.Name + "/" + op.Name }

// Call is one use of an operation. The host has checked it against the operation's
// description. What the payload says of the regions is for the backend to check. It belongs
// to the host, so queued work copies what it needs.
type Call struct {
	Op *Operation
	// Stream is zero for a blocking call.
	Stream Stream
	// Regions and Handles are the operands, each in their order. An empty region is zero. A
	// handle is a [Module], a [Kernel] or a [Graph].
	Regions []Region
	Handles []uint64
	Payload []byte
	// Result is set by the backend.
	Result []byte
	// Ticket lets the backend say that this queued call failed.
	Ticket Ticket
}

// Extender is a device that has the operations in [DeviceInfo.Operations].
type Extender interface {
	// Invoke queues c, or runs it if its operation is [Blocking]. ctx is for the latter.
	Invoke(ctx context.Context, c *Call) error
}

// QueuedOp is an operation whose payload is an In. Users pass it to host.Enqueue, and
// backends to [HandleQueued].
type QueuedOp[In any] struct{ Operation }

// BlockingOp is an operation whose payload is an In, and whose result an Out. Users pass it
// to host.Call, and backends to [HandleBlocking].
type BlockingOp[In, Out any] struct{ Operation }

// NewQueuedOp defines an operation. In is a []byte or a string, or else is made of numbers of
// a fixed size with no padding, so that C can have the same struct. Any other type is a mistake
// in the program, and panics.
func NewQueuedOp[In any](e Extension, name string, operands ...Operand) QueuedOp[In] {
	return QueuedOp[In]{Operation{e, name, Queued, operands, sizeOf[In](), 0}}
}

// NewBlockingOp defines an operation. In and Out are as for [NewQueuedOp].
func NewBlockingOp[In, Out any](e Extension, name string, operands ...Operand) BlockingOp[In, Out] {
	return BlockingOp[In, Out]{Operation{e, name, Blocking, operands, sizeOf[In](), sizeOf[Out]()}}
}

// OutsideCapture returns op as one that cannot be captured.
func (op QueuedOp[In]) OutsideCapture() QueuedOp[In] {
	op.Mode = QueuedOutsideCapture
	return op
}

func sizeOf[T any]() int {
	size, err := plain.Size[T]()
	if err != nil {
		panic(fmt.Sprint("sdk: an operation cannot take or return this type: ", err))
	}
	return size
}
