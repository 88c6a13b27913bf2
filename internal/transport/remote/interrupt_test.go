//go:build linux

package remote_test

import (
	"context"
	"os"
	"sync/atomic"
	"testing"
	"time"

	"github.com/backplane/backplane/internal/driver"
	"github.com/backplane/backplane/internal/load"
	. "github.com/backplane/backplane/internal/testenv"
	"github.com/backplane/backplane/plugins/cpu"
	"github.com/backplane/backplane/sdk"
	"github.com/backplane/backplane/sdk/plugin"
)

// A test arms the device with one of these, as the pattern of a fill. It says how the first call after the fill ends.
const (
	takesAFailure = iota + 1 // It has taken the stream's failure at the moment when its context ends.
	givesUp                  // It returns its context's error.
	ignoresIt                // It never returns.
)

type heldBackend struct{ sdk.Backend }

// heldDevice is the CPU, but holds one read, write or wait until that is given up. Its free memory is the number of calls held.
type heldDevice struct {
	driver.Device
	// call is the width of the arming fill, which says what is to be held.
	call, end, held atomic.Int64
}

const read, write, wait = 1, 2, 4

func (b heldBackend) Open(ctx context.Context, ordinal int) (sdk.Device, error) {
	d, err := driver.Open(ctx, b.Backend, ordinal, sdk.DeviceInfo{})
	return &heldDevice{Device: d}, err
}

func (d *heldDevice) Fill(_ sdk.Stream, _ sdk.Region, pattern uint32, width int) error {
	d.end.Store(int64(pattern))
	d.call.Store(int64(width))
	return nil
}

func (d *heldDevice) MemoryInfo() (free, total int64, err error) { return d.held.Load(), 1, nil }

func (d *heldDevice) hold(ctx context.Context, call int64) error {
	if !d.call.CompareAndSwap(call, 0) {
		return nil
	}
	d.held.Add(1)
	<-ctx.Done()
	switch d.end.Load() {
	case takesAFailure:
		return sdk.ErrWorkFailed
	case ignoresIt:
		select {}
	}
	return ctx.Err()
}

func (d *heldDevice) Read(ctx context.Context, _ sdk.Stream, _ []byte, _ sdk.Region) error {
	return d.hold(ctx, read)
}

func (d *heldDevice) Write(ctx context.Context, _ sdk.Stream, _ sdk.Region, _ []byte) error {
	return d.hold(ctx, write)
}

func (d *heldDevice) SyncStream(ctx context.Context, _ sdk.Stream) error { return d.hold(ctx, wait) }

func TestMain(m *testing.M) {
	plugin.ServeIfRequested(sdk.Provider{Name: "held", New: func() sdk.Backend { return heldBackend{cpu.Provider().New()} }})
	os.Exit(m.Run())
}

// giveUp makes one call of a plugin process, and ends its context while the backend holds it. It returns the call's error, and
// that of the stream's next wait if the backend has let the call go.
func giveUp(t *testing.T, call int, end uint32, opts load.Options) (own, next error) {
	t.Helper()
	opts.NoRing = call == wait // The ring has its own way to give a wait up.
	backend, _, err := load.Self("held").Start(t.Context(), opts)
	OK(t, err)
	defer backend.Close()
	d := Must(backend.Open(t.Context(), 0))
	s, r := Must(d.NewStream(sdk.StreamOptions{})), sdk.Region{Memory: Must(d.Alloc(4, sdk.AllocOptions{})), Size: 4}
	OK(t, d.Fill(s, r, end, call))
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	result := make(chan error, 1)
	go func() {
		switch call {
		case read:
			result <- d.Read(ctx, s, make([]byte, r.Size), r)
		case write:
			result <- d.Write(ctx, s, r, make([]byte, r.Size))
		default:
			result <- d.SyncStream(ctx, s)
		}
	}()
	Eventually(t, time.Minute, "the call reaches the backend", func() bool {
		held, _, err := d.(sdk.MemoryReporter).MemoryInfo()
		OK(t, err)
		return held == 1
	})
	cancel()
	Eventually(t, time.Minute, "the call returns", func() bool { return len(result) == 1 })
	if end == ignoresIt {
		return <-result, nil
	}
	return <-result, d.SyncStream(t.Context(), s)
}

func TestACallThatIsGivenUpReturnsWhatTheBackendReturned(t *testing.T) {
	for name, call := range map[string]int{"a read": read, "a write": write, "a wait": wait} {
		t.Run(name, func(t *testing.T) {
			for end, want := range map[uint32]error{takesAFailure: sdk.ErrWorkFailed, givesUp: context.Canceled} {
				own, next := giveUp(t, call, end, load.Options{Heartbeat: time.Hour})
				Fails(t, own, want)
				OK(t, next)
			}
		})
	}
}

func TestABackendThatIgnoresItsContextHoldsNoReader(t *testing.T) {
	own, _ := giveUp(t, read, ignoresIt, load.Options{})
	Fails(t, own, context.Canceled)
}
