package sdk

// ExtCompiler is the extension of a device that compiles C++. On such a device, LoadModule honours [Source.Headers]
// and [Source.Names]. Wherever a call names a kernel or a variable, it may then use one of those Names.
var ExtCompiler = Extension{Name: "backplane.compiler", Version: 1}

// The module's work may be running during the blocking operations. A name that the module lacks gives [ErrNotFound].
var (
	// OpReadModule returns bytes of one part of what the compiler made. It returns [MaxPayload] bytes, and fewer only at
	// the end of the part. Every part is empty for a module that was loaded as a binary.
	OpReadModule = NewBlockingOp[ModulePage, []byte](ExtCompiler, "read", OperandModule)
	// OpSymbol takes one of [Source.Names], and returns the symbol under which the compiled image has it.
	OpSymbol = NewBlockingOp[string, string](ExtCompiler, "symbol", OperandModule)
	// OpFindGlobal describes the variable that the payload names.
	OpFindGlobal = NewBlockingOp[string, GlobalInfo](ExtCompiler, "find-global", OperandModule)
	// OpWriteGlobal copies a region to the start of the variable that the payload names.
	OpWriteGlobal = NewQueuedOp[string](ExtCompiler, "write-global", OperandModule, OperandIn)
	// OpReadGlobal copies from the start of the variable that the payload names to a region.
	OpReadGlobal = NewQueuedOp[string](ExtCompiler, "read-global", OperandModule, OperandOut)
)

// ModulePart is something that a compiler makes. The values are part of the C ABI and the gRPC contract.
type ModulePart int64

// PartLog has the compiler's warnings, PartImage has the compiled code, and PartFormat has the [Format] of that code.
const (
	PartLog ModulePart = 1 + iota
	PartImage
	PartFormat
)

// ModulePage is the payload of [OpReadModule]. It names a part, and the offset in bytes at which to start reading.
type ModulePage struct {
	Part   ModulePart
	Offset int64
}

// GlobalInfo describes a variable of a module, such as CUDA's __device__ and __constant__ ones.
type GlobalInfo struct {
	// Address is where the device's kernels see the variable.
	Address uint64
	Size    int64
}
