//go:build gpu

package gpu_test

import (
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/backplane/backplane/dlpack"
	"github.com/backplane/backplane/host"
	. "github.com/backplane/backplane/internal/testenv"
	"github.com/backplane/backplane/plugins/cuda"
	"github.com/backplane/backplane/sdk"
)

// The backend declares one depth, which must hold for every kind of operation.
func TestNoKindOfWorkFillsTheDriversQueue(t *testing.T) {
	_, d := open(t, host.WithLinked(cuda.Provider()))
	var params []string
	var signature []sdk.Param
	var args []host.Arg
	for i := range sdk.MaxParams {
		params, signature, args = append(params, fmt.Sprint("long long p", i)), append(signature, sdk.Value(dlpack.Int64)), append(args,
			host.Scalar(int64(i)))
	}
	code := `extern "C" __global__ void none() {} extern "C" __global__ void many(` + strings.Join(params, ", ") + ") {}"
	m := Must(d.LoadModule(t.Context(), sdk.Source{Format: sdk.FormatCUDA, Code: []byte(code)}))
	none, many := Must(m.Kernel("none")), Must(m.Kernel("many", signature...))
	a, b, pinned, other := Must(d.Alloc(1<<16)), Must(d.Alloc(1<<16)), Must(d.AllocPinned(1<<16)), Must(d.NewStream(nil))
	plain, timed := Must(d.NewEvent(nil)), Must(d.NewEvent(&host.EventOptions{Timing: true}))
	graph := Must(other.Capture(func() (err error) {
		for i := 0; i < 50 && err == nil; i++ {
			err = other.Launch(none, host.Threads(1))
		}
		return err
	}))
	s := Must(d.NewStream(nil))

	for name, queue := range map[string]func() error{
		"launches":        func() error { return s.Launch(none, host.Threads(1)) },
		"long launches":   func() error { return s.Launch(many, host.Threads(1), args...) },
		"fills":           func() error { return s.Fill(a.Span(1, 1<<15), 1) },
		"copies":          func() error { return s.Copy(a, b) },
		"uploads":         func() error { return s.Copy(a, pinned) },
		"downloads":       func() error { return s.Copy(pinned, a) },
		"records":         func() error { return plain.Record(s) },
		"timed records":   func() error { return timed.Record(s) },
		"replays":         func() error { return s.Replay(graph) },
		"callbacks":       func() error { return s.Callback(func() {}) },
		"launch and copy": alternate(func() error { return s.Launch(none, host.Threads(1)) }, func() error { return s.Copy(pinned, a) }),
	} {
		OK(t, queue(), queue(), s.Synchronize(t.Context()))
		gate := Must(s.Hold())
		var accepted atomic.Int64
		flooded, asked := make(chan error, 1), make(chan error, 1)
		go func() {
			var err error
			for ; err == nil && accepted.Load() < 3000; accepted.Add(1) {
				err = queue()
			}
			flooded <- err
		}()
		for last := int64(-1); accepted.Load() != last; time.Sleep(100 * time.Millisecond) {
			last = accepted.Load()
		}
		go func() { asked <- ErrOf(other.Query()) }()
		go func() { asked <- other.WaitStream(s) }() // It takes the stream's lock, and a place in its queue.
		for range 2 {
			select {
			case err := <-asked:
				OK(t, err)
			case <-time.After(time.Second):
				t.Errorf("%s: a call is stuck in the driver after %d", name, accepted.Load())
			}
		}
		OK(t, gate.Release(), <-flooded, d.Synchronize(t.Context()))
	}
}

func alternate(calls ...func() error) func() error {
	turn := 0
	return func() error {
		turn++
		return calls[turn%len(calls)]()
	}
}
