package cuda

import (
	"path/filepath"
	"slices"
	"strings"

	"github.com/backplane/backplane/internal/sys/ffi"
	"github.com/backplane/backplane/plugins/internal/gpu/driverapi"
	"github.com/backplane/backplane/plugins/internal/gpu/vendorblas"
	"github.com/backplane/backplane/plugins/internal/install"
)

var cublas = vendorblas.Vendor{
	Companion: driverapi.Companion{Name: "cuBLAS", EnvLibrary: "BACKPLANE_CUBLAS_LIBRARY", Libraries: blasLibraries},
	Symbols:   blasSymbols,
	// cuBLAS depends on cuBLASLt, which lies in the same folder. Not every package tells the dynamic loader to look
	// there, so cuBLASLt is loaded first.
	Preload: func(path string) {
		if version, ok := strings.CutPrefix(filepath.Base(path), "libcublas.so"); ok && filepath.IsAbs(path) {
			// If cuBLASLt is missing, opening cuBLAS reports that.
			_, _ = ffi.Open(filepath.Join(filepath.Dir(path), "libcublasLt.so"+version))
		}
	},
}

// blasLibraries returns the candidates for cuBLAS. They start with the driver's own major version and go down, because
// a cuBLAS that is newer than the driver does not start.
func blasLibraries(folder string, driverVersion int) []string {
	const oldest = 11
	var files []string
	for major := driverVersion / 1000; major >= oldest; major-- {
		files = append(files, fileName("libcublas.so.%d", "cublas64_%d.dll", major))
	}
	return inToolkits(folder, slices.Concat(install.Glob(install.SitePackages(), "nvidia/cublas"), toolkits()), files)
}

func blasSymbols(api *vendorblas.API) []driverapi.Symbol {
	return []driverapi.Symbol{
		driverapi.Required(&api.Create, "cublasCreate_v2", "p"),
		driverapi.Required(&api.Destroy, "cublasDestroy_v2", "p"),
		driverapi.Required(&api.Property, "cublasGetProperty", "ip"),
		driverapi.Required(&api.SetStream, "cublasSetStream_v2", "pp"),
		driverapi.Required(&api.SetMathMode, "cublasSetMathMode", "pi"),
		driverapi.Required(&api.Gemm, "cublasGemmStridedBatchedEx", "piiiiippiippiipppiipiii"),
		driverapi.Optional(&api.SetWorkspace, "cublasSetWorkspace_v2", "ppp"),
		driverapi.Optional(&api.StatusText, "cublasGetStatusString", "i"),
	}
}
