package sdk

// ExtPlacement is the extension by which durable memory keeps its address, grows, and is sealed. The
// host takes addresses with [AllocOptions.Address], and puts pieces of durable memory there, side by
// side. A device that has it also has [CapDurableMemory] and [ExtMemory].
var ExtPlacement = Extension{Name: "backplane.placement", Version: 1}

// Protection says whether a device may write some memory.
type Protection uint32

// The values are part of the C ABI and the gRPC contract.
const (
	ReadWrite Protection = iota
	// ReadOnly memory faults when work writes it, and stays unchanged. Such work can be captured, for a
	// replay after the memory has become writable.
	ReadOnly
)

// PlacementUnit is what the sizes of a range of addresses and of its pieces are multiples of. A
// backend may round both up further.
const PlacementUnit = 64 << 10

// AddressUnit is what [AllocOptions.Address] is a multiple of. The host leaves the rest of a range's last
// unit free, so a backend may take that too. CUDA heeds no address for less.
const AddressUnit = 32 << 20

var (
	// OpPlace puts the whole allocation of its second region at the first, which starts where the usable
	// part of an allocation with [AllocOptions.Growing] ends. The second was allocated as shareable, or
	// opened from a file, and is idle. Afterwards it is only freed, also if this failed, which waits for no work
	// and leaves the memory in its new place. Work may be using the part before.
	OpPlace = NewBlockingOp[Protection, struct{}](ExtPlacement, "place", OperandIn, OperandIn)
	// OpProtect changes the protection of all that is usable in its region's allocation. That has placed
	// pieces, or was opened from a file. Work may be reading it.
	OpProtect = NewBlockingOp[Protection, struct{}](ExtPlacement, "protect", OperandIn)
)
