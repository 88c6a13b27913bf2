package sdk

// ExtPlacement is the extension by which durable memory keeps its address, grows, and is sealed. Durable memory is
// device memory that outlives a plugin process, and sealing makes it read-only.
//
// The host first takes a range of addresses with [AllocOptions.Address]. It then places pieces of durable memory in
// that range, side by side. Each piece is a shareable allocation. A device that has this extension also has
// [CapDurableMemory] and [ExtMemory].
var ExtPlacement = Extension{Name: "backplane.placement", Version: 1}

// Protection says whether a device may write some memory.
type Protection uint32

// The values are part of the C ABI and the gRPC contract.
const (
	ReadWrite Protection = iota
	// ReadOnly memory faults when work writes it, and stays unchanged. Work that writes it can still be captured, for a
	// replay after the memory has become writable.
	ReadOnly
)

// PlacementUnit divides the size of a range of addresses, and the size of each of its pieces. A backend may round
// both sizes up further.
const PlacementUnit = 64 << 10

// AddressUnit divides every [AllocOptions.Address]. It is this large because CUDA heeds no address for less. The host
// leaves the rest of a range's last unit free, so a backend may take that rest too.
const AddressUnit = 32 << 20

var (
	// OpPlace maps one piece into a range of addresses, with the protection in the payload.
	//
	// The first region is where the piece goes. That region starts where the usable part of an allocation with
	// [AllocOptions.Growing] ends. Work may be using the part before it.
	//
	// The second region names the piece, which is that region's whole allocation. The piece was allocated as shareable,
	// or opened from a file, and is idle. Afterwards the host only frees the piece's handle, also if OpPlace failed.
	// That Free waits for no work, and leaves the memory in its new place.
	OpPlace = NewBlockingOp[Protection, struct{}](ExtPlacement, "place", OperandIn, OperandIn)
	// OpProtect changes the protection of all that is usable in its region's allocation. That allocation either has
	// placed pieces, or was opened from a file. Work may be reading the memory meanwhile, unless the device is
	// an accelerator: a GPU's driver faults such a read, so the host waits for its work on the memory first.
	OpProtect = NewBlockingOp[Protection, struct{}](ExtPlacement, "protect", OperandIn)
)
