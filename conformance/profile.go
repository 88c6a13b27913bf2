package conformance

import (
	"slices"
	"strings"

	"github.com/backplane/backplane/sdk"
)

// CoreProfile names the cases that no backend may leave out.
const CoreProfile = "core"

// profiles gives a case the first profile whose capability it needs.
var profiles = []struct {
	name string
	own  sdk.Capabilities
}{
	{"peer", sdk.CapPeer},
	{"foreign-capture", sdk.CapForeignCapture},
	{"native", sdk.CapNative},
	{"durable-memory", sdk.CapDurableMemory},
	{"shared-events", sdk.CapSharedEvents},
	{"sharing", sdk.CapSharedMemory},
	{"capture", sdk.CapCapture},
	{"dlpack", sdk.CapDLPack},
	{"grids", sdk.CapGrids},
	{"kernels", sdk.CapKernels},
	{"caching", sdk.CapStableAddresses},
	{"pinned-memory", sdk.CapPinnedMemory},
	{"memory-info", sdk.CapMemoryInfo},
	{"timing", sdk.CapTiming},
	{"callbacks", sdk.CapCallbacks},
	{"priorities", sdk.CapPriorities},
}

// featureProfiles names the profile of each feature that has one.
var featureProfiles = map[string]string{
	wideKernel: "many-parameters", skipKernel: "empty-buffers", indexKernel: "large-grids", sharedKernel: "block-memory",
	failKernel: "failed-work", stridedCopies: "strided-copy", largeMemory: "large-memory",
	structKernel: "structs", gatherKernel: "pointer-tables", libraryCalls: "library-calls", products: "blas", compiler: "compiler",
	extendedLaunches: "launch-attributes", kernelInfo: "occupancy", growingMemory: "growing-memory", placedMemory: "placed-memory",
}

// besidePrefix marks a need that is not what the case's profile is about. A backend that lacks
// it can still earn the profile, as one with capture and no DLPack does.
const besidePrefix = "+"

// listing returns the case's line in its suite's list; see [listedCase].
func (c Case) listing() string {
	own := map[string]bool{}
	for _, p := range profiles {
		own[p.own.String()] = p.name == c.Profile
	}
	words := []string{c.ID, c.Profile}
	for _, need := range slices.Concat(c.Needs.Names(), c.Features) {
		if !own[need] && featureProfiles[need] != c.Profile {
			need = besidePrefix + need
		}
		words = append(words, need)
	}
	return strings.Join(words, " ")
}
