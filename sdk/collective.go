package sdk

import (
	"encoding/binary"
	"fmt"
	"time"

	"github.com/backplane/backplane/dlpack"
)

// ExtCollective is the extension for work that devices do together. Programs use it through package
// collective.
//
// A group fails when its library reports an error, when it is aborted, or when one of its operations has
// run for longer than its timeout. All its work then ends, and what had not finished counts as failed:
// waits for it give [ErrWorkFailed], as do later calls and replays. The device stays usable. Work that may
// have had wrong data from a failed rank must fail too, and so should work on which the ranks disagree.
var ExtCollective = Extension{Name: "backplane.collective", Version: 1}

var (
	// OpPrepareCollectives loads the library, or gives [ErrUnavailable].
	OpPrepareCollectives = NewBlockingOp[struct{}, CollectiveLibrary](ExtCollective, "prepare")
	// OpNewGroupID returns an id for one group.
	OpNewGroupID = NewBlockingOp[struct{}, GroupID](ExtCollective, "new-id")
	// OpJoinGroup blocks until all ranks have joined, or gives [ErrUnavailable].
	OpJoinGroup = NewBlockingOp[GroupMember, struct{}](ExtCollective, "join")
	// OpCheckGroup gives the reason why a group has failed, if it has.
	OpCheckGroup = NewBlockingOp[Group, struct{}](ExtCollective, "check")
	// OpAbortGroup makes a group fail.
	OpAbortGroup = NewBlockingOp[Group, struct{}](ExtCollective, "abort")
	// OpLeaveGroup waits for a group's work, and ends the handle. It gives the failure of work that no other call
	// has reported. A graph keeps its groups alive.
	OpLeaveGroup = NewBlockingOp[Group, struct{}](ExtCollective, "leave")
	// OpCloseGroups is how the host closes a device whose work may be waiting for a peer. From then on a group
	// fails once an operation has run for the given time. It waits for the work of all the device's groups, and
	// gives the failure of any that had not finished. A device need not have it.
	OpCloseGroups = NewBlockingOp[time.Duration, struct{}](ExtCollective, "close-all")

	// OpAllReduce combines all ranks' inputs in each rank's output, which may be its input.
	OpAllReduce = NewQueuedOp[Collective](ExtCollective, "all-reduce", OperandOut, OperandIn)
	// OpAllGather puts the inputs side by side in each output. The input may be its own place there.
	OpAllGather = NewQueuedOp[Collective](ExtCollective, "all-gather", OperandOut, OperandIn)
	// OpReduceScatter combines the inputs, and gives each rank its part. The output may be that part of the input.
	OpReduceScatter = NewQueuedOp[Collective](ExtCollective, "reduce-scatter", OperandOut, OperandIn)
	// OpBroadcast is the root's side of a broadcast, and OpReceiveBroadcast that of each other rank.
	OpBroadcast        = NewQueuedOp[Collective](ExtCollective, "broadcast", OperandIn)
	OpReceiveBroadcast = NewQueuedOp[Collective](ExtCollective, "receive-broadcast", OperandOut)
	// OpEmptyCollective stands for one of the operations above whose tensors are empty, so that the ranks can still
	// compare their calls. A device need not have it.
	OpEmptyCollective = NewQueuedOp[EmptyCollective](ExtCollective, "empty")
	// OpExchange makes receives and sends progress together. Its payload is an [Exchange], with a
	// route for each pair of regions. An empty region stands for no transfer. On a device that has
	// [OpEmptyCollective], an empty region whose peer is given as ^rank stands for a transfer of no bytes.
	OpExchange = NewQueuedOp[[]byte](ExtCollective, "exchange", OperandOut, OperandIn, OperandRepeat)
)

// CollectiveLibrary describes what a device's collectives run on.
type CollectiveLibrary struct {
	// Name is text such as "NCCL 2.28.9", and then zeros.
	Name [64]byte
	// Types are those that it can reduce, and then zeros.
	Types [32]dlpack.DType
}

// GroupID is how the ranks of one group find each other. On CUDA it is an ncclUniqueId.
type GroupID [128]byte

// Group is one rank's handle of a group. The program chooses it, so that it can leave also after a join
// whose answer it did not wait for.
type Group uint64

// GroupMember is a rank that asks to join a group.
type GroupMember struct {
	Group      Group
	ID         GroupID
	Rank, Size int32
	// JoinTimeout bounds the joining, and Timeout each operation and each replay from when it starts to run.
	JoinTimeout, Timeout time.Duration
	// Eager is 1 to ask that no later call waits for a peer on the host. One rank's asking is enough.
	Eager uint32
	_     uint32
}

// Reduction says how the ranks' elements are combined. The values are part of the C ABI.
type Reduction uint32

// The average of integers is rounded toward zero.
const (
	ReduceSum Reduction = iota
	ReduceProduct
	ReduceMax
	ReduceMin
	ReduceAverage
)

// String returns the reduction's name, such as "sum".
func (r Reduction) String() string {
	return nameOf(uint32(r), "sum", "product", "max", "min", "average")
}

// CollectiveKind names an operation that all ranks take part in. The values are part of the C ABI.
type CollectiveKind uint32

// Both sides of a broadcast have one kind.
const (
	KindAllReduce CollectiveKind = iota + 1
	KindAllGather
	KindReduceScatter
	KindBroadcast
)

// String returns the kind's name with its article, such as "an all-reduce".
func (k CollectiveKind) String() string {
	return nameOf(uint32(k), "no operation", "an all-reduce", "an all-gather", "a reduce-scatter", "a broadcast")
}

func nameOf(number uint32, names ...string) string {
	if int(number) < len(names) {
		return names[number]
	}
	return fmt.Sprint("number ", number)
}

// Collective is the payload of an operation that all ranks take part in. Its regions are not empty.
type Collective struct {
	Group Group
	// DType is the tensors' type. An operation that does not reduce moves bytes, and only compares it among the ranks.
	// Reduction is zero there.
	DType     dlpack.DType
	Reduction Reduction
	// Root is for a broadcast.
	Root int32
	_    uint32
}

// EmptyCollective is the payload of [OpEmptyCollective].
type EmptyCollective struct {
	Collective Collective
	Kind       CollectiveKind
	_          uint32
}

// Exchange is the payload of [OpExchange].
type Exchange struct {
	Group  Group
	Routes []Route
}

// Route has the peers of a pair of regions: the first is received From one, and the second sent To one.
type Route struct{ From, To int32 }

// Encode returns the group and then the routes, as C would lay them out.
func (e Exchange) Encode() []byte {
	payload := binary.NativeEndian.AppendUint64(nil, uint64(e.Group))
	payload, _ = binary.Append(payload, binary.NativeEndian, e.Routes) // It cannot fail, since a Route has a fixed size.
	return payload
}

// DecodeExchange returns the payload of a call of [OpExchange].
func DecodeExchange(c *Call) (Exchange, error) {
	e := Exchange{Routes: make([]Route, len(c.Regions)/2)}
	if want := binary.Size(e.Group) + binary.Size(e.Routes); len(c.Payload) != want {
		return e, Errorf(ErrInvalidArgument, "an exchange of %d regions has a payload of %d bytes, not %d", len(c.Regions), want, len(c.Payload))
	}
	e.Group = Group(binary.NativeEndian.Uint64(c.Payload))
	_, err := binary.Decode(c.Payload[binary.Size(e.Group):], binary.NativeEndian, e.Routes)
	return e, err
}
