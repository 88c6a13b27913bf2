// Package crowd is a test that the simulator and a real GPU both run.
package crowd

import (
	"bytes"
	"errors"
	"runtime"
	"sync"
	"testing"

	"go.uber.org/goleak"

	"github.com/backplane/backplane/host"
	"github.com/backplane/backplane/internal/testenv"
)

const goroutines = 64

// Check has goroutines that yield between calls share one device, round after
// round, and looks for errors and for leaks of goroutines, threads and descriptors.
func Check(t *testing.T, backend host.Option, selector string) {
	t.Helper()
	defer goleak.VerifyNone(t, goleak.IgnoreCurrent())
	round := func() {
		r := testenv.Must(host.New(backend, host.WithSearchPath()))
		d := testenv.Must(r.Device(t.Context(), selector))
		var wg sync.WaitGroup
		for i := range goroutines {
			wg.Go(func() {
				for n := range 10 {
					if err := work(t, d, byte(i+n)); err != nil {
						t.Error(err)
					}
				}
			})
		}
		wg.Wait()
		testenv.OK(t, d.EmptyCache(t.Context()))
		if stats := d.MemoryStats(); stats.Reserved != 0 {
			t.Errorf("memory is left: %+v", stats)
		}
		testenv.OK(t, r.Close())
	}
	round()
	threads, descriptors := testenv.Count("task"), testenv.Count("fd")
	for range 3 {
		round()
	}
	// Go keeps idle threads, up to one for each goroutine that blocked in a call. A
	// leak would add one for each of the 1,920 pieces of work.
	if now := testenv.Count("task"); now > threads+goroutines {
		t.Errorf("the threads went from %d to %d", threads, now)
	}
	if now := testenv.Count("fd"); now > descriptors {
		t.Errorf("the descriptors went from %d to %d", descriptors, now)
	}
}

func work(t *testing.T, d *host.Device, value byte) (err error) {
	var s *host.Stream
	var e *host.Event
	var b *host.Buffer
	got := make([]byte, 1000)
	for _, step := range []func(){
		func() { s, err = d.NewStream(nil) },
		func() { e, err = d.NewEvent(nil) },
		func() { b, err = s.Alloc(int64(len(got))) },
		func() { err = s.Fill(b, value) },
		func() { err = e.Record(s) },
		func() { err = e.Synchronize(t.Context()) },
		func() { err = s.Download(t.Context(), got, b) },
		func() { err = errors.Join(b.Close(), e.Close(), s.Close()) },
	} {
		runtime.Gosched()
		step()
		if err != nil {
			return err
		}
	}
	if !bytes.Equal(got, bytes.Repeat([]byte{value}, len(got))) {
		return errors.New("a goroutine got another's data")
	}
	return nil
}
