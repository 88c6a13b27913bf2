package release_test

import (
	"os/exec"
	"regexp"
	"testing"

	. "github.com/backplane/backplane/internal/testenv"
)

// These constants say which version this is, so they are meant to rise.
var risingConstant = regexp.MustCompile(`(?m)^- \./conformance\.(SuiteVersion|ReportFormat): value changed.*\n`)

func TestGoAPI(t *testing.T) {
	const module = "github.com/backplane/backplane"
	exports := map[string]string{}
	check(t, func(t *testing.T, before, after string) string {
		apidiff := Path(t, "differs", "bin/apidiff")
		for _, tree := range []string{before, after} {
			if exports[tree] == "" {
				exports[tree] = t.TempDir() + "/api"
				Run(t, "env", "-C", tree, "CGO_ENABLED=0", apidiff, "-m", "-w", exports[tree], module)
			}
		}
		return risingConstant.ReplaceAllString(Stdout(t, apidiff, "-m", "-incompatible", exports[before], exports[after]), "")
	},
		change{"plugins/hip/hip.go", "func WithLibrary(", "func WithRuntime(", "hip.WithLibrary: removed"},
		change{"host/launch.go", "SharedBytes uint32", "SharedBytes uint32\nExtra []int", "host.Geometry: old is comparable"})
}

func TestGRPCContract(t *testing.T) {
	check(t, func(t *testing.T, before, after string) string {
		out, err := exec.Command(Path(t, "differs", "bin/buf"), "breaking", after+"/sdk/proto", "--against", before+"/sdk/proto").CombinedOutput()
		if err == nil {
			return ""
		}
		return err.Error() + "\n" + string(out)
	},
		change{"sdk/proto/backplane.proto", "rpc Ping(", "rpc Pong(", `"Ping"`},
		change{"sdk/proto/backplane.proto", "int64 size", "int32 size", `from "int64" to "int32"`})
}

const pythonDiffer = `
import griffe, sys
before, after = (griffe.load("backplane", search_paths=[tree + "/bindings/python"], resolve_aliases=True) for tree in sys.argv[1:])
for breakage in griffe.find_breaking_changes(before, after):
    if breakage.obj.name != "__del__":  # Only the interpreter calls it.
        print(breakage.obj.path, breakage.kind.value)
`

func TestPythonAPI(t *testing.T) {
	check(t, func(t *testing.T, before, after string) string {
		return Stdout(t, Path(t, "differs", "bin/python"), "-c", pythonDiffer, before, after)
	},
		change{"bindings/python/backplane/_device.py", "def empty_cache(", "def clear_cache(", "Device.empty_cache"},
		change{"bindings/python/backplane/_kernel.py", "shared_bytes: int = 0", "shared: int = 0", "Kernel.launch"},
		// Stream gets this from a base class that is private.
		change{"bindings/python/backplane/_device.py", "def query(", "def poll(", ".query"})
}
