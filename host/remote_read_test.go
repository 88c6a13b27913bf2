//go:build linux

package host_test

import (
	"context"
	"sync/atomic"
	"testing"
	"time"

	"github.com/backplane/backplane/internal/load"
	"github.com/backplane/backplane/internal/sys/footprint"
	. "github.com/backplane/backplane/internal/testenv"
	"github.com/backplane/backplane/sdk"
)

// fuse is a context that ends just after it has been looked at so many times.
type fuse struct {
	context.Context
	cancel func()
	looks  atomic.Int64
}

func (f *fuse) Err() error {
	err := f.Context.Err()
	if f.looks.Add(-1) == 0 {
		f.cancel()
	}
	return err
}

func TestALargeReadThatIsGivenUpAtAnyMomentLeavesThePluginNothing(t *testing.T) {
	backend, _, err := load.Self(testCPU.Name).Start(t.Context(), load.Options{})
	OK(t, err)
	defer backend.Close()
	d := Must(backend.Open(t.Context(), 0))
	s, data := Must(d.NewStream(sdk.StreamOptions{})), make([]byte, 8<<20)
	r := sdk.Region{Memory: Must(d.Alloc(8<<20, sdk.AllocOptions{})), Size: 8 << 20}
	descriptors := func() int64 {
		OK(t, d.Read(t.Context(), s, data, r)) // It makes the plugin receive all that was sent before.
		return Must(footprint.Of(load.ProcessOf(backend).PID())).Descriptors
	}
	before, givenUp := descriptors(), 0
	for i := range int64(40) {
		ctx, cancel := context.WithCancel(t.Context())
		f := &fuse{Context: ctx, cancel: cancel}
		f.looks.Store(1 + i%4)
		if d.Read(f, s, data, r) != nil {
			givenUp++
		}
		cancel()
	}
	if givenUp == 0 {
		t.Error("no read was given up")
	}
	Eventually(t, time.Minute, "the plugin closes the windows", func() bool { return descriptors() <= before })
}
