package hip

import (
	"fmt"
	"os"
	"path/filepath"

	"github.com/backplane/backplane/dlpack"
	"github.com/backplane/backplane/plugins/internal/gpu"
	"github.com/backplane/backplane/sdk"
)

// Option configures the backend.
type Option func(*config)

type config struct{ library string }

// WithLibrary loads the runtime at path, whatever the environment says.
func WithLibrary(path string) Option { return func(c *config) { c.library = path } }

// Provider returns the backend, named "hip".
func Provider(options ...Option) sdk.Provider {
	var c config
	for _, option := range options {
		option(&c)
	}
	return sdk.Provider{Name: "hip", New: func() sdk.Backend { return gpu.New(&vendor, c.library) }}
}

var vendor = gpu.Vendor{
	EnvLibrary: "BACKPLANE_HIP_LIBRARY",
	Libraries:  libraries("libamdhip64.so"),
	Advice:     "Install ROCm's HIP runtime",
	Symbols:    symbols,
	Compiler:   gpu.Compiler{EnvLibrary: "BACKPLANE_HIPRTC_LIBRARY", Libraries: libraries("libhiprtc.so"), Symbols: compilerSymbols},
	DLPack:     dlpack.ROCM,
	Binaries:   []sdk.Format{sdk.FormatCodeObject},
	Attributes: gpu.Attributes{MaxBlockThreads: 56, VirtualMemory: 89, WaitValue: 10013},
	Traits:     traits,
	Describe: func(api *gpu.API, code int32) string {
		return fmt.Sprintf("%s (%d): %s", api.ErrorName.Text(uintptr(code)), code, api.ErrorString.Text(uintptr(code)))
	},
}

func traits(version int) gpu.Traits {
	const major, minor = 10_000_000, 100_000
	t := gpu.Traits{
		Version:       fmt.Sprintf("HIP %d.%d", version/major, version%major/minor),
		VirtualMemory: version >= 6*major,
		FileByPointer: version < 7*major+1*minor,
	}
	if version < major {
		// HIP's NVIDIA platform passes on CUDA's version, and its conventions.
		t.Version = fmt.Sprintf("HIP on CUDA %d.%d", version/1000, version%1000/10)
		t.VirtualMemory, t.FileByPointer = true, false
	}
	return t
}

func libraries(stem string) func() []string {
	return func() []string {
		names := []string{stem, stem + ".7", stem + ".6", stem + ".5"}
		for _, root := range []string{os.Getenv("ROCM_PATH"), "/opt/rocm"} {
			if filepath.IsAbs(root) {
				names = append(names, filepath.Join(root, "lib", stem))
			}
		}
		return names
	}
}
