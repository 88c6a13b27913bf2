package conformance

import "github.com/backplane/backplane/sdk"

// A feature is something that a case needs, and that no capability declares.
const (
	// fullDepth is a feature of the run: it is not brief.
	fullDepth      = "full-depth"
	severalDevices = "several-devices"
	largeMemory    = "large-memory"
	stridedCopies  = "extension:backplane.copy"
	wideKernel     = "kernel:bp_wide"
	skipKernel     = "kernel:bp_skip"
	indexKernel    = "kernel:bp_index"
	sharedKernel   = "kernel:bp_shared"
	failKernel     = "kernel:bp_fail"
	structKernel   = "kernel:bp_struct"
	gatherKernel   = "kernel:bp_gather"
	libraryCalls   = "library:backplane-probes"

	products         = "extension:backplane.blas"
	compiler         = "extension:backplane.compiler"
	extendedLaunches = "operation:backplane.launch/launch"
	kernelInfo       = "operation:backplane.launch/describe"
	deviceAddresses  = "operation:backplane.memory/address"
	growingMemory    = "operation:backplane.memory/grow"
	placedMemory     = "extension:backplane.placement"
)

func formatFeature(f sdk.Format) string { return "format:" + string(f) }
