package release_test

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/backplane/backplane/conformance"
	"github.com/backplane/backplane/dlpack"
	"github.com/backplane/backplane/host"
	. "github.com/backplane/backplane/internal/testenv"
	"github.com/backplane/backplane/internal/testenv/suite"
	"github.com/backplane/backplane/sdk"
)

// build returns the backplane command of a source tree, which has that tree's host and suite. It also returns a plugin of
// each kind that users have: in Go with the ring, in Go on a GPU, in C, and in Python over plain gRPC.
func build(t *testing.T, tree string) (command string, plugins []string) {
	dir := t.TempDir()
	Run(t, "env", "-C", tree, "CGO_ENABLED=0", "go", "build", "-buildvcs=false", "-ldflags=-s -w", "-o", dir+"/",
		"./cmd/backplane", "./plugins/cpu/cmd/...", "./plugins/cuda/cmd/...")
	Run(t, dir+"/backplane", "new", "acme", "--lang", "c", "--dir", dir+"/acme")
	Run(t, Tool(t, "make"), "-C", dir+"/acme")
	return dir + "/backplane", []string{
		dir + "/backplane-cpu", dir + "/backplane-cuda", dir + "/acme/libbackplane-acme.so", tree + "/examples/python-plugin/plugin.py",
	}
}

// A pairing is a plugin, and the command whose host loads it.
type pairing struct{ command, plugin string }

// conform runs the command's suite on the plugin in each of its modes, and returns the report. No case may fail.
func (p pairing) conform(t *testing.T, flags ...string) *conformance.Report {
	path := t.TempDir() + "/report.json"
	Run(t, p.command, append([]string{"conform", p.plugin, "--json", path}, flags...)...)
	return Must(conformance.ReadReport(strings.NewReader(read(path))))
}

// probe returns the plugin's abilities quickly. The suite finds them before its first case, so any one case will do.
func (p pairing) probe(t *testing.T) []string {
	return abilities(p.conform(t, "--run", "backend.device.described"))
}

// abilities lists what the suite found a plugin to have in each mode, which decides the profiles that the plugin earns.
func abilities(report *conformance.Report) (all []string) {
	for _, run := range report.Runs {
		for _, name := range slices.Concat(run.Capabilities, run.Features) {
			all = append(all, name+" in "+run.Mode+" mode")
		}
		for _, name := range run.HostCapabilities {
			all = append(all, name+" in the host in "+run.Mode+" mode")
		}
	}
	return all
}

// knownBugs has the cases that the release's own plugins fail. Its suite did not find those bugs, and today's plugins lack them.
var knownBugs = map[string][]string{
	"backplane-cpu": {"backend.blas.not-finite"},
	"backplane-cuda": {
		"backend.library.modules",
		"backend.placement.capture", "backend.placement.read-only", // It cannot capture a fill of read-only memory.
		"backend.compiler.globals", // It gives the wrong error for a kernel's name as a variable's.
		"backend.blas.products",    // It refuses a stride of 2^31 or more, even one that is never used.
	},
}

// checkMix expects that the mix understands each call. The whole suite on every mix would not fit into CI's time, so
// only the release's C plugin gets it, and that report must verify.
//
// A mismatch could also show as an ability that quietly goes missing, since the suite would skip its cases. So the mix
// must also have all that the release's plugin has under the release's host.
func checkMix(t *testing.T, mix, released pairing) {
	switch {
	case mix.plugin != released.plugin:
		mix.conform(t, "--run", suite.EveryCall())
	case filepath.Ext(mix.plugin) == ".so":
		OK(t, ErrOf(mix.conform(t).Verify()))
	default:
		mix.conform(t, "--brief", "--run", suite.EveryCall(knownBugs[filepath.Base(mix.plugin)]...))
	}
	found, wanted := mix.probe(t), released.probe(t)
	if len(wanted) == 0 {
		t.Fatalf("the release's host finds nothing in %s", released.plugin)
	}
	for _, ability := range wanted {
		switch {
		case slices.Contains(found, ability):
		case strings.HasPrefix(ability, "large-memory "):
			// The suite finds this only while the machine has 12 GiB free, so ask both again until they agree.
			Eventually(t, time.Minute, "finding "+ability, func() bool {
				return slices.Contains(mix.probe(t), ability) || !slices.Contains(released.probe(t), ability)
			})
		default:
			t.Errorf("it lacks %s, which the release's plugin has under the release's host", ability)
		}
	}
}

// checkOptionsAndStridedCopies tries two things that some of the release's plugins lack. Today's host must give a clear
// error for those, and take a way round where there is one.
func checkOptionsAndStridedCopies(t *testing.T, plugin string) {
	hasBoth := strings.HasSuffix(plugin, "-cpu") || strings.HasSuffix(plugin, "-cuda")
	ctx, old := t.Context(), host.WithPlugin(host.PluginFile{Path: plugin, Name: "old"})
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
		t.Errorf("%s: got %q", plugin, got)
	}
}

func TestPluginsAndHostsMix(t *testing.T) {
	oldCommand, oldPlugins := build(t, releaseTree(t))
	newCommand, newPlugins := build(t, Root())
	t.Setenv("BACKPLANE_CUDA_LIBRARY", Path(t, "sim", "libcuda.so.1"))
	t.Setenv("PATH", Path(t, "python", "bin")+":"+os.Getenv("PATH"))
	for i, oldPlugin := range oldPlugins {
		checkOptionsAndStridedCopies(t, oldPlugin)
		for name, mix := range map[string]pairing{"today's host": {newCommand, oldPlugin}, "today's plugin": {oldCommand, newPlugins[i]}} {
			t.Run(name+"/"+filepath.Base(oldPlugin), func(t *testing.T) {
				t.Parallel()
				checkMix(t, mix, pairing{oldCommand, oldPlugin})
			})
		}
	}
}
