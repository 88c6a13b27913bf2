package harness

import (
	"context"

	"github.com/backplane/backplane/sdk"
)

// A backend has separate code for a context that cannot end, such as its driver's own wait in place of polling. The methods
// here let [Variant.Patient] send any case down that path.

// contextFor returns the context that the backend gets for a call with ctx.
func (t *Trial) contextFor(ctx context.Context) context.Context {
	if t.Patient && ctx == t.Ctx {
		return context.WithoutCancel(ctx)
	}
	return ctx
}

// SyncStream is the device's own method, with the context that the trial's variant says.
func (t *Trial) SyncStream(ctx context.Context, s sdk.Stream) error {
	return t.Tracked.SyncStream(t.contextFor(ctx), s)
}

// SyncEvent is the device's own method, with the context that the trial's variant says.
func (t *Trial) SyncEvent(ctx context.Context, e sdk.Event) error {
	return t.Tracked.SyncEvent(t.contextFor(ctx), e)
}

// Read is the device's own method, with the context that the trial's variant says.
func (t *Trial) Read(ctx context.Context, s sdk.Stream, dst []byte, src sdk.Region) error {
	return t.Tracked.Read(t.contextFor(ctx), s, dst, src)
}

// Write is the device's own method, with the context that the trial's variant says.
func (t *Trial) Write(ctx context.Context, s sdk.Stream, dst sdk.Region, src []byte) error {
	return t.Tracked.Write(t.contextFor(ctx), s, dst, src)
}
