//go:build gpu

// Package gpu_test holds the tests that need an NVIDIA GPU. The GPU kit runs them.
package gpu_test

import (
	"bytes"
	"encoding/binary"
	"os"
	"os/exec"
	"regexp"
	"sync"
	"testing"
	"time"

	"github.com/backplane/backplane/conformance"
	"github.com/backplane/backplane/dlpack"
	"github.com/backplane/backplane/host"
	. "github.com/backplane/backplane/internal/testenv"
	"github.com/backplane/backplane/internal/testenv/crowd"
	"github.com/backplane/backplane/internal/testenv/strides"
	"github.com/backplane/backplane/plugins/cuda"
	"github.com/backplane/backplane/plugins/hip"
	"github.com/backplane/backplane/plugins/xla"
	"github.com/backplane/backplane/sdk"
	"github.com/backplane/backplane/sdk/plugin"
)

func TestMain(m *testing.M) {
	plugin.ServeIfRequested(cuda.Provider())
	os.Exit(m.Run())
}

const source = `
extern "C" __global__ void slow_iota(unsigned *out) {
  for (long long start = clock64(); clock64() - start < 200000000;) {}
  out[threadIdx.x] = threadIdx.x;
}`

func iota(step uint32) (b []byte) {
	for i := range uint32(1024) {
		b = binary.LittleEndian.AppendUint32(b, step*i)
	}
	return b
}

var oneBlock = host.Geometry{Grid: sdk.Dim{X: 1}, Block: sdk.Dim{X: 1024}}

func open(t *testing.T, option host.Option) (*host.Runtime, *host.Device) {
	r := Must(host.New(option))
	t.Cleanup(func() { OK(t, r.Close()) })
	return r, Must(r.Device(t.Context(), "cuda:0"))
}

func TestGoroutinesShareTheGPU(t *testing.T) {
	crowd.Check(t, host.WithLinked(cuda.Provider()), "cuda:0")
	crowd.Check(t, host.WithIsolated(cuda.Provider()), "cuda:0")
}

func TestStridedCopies(t *testing.T) {
	for name, option := range map[string]host.Option{
		"linked": host.WithLinked(cuda.Provider()), "isolated": host.WithIsolated(cuda.Provider()),
		"hip": host.WithLinked(hip.Provider(hip.WithLibrary("./libamdhip64.so"))), "xla": host.WithLinked(xla.Provider()),
	} {
		t.Run(name, func(t *testing.T) {
			r := Must(host.New(option, host.WithSearchPath()))
			strides.Check(t, Must(r.Device(t.Context(), "gpu")), map[bool]int{true: 16, false: 300}[name == "xla"])
			OK(t, r.Close())
		})
	}
}

func TestAStridedCopyOfMoreElementsThanAnIntCounts(t *testing.T) {
	t.Setenv("BACKPLANE_NVRTC_LIBRARY", "/nonexistent") // The kernel is there already, so a gate cannot hold up its loading.
	_, d := open(t, host.WithLinked(cuda.Provider()))
	const rows = 1<<30 + 1
	s, got := d.DefaultStream(), make([]byte, 10)
	row, big := Must(s.Alloc(5)), Must(s.NewTensor(dlpack.Uint8, rows, 5))
	OK(t, s.Upload(t.Context(), row, []byte{1, 2, 3, 4, 5}))
	gate := Must(s.Hold())
	OK(t, s.CopyTensor(t.Context(), big,
		Must(row.View(4, dlpack.Layout{DType: dlpack.Uint8, Shape: []int64{rows, 5}, Strides: []int64{0, -1}}))))
	b, _ := big.Buffer()
	if OK(t, gate.Release(), s.Download(t.Context(), got, b.Span(b.Size()-10, 10))); !bytes.Equal(got, []byte{5, 4, 3, 2, 1, 5, 4, 3, 2, 1}) {
		t.Errorf("the last rows are %v", got)
	}
}

func TestPTXStandsInForTheCompiler(t *testing.T) {
	t.Setenv("BACKPLANE_NVRTC_LIBRARY", "/nonexistent")
	run := Must(conformance.Check(t.Context(), cuda.Provider(),
		&conformance.Options{Filter: regexp.MustCompile(`kernel\.(scalars|grid|updates)`)}))
	for _, result := range run.Cases {
		if result.Status != conformance.Pass {
			t.Error(result)
		}
	}
}

func TestModuleFormats(t *testing.T) {
	_, d := open(t, host.WithLinked(cuda.Provider()))
	path := Write(t, "k.cu", source)
	for kind, format := range map[string]sdk.Format{"cubin": sdk.FormatCubin, "fatbin": sdk.FormatCubin, "ptx": sdk.FormatPTX} {
		if out, err := exec.Command("nvcc", "-arch=native", "--"+kind, path, "-o", path+".out").CombinedOutput(); err != nil {
			t.Fatalf("nvcc: %v\n%s", err, out)
		}
		code := Must(os.ReadFile(path + ".out"))
		m, out := Must(d.LoadModule(t.Context(), sdk.Source{Format: format, Code: code})), Must(d.DefaultStream().NewTensor(dlpack.Uint32, 1024))
		OK(t, d.DefaultStream().Launch(Must(m.Kernel("slow_iota", sdk.Out(dlpack.Uint32))), oneBlock, out.Arg()))
		if !bytes.Equal(Must(out.ToBytes(t.Context())), iota(1)) {
			t.Errorf("%s gave wrong values", kind)
		}
		Fails(t, ErrOf(m.Kernel("slow_iota")), sdk.ErrInvalidArgument, "[8] bytes")
		Fails(t, ErrOf(d.LoadModule(t.Context(), sdk.Source{Format: format, Code: code[:len(code)*3/4]})), sdk.ErrCompile)
	}
	Fails(t, ErrOf(d.LoadModule(t.Context(), sdk.Source{Format: sdk.FormatPTX, Code: []byte(".version 8.0\nnonsense")})), sdk.ErrCompile,
		"line 2")
}

// The driver's queue holds about a thousand launches, so the issuing thread blocks.
func TestAGateOpensBehindAFullQueue(t *testing.T) {
	for _, mode := range []host.Option{host.WithLinked(cuda.Provider()), host.WithIsolated(cuda.Provider())} {
		_, d := open(t, mode)
		m := Must(d.LoadModule(t.Context(),
			sdk.Source{Format: sdk.FormatCUDA, Code: []byte(`extern "C" __global__ void count(unsigned *n) { atomicAdd(n, 1); }`)}))
		s, count := d.DefaultStream(), Must(m.Kernel("count", sdk.InOut(dlpack.Uint32)))
		n := Must(s.NewTensor(dlpack.Uint32, 1))
		OK(t, s.Fill(n, 0))
		gate, released := Must(s.Hold()), make(chan error, 1)
		time.AfterFunc(300*time.Millisecond, func() { released <- gate.Release() })
		for range 5000 {
			OK(t, s.Launch(count, oneBlock, n.Arg()))
		}
		if OK(t, <-released); binary.LittleEndian.Uint32(Must(n.ToBytes(t.Context()))) != 5000*1024 {
			t.Errorf("launches were lost in %s mode", d.Info().Mode)
		}
	}
}

func TestHandOverBetweenCUDAAndXLA(t *testing.T) {
	ctx := t.Context()
	r, gpu := open(t, host.WithLinked(cuda.Provider(), xla.Provider()))
	compiler := Must(r.Device(ctx, "xla:0"))
	slow := Must(Must(gpu.LoadModule(ctx, sdk.Source{Format: sdk.FormatCUDA, Code: []byte(source)})).Kernel("slow_iota",
		sdk.Out(dlpack.Uint32)))
	double := Must(Must(compiler.LoadModule(ctx, sdk.Source{Format: sdk.FormatStableHLO, Code: []byte(`
		func.func @main(%x: tensor<1024xui32>) -> tensor<1024xui32> {
			%0 = stablehlo.add %x, %x : tensor<1024xui32>
			return %0 : tensor<1024xui32>
		}`)})).Kernel("main", sdk.Out(dlpack.Uint32), sdk.In(dlpack.Uint32)))
	address := func(t *host.Tensor) uintptr {
		m := Must(t.DLPack(ctx, dlpack.Request{}))
		defer m.Release()
		return Must(m.View()).Data
	}
	s, bystander, theirs := Must(gpu.NewStream(nil)), Must(gpu.NewStream(nil)), compiler.DefaultStream()
	for round, order := range [][4]int{{0, 1, 2, 3}, {3, 2, 1, 0}, {2, 0, 3, 1}, {1, 3, 0, 2}} {
		x, y := Must(s.NewTensor(dlpack.Uint32, 1024)), Must(theirs.NewTensor(dlpack.Uint32, 1024))
		OK(t, s.Fill(x, 0))
		// Anything that synchronized the whole device would now hang. The first round
		// goes without, as XLA loads its code lazily, and loading waits for the device.
		gate := Must(bystander.Hold())
		release := sync.OnceFunc(func() { OK(t, gate.Release()) })
		watchdog := time.AfterFunc(10*time.Second, func() { t.Error("something waited for the whole device"); release() })
		if round == 0 {
			watchdog.Stop()
			release()
		}
		OK(t, s.Launch(slow, oneBlock, x.Arg()))
		in := Must(theirs.Import(ctx, x, &host.ImportOptions{Copy: dlpack.CopyNever}))
		if Must(s.Query()) {
			t.Error("the import waited for the slow kernel on the host")
		}
		OK(t, theirs.Launch(double, oneBlock, y.Arg(), in.Arg()))
		back := Must(s.Import(ctx, y, &host.ImportOptions{Copy: dlpack.CopyNever}))
		if address(in) != address(x) || address(back) != address(y) {
			t.Error("a hand-over changed the address")
		}
		for _, i := range order {
			if i == 3 && !bytes.Equal(Must(back.ToBytes(ctx)), iota(2)) {
				t.Errorf("wrong values, closing in the order %v", order)
			}
			OK(t, []*host.Tensor{x, in, y, back}[i].Close())
		}
		watchdog.Stop()
		release()
	}
	Eventually(t, conformance.DefaultTimeout, "the release of all memory", func() bool {
		return gpu.MemoryStats().Allocated == 0 && compiler.MemoryStats().Allocated == 0
	})
}
