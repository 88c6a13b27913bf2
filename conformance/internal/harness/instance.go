package harness

import (
	"github.com/backplane/backplane/internal/driver"
	"github.com/backplane/backplane/internal/load"
	"github.com/backplane/backplane/sdk"
)

// IsIsolated reports whether the backend runs in a plugin process.
func (t *Trial) IsIsolated() bool { return load.ProcessOf(t.Subject.Backend) != nil }

// Elsewhere starts a second instance of the backend, and returns a trial of the same device there, which ends when t
// does. If the backend is isolated, that instance is another process. Elsewhere returns nil if the instance does not
// start, since a device may have room for one user only.
func (t *Trial) Elsewhere() *Trial { return t.elsewhereFrom(t.Subject.Source) }

// inAnotherProcess is [Trial.Elsewhere] for an instance whose crash leaves this process alive. It returns nil for a backend that
// is linked into this program.
func (t *Trial) inAnotherProcess() *Trial {
	if source, isLibrary := load.IsolatedCopyOf(t.Subject.Backend); isLibrary {
		return t.elsewhereFrom(source)
	}
	if t.IsIsolated() {
		return t.Elsewhere()
	}
	return nil
}

// elsewhereFrom is [Trial.Elsewhere] for an instance that source starts.
func (t *Trial) elsewhereFrom(source load.Source) *Trial {
	backend, _, err := source.Start(t.Ctx, load.Options{Start: t.Timeout})
	if err != nil {
		return nil
	}
	t.AtEnd(Release, func() { _ = backend.Close() }) // Other cases judge closing, and a case may have caused a fault there.
	d, err := driver.Open(t.Ctx, backend, t.RealOrdinal(t.Ordinal), sdk.DeviceInfo{})
	if err != nil {
		return nil
	}
	t.AtEnd(Release, func() { _ = d.Close() })
	tracked := &Tracked{Device: d, Ordinal: t.Ordinal, Info: t.Info, RealOrdinal: t.RealOrdinal}
	return &Trial{Tracked: tracked, setting: t.setting, Rand: t.Rand, root: t.root}
}

// Emulation says what stands in for the device's hardware, or is empty if that is real.
func (t *Trial) Emulation() string {
	_, _, emulation := driver.Origin(&t.Subject.Info, t.Ordinal)
	return emulation
}

// IsRealAccelerator reports whether the device is an accelerator that nothing stands in for.
func (t *Trial) IsRealAccelerator() bool { return t.Info.Accelerator && t.Emulation() == "" }
