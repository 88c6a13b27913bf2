package harness

import (
	"context"
	"errors"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/conformance/internal/feature"
	"github.com/backplane/backplane/conformance/internal/probes"
	"github.com/backplane/backplane/conformance/internal/sample"
	"github.com/backplane/backplane/internal/sys/footprint"
	"github.com/backplane/backplane/internal/sys/shm"
	"github.com/backplane/backplane/sdk"
)

// operationFeatures has, for each feature of an extension, the operation by which a device declares it. A device that
// lists this operation and lacks the rest of the extension fails the extension's cases.
var operationFeatures = map[string]*sdk.Operation{
	feature.StridedCopies:    &sdk.OpCopyStrided.Operation,
	feature.Products:         &sdk.OpGemm.Operation,
	feature.Compiler:         &sdk.OpReadModule.Operation,
	feature.ExtendedLaunches: &sdk.OpLaunch.Operation,
	feature.KernelInfo:       &sdk.OpDescribeKernel.Operation,
	feature.DeviceAddresses:  &sdk.OpAddress.Operation,
	feature.GrowingMemory:    &sdk.OpGrow.Operation,
	feature.PlacedMemory:     &sdk.OpPlace.Operation,
	feature.Signatures:       &sdk.OpParameters.Operation,
}

// optionalProbes are the probe kernels that a backend may leave out. Each is a feature.
var optionalProbes = []string{"bp_wide", "bp_skip", "bp_index", "bp_shared", "bp_fail", "bp_struct", "bp_gather"}

// FindFeatures finds out which features the device under test has, and must be called before the first case is run.
// The caller owns the result. FindFeatures judges nothing: if the backend breaks meanwhile, the cases will say how.
func (r *Runner) FindFeatures(ctx context.Context) []string {
	t := r.newTrial()
	if !r.Brief {
		r.features = append(r.features, feature.FullDepth)
	}
	if len(t.Subject.Devices) > 1 {
		r.features = append(r.features, feature.SeveralDevices)
	}
	for _, format := range t.Info.Formats {
		r.features = append(r.features, feature.Format(format))
	}
	for _, name := range slices.Sorted(maps.Keys(operationFeatures)) {
		if t.Offers(operationFeatures[name]) {
			r.features = append(r.features, name)
		}
	}
	// The search may hang and be abandoned, so it passes on each feature as it finds it.
	found := make(chan string, maxFound)
	if r.untilHung(ctx, t, r.Timeout, func() string { return t.Run(func(t *Trial) { t.tryFeatures(found) }) }) != "" {
		r.Close()
	}
	for len(found) > 0 {
		r.features = append(r.features, <-found)
	}
	r.missingProbes = map[string]string{}
	needed := t.neededProbes()
	for _, name := range slices.Sorted(maps.Keys(needed)) {
		missing := slices.DeleteFunc(needed[name], func(probe string) bool { return slices.Contains(r.features, "kernel:"+probe) })
		if len(missing) > 0 {
			r.missingProbes[name] = "the probe " + strings.Join(missing, " and the probe ")
		} else {
			r.features = append(r.features, name)
		}
	}
	return slices.Clone(r.features)
}

// neededProbes returns the optional probes that the device could run, under the feature of the profile that needs them.
func (t *Trial) neededProbes() map[string][]string {
	needed := map[string][]string{feature.KernelProbes: {"bp_wide", "bp_skip"}, feature.GridProbes: {"bp_index"}}
	if shared, _ := t.Info.Properties.Int(sdk.PropMaxSharedBytes); shared > 0 {
		needed[feature.GridProbes] = append(needed[feature.GridProbes], "bp_shared")
	}
	if t.Offers(&sdk.OpLaunch.Operation) {
		needed[feature.LaunchProbes] = []string{"bp_struct"}
	}
	if t.Offers(&sdk.OpGrow.Operation) {
		needed[feature.MemoryProbes] = nil
		if t.Has(sdk.CapGrids) && t.Offers(&sdk.OpAddress.Operation) { // Without grids, kernels are whole programs with no pointers.
			needed[feature.MemoryProbes] = []string{"bp_gather"}
		}
	}
	return needed
}

// HasFeature reports whether the device under test has the feature, for a case that checks more if it does.
func (t *Trial) HasFeature(name string) bool { return t.hasFeatures(Case{Features: []string{name}}) }

// maxFound is more than the features that tryFeatures can find.
const maxFound = 64

// tryFeatures sends to found the features that no description shows, and that only a call can find.
func (t *Trial) tryFeatures(found chan<- string) {
	if t.roomForLarge() {
		found <- feature.LargeMemory
	}
	if t.Offers(&sdk.OpJoinGroup.Operation) && !errors.Is(check.ErrOf(Ask(t, sdk.OpPrepareCollectives, struct{}{}, 0)), sdk.ErrUnavailable) {
		found <- feature.Collectives
	}
	var hasFail bool
	if t.Has(sdk.CapKernels) {
		m := t.ProbeModule()
		for _, name := range optionalProbes {
			if name == "bp_struct" && !t.Offers(&sdk.OpLaunch.Operation) {
				continue // Such a backend is promised that it sees no struct in a signature.
			}
			if !errors.Is(check.ErrOf(t.Kernel(m, name, probes.Signatures[name])), sdk.ErrNotFound) {
				found <- "kernel:" + name
				hasFail = hasFail || name == "bp_fail"
			}
		}
	}
	if hasFail || t.SurvivesFaults() {
		found <- feature.FailingWork
	}
	if slices.Contains(t.Info.Formats, probes.Library.Format) {
		if m, err := t.LoadModule(t.Ctx, probes.Library); err == nil {
			found <- feature.LibraryCalls
			check.OK(t.UnloadModule(m))
		}
	}
}

// roomForLarge reports whether two allocations of [sample.Large] fit with room left over, both on the device and in
// this machine's memory.
func (t *Trial) roomForLarge() bool {
	if !t.Info.Accelerator && !t.Has(sdk.CapStableAddresses) {
		return false // Each write to such memory may make a new copy of it all.
	}
	free := t.Info.TotalMemory
	if t.Has(sdk.CapMemoryInfo) {
		free, _, _ = t.MemoryInfo() // A case of its own judges this call.
	}
	if available, err := footprint.Available(); err != nil || min(free, available) < 3*sample.Large {
		return false
	}
	if limit, declared := t.Info.Properties.Int(sdk.PropMaxAllocation); declared {
		return limit >= sample.Large
	}
	return !errors.Is(t.TryAlloc(sample.Large), sdk.ErrOutOfMemory)
}

// expectUnsupported makes one call of each capability in lacking, and checks that it gives the unsupported error. It
// runs in place of a case that needs those capabilities, so that a backend cannot avoid the case by not declaring what
// it does.
func (t *Trial) expectUnsupported(lacking sdk.Capabilities) {
	s, e, r := t.Stream(), t.Event(), t.Memory(small)
	pages := check.Get(shm.ForPinning(small))
	t.FreeAtEnd(pages.Close)
	for c, call := range map[sdk.Capabilities]func() error{
		sdk.CapTiming:       func() error { return check.ErrOf[time.Duration](t.Elapsed(e, e)) },
		sdk.CapPriorities:   func() error { _, _, err := t.PriorityRange(); return err },
		sdk.CapPinnedMemory: func() error { return check.ErrOf(t.Pin(pages.Bytes)) },
		sdk.CapPeer:         func() error { return t.WaitPeerEvent(s, 1, e) },
		sdk.CapCallbacks:    func() error { return t.Callback(s, func() {}) },
		sdk.CapKernels:      func() error { return check.ErrOf(t.Probes()) },
		sdk.CapCapture: func() error {
			err := t.BeginCapture(s)
			if err == nil {
				check.OK(t.DestroyGraph(check.Get(t.EndCapture(s))))
			}
			return err
		},
		sdk.CapForeignCapture: func() error { return check.ErrOf(t.CaptureID(s)) },
		sdk.CapDLPack:         func() error { return check.ErrOf(t.Lend(t.Ctx, r.Memory)) },
		sdk.CapNative:         func() error { return check.ErrOf(t.NativeStream(s)) },
		sdk.CapMemoryInfo:     func() error { _, _, err := t.MemoryInfo(); return err },
		sdk.CapSharedMemory:   func() error { return check.ErrOf(t.ShareMemory(r.Memory)) },
		sdk.CapSharedEvents:   func() error { return check.ErrOf(t.ShareEvent(e)) },
	} {
		if lacking.Has(c) {
			err := call()
			check.That(errors.Is(err, sdk.ErrUnsupported), "%v is not declared, and its call gave %v, not the unsupported error", c, err)
		}
	}
}
