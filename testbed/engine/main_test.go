// Package engine_test checks what an inference engine needs, through the public API. The GPU kit builds it
// with the tag gpu, and then its devices are real. Without that, cuda and hip are the simulator.
package engine_test

import (
	"encoding/binary"
	"errors"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/backplane/backplane/dlpack"
	"github.com/backplane/backplane/host"
	"github.com/backplane/backplane/internal/sys/ffi"
	. "github.com/backplane/backplane/internal/testenv"
	"github.com/backplane/backplane/plugins/cpu"
	"github.com/backplane/backplane/plugins/cuda"
	"github.com/backplane/backplane/plugins/hip"
	"github.com/backplane/backplane/plugins/xla"
	"github.com/backplane/backplane/sdk"
	"github.com/backplane/backplane/sdk/plugin"
)

var providers = []sdk.Provider{
	cpu.Provider(cpu.WithHostModule("echo", echo), cpu.WithModule("recovery", recoveryGo)),
	cuda.Provider(cuda.WithHostModule("echo", echo)), hip.Provider(hip.WithHostModule("echo", echo)),
	xla.Provider(),
}

func TestMain(m *testing.M) {
	plugin.ServeIfRequested(providers...)
	os.Exit(m.Run())
}

var (
	gpus       = []string{"cuda", "cuda isolated", "hip"}
	cpuAndGPUs = slices.Concat([]string{"cpu", "cpu isolated"}, gpus)
)

// open returns a stream of a target, such as "cuda isolated".
func open(t testing.TB, target string, options ...host.Option) *host.Stream {
	r, backend := newRuntime(t, target, options...)
	return Must(Must(r.Device(t.Context(), backend)).NewStream(nil))
}

func newRuntime(t testing.TB, target string, options ...host.Option) (r *host.Runtime, backend string) {
	backend, isolated := strings.CutSuffix(target, " isolated")
	mode := host.WithLinked
	if findDriver(t, backend); isolated {
		mode = host.WithIsolated
	}
	own := providers[slices.IndexFunc(providers, func(p sdk.Provider) bool { return p.Name == backend })]
	r = Must(host.New(append(options, mode(own), host.WithSearchPath())...))
	t.Cleanup(func() {
		if err := r.Close(); !errors.Is(err, sdk.ErrClosed) {
			OK(t, err)
		}
	})
	return r, backend
}

func on(t *testing.T, targets []string, test func(t *testing.T, s *host.Stream)) {
	for _, target := range targets {
		t.Run(target, func(t *testing.T) { test(t, open(t, target)) })
	}
}

func bytesOf(values any) []byte { return Must(binary.Append(nil, binary.NativeEndian, values)) }

// byteAt follows the pointer at the start of table.
func byteAt(table []byte) byte { return ffi.Bytes(uintptr(binary.NativeEndian.Uint64(table)), 1)[0] }

func floats(t *testing.T, s *host.Stream, values []float32, shape ...int64) *host.Tensor {
	x := Must(s.NewTensor(dlpack.Float32, shape...))
	OK(t, s.Upload(t.Context(), x, bytesOf(values)))
	return x
}

func holds[T sdk.Number](t *testing.T, s *host.Stream, m host.Memory, want ...T) {
	t.Helper()
	data, got := bytesOf(want), make([]T, len(want))
	if OK(t, s.Download(t.Context(), data, m), ErrOf(binary.Decode(data, binary.NativeEndian, got))); !slices.Equal(got, want) {
		t.Fatalf("got %v, want %v", got, want)
	}
}

func usable(t *testing.T, s *host.Stream) { holds(t, s, floats(t, s, []float32{7}, 1), float32(7)) }

func source(code string) sdk.Source { return sdk.Source{Format: sdk.FormatCUDA, Code: []byte(code)} }

func kernel(t *testing.T, s *host.Stream, src sdk.Source, name string, params ...sdk.Param) *host.Kernel {
	return Must(Must(s.Device().LoadModule(t.Context(), src)).Kernel(name, params...))
}

func grid(blocks, threads uint32) host.Geometry {
	return host.Geometry{Grid: sdk.Dim{X: blocks}, Block: sdk.Dim{X: threads}}
}
