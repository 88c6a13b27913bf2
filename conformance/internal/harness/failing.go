package harness

import (
	"cmp"
	"errors"
	"sync/atomic"

	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/conformance/internal/feature"
	"github.com/backplane/backplane/conformance/internal/probes"
	"github.com/backplane/backplane/internal/sys/footprint"
	"github.com/backplane/backplane/sdk"
)

// Failing returns a function that queues work which fails, for a case that needs feature.FailingWork. The work is a launch
// of bp_fail or, if the backend has left that probe out, a fill of read-only memory.
func (t *Trial) Failing() func(s sdk.Stream) {
	if t.HasFeature(feature.FailKernel) {
		k, calls := t.Probe("bp_fail"), new(atomic.Uint32)
		shapes := []*sdk.Launch{probes.OverArray(k), probes.Alone(k), probes.OverArray(k)} // One thread may have a path of its own.
		return func(s sdk.Stream) { check.OK(t.Launch(s, shapes[calls.Add(1)%3])) }
	}
	r := t.readOnly()
	return func(s sdk.Stream) { t.Set(s, r, 1) }
}

// readOnly returns a few bytes of new memory that is read-only.
func (t *Trial) readOnly() sdk.Region {
	piece, shared := t.Piece(sdk.PlacementUnit)
	r := t.Reserve(shared.Size)
	t.Place(r, 0, piece, sdk.ReadOnly)
	return r.Slice(0, 4)
}

// SurvivesFaults reports whether a write to read-only memory is failed work that leaves the device usable. It makes no such
// write where that could end this process. It takes any report of the failure, and leaves it to the cases to judge which.
func (t *Trial) SurvivesFaults() (survives bool) {
	if t.Info.Accelerator || !t.Offers(&sdk.OpPlace.Operation) {
		return false
	}
	apart := t.inAnotherProcess()
	if apart == nil && t.IsIsolated() {
		return false
	}
	cmp.Or(apart, t).Child().Run(func(t *Trial) {
		s, r := t.Stream(), t.readOnly()
		if (apart != nil || !footprint.IsReadOnly(uintptr(t.AddressOf(r)))) && t.Fill(s, r, 1, 1) == nil {
			byEvent, byStream := t.SyncEvent(t.Ctx, t.Recorded(s)), t.SyncStream(t.Ctx, s)
			// A plugin process reports a call that it refused at once to the next wait, and that is no failed work.
			survives = errors.Is(errors.Join(byEvent, byStream), sdk.ErrWorkFailed) && (byEvent != nil || apart == nil)
		}
	})
	return survives
}
