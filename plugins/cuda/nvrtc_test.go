package cuda

import (
	"bytes"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"

	. "github.com/backplane/backplane/internal/testenv"
	"github.com/backplane/backplane/plugins/internal/gpu"
	"github.com/backplane/backplane/plugins/internal/image"
	"github.com/backplane/backplane/sdk"
)

func nvrtc13(t *testing.T) string { return Path(t, "cuda13", "lib/libnvrtc.so.13") }

const tiled = `__constant__ float scale[4] = {1, 2, 3, 4}; __device__ float table[1 << 20];
extern "C" __global__ void k(float *x) {
  __shared__ float tile[8192];
  tile[threadIdx.x] = x[threadIdx.x] * scale[threadIdx.x % 4] + table[blockIdx.x];
  __syncthreads();
  x[threadIdx.x] = tile[255 - threadIdx.x];
}`

// load gives code to a driver that has no compiler of its own, and runs only the simulator's code.
func load(t *testing.T, src sdk.Source) error {
	b := gpu.New(&vendor, gpu.Config{Library: Path(t, "sim", "libcuda-bare.so")})
	d := Must(b.Open(t.Context(), 0))
	defer d.Close()
	return ErrOf(d.(sdk.Launcher).LoadModule(t.Context(), src))
}

func TestWhatNVIDIAsToolsMakeReachesTheDriverOnlyIfWhole(t *testing.T) {
	NotShort(t)
	for _, library := range []string{nvrtc12(t), nvrtc13(t)} {
		dir, images := t.TempDir(), map[string][]byte{}
		for _, options := range []string{"-arch=sm_75", "-arch=sm_90a -lineinfo", "-arch=sm_90 -G", "-arch=sm_100 -rdc=true", "-arch=sm_120"} {
			images[options] = Must(nvrtc.Compile(library, "", sdk.Source{Code: []byte(tiled), Options: strings.Fields(options)}))
		}
		ptx := Must(nvrtc.Compile(library, "", sdk.Source{Code: []byte(tiled), Options: []string{"-arch=compute_75"}}))
		Fails(t, load(t, sdk.Source{Format: sdk.FormatPTX, Code: ptx}), sdk.ErrCompile, "cuModuleLoad")
		OK(t, os.WriteFile(dir+"/k.ptx", ptx, 0o666), os.WriteFile(dir+"/k.cubin", images["-arch=sm_75"], 0o666))
		for _, compress := range []string{"--compress=false", "--compress-all"} {
			Run(t, Path(t, "cuda-tools", "bin/fatbinary"), "-64", compress, "--create="+dir+"/k.fatbin",
				"--image3=kind=elf,sm=75,file="+dir+"/k.cubin", "--image3=kind=ptx,sm=75,file="+dir+"/k.ptx")
			images[compress] = Must(os.ReadFile(dir + "/k.fatbin"))
		}

		for name, code := range images {
			Fails(t, load(t, sdk.Source{Format: sdk.FormatCubin, Code: code}), sdk.ErrCompile, "cuModuleLoad")
			// The driver goes by the contents, so the wrong format's name must not get past the check.
			Fails(t, load(t, sdk.Source{Format: sdk.FormatPTX, Code: code[:len(code)/2]}), sdk.ErrCompile, "cut short")
			for n := range code {
				if image.CheckGPU(code[:n]) == nil {
					t.Fatalf("%s, %s: %d of its %d bytes pass for whole", library, name, n, len(code))
				}
			}
		}
	}
}

func TestTheCompilersOwnHeadersAreFound(t *testing.T) {
	NotShort(t)
	const source = `#include <cuda_fp16.h>
#include <cuda_bf16.h>
#include <cuda_fp8.h>
#include <cooperative_groups.h>
#include <cuda/std/array>
#include <cuda/atomic>
#include <cub/block/block_reduce.cuh>
#include <cuda_runtime_api.h>
static_assert(CUDART_VERSION / 1000 == __CUDACC_VER_MAJOR__, "these are another version's headers");
extern "C" __global__ void k(__half *x, __nv_bfloat16 *y) { cooperative_groups::this_thread_block().sync(); *x = __float2half(*y); }`
	t.Setenv("CUDA_HOME", filepath.Dir(Path(t, "cuda13", "lib")))
	for _, library := range []string{nvrtc12(t), nvrtc13(t)} {
		OK(t, ErrOf(nvrtc.Compile(library, "90", sdk.Source{Code: []byte(source)})))
	}
	own := filepath.Dir(Write(t, "cuda_fp16.h", "#error my own"))
	Fails(t, ErrOf(nvrtc.Compile(nvrtc12(t), "90", sdk.Source{Code: []byte(source), Options: []string{"-I" + own}})), sdk.ErrCompile, "my own")
}

func TestHeadersThatPipLacksComeFromAToolkitOfTheSameVersion(t *testing.T) {
	pip := t.TempDir()
	Link(t, Path(t, "cuda13", "targets/*/include/cuda_runtime_api.h"), pip+"/include/cuda_runtime_api.h")
	other, same := Path(t, "cuda", "targets/*"), Path(t, "cuda13", "targets/*")
	got := headers([]string{pip, other, same}, 13, 0)
	if !slices.Equal(got, []string{pip + "/include", same + "/include", same + "/include/cccl"}) {
		t.Errorf("got %v", got)
	}
}

func TestTheTargetIsTheDeviceUnlessAnOptionNamesAnother(t *testing.T) {
	for _, c := range []struct {
		device  string
		options []string
		arch    string
		ptx     bool
	}{
		{"90", []string{"-I/opt/multi-arch/include", "-Dcompute_me=1", "-DX=--gpu-architecture=sm_80"}, "900", false},
		{"90", []string{"-arch=sm_80"}, "800", false},
		{"90", []string{"--gpu-architecture", "compute_80"}, "800", true},
		{"110", nil, "1030", true}, // NVRTC 12.9 knows 103 and 120.
		{"130", nil, "1210", true},
	} {
		source := `static_assert(__CUDA_ARCH__ == ` + c.arch + `, "the target"); extern "C" __global__ void k() {}`
		code, err := nvrtc.Compile(nvrtc12(t), c.device, sdk.Source{Code: []byte(source), Options: c.options})
		if err != nil || bytes.Contains(code, []byte(".visible .entry")) != c.ptx {
			t.Errorf("sm_%s with %q gave %.20q and %v", c.device, c.options, code, err)
		}
	}
	Fails(t, ErrOf(nvrtc.Compile(nvrtc13(t), "70", sdk.Source{Code: []byte(tiled)})), sdk.ErrUnavailable, "sm_75 and later", "sm_70")
	Fails(t, ErrOf(nvrtc.Compile(nvrtc12(t), "90", sdk.Source{Code: []byte(tiled), Options: []string{"-dlto"}})), sdk.ErrCompile, "-dlto")
}

func TestSourceWithAByteOrderMarkCompilesAlike(t *testing.T) {
	want := Must(nvrtc.Compile(nvrtc12(t), "90", sdk.Source{Code: []byte(tiled)}))
	utf16 := Must(unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(tiled))
	for _, source := range []string{"\uFEFF" + tiled, utf16} {
		if !bytes.Equal(Must(nvrtc.Compile(nvrtc12(t), "90", sdk.Source{Code: []byte(source)})), want) {
			t.Errorf("%.10q compiles to other code", source)
		}
	}
}

// pipEnvironment lays both versions out as pip's wheels do.
func pipEnvironment(t *testing.T) string {
	venv := filepath.Join(t.TempDir(), "venv [1]")
	nvidia := venv + "/lib/python3.12/site-packages/nvidia/"
	for dependency, folder := range map[string]string{"cuda": "cuda_nvrtc", "cuda13": "cu13"} {
		for _, path := range Must(filepath.Glob(Path(t, dependency, "lib") + "/libnvrtc*.so.*")) {
			Link(t, path, nvidia+folder+"/lib/"+filepath.Base(path))
		}
	}
	Link(t, Path(t, "cuda", "targets/*/include"), nvidia+"cuda_runtime/include")
	Link(t, Path(t, "cuda13", "targets/*/include"), nvidia+"cu13/include")
	return venv
}

// A library stays loaded, and the loader then finds it by name, so each case has a process of its own.
func TestFindingNVRTC(t *testing.T) {
	NotShort(t)
	prefix12, prefix13, pip := filepath.Dir(Path(t, "cuda", "lib")), filepath.Dir(Path(t, "cuda13", "lib")), pipEnvironment(t)
	for name, c := range map[string]struct {
		env  []string
		want string
	}{
		"conda":              {[]string{"CONDA_PREFIX=" + prefix12}, "12"},
		"CUDA_HOME":          {[]string{"CUDA_HOME=" + prefix12}, "12"},
		"pip":                {[]string{"VIRTUAL_ENV=" + pip}, "12"},
		"a newer driver":     {[]string{"VIRTUAL_ENV=" + pip, "BACKPLANE_SIM_VERSION=13000"}, "13"},
		"a toolkit too new":  {[]string{"CUDA_HOME=" + prefix13, "CONDA_PREFIX=" + prefix12}, "12"},
		"a GPU that 13 left": {[]string{"VIRTUAL_ENV=" + pip, "BACKPLANE_SIM_VERSION=13000", "BACKPLANE_SIM_ARCH=70"}, "12"},
	} {
		t.Run(name, func(t *testing.T) {
			if Alone(t, c.env...) {
				source := "#include <cuda_fp16.h>\nstatic_assert(__CUDACC_VER_MAJOR__ == " + c.want + `, "the version"); __global__ void k() {}`
				Fails(t, load(t, sdk.Source{Format: sdk.FormatCUDA, Code: []byte(source)}), sdk.ErrCompile, "cuModuleLoad")
			}
		})
	}
}
