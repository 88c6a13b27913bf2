package feature

import "github.com/backplane/backplane/sdk"

// A feature is something that a case needs, and that no capability declares.
const (
	// fullDepth is a feature of the run: it is not brief.
	FullDepth      = "full-depth"
	SeveralDevices = "several-devices"
	LargeMemory    = "large-memory"
	StridedCopies  = "extension:backplane.copy"
	WideKernel     = "kernel:bp_wide"
	SkipKernel     = "kernel:bp_skip"
	IndexKernel    = "kernel:bp_index"
	SharedKernel   = "kernel:bp_shared"
	FailKernel     = "kernel:bp_fail"
	StructKernel   = "kernel:bp_struct"
	GatherKernel   = "kernel:bp_gather"
	LibraryCalls   = "library:backplane-probes"

	Products         = "extension:backplane.blas"
	Compiler         = "extension:backplane.compiler"
	ExtendedLaunches = "operation:backplane.launch/launch"
	KernelInfo       = "operation:backplane.launch/describe"
	DeviceAddresses  = "operation:backplane.memory/address"
	GrowingMemory    = "operation:backplane.memory/grow"
	PlacedMemory     = "extension:backplane.placement"
)

func Format(f sdk.Format) string { return "format:" + string(f) }
