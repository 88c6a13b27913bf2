package conformance

import "slices"

// SuiteVersion changes whenever the list of cases does.
const SuiteVersion = "1.1"

// SlowFactor is how many timeouts the slowest case may take.
const SlowFactor = 5

// Cases returns every case, in the order in which they run.
func Cases() []Case {
	return slices.Concat(
		deviceCases, memoryCases, streamCases, eventCases, kernelCases, captureCases, interopCases,
		hostStreamCases, hostEventCases, hostGuardCases, hostMemoryCases, hostAllocatorCases,
		hostKernelCases, hostCaptureCases, hostDLPackCases, programCases,
		peerCases, limitCases, sizeCases, largeCases, orderCases, promptCases, countCases, repeatCases, threadCases, errorCases,
		failureCases, launchCases, moduleCases, graphCases, timingCases, exchangeCases, stridedCases,
		extendedLaunchCases, compilerCases, addressCases, placementCases, blasCases, hostTemporaryCases,
		dataProgramCases, orderProgramCases, variantCases, everyDeviceCases, leakCases,
	)
}
