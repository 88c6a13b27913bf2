package release_test

import (
	"bytes"
	"encoding/json"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/backplane/backplane/conformance"
	"github.com/backplane/backplane/dlpack"
	"github.com/backplane/backplane/host"
	. "github.com/backplane/backplane/internal/testenv"
	"github.com/backplane/backplane/sdk"
)

// A target is one plugin in one mode. Its fields are those that the command's worker reads.
type target struct{ Name, Mode, Path string }

// A version is what is built from one source tree.
type version struct {
	// command is the backplane command, which has the tree's host and its suite of the version suite.
	command, suite string
	// targets has a plugin of each kind that users have: in Go with the ring, in Go on a GPU, in C, and in Python over
	// plain gRPC. Every version has them in the same order.
	targets []target
}

func build(t *testing.T, tree, suite string) version {
	dir := t.TempDir()
	Run(t, "env", "-C", tree, "CGO_ENABLED=0", "go", "build", "-buildvcs=false", "-ldflags=-s -w", "-o", dir+"/",
		"./cmd/backplane", "./plugins/cpu/cmd/...", "./plugins/cuda/cmd/...")
	Run(t, dir+"/backplane", "new", "acme", "--lang", "c", "--dir", dir+"/acme")
	Run(t, Tool(t, "make"), "-C", dir+"/acme")
	return version{dir + "/backplane", suite, []target{
		{"cpu", "process", dir + "/backplane-cpu"},
		{"cuda", "process", dir + "/backplane-cuda"},
		{"acme", "library", dir + "/acme/libbackplane-acme.so"},
		{"acme", "process", dir + "/acme/libbackplane-acme.so"},
		{"python", "process", tree + "/examples/python-plugin/plugin.py"},
	}}
}

// run has the version's host run the cases whose ids match pattern on a plugin.
//
// It speaks to the worker that "backplane conform" would start, because conform has no flag for brief loops. The worker
// reads a job from its input, writes messages to descriptor 3, and exits early if its input is closed.
func (v version) run(t *testing.T, plugin target, pattern string, brief bool) (run conformance.Run) {
	messages := Must(os.Create(t.TempDir() + "/messages"))
	defer messages.Close()
	var output bytes.Buffer
	worker := exec.CommandContext(t.Context(), v.command, "conform-worker")
	worker.ExtraFiles, worker.Stdout, worker.Stderr = []*os.File{messages}, &output, &output
	job := map[string]any{"Target": plugin, "Cases": []string{pattern}, "Seed": 1, "Brief": brief}
	OK(t, json.NewEncoder(Must(worker.StdinPipe())).Encode(job))
	if err := worker.Run(); err != nil {
		t.Fatalf("the worker ended with %v, after:\n%s\n%s", err, read(messages.Name()), &output)
	}
	for line := range strings.Lines(read(messages.Name())) {
		var m struct {
			Unloaded string
			Started  *conformance.Run
			Finished *conformance.Result
		}
		OK(t, json.Unmarshal([]byte(line), &m))
		switch {
		case m.Started != nil:
			run = *m.Started
		case m.Finished != nil:
			run.Cases = append(run.Cases, *m.Finished)
		default:
			t.Fatalf("%s does not load: %s", plugin.Path, m.Unloaded)
		}
	}
	return run
}

// fullDepthCases matches the cases that a brief run leaves out. If it missed one, the report would not verify. It has all
// cases of large memory, because each run decides anew whether the machine has room for them.
const fullDepthCases = `backend\.(timing\.long|large\..*)`

// certify expects that a plugin passes every case of the version's suite, and returns the run.
//
// The cases' loops are brief. Long loops look for races and leaks inside a plugin, and each plugin has had those from its
// own version's tests. A host and a plugin that misunderstand each other do so in the first rounds.
func (v version) certify(t *testing.T, plugin target) conformance.Run {
	run := v.run(t, plugin, fullDepthCases, false)
	for _, result := range v.run(t, plugin, ".*", true).Cases {
		if !slices.ContainsFunc(run.Cases, func(r conformance.Result) bool { return r.ID == result.ID }) {
			run.Cases = append(run.Cases, result)
		}
	}
	for _, result := range run.Cases {
		if result.Status == conformance.Fail {
			t.Errorf("%s: %s", result.ID, result.Detail)
		}
	}
	report := conformance.Report{SuiteVersion: v.suite, Runs: []conformance.Run{run}}
	OK(t, ErrOf(report.Verify()))
	return run
}

// abilities lists what the suite found a plugin to have, which decides the profiles that a passing run earns. It leaves out
// large memory, which depends on how much of the machine's memory is free at that moment.
func abilities(run conformance.Run) []string {
	all := slices.DeleteFunc(slices.Concat(run.Capabilities, run.Features), func(name string) bool { return name == "large-memory" })
	for _, capability := range run.HostCapabilities {
		all = append(all, capability+" in the host")
	}
	return all
}

// checkOptionsAndStridedCopies tries two things that some of the release's plugins lack. Today's host must give a clear
// error for those, and take a way round where there is one.
func checkOptionsAndStridedCopies(t *testing.T, plugin target) {
	hasBoth := plugin.Name == "cpu" || plugin.Name == "cuda"
	ctx, old := t.Context(), host.WithPlugin(host.PluginFile{Path: plugin.Path, Name: "old"})
	configured := Must(host.New(old, host.WithOptions("old", map[string]string{"a": "b"})))
	defer configured.Close()
	optionErr := ErrOf(configured.Device(ctx, "old"))

	r := Must(host.New(old))
	defer r.Close()
	s := Must(r.Device(ctx, "old")).DefaultStream()
	b := Must(s.Alloc(3))
	OK(t, s.Upload(ctx, b, []byte("abc")))
	reversed := Must(b.View(2, dlpack.Layout{DType: dlpack.Uint8, Shape: []int64{3}, Strides: []int64{-1}}))
	copyErr := s.CopyTensor(ctx, Must(s.NewTensor(dlpack.Uint8, 3)), reversed)
	if hasBoth {
		Fails(t, optionErr, sdk.ErrInvalidArgument, `no option "a"`)
		OK(t, copyErr)
	} else {
		Fails(t, optionErr, sdk.ErrUnsupported, "takes none")
		Fails(t, copyErr, sdk.ErrUnsupported, `lacks the extension "backplane.copy"`)
	}
	if got := Must(Must(reversed.CopyTo(ctx, s)).ToBytes(ctx)); string(got) != "cba" {
		t.Errorf("%s: got %q", plugin.Path, got)
	}
}

func TestPluginsAndHostsMix(t *testing.T) {
	old, today := build(t, releaseTree(t), releaseSuite), build(t, Root(), conformance.SuiteVersion)
	t.Setenv("BACKPLANE_CUDA_LIBRARY", Path(t, "sim", "libcuda.so.1"))
	t.Setenv("PATH", Path(t, "python", "bin")+":"+os.Getenv("PATH"))
	for i, oldPlugin := range old.targets {
		checkOptionsAndStridedCopies(t, oldPlugin)

		// A mismatch could also show as a capability that quietly goes missing, and the suite would then skip its cases.
		// The release's host says what its own plugin has, which takes no case.
		released := abilities(old.run(t, oldPlugin, "no case", false))
		if len(released) == 0 {
			t.Fatalf("the release's host finds nothing in %s", oldPlugin.Path)
		}
		mix := func(name string, host version, plugin target) {
			t.Run(name+"/"+plugin.Name+"/"+plugin.Mode, func(t *testing.T) {
				t.Parallel()
				found := abilities(host.certify(t, plugin))
				for _, ability := range released {
					if !slices.Contains(found, ability) {
						t.Errorf("it lacks %s, which the release's plugin has under the release's host", ability)
					}
				}
			})
		}
		mix("today's host", today, oldPlugin)
		mix("today's plugin", old, today.targets[i])
	}
}
