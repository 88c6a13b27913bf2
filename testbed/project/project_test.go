// Package project_test checks the project as a whole: its programs and its import rules.
package project_test

import (
	"os"
	"strings"
	"testing"

	"github.com/backplane/backplane/host"
	"github.com/backplane/backplane/internal/load"
	. "github.com/backplane/backplane/internal/testenv"
	"github.com/backplane/backplane/internal/testenv/suite"
)

const module = "github.com/backplane/backplane/"

func TestImportRules(t *testing.T) {
	for packages, forbidden := range map[string][]string{
		"./dlpack": {module + "sdk", module + "host", module + "plugins"},
		"./sdk":    {module + "sdk/", module + "host", module + "plugins", "google.golang.org/grpc"},
		"./host":   {module + "plugins"},
		// Within the host, and within internal/, each layer knows only those below it.
		"./host/internal/alloc":     {module + "host/internal/core", module + "sdk"},
		"./host/internal/selection": {module + "host/internal/core", module + "host/internal/supervise"},
		"./host/internal/supervise": {module + "host/internal/core", module + "host/internal/selection"},
		"./host/internal/staging":   {module + "host/internal/exchange", module + "host/internal/selection"},
		"./host/internal/exchange":  {module + "host/internal/staging", module + "host/internal/selection"},
		"./internal/base/...":       {module + "sdk", module + "internal/sys", module + "internal/driver"},
		"./internal/sys/...":        {module + "internal/driver", module + "internal/transport"},
		"./internal/layer/...":      {module + "host", module + "internal/transport", module + "internal/load"},
		"./internal/transport/...":  {module + "host", module + "internal/layer", module + "internal/load"},
		"./blas":                    {module + "plugins"},
		"./collective":              {module + "plugins"},
		"./conformance":             {module + "plugins"},
		"./plugins/...":             {module + "host"},
	} {
		for dep := range strings.Lines(Run(t, "go", "list", "-deps", packages)) {
			for _, prefix := range forbidden {
				if strings.HasPrefix(dep, prefix) {
					t.Errorf("%s imports %s", packages, dep)
				}
			}
		}
	}
}

// This package imports nothing from plugins/.
func TestSeparatelyBuiltPluginsAreFound(t *testing.T) {
	NotShort(t)
	t.Setenv("BACKPLANE_PLUGIN_PATH", Build(t, "./plugins/..."))
	r := Must(host.New())
	defer r.Close()
	d, got := Must(r.Device(t.Context(), "cpu")), make([]byte, 2)
	b := Must(d.Alloc(2))
	if OK(t, d.DefaultStream().Fill(b, 'o', 'k'), d.DefaultStream().Download(t.Context(), got, b)); string(got) != "ok" ||
		d.Info().Mode != host.Process {
		t.Errorf("got %q in %s mode", got, d.Info().Mode)
	}

	t.Setenv("BACKPLANE_CUDA_LIBRARY", Path(t, "sim", "libcuda.so.1"))
	t.Setenv("BACKPLANE_HIP_LIBRARY", Path(t, "sim", "libamdhip64.so"))
	t.Setenv("BACKPLANE_PJRT_LIBRARY", XLA(t))
	sources, _ := load.Discover(load.SearchPath())
	if len(sources) != 4 {
		t.Fatalf("found %v", sources)
	}
	for _, source := range sources {
		suite.Run(t, source.Provider(load.Options{}), suite.Basics)
	}
	// With no ring, everything goes as it does for a plugin in another language.
	suite.Briefly(t, sources[0].Provider(load.Options{NoRing: true}))
}

func TestExamples(t *testing.T) {
	NotShort(t)
	dir := Build(t, "./examples/saxpy", "./examples/failover")
	Contains(t, Run(t, dir+"/saxpy", "cpu"), "y = [0 3 6 9] ... 12285 on cpu:0")
	Contains(t, Run(t, dir+"/saxpy", "-isolate", "cpu"), "process")
	Contains(t, Run(t, dir+"/failover", "-faults", "2", "cpu"), "device lost", "torn: weights false, scratch true")
	Contains(t, Run(t, dir+"/failover", "-hang", "-spare", "cpu"), "made no progress", "right again", "warm starts: 1")
	for _, c := range [][3]string{
		{"BACKPLANE_CUDA_LIBRARY=" + Path(t, "sim", "libcuda.so.1"), "cuda:0", "on cuda:0"},
		{"BACKPLANE_HIP_LIBRARY=" + Path(t, "sim", "libamdhip64.so"), "cuda:0", "on hip:0"},
		{"BACKPLANE_PJRT_LIBRARY=" + XLA(t), "xla", "on xla:0"},
	} {
		Contains(t, Run(t, "env", "BACKPLANE_CUDA_LIBRARY=/nonexistent", c[0], dir+"/saxpy", c[1]), c[2])
	}
}

func TestItBuildsForARM(t *testing.T) {
	NotShort(t)
	Run(t, "env", "GOARCH=arm64", "CGO_ENABLED=0", "go", "build", "-o", t.TempDir()+"/", "./cmd/backplane")
}

// It takes what is committed, as a user's go get and pip install would.
func TestInstallingFromGit(t *testing.T) {
	NotShort(t)
	clone, folder := t.TempDir()+"/backplane", t.TempDir()
	Run(t, Tool(t, "git"), "clone", "--quiet", Root(), clone)
	OK(t, os.WriteFile(folder+"/main.go", Must(os.ReadFile(Root()+"/examples/saxpy/main.go")), 0o666))
	path := strings.TrimSuffix(module, "/")
	out := Run(t, "env", "-C", folder, "CGO_ENABLED=0", "GOPRIVATE="+path, "GOFLAGS=-mod=mod -buildvcs=false", "GIT_CONFIG_COUNT=1",
		"GIT_CONFIG_KEY_0=url.file://"+clone+".insteadOf", "GIT_CONFIG_VALUE_0=https://"+path, "sh", "-ec",
		"go mod init user; go get "+path+"@$(git -C "+clone+" rev-parse HEAD); go build; ./user cpu; ./user -isolate cpu")
	Contains(t, out, "12285 on cpu:0", "linked", "process")

	python := Path(t, "wheel", "bin/python") // It has the build backend, which pip would otherwise download.
	Run(t, python, "-m", "pip", "install", "--quiet", "--no-index", "--no-build-isolation", "--target", folder+"/site", "git+file://"+clone)
	Contains(t, Run(t, "env", "-C", folder, "PYTHONPATH=site", python, "-c", "import backplane; print(backplane.empty(2, device='cpu'))"),
		"shape=(2,)")
}
