//go:build linux

package main

import (
	"bytes"
	"encoding/json"
	"encoding/xml"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/backplane/backplane/conformance"
	. "github.com/backplane/backplane/internal/testenv"
	"github.com/backplane/backplane/internal/testenv/suite"
	"github.com/backplane/backplane/sdk"
)

// The test binary is the command too, so that the race detector sees all its processes.
func TestMain(m *testing.M) {
	if os.Getenv("AS_COMMAND") != "" {
		main()
		return
	}
	os.Exit(m.Run())
}

func command(t *testing.T, wantCode int, args ...string) string {
	t.Helper()
	cmd := exec.Command(Must(os.Executable()), args...)
	cmd.Env = append(os.Environ(), "AS_COMMAND=1", "GORACE=halt_on_error=1 atexit_sleep_ms=0")
	var stderr bytes.Buffer
	cmd.Stderr = &stderr
	out, _ := cmd.Output()
	if code := cmd.ProcessState.ExitCode(); code != wantCode {
		t.Fatalf("%v exited with %d, want %d:\n%s%s", args, code, wantCode, out, &stderr)
	}
	if wantCode == 0 {
		return string(out)
	}
	return string(out) + stderr.String()
}

// reportOf runs conform, and returns its report and the path of that.
func reportOf(t *testing.T, args ...string) (*conformance.Report, string) {
	t.Helper()
	path := filepath.Join(t.TempDir(), "report.json")
	command(t, 0, append([]string{"conform", "--json", path}, args...)...)
	return Must(conformance.ReadReport(bytes.NewReader(Must(os.ReadFile(path))))), path
}

// certify runs the suite, verifies its report, and returns that. Under -short it only runs the basics.
func certify(t *testing.T, args ...string) *conformance.Report {
	t.Helper()
	if testing.Short() {
		r, _ := reportOf(t, append(args, "--run", suite.Basics)...)
		return r
	}
	r, path := reportOf(t, args...)
	Contains(t, command(t, 0, "verify", path), "passes suite "+conformance.SuiteVersion+": core")
	return r
}

// libraryOf returns the variable that gives a built-in backend its library here.
func libraryOf(t *testing.T, name string) []string {
	switch name {
	case "cuda":
		return []string{"BACKPLANE_CUDA_LIBRARY=" + Path(t, "sim", "libcuda.so.1")}
	case "hip":
		return []string{"BACKPLANE_HIP_LIBRARY=" + Path(t, "sim", "libamdhip64.so")}
	case "xla":
		return []string{"BACKPLANE_PJRT_LIBRARY=" + XLA(t)}
	}
	return nil
}

func TestBuiltinsConformWithTheirCapabilities(t *testing.T) {
	const all, inProcess = sdk.CapDurableMemory<<1 - 1, sdk.CapNative | sdk.CapForeignCapture
	const onCPU = all &^ (inProcess | sdk.CapPriorities | sdk.CapSharedEvents)
	const onXLA = onCPU &^ (sdk.CapPeer | sdk.CapGrids | sdk.CapCapture)
	for name, want := range map[string][2]sdk.Capabilities{
		"cpu": {onCPU, onCPU}, "cuda": {all, all &^ inProcess}, "hip": {all, all &^ inProcess}, "xla": {onXLA, onXLA},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			if !Alone(t, libraryOf(t, name)...) {
				return
			}
			simulated := name == "cuda" || name == "hip"
			var report *conformance.Report
			if simulated && !testing.Short() { // The whole suite takes minutes on the simulator, and "make conform" runs it.
				report, _ = reportOf(t, name, "--brief", "--run", suite.NoReruns())
			} else {
				report = certify(t, name)
			}
			for i, mode := range []string{"linked", "process"} {
				run := report.Runs[i]
				if run.Mode != mode || !slices.Equal(run.HostCapabilities, want[i].Names()) || (run.Emulation == "simulator") != simulated {
					t.Errorf("%s mode has %v on %q, want %v", run.Mode, run.HostCapabilities, run.Emulation, want[i])
				}
			}
		})
	}
}

// The whole suite takes over a minute on a plugin in Python. testbed/release runs the cases of every call on it.
func TestThePythonPluginConforms(t *testing.T) {
	NotShort(t)
	t.Setenv("PATH", Path(t, "python", "bin")+":"+os.Getenv("PATH"))
	reportOf(t, Root()+"/examples/python-plugin/plugin.py", "--run", suite.Basics)
}

func TestAGrowingPoolOfThreadsIsNoLeakAndHidesNone(t *testing.T) {
	NotShort(t)
	t.Setenv("PATH", Path(t, "python", "bin")+":"+os.Getenv("PATH"))
	args := []string{"conform", "testdata/threads.py", "--run", "^backend.leak.streams$"}
	t.Setenv("THREADS", "pool")
	command(t, 0, args...)
	t.Setenv("THREADS", "pool,leak")
	Contains(t, command(t, 1, args...), "threads, and it does not level off")
}

// Each of the scaffold's threads waits for the one that ended before it, so a delay there makes them pile up, as a busy machine does.
func TestThreadsThatAreSlowToEndAreNoLeak(t *testing.T) {
	const join = "if (joins) pthread_join(previous, NULL);"
	dir := vendorPlugin(t, "slow", "c", join, join+"\n  nanosleep(&(struct timespec){0, 2000000}, NULL);")
	command(t, 0, "conform", dir+"/libbackplane-slow.so", "--mode", "library", "--run", "^backend.leak.options$")
}

func TestAHostileNameStaysText(t *testing.T) {
	dir := vendorPlugin(t, "odd", "c", `"odd device"`, `"<script>]]>\033[2J\a\n\377&"`)
	t.Setenv("BACKPLANE_PLUGIN_PATH", dir)
	terminal := command(t, 0, "devices") + command(t, 0, "conform", "odd", "--run", "idle", "--html", dir+"/r.html", "--junit", dir+"/r.xml")
	page, junit := string(Must(os.ReadFile(dir+"/r.html"))), Must(os.ReadFile(dir+"/r.xml"))
	OK(t, xml.Unmarshal(junit, new(struct{})))
	Contains(t, terminal, `<script>]]>\x1b[2J\a\n`)
	Contains(t, page, "&lt;script&gt;")
	if strings.ContainsAny(terminal+page+string(junit), "\033\a") || strings.Contains(page, "<script") {
		t.Error("the name got through as markup or control characters")
	}
}

func TestBadUsage(t *testing.T) {
	t.Setenv("BACKPLANE_CUDA_LIBRARY", "/nonexistent")
	for line, mention := range map[string]string{
		"": "usage", "dance": "unknown command", "devices now": "unexpected", "conform abacus": "neither a backend nor a file",
		"conform cuda": "does not load", "conform cpu --mode library": "no library mode", "conform --mode x": "unknown mode",
		"conform --run (": "--run", "conform --run zzz": "matches no case", "conform --json /nonexistent/r": "cannot write",
		"verify /nonexistent": "no such file", "bench abacus": "abacus", "new ../x --lang c --dir /nonexistent": "cannot name",
		"new cpu --lang c --dir /nonexistent": "built-in", "new x --lang rust --dir /nonexistent": "go or c",
	} {
		Contains(t, command(t, 2, strings.Fields(line)...), mention)
	}
}

func TestJSONFields(t *testing.T) {
	t.Setenv("BACKPLANE_CUDA_LIBRARY", "/nonexistent")
	var list struct{ Devices, Unavailable []map[string]any }
	OK(t, json.Unmarshal([]byte(command(t, 0, "devices", "--json")), &list))
	Contains(t, fmt.Sprint(list), "name:cpu:0", "backend:cpu", "type:cpu", "backend:cuda reason:BACKPLANE_CUDA_LIBRARY")
	if !testing.Short() {
		path := t.TempDir() + "/b.json"
		command(t, 0, "bench", "cpu:2", "--option", "devices=3", "--json", path)
		Contains(t, string(Must(os.ReadFile(path))), `"enqueue"`, `"round-trip"`, `"grpc-round-trip"`, `"mode"`, `"ns"`, `"allocs"`)
	}
}

func TestListingOneBackendWithOptions(t *testing.T) {
	if out := command(t, 0, "devices", "cpu", "--option", "devices=3"); !strings.Contains(out, "cpu:2") || strings.Contains(out, "cuda") {
		t.Errorf("it lists:\n%s", out)
	}
	Contains(t, command(t, 2, "devices", "--option", "devices=3"), "needs a backend")
}

func TestAFlagWhoseValueIsMissing(t *testing.T) {
	dir := t.TempDir()
	Contains(t, command(t, 2, "verify", "../../conformance/testdata/format-1.json", "--plugin", ""), "--plugin needs a value")
	Contains(t, command(t, 2, "conform", "cpu", "--json", "--html"), "--json needs a value")
	Contains(t, command(t, 2, "conform", "cpu", "--json", dir+"/a", "--html", dir+"/./a"), "two reports")
	Contains(t, command(t, 2, "verify", dir), "is a folder")
}

func TestDevicesGivesTheModeThatProgramsGet(t *testing.T) {
	t.Setenv("BACKPLANE_PLUGIN_PATH", vendorPlugin(t, "acme", "c"))
	var list struct{ Devices []deviceRow }
	OK(t, json.Unmarshal([]byte(command(t, 0, "devices", "--json")), &list))
	if first := list.Devices[0]; first.Name != "acme:0" || first.Mode != "library" {
		t.Errorf("got %+v", first)
	}
}

func TestAReportOfNothingIsRejectedBriefly(t *testing.T) {
	for runs, mention := range map[string]string{
		strings.Repeat("{},", 33000) + "{}":                   "33001 runs",
		strings.Repeat("{},", 3000) + "{}":                    "more",
		`{"cases": [` + strings.Repeat("{},", 33000) + "{}]}": "33001 cases",
	} {
		out := command(t, 1, "verify", Write(t, "r.json", `{"format": 1, "suite_version": "1.0", "runs": [`+runs+"]}"))
		Contains(t, out, mention)
		if len(out) > 20_000 {
			t.Errorf("the rejection has %d bytes", len(out))
		}
	}
}

func TestCtrlCStopsVerify(t *testing.T) {
	path := t.TempDir() + "/endless"
	OK(t, syscall.Mkfifo(path, 0o600))
	cmd := exec.Command(Must(os.Executable()), "verify", path)
	cmd.Env = append(os.Environ(), "AS_COMMAND=1")
	// A shell starts a background job with SIGINT ignored. A handler here keeps that from being inherited.
	_, stop := signal.NotifyContext(t.Context(), os.Interrupt)
	defer stop()
	OK(t, cmd.Start())
	defer Must(os.OpenFile(path, os.O_WRONLY, 0)).Close() // It returns once verify is reading.
	OK(t, cmd.Process.Signal(os.Interrupt))
	Fails(t, cmd.Wait(), nil, "interrupt")
}
