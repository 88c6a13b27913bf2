package conformance

import (
	"slices"

	"github.com/backplane/backplane/sdk"
)

// SuiteVersion changes whenever the list of cases does.
const SuiteVersion = "1.0"

// CoreProfile names the cases that no backend may leave out.
const CoreProfile = "core"

// Case is one rule, and the check of it.
type Case struct {
	// ID is stable across versions.
	ID string
	// Rule is one sentence.
	Rule string
	// Needs are the capabilities without which the case is unsupported.
	Needs sdk.Capabilities
	// Profile is the group of cases that it is certified with.
	Profile string

	run func(*trial)
}

// Cases returns every case, in the order in which they run.
func Cases() []Case {
	return slices.Concat(
		deviceCases, memoryCases, streamCases, eventCases, kernelCases, captureCases, interopCases,
		hostStreamCases, hostEventCases, hostGuardCases, hostMemoryCases, hostAllocatorCases,
		hostKernelCases, hostCaptureCases, hostDLPackCases, programCases,
	)
}

// profiles gives a case the first group that has one of its needs.
var profiles = []struct {
	name string
	caps sdk.Capabilities
}{
	{"peer", sdk.CapPeer},
	{"native", sdk.CapNative | sdk.CapForeignCapture},
	{"sharing", sdk.CapSharedMemory | sdk.CapSharedEvents | sdk.CapDurableMemory},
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

func rule(id string, needs sdk.Capabilities, text string, run func(*trial)) Case {
	c := Case{ID: id, Rule: text, Needs: needs, Profile: CoreProfile, run: run}
	for _, p := range slices.Backward(profiles) {
		if needs&p.caps != 0 {
			c.Profile = p.name
		}
	}
	return c
}

// hostRule is rule for a case that runs on the public API.
func hostRule(id string, needs sdk.Capabilities, text string, run func(*hostTrial)) Case {
	return rule("host."+id, needs, text, func(t *trial) { run(t.onHost()) })
}

const core sdk.Capabilities = 0
