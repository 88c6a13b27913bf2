//go:build !gpu

package engine_test

import (
	"bytes"
	"errors"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/backplane/backplane/blas"
	"github.com/backplane/backplane/dlpack"
	"github.com/backplane/backplane/host"
	"github.com/backplane/backplane/internal/sys/ffi"
	. "github.com/backplane/backplane/internal/testenv"
	"github.com/backplane/backplane/sdk"
)

const (
	hostHeader   = "../../sdk/include/backplane_host.h"
	faults       = 4
	durableBytes = 64 << 20
)

func findDriver(t testing.TB, backend string) {
	switch backend {
	case "cuda":
		t.Setenv("BACKPLANE_CUDA_LIBRARY", Simulator(t, "libcuda.so.1"))
	case "hip":
		t.Setenv("BACKPLANE_HIP_LIBRARY", Simulator(t, "libamdhip64.so"))
	case "xla":
		t.Setenv("BACKPLANE_PJRT_LIBRARY", XLA(t))
	}
}

func torchrun(t testing.TB) string {
	needNCCL(t)
	return Path(t, "python", "bin/torchrun")
}

// needNCCL is for its header, without which the simulator has no collectives.
func needNCCL(t testing.TB) { Path(t, "nccl", "include/nccl.h") }

var rankTargets = gpus

// counter returns one of the simulator's, from the CUDA device that was opened last, and linked.
func counter(name string) int {
	return int(Must(ffi.Open(os.Getenv("BACKPLANE_CUDA_LIBRARY"))).Lookup("sim_" + name).Int())
}

func TestAttributesReachTheDriver(t *testing.T) {
	s := open(t, "cuda")
	k := kernel(t, s, source(empty), "empty")
	for attributes, want := range map[sdk.LaunchAttributes][3]int{
		{}: {0, 0, 0}, {Cooperative: true}: {1, 0, 0}, {Dependent: true}: {0, 1, 0}, {Cluster: sdk.Dim{X: 16}}: {0, 0, 16},
		{Cooperative: true, Dependent: true, Cluster: sdk.Dim{X: 2}}: {1, 1, 2},
	} {
		g := grid(16, 32)
		g.Attributes = attributes
		OK(t, s.Launch(k, g))
		if got := [3]int{counter("cooperative"), counter("dependent"), counter("cluster_blocks")}; got != want {
			t.Errorf("%+v reached the driver as %v", attributes, got)
		}
	}
}

func TestAnOlderDeviceLacksClusters(t *testing.T) {
	t.Setenv("BACKPLANE_SIM_ARCH", "80")
	s, g := open(t, "cuda"), grid(2, 32)
	g.Attributes.Cluster.X = 2
	Fails(t, s.Launch(kernel(t, s, source(empty), "empty"), g), sdk.ErrUnsupported, "cluster-launch")
}

func TestWithoutCuBLASTheTiledKernelServes(t *testing.T) {
	compiler := host.WithOptions("cuda",
		map[string]string{"library": Simulator(t, "libcuda-bare.so"), "compiler": Simulator(t, "libcuda.so.1")})
	s := open(t, "cuda", compiler)
	library, x, y := Must(blas.Open(t.Context(), s.Device())), floats(t, s, []float32{3, 4}, 1, 2), floats(t, s, []float32{0}, 1, 1)
	OK(t, library.Gemm(s, blas.NoTrans, blas.Trans, 1, x, x, 0, y))
	holds(t, s, y, float32(25))
	Contains(t, library.Name(), "tiled")
}

func TestEachGraphOfProductsHasAWorkspaceUntilItGoes(t *testing.T) {
	s := open(t, "cuda")
	library, x, y := Must(blas.Open(t.Context(), s.Device())), floats(t, s, []float32{3, 4}, 1, 2), floats(t, s, []float32{0}, 1, 1)
	var used []int
	product := func() error {
		defer func() { used = append(used, counter("workspace")) }()
		return library.Gemm(s, blas.NoTrans, blas.Trans, 1, x, x, 1, y)
	}
	free := func() int64 {
		n, _, err := s.Device().MemoryInfo()
		OK(t, err)
		return n
	}
	before := free()
	first := Must(s.Capture(func() error { return errors.Join(product(), product()) }))
	second := Must(s.Capture(product))
	OK(t, product(), s.Replay(first), s.Replay(second))
	holds(t, s, y, float32(100))
	if used[0] == 0 || used[1] != used[0] || used[2] == 0 || used[2] == used[0] || used[3] != 0 {
		t.Errorf("two products of one graph, one of another and one of none had the workspaces %#x", used)
	}
	OK(t, first.Close(), second.Close())
	Eventually(t, time.Minute, "the workspaces are freed", func() bool {
		OK(t, Must(s.NewTensor(dlpack.Float32, 4<<20)).Close(), s.Device().EmptyCache(t.Context()))
		return free() >= before
	})
}

func TestCompiledCodeIsCachedUntilItOrItsSourceChanges(t *testing.T) {
	cache, include := t.TempDir()+"/cache", t.TempDir()
	t.Setenv("BACKPLANE_CACHE", cache)
	s := open(t, "cuda")
	src := source("#include \"value.h\"\n#warning careful\ntemplate <int> __global__ void store(int *out) { *out = VALUE; }")
	src.Options, src.Names = []string{"-I" + include}, []string{"store<0>"}
	damage := func(edit func([]byte) []byte) func() {
		return func() {
			for _, entry := range Must(filepath.Glob(cache + "/*")) {
				OK(t, os.WriteFile(entry, edit(Must(os.ReadFile(entry))), 0o666))
			}
		}
	}
	define := func(value string) func() {
		return func() { OK(t, os.WriteFile(include+"/value.h", []byte("#define VALUE "+value), 0o666)) }
	}
	for i, step := range []struct {
		before       func()
		compilations int
		value        int32
	}{
		{define("1"), 1, 1}, {func() {}, 0, 1}, {define("2"), 1, 2}, {define("1"), 0, 1},
		{damage(func(b []byte) []byte { return b[:len(b)/2] }), 1, 1}, {func() {}, 0, 1},
		{damage(func(b []byte) []byte { return bytes.ReplaceAll(b, []byte("careful"), []byte("harmful")) }), 1, 1},
		{func() { OK(t, os.RemoveAll(cache), os.WriteFile(cache, nil, 0o666)) }, 1, 1},
	} {
		step.before()
		before := counter("compilations")
		m, out := Must(s.Device().LoadModule(t.Context(), src)), Must(s.Alloc(4))
		if got := counter("compilations") - before; got != step.compilations {
			t.Errorf("step %d compiled %d times", i, got)
		}
		OK(t, s.Launch(Must(m.Kernel("store<0>", sdk.Out(dlpack.Int32))), grid(1, 1), out.Arg()))
		holds(t, s, out, step.value)
		Contains(t, Must(m.Log(t.Context())), "careful")
	}
}

func TestMemoryGrowsUnderEachROCmsTraits(t *testing.T) {
	for _, version := range []string{"60140093", "70226015"} {
		t.Setenv("BACKPLANE_SIM_VERSION", version)
		s := open(t, "hip")
		b := Must(s.Device().AllocGrowing(2<<20, 1<<30))
		for _, mib := range []int64{4, 10} {
			b = Must(b.Resize(mib << 20))
		}
		other := Must(s.Alloc(b.Size()))
		OK(t, s.Fill(b, 7), s.Copy(other, b))
		holds(t, s, other.Span(b.Size()-1, 1), uint8(7))
	}
}
