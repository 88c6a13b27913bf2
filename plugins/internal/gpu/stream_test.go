package gpu

import (
	"context"
	"errors"
	"testing"

	"github.com/backplane/backplane/sdk"
)

// failingTwice is a stream whose work fails before a wait's event, and again after it.
type failingTwice struct {
	sdk.Device
	earlier, both error
	waited        bool
}

func (*failingTwice) NewEvent(sdk.EventOptions) (sdk.Event, error) { return 1, nil }
func (*failingTwice) RecordEvent(sdk.Event, sdk.Stream) error      { return nil }
func (*failingTwice) DestroyEvent(sdk.Event) error                 { return nil }

func (d *failingTwice) SyncEvent(context.Context, sdk.Event) error {
	d.waited = true
	return d.earlier
}

func (d *failingTwice) QueryStream(sdk.Stream) (bool, error) {
	return d.waited, map[bool]error{true: d.both}[d.waited]
}

func TestAWaitReturnsEveryFailureThatItClears(t *testing.T) {
	d := &failingTwice{earlier: sdk.Errorf(sdk.ErrWorkFailed, "the first"), both: sdk.Errorf(sdk.ErrWorkFailed, "the first and the second")}
	if err := PollStream(t.Context(), d, 1); !errors.Is(err, d.both) {
		t.Errorf("got %v", err)
	}
}
