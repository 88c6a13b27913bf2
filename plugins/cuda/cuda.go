package cuda

import (
	_ "embed" // For the probe kernels.
	"fmt"
	"os"
	"path/filepath"
	"unsafe"

	"github.com/backplane/backplane/dlpack"
	"github.com/backplane/backplane/internal/ffi"
	"github.com/backplane/backplane/plugins/internal/gpu"
	"github.com/backplane/backplane/sdk"
)

// Option configures the backend.
type Option func(*config)

type config struct{ library string }

// WithLibrary loads the driver at path, whatever the environment says.
func WithLibrary(path string) Option { return func(c *config) { c.library = path } }

// Provider returns the backend, named "cuda".
func Provider(options ...Option) sdk.Provider {
	var c config
	for _, option := range options {
		option(&c)
	}
	return sdk.Provider{Name: "cuda", New: func() sdk.Backend { return gpu.New(&vendor, c.library) }}
}

// probesPTX is written by "make generate".
//
//go:embed probes.ptx
var probesPTX []byte

var vendor = gpu.Vendor{
	EnvLibrary: "BACKPLANE_CUDA_LIBRARY",
	Libraries:  func() []string { return []string{"libcuda.so.1"} },
	Advice:     "Install the NVIDIA driver",
	Symbols: func(api *gpu.API) []gpu.Symbol {
		reroute(api)
		return symbols(api)
	},
	Compiler:      gpu.Compiler{EnvLibrary: "BACKPLANE_NVRTC_LIBRARY", Libraries: compilerLibraries, Symbols: compilerSymbols},
	DLPack:        dlpack.CUDA,
	Binaries:      []sdk.Format{sdk.FormatCubin, sdk.FormatPTX},
	ProbesPTX:     probesPTX,
	DefaultStream: 1,
	Attributes:    gpu.Attributes{MaxBlockThreads: 1, ComputeMajor: 75, ComputeMinor: 76, VirtualMemory: 102, FileHandles: 103},
	Traits: func(version int) gpu.Traits {
		return gpu.Traits{
			Version: fmt.Sprintf("CUDA %d.%d%s", version/1000, version%1000/10, binding),
			// Older drivers may do the same, but only this one was seen to.
			StreamsCarryContext: version >= 13000,
			VirtualMemory:       true,
		}
	},
	Describe: func(api *gpu.API, code int32) string {
		var name, text uintptr
		api.ErrorName.Call(uintptr(code), uintptr(unsafe.Pointer(&name)))
		api.ErrorString.Call(uintptr(code), uintptr(unsafe.Pointer(&text)))
		return fmt.Sprintf("%s (%d): %s", ffi.String(name), code, ffi.String(text))
	},
}

func compilerLibraries() []string {
	names := []string{"libnvrtc.so.13", "libnvrtc.so.12", "libnvrtc.so.11.2", "libnvrtc.so"}
	for _, root := range []string{os.Getenv("CUDA_HOME"), os.Getenv("CUDA_PATH"), "/usr/local/cuda"} {
		if filepath.IsAbs(root) {
			names = append(names, filepath.Join(root, "lib64", "libnvrtc.so"))
		}
	}
	return names
}
