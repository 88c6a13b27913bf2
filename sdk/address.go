package sdk

// ExtMemory is the extension for memory whose address kernels keep: in a table of pointers, in a descriptor, or in a
// graph. With it a program can learn that address, and can enlarge the memory without moving it. Neither operation
// touches data, so work may be using their regions during the call.
var ExtMemory = Extension{Name: "backplane.memory", Version: 1}

var (
	// OpAddress returns the address at which the device's kernels see a region.
	OpAddress = NewBlockingOp[struct{}, uint64](ExtMemory, "address", OperandIn)
	// OpGrow makes a region usable, or returns [ErrOutOfMemory] and changes nothing. The region lies at the start of an
	// allocation that was made with [AllocOptions.Growing]. The part that was usable before keeps its address, its
	// contents and its protection.
	OpGrow = NewBlockingOp[struct{}, struct{}](ExtMemory, "grow", OperandIn)
)
