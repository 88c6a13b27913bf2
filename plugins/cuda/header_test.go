package cuda

import (
	"testing"
	"unsafe"

	"github.com/backplane/backplane/internal/sys/ffi"
	"github.com/backplane/backplane/internal/testenv"
	"github.com/backplane/backplane/internal/testenv/abi"
	"github.com/backplane/backplane/plugins/internal/gpu/collectives"
	"github.com/backplane/backplane/plugins/internal/gpu/driverapi"
	"github.com/backplane/backplane/plugins/internal/gpu/gputest"
	"github.com/backplane/backplane/plugins/internal/gpu/vendorblas"
	"github.com/backplane/backplane/sdk"
)

func TestTableMatchesTheHeader(t *testing.T) {
	c := gputest.Header(&vendor, func(c driverapi.Constant) string { return c.CUDA })
	gputest.VirtualMemory(c, "CUmem", "requestedHandleTypes")
	c.Struct("CUlaunchConfig", driverapi.LaunchConfig{}, "SharedBytes=sharedMemBytes Stream=hStream Attributes=attrs Count=numAttrs")
	c.Equal("offsetof(CUlaunchConfig, blockDimX)", unsafe.Offsetof(driverapi.LaunchConfig{}.Block))
	c.Struct("CUlaunchAttribute", driverapi.LaunchAttribute{}, "ID=id Value=value")
	c.Equal("CU_STREAM_LEGACY", vendor.DefaultStream)
	for name, value := range map[string]int32{
		"MAX_THREADS_PER_BLOCK":                       vendor.Attributes.MaxBlockThreads,
		"COMPUTE_CAPABILITY_MAJOR":                    computeMajor,
		"COMPUTE_CAPABILITY_MINOR":                    computeMinor,
		"COOPERATIVE_LAUNCH":                          vendor.Attributes.CooperativeLaunch,
		"CLUSTER_LAUNCH":                              vendor.Attributes.ClusterLaunch,
		"INTEGRATED":                                  vendor.Attributes.Integrated,
		"MAX_SHARED_MEMORY_PER_BLOCK_OPTIN":           vendor.Attributes.MaxSharedOptIn,
		"HOST_REGISTER_SUPPORTED":                     vendor.Attributes.HostRegister,
		"IPC_EVENT_SUPPORTED":                         vendor.Attributes.SharedEvents,
		"VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED":         vendor.Attributes.VirtualMemory,
		"HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED": vendor.Attributes.FileHandles,
	} {
		c.Equal("CU_DEVICE_ATTRIBUTE_"+name, value)
	}
	names := map[string]string{
		sdk.PropComputeUnits: "MULTIPROCESSOR_COUNT", sdk.PropWarpSize: "WARP_SIZE", sdk.PropMaxSharedBytes: "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN",
		sdk.PropMaxGridX: "MAX_GRID_DIM_X", sdk.PropMaxGridY: "MAX_GRID_DIM_Y", sdk.PropMaxGridZ: "MAX_GRID_DIM_Z",
		"cuda.l2-cache-bytes": "L2_CACHE_SIZE", "cuda.max-threads-per-unit": "MAX_THREADS_PER_MULTIPROCESSOR",
	}
	for key, value := range vendor.Attributes.Properties {
		c.Equal("CU_DEVICE_ATTRIBUTE_"+names[key], value)
	}
	c.Run(t, "#include <cuda.h>\n#include <nvrtc.h>", "-isystem", testenv.Path(t, "cuda", "targets/*/include"))
}

func TestTheBLASTableMatchesTheHeader(t *testing.T) {
	var c abi.Checks
	for _, s := range blasSymbols(new(vendorblas.API)) {
		function := s.Name
		if s.Name == "cublasGemmStridedBatchedEx" {
			function = "Gemm()"
		}
		c.Takes(function, s.Signature)
	}
	for name, value := range vendorblas.Constants {
		c.Equal(name, value)
	}
	// C++ has an inline overload of the product, which differs in one type. So the library's own is picked by its type.
	const head = `#include <cublas_v2.h>
using Gemm = cublasStatus_t (*)(cublasHandle_t, cublasOperation_t, cublasOperation_t, int, int, int, const void *,
  const void *, cudaDataType, int, long long, const void *, cudaDataType, int, long long,
  const void *, void *, cudaDataType, int, long long, int, cublasComputeType_t, cublasGemmAlgo_t);
static_assert(sizeof(static_cast<Gemm>(cublasGemmStridedBatchedEx)));`
	c.Run(t, head, "-isystem", testenv.Path(t, "cublas", "targets/*/include"), "-isystem", testenv.Path(t, "cuda", "targets/*/include"))
}

func TestTheNCCLTableMatchesTheHeaderAndTheLibrary(t *testing.T) {
	var c abi.Checks
	lib := testenv.Must(ffi.Open(testenv.Path(t, "nccl", "lib/libnccl.so.2")))
	for _, s := range new(collectives.API).Symbols() {
		c.Takes(s.Name, s.Signature)
		if lib.Lookup(s.Name) == 0 {
			t.Errorf("%s does not resolve", s.Name)
		}
	}
	for name, value := range collectives.Constants() {
		c.Equal(name, value)
	}
	c.Struct("ncclConfig_t", struct {
		collectives.Config
		later [0]byte
	}{later: [0]byte{}}, "Size=size Magic=magic Version=version Blocking=blocking ClusterSize=cgaClusterSize")
	c.Run(t, "#include <nccl.h>", "-isystem", testenv.Path(t, "nccl", "include"),
		"-isystem", testenv.Path(t, "cublas", "targets/*/include"), "-isystem", testenv.Path(t, "cuda", "targets/*/include"))
}

func TestGorgoniaIsBuiltOnlyOnRequest(t *testing.T) {
	if deps := testenv.Run(t, "go", "list", "-deps", "-f", `{{if eq .ImportPath "gorgonia.org/cu"}}linked{{end}}`, "./..."); deps != "" {
		t.Error("a default build links gorgonia.org/cu")
	}
	if testing.Short() {
		return
	}
	cuda := testenv.Path(t, "cuda", "targets/*")
	testenv.Run(t, "env", "CGO_ENABLED=1", "CGO_CFLAGS=-O2 -w -I"+cuda+"/include", "CGO_LDFLAGS=-L"+cuda+"/lib/stubs",
		"go", "build", "-tags", "gorgonia", "-o", t.TempDir()+"/", "./plugins/cuda/cmd/...", "./examples/gorgonia", "./bench/gorgonia")
}
