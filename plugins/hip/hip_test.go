package hip

import (
	"bytes"
	"debug/elf"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/backplane/backplane/dlpack"
	"github.com/backplane/backplane/host"
	"github.com/backplane/backplane/internal/sys/ffi"
	. "github.com/backplane/backplane/internal/testenv"
	"github.com/backplane/backplane/internal/testenv/suite"
	"github.com/backplane/backplane/plugins/cuda"
	"github.com/backplane/backplane/plugins/internal/gpu"
	"github.com/backplane/backplane/plugins/internal/gpu/driverapi"
	"github.com/backplane/backplane/plugins/internal/gpu/gputest"
	"github.com/backplane/backplane/plugins/internal/image"
	"github.com/backplane/backplane/sdk"
)

var notInROCm5 = []string{
	"hipUserObjectCreate", "hipUserObjectRelease", "hipGraphRetainUserObject", "hipUserObjectNoDestructorSync", "hipGraphUserObjectMove",
	"hipGetDevicePropertiesR0600", "hipModuleLaunchCooperativeKernel",
}

func TestTableMatchesAMDsHeaders(t *testing.T) {
	for dependency, include := range map[string]string{"hip5": "usr/include", "hip-headers": "include"} {
		t.Run(dependency, func(t *testing.T) {
			name := func(c driverapi.Constant) string { return c.HIP }
			c, head := gputest.Header(&vendor, name, notInROCm5...), "#include <hip/hip_runtime_api.h>\n#include <hip/hiprtc.h>"
			archName := oldArchNameOffset
			if dependency != "hip5" {
				archName = archNameOffset
				// Triton has no hiprtc.h, so that one is 5.2's in both runs.
				c = gputest.Header(&vendor, name)
				gputest.VirtualMemory(c, "hipMem", "requestedHandleType")
				c.Equal("hipDeviceAttributeVirtualMemoryManagementSupported", vendor.Attributes.VirtualMemory)
			}
			c.Equal("offsetof(hipDeviceProp_t, gcnArchName)", archName)
			c.Equal("sizeof(hipDeviceProp_t) <= 2048", 1)
			c.Equal("hipDeviceAttributeMaxThreadsPerBlock", vendor.Attributes.MaxBlockThreads)
			c.Equal("hipDeviceAttributeCanUseStreamWaitValue", vendor.Attributes.WaitValue)
			c.Equal("hipDeviceAttributeCooperativeLaunch", vendor.Attributes.CooperativeLaunch)
			names := map[string]string{
				sdk.PropComputeUnits: "MultiprocessorCount", sdk.PropWarpSize: "WarpSize", sdk.PropMaxSharedBytes: "MaxSharedMemoryPerBlock",
				sdk.PropMaxGridX: "MaxGridDimX", sdk.PropMaxGridY: "MaxGridDimY", sdk.PropMaxGridZ: "MaxGridDimZ",
			}
			for key, value := range vendor.Attributes.Properties {
				c.Equal("hipDeviceAttribute"+names[key], value)
			}
			c.Run(t, head, "-D__HIP_PLATFORM_AMD__", "-D__HIP_DISABLE_CPP_FUNCTIONS__",
				"-isystem", Path(t, dependency, include), "-idirafter", Path(t, "hip5", "usr/include"))
		})
	}
}

// Two runtimes cannot share a process, so each is loaded by a command of its own.
func TestAMDsRuntimesFindNoDevice(t *testing.T) {
	NotShort(t)
	command := Build(t, "./cmd/backplane") + "/backplane"
	for _, library := range []string{Path(t, "hip5", "usr/lib/*/libamdhip64.so.5"), Path(t, "hip6", "lib/libamdhip64.so.6")} {
		out := Run(t, "env", "BACKPLANE_HIP_LIBRARY="+library, "LD_LIBRARY_PATH="+filepath.Dir(library),
			"ROCR_VISIBLE_DEVICES=", command, "devices")
		Contains(t, out, "hip is unavailable: "+library+" finds no device", "cpu:0")
	}
}

func TestROCm6HasEverySymbolAndCompilesTheProbes(t *testing.T) {
	NotShort(t)
	lib := Must(ffi.Open(Path(t, "hip6", "lib/libamdhip64.so.6")))
	for _, s := range symbols(new(driverapi.API)) {
		if lib.Lookup(s.Name) == 0 {
			t.Errorf("%s does not resolve", s.Name)
		}
	}
	compileSource := func(src sdk.Source) ([]byte, error) {
		return vendor.Compiler.Compile(Path(t, "hip6", "lib/libhiprtc.so.6"), "gfx942:sramecc+:xnack-", src)
	}
	compile := func(source string) ([]byte, error) { return compileSource(sdk.Source{Code: []byte(source)}) }
	gputest.Compiles(t, compileSource)
	Must(compile(string(gpu.StridedSource)))
	Must(compile(string(gpu.GemmSource)))
	code := Must(compile("\uFEFF" + string(gpu.ProbeSource)))
	OK(t, image.CheckGPU(code))
	object := Must(elf.NewFile(bytes.NewReader(code)))
	if object.Machine != elf.EM_AMDGPU || !bytes.Contains(code, []byte("gfx942")) ||
		!slices.ContainsFunc(Must(object.Symbols()), func(s elf.Symbol) bool { return s.Name == "bp_axpy" }) {
		t.Errorf("the result is for %v, or lacks the probes", object.Machine)
	}
	Fails(t, ErrOf(compile("nonsense")), sdk.ErrCompile, "nonsense")
}

func TestAMissingSymbolCostsOneCapability(t *testing.T) {
	caps := func(face string) sdk.Capabilities {
		return Must(Provider(WithLibrary(Simulator(t, face))).New().Describe(t.Context())).Devices[0].Capabilities
	}
	if lost := caps("libamdhip64.so") &^ caps("libamdhip64-bare.so"); lost != sdk.CapPriorities|sdk.CapDurableMemory {
		t.Errorf("the bare runtime lacks %v", lost)
	}
	suite.Briefly(t, Provider(WithLibrary(Simulator(t, "libamdhip64-bare.so"))))
}

func TestMasquerade(t *testing.T) {
	ctx := t.Context()
	t.Setenv("BACKPLANE_HIP_LIBRARY", Simulator(t, "libamdhip64.so"))
	for library, want := range map[string]string{Simulator(t, "libcuda.so.1"): "cuda", "/nonexistent": "hip"} {
		t.Setenv("BACKPLANE_CUDA_LIBRARY", library)
		r := Must(host.New(host.WithLinked(Provider(), cuda.Provider())))
		if info := Must(r.Device(ctx, "cuda:1")).Info(); info.Backend != want || info.Type != "cuda" || info.Ordinal != 1 {
			t.Errorf("cuda:1 is %+v, want the backend %s", info, want)
		}
		tensor := Must(Must(r.Device(ctx, "hip")).DefaultStream().NewTensor(dlpack.Int8, 1))
		addr := Must(Must(tensor.DLPack(ctx, dlpack.Request{Stream: dlpack.StreamNumber(0)})).Detach())
		const kDLROCM = 10
		if kind := ffi.Pointer[dlpack.ManagedTensorVersioned](addr).Tensor.Device.Type; kind != kDLROCM {
			t.Errorf("the struct says %v", kind)
		}
		dlpack.Take(addr).Release()
		Fails(t, ErrOf(tensor.DLPack(ctx, dlpack.Request{Stream: dlpack.StreamNumber(1)})), sdk.ErrInvalidArgument, "belong to CUDA")
		OK(t, r.Close())
	}
}

func TestNotReadyDoesNotStayAsTheLastError(t *testing.T) {
	path := Simulator(t, "libamdhip64.so")
	t.Setenv("BACKPLANE_HIP_LIBRARY", path)
	r := Must(host.New(host.WithLinked(Provider())))
	defer r.Close()
	d := Must(r.Device(t.Context(), "hip:1"))
	defer Must(d.NewScope().UseNative(d)).Restore()
	Must(d.DefaultStream().Hold())
	if Must(d.DefaultStream().Query()) || Must(ffi.Open(path)).Lookup("hipGetLastError").Int() != 0 {
		t.Error("a held stream is idle, or its query left an error on the thread")
	}
}

func TestTraitsFollowTheVersion(t *testing.T) {
	wanted := map[int][2]bool{50221153: {false, true}, 60342134: {true, true}, 70051831: {true, true}, 70125424: {true, false}}
	for version, want := range wanted {
		if got := traits(version); [2]bool{got.VirtualMemory, got.FileByPointer} != want || got.StreamsCarryContext {
			t.Errorf("%d has %+v", version, got)
		}
	}
}

// A runtime package has only the name with a version, and is not on the loader's path.
func TestFindingTheRuntime(t *testing.T) {
	root := t.TempDir()
	Link(t, Path(t, "sim", "libamdhip64.so"), root+"/lib/libamdhip64.so.6")
	if Alone(t, "ROCM_PATH="+root) {
		Contains(t, Must(Provider().New().Describe(t.Context())).Library, os.Getenv("ROCM_PATH"))
	}
}

func TestARuntimeThatLacksALibraryIsNotCalledAbsent(t *testing.T) {
	root := t.TempDir()
	needed := Compile(t, "hsa.c", "int hsa;", "libhsa-gone.so", "-shared", "-Wl,-soname,libhsa-gone.so")
	Link(t, Compile(t, "hip.c", "extern int hsa; int *p = &hsa;", "hip.so", "-shared", needed), root+"/lib/libamdhip64.so.7")
	if Alone(t, "ROCM_PATH="+root) {
		Fails(t, ErrOf(Provider().New().Describe(t.Context())), sdk.ErrUnavailable, "libamdhip64.so.7 needs libhsa-gone.so")
	}
}

func TestMemoryFollowsTheRulesOfEachROCm(t *testing.T) {
	for version, want := range map[int][4]bool{60140091: {true, true, false, false}, 60342134: {}, 70226015: {false, false, true, true}} {
		if got := traits(version); [4]bool{got.NoFileHandles, got.CopiesStayInPieces, got.AccessFromStart, got.PeersFirst} != want {
			t.Errorf("%d has %+v", version, got)
		}
	}
	if mappingDelay("gfx1201") == 0 || mappingDelay("gfx942") != 0 {
		t.Error("only RDNA 4 needs a delay after a mapping")
	}
}
