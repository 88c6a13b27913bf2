//go:build linux

package host_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"syscall"
	"testing"
	"time"

	"github.com/backplane/backplane/host"
	"github.com/backplane/backplane/internal/driver"
	. "github.com/backplane/backplane/internal/testenv"
	"github.com/backplane/backplane/plugins/cpu"
	"github.com/backplane/backplane/plugins/cuda"
	"github.com/backplane/backplane/sdk"
	"github.com/backplane/backplane/sdk/plugin"
)

var kernels = map[string]sdk.KernelFunc{
	"fail":      func(*sdk.Work) error { return errors.New("boom") },
	"fault":     func(*sdk.Work) error { return sdk.Errorf(sdk.ErrDeviceLost, "sticky") },
	"crash":     func(*sdk.Work) error { fmt.Fprintln(os.Stderr, "last words"); os.Exit(3); return nil },
	"nap":       func(*sdk.Work) error { time.Sleep(nap); return nil },
	"hang":      func(*sdk.Work) error { time.Sleep(time.Hour); return nil },
	"first":     func(w *sdk.Work) error { w.Buffers[0][0] = 1; return nil },
	"last":      func(w *sdk.Work) error { w.Buffers[0][len(w.Buffers[0])-1] = 1; return nil },
	"increment": func(w *sdk.Work) error { w.Buffers[0][0]++; return nil },
}

const nap = 50 * time.Millisecond

// testBackend is the CPU. It tells its process id as its driver's version, and
// hangs in, or refuses, a fill of two special patterns.
type testBackend struct{ sdk.Backend }

type testDevice struct{ driver.Device }

func (b testBackend) Describe(ctx context.Context) (sdk.Info, error) {
	info, err := b.Backend.Describe(ctx)
	info.Driver = strconv.Itoa(os.Getpid())
	for i := range info.Devices {
		info.Devices[i].Operations = append(info.Devices[i].Operations, testHandlers.Operations()...)
		info.Devices[i].UUID += os.Getenv("TEST_UUID")
	}
	return info, err
}

func (b testBackend) Configure(options map[string]string) error {
	return driver.Configure(b.Backend, options)
}

func (b testBackend) Open(ctx context.Context, ordinal int) (sdk.Device, error) {
	d, err := driver.Open(ctx, b.Backend, ordinal, sdk.DeviceInfo{})
	return testDevice{d}, err
}

func (d testDevice) Fill(s sdk.Stream, dst sdk.Region, pattern uint32, width int) error {
	switch pattern {
	case 0xEEEEEEEE:
		time.Sleep(time.Hour)
	case 0xDDDDDDDD:
		return sdk.Errorf(sdk.ErrInvalidArgument, "the driver objects")
	}
	return d.Device.Fill(s, dst, pattern, width)
}

var testCPU = sdk.Provider{Name: "cpu", New: func() sdk.Backend { return testBackend{cpu.Provider(cpu.WithModule("test", kernels)).New()} }}

func TestMain(m *testing.M) {
	plugin.ServeIfRequested(testCPU, cuda.Provider())
	if script := os.Getenv("HOST_UNTIL_KILLED"); script != "" {
		r := Must(host.New(host.WithPlugin(host.PluginFile{Path: script, Name: "cpu"})))
		fmt.Println(pid(Must(r.Device(context.Background(), "cpu"))))
		time.Sleep(time.Minute)
	}
	if os.Getenv("PRINT_IMPORTED") != "" {
		printImported()
		return
	}
	os.Exit(m.Run())
}

func pid(d *host.Device) int { return Must(strconv.Atoi(d.Info().Driver)) }

// signal sends sig to the plugin. A process's threads go on for a moment after SIGSTOP, so then it waits until all have stopped.
func signal(d *host.Device, sig syscall.Signal) {
	process := pid(d)
	Must(0, syscall.Kill(process, sig))
	runs := func(thread string) bool {
		stat, err := os.ReadFile(thread)
		return err == nil && !bytes.Contains(stat, []byte(") T ")) && !bytes.Contains(stat, []byte(") Z "))
	}
	for sig == syscall.SIGSTOP && slices.ContainsFunc(Must(filepath.Glob(fmt.Sprintf("/proc/%d/task/*/stat", process))), runs) {
		time.Sleep(time.Millisecond)
	}
}

func newRuntime(t *testing.T, options ...host.Option) *host.Runtime {
	r := Must(host.New(append([]host.Option{host.WithSearchPath()}, options...)...))
	t.Cleanup(func() {
		if err := r.Close(); !errors.Is(err, sdk.ErrClosed) {
			OK(t, err)
		}
	})
	return r
}

func device(t *testing.T, r *host.Runtime) *host.Device { return Must(r.Device(t.Context(), "cpu")) }

func launch(t *testing.T, s *host.Stream, name string) error {
	m := Must(s.Device().LoadModule(t.Context(), sdk.Source{Format: sdk.FormatBuiltin, Code: []byte("test")}))
	return s.Launch(Must(m.Kernel(name)), host.Threads(1))
}

// wrapper writes a plugin that runs a shell command and then serves testCPU.
func wrapper(t *testing.T, name, command string) string {
	return Write(t, name, fmt.Sprintf("#!/bin/sh\n%s\nBACKPLANE_PLUGIN_BACKEND=cpu exec %s\n", command, Must(os.Executable())))
}

// long is how long something that must happen may take, on a busy machine.
const long = time.Minute

// patience is how long work gets to finish, in a test that needs it not to.
const patience = 50 * time.Millisecond

func briefly(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	t.Cleanup(cancel)
	return ctx
}

// stillBusy fails unless s is waiting for something, such as a gate.
func stillBusy(t *testing.T, s *host.Stream) {
	t.Helper()
	Fails(t, s.Synchronize(briefly(t)), sdk.ErrCanceled)
}
