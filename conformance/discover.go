package conformance

import (
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/backplane/backplane/internal/sys/footprint"
	"github.com/backplane/backplane/internal/sys/shm"
	"github.com/backplane/backplane/sdk"
)

// operationFeatures has the operation by which a device declares each of these. If it lacks the rest of
// an extension, its cases fail.
var operationFeatures = map[string]*sdk.Operation{
	stridedCopies: &sdk.OpCopyStrided.Operation, products: &sdk.OpGemm.Operation, compiler: &sdk.OpReadModule.Operation,
	extendedLaunches: &sdk.OpLaunch.Operation, kernelInfo: &sdk.OpDescribeKernel.Operation,
	deviceAddresses: &sdk.OpAddress.Operation, growingMemory: &sdk.OpGrow.Operation, placedMemory: &sdk.OpPlace.Operation,
}

var optionalProbes = []string{"bp_wide", "bp_skip", "bp_index", "bp_shared", "bp_fail", "bp_struct", "bp_gather"}

// findFeatures asks the device under test. It judges nothing: if the backend breaks meanwhile,
// the cases will say how.
func (r *runner) findFeatures(ctx context.Context) (features []string) {
	ctx, cancel := context.WithTimeout(ctx, r.Timeout)
	defer cancel()
	t := r.newTrial(ctx)
	if !r.Brief {
		features = append(features, fullDepth)
	}
	if len(t.subject.devices) > 1 {
		features = append(features, severalDevices)
	}
	for _, format := range t.info.Formats {
		features = append(features, formatFeature(format))
	}
	for _, feature := range slices.Sorted(maps.Keys(operationFeatures)) {
		if t.offers(operationFeatures[feature]) {
			features = append(features, feature)
		}
	}
	var found []string
	var seen string
	if !within(r.Timeout/3, func() { seen = t.run(func(t *trial) { t.tryFeatures(&found) }) }) {
		r.close()
		return features
	}
	if seen != "" {
		r.close()
	}
	return append(features, found...)
}

// tryFeatures adds those features that only a call can find.
func (t *trial) tryFeatures(found *[]string) {
	if t.roomForLarge() {
		*found = append(*found, largeMemory)
	}
	if t.has(sdk.CapKernels) {
		m := t.module()
		for _, name := range optionalProbes {
			if name == "bp_struct" && !t.offers(&sdk.OpLaunch.Operation) {
				continue // Such a backend is promised that it sees no struct in a signature.
			}
			if !errors.Is(errOf(t.Kernel(m, name, signatures[name])), sdk.ErrNotFound) {
				*found = append(*found, "kernel:"+name)
			}
		}
	}
	if slices.Contains(t.info.Formats, libraryProbes.Format) {
		if m, err := t.LoadModule(t.ctx, libraryProbes); err == nil {
			*found = append(*found, libraryCalls)
			ok(t.UnloadModule(m))
		}
	}
}

// roomForLarge reports whether two large allocations fit with room to spare, on the device and
// in this machine.
func (t *trial) roomForLarge() bool {
	if !t.info.Accelerator && !t.has(sdk.CapStableAddresses) {
		return false // Each write to such memory may make a new copy of it all.
	}
	free := t.info.TotalMemory
	if t.has(sdk.CapMemoryInfo) {
		free, _, _ = t.MemoryInfo() // A case of its own judges this call.
	}
	if available, err := footprint.Available(); err != nil || min(free, available) < 3*large {
		return false
	}
	if limit, declared := t.info.Properties.Int(sdk.PropMaxAllocation); declared {
		return limit >= large
	}
	m, err := t.Alloc(large, sdk.AllocOptions{})
	if err == nil {
		ok(t.Free(m))
	}
	return !errors.Is(err, sdk.ErrOutOfMemory)
}

// expectUnsupported makes one call of each capability that is not declared.
func (t *trial) expectUnsupported(lacking sdk.Capabilities) {
	s, e, r := t.stream(), t.event(), t.alloc(small)
	pages := get(shm.New(small))
	t.freeAtEnd(pages.Close)
	for c, call := range map[sdk.Capabilities]func() error{
		sdk.CapTiming:       func() error { return errOf[time.Duration](t.Elapsed(e, e)) },
		sdk.CapPriorities:   func() error { _, _, err := t.PriorityRange(); return err },
		sdk.CapPinnedMemory: func() error { return errOf(t.Pin(pages.Bytes)) },
		sdk.CapPeer:         func() error { return t.WaitPeerEvent(s, 1, e) },
		sdk.CapCallbacks:    func() error { return t.Callback(s, func() {}) },
		sdk.CapKernels:      func() error { return errOf(t.Probes()) },
		sdk.CapCapture: func() error {
			err := t.BeginCapture(s)
			if err == nil {
				ok(t.DestroyGraph(get(t.EndCapture(s))))
			}
			return err
		},
		sdk.CapForeignCapture: func() error { return errOf(t.CaptureID(s)) },
		sdk.CapDLPack:         func() error { return errOf(t.Lend(t.ctx, r.Memory)) },
		sdk.CapNative:         func() error { return errOf(t.NativeStream(s)) },
		sdk.CapMemoryInfo:     func() error { _, _, err := t.MemoryInfo(); return err },
		sdk.CapSharedMemory:   func() error { return errOf(t.ShareMemory(r.Memory)) },
		sdk.CapSharedEvents:   func() error { return errOf(t.ShareEvent(e)) },
	} {
		if lacking.Has(c) {
			err := call()
			expect(errors.Is(err, sdk.ErrUnsupported), "%v is not declared, and its call gave %v, not the unsupported error", c, err)
		}
	}
}
