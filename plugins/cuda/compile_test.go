package cuda

import (
	"bytes"
	"flag"
	"os"
	"testing"

	"github.com/backplane/backplane/internal/testenv"
	"github.com/backplane/backplane/plugins/internal/gpu"
	"github.com/backplane/backplane/sdk"
)

var update = flag.Bool("update", false, "write probes.ptx")

func TestProbesPTXIsWhatNVRTCMakes(t *testing.T) {
	t.Setenv("BACKPLANE_NVRTC_LIBRARY", testenv.Path(t, "cuda", "lib/libnvrtc.so.12"))
	ptx, err := vendor.Compiler.Compile(sdk.Source{Code: gpu.ProbeSource, Options: []string{"--gpu-architecture=compute_75"}})
	testenv.OK(t, err)
	if *update {
		testenv.OK(t, os.WriteFile("probes.ptx", ptx, 0o666))
	} else if !bytes.Equal(ptx, probesPTX) {
		t.Error(`probes.ptx is stale; run "make generate"`)
	}
}

func TestCompileErrorHasTheLog(t *testing.T) {
	t.Setenv("BACKPLANE_NVRTC_LIBRARY", testenv.Path(t, "cuda", "lib/libnvrtc.so.12"))
	_, err := vendor.Compiler.Compile(sdk.Source{Code: []byte("\n__global__ void f() { nonsense; }")})
	testenv.Fails(t, err, sdk.ErrCompile, "module.cu(2)", `"nonsense" is undefined`)
}
