package sdk

import (
	"context"
	"fmt"

	"github.com/backplane/backplane/internal/base/plain"
)

// Extension names a set of operations beyond those of [Device]. Each operation describes itself, so an extension
// reaches a backend, linked or in a plugin, with no change to Backplane. A vendor's own extension is named
// "VENDOR.TOPIC".
//
// Operations can be added to a version, but changing an operation takes a new version. A device may have several
// versions of one extension.
type Extension struct {
	Name    string
	Version int
}

// Operand says what an operation takes at one index of its list of operands. The values are part of the C ABI and the
// gRPC contract.
type Operand uint8

// The first three operands are regions of memory that the operation reads, writes, or reads and writes. The next
// three are handles.
const (
	OperandIn Operand = 1 + iota
	OperandOut
	OperandInOut
	OperandModule
	OperandKernel
	OperandGraph
	// OperandArguments is a region for each parameter of a kernel, used as the kernel's signature says. An operation
	// that has this operand has exactly two: OperandKernel, and then this one. Only the host's launches pass it.
	OperandArguments
	// OperandRepeat ends a list of regions that a call gives once or more, up to [MaxRepeated] regions in all. Any of
	// those regions may be empty.
	OperandRepeat
)

// Access says whether the operand is read, written or both. It is zero for anything but a single region.
func (o Operand) Access() Access {
	if o > OperandInOut {
		return 0
	}
	return Access(o)
}

// OpMode says when an operation runs. The values are part of the C ABI and the gRPC contract.
type OpMode uint8

const (
	// Queued work runs in the order of a stream, or is captured if the stream is capturing.
	Queued OpMode = 1 + iota
	// QueuedOutsideCapture is queued work that a capturing stream refuses.
	QueuedOutsideCapture
	// Blocking calls have no stream, and may return a result. Their regions are idle: no queued work is using them.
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

// Operation describes one operation of an extension, so that the host can check, pass on, trace and capture a call of
// the operation without knowing what it does. A call has operands, which are memory and handles, and a payload, which
// is bytes that only the backend interprets. Go code gets an Operation from [NewQueuedOp] or [NewBlockingOp].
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

// HostOnly reports whether the operation is one by which the host itself manages a device. No program may call such
// an operation.
func (op *Operation) HostOnly() bool {
	is := func(other *Operation) bool { return op.Extension == other.Extension && op.Name == other.Name }
	return op.Extension == ExtPlacement || is(&OpGrow.Operation) || is(&OpCloseGroups.Operation)
}

// String returns the names of the extension and the operation, as in "backplane.copy/strided".
func (op Operation) String() string { return op.Extension.Name + "/" + op.Name }

// Call is one use of an operation. The host has checked the call against the operation's description. The host cannot
// read the payload, so the backend must check what the payload says of the regions.
//
// The Call belongs to the host, so work that the backend queues must copy what it needs of it.
type Call struct {
	Op *Operation
	// Stream is zero for a blocking call.
	Stream Stream
	// Regions has the operands that are memory, in their order. An empty region is the zero Region.
	Regions []Region
	// Handles has the other operands, in their order. Each is a [Module], a [Kernel] or a [Graph].
	Handles []uint64
	Payload []byte
	// Result is set by the backend, for a blocking operation that has a result.
	Result []byte
	// Ticket lets the backend say that this queued call failed: see [Blame].
	Ticket Ticket
}

// Extender is a device that has the operations in [DeviceInfo.Operations]. [Handlers] makes both that list and the
// body of Invoke.
type Extender interface {
	// Invoke queues c on c.Stream, or runs c to its end if its operation is [Blocking]. ctx is only for a blocking
	// operation.
	Invoke(ctx context.Context, c *Call) error
}

// QueuedOp is an operation that runs in the order of a stream, and whose payload is an In. Programs pass it to
// host.Enqueue, and backends to [HandleQueued].
type QueuedOp[In any] struct{ Operation }

// BlockingOp is an operation that runs while its caller waits. Its payload is an In, and its result is an Out.
// Programs pass it to host.Call, and backends to [HandleBlocking].
type BlockingOp[In, Out any] struct{ Operation }

// NewQueuedOp defines a queued operation of the extension e. The payload's type In is a []byte or a string, or else
// is made of numbers of a fixed size with no padding, so that C can have the same struct. Any other type is a mistake
// in the program, and NewQueuedOp panics.
func NewQueuedOp[In any](e Extension, name string, operands ...Operand) QueuedOp[In] {
	return QueuedOp[In]{Operation{e, name, Queued, operands, sizeOf[In](), 0}}
}

// NewBlockingOp defines a blocking operation of the extension e. In and Out may each be any type that [NewQueuedOp]
// takes for a payload.
func NewBlockingOp[In, Out any](e Extension, name string, operands ...Operand) BlockingOp[In, Out] {
	return BlockingOp[In, Out]{Operation{e, name, Blocking, operands, sizeOf[In](), sizeOf[Out]()}}
}

// OutsideCapture returns a copy of op that cannot be captured.
func (op QueuedOp[In]) OutsideCapture() QueuedOp[In] {
	op.Mode = QueuedOutsideCapture
	return op
}

// sizeOf returns the size of a payload or a result of type T, or VariableSize. It panics if T cannot be one.
func sizeOf[T any]() int {
	size, err := plain.Size[T]()
	if err != nil {
		panic(fmt.Sprint("sdk: an operation cannot take or return this type: ", err))
	}
	return size
}
