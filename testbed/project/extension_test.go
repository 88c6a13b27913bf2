package project_test

import (
	"os"
	"os/exec"
	"strings"
	"testing"

	. "github.com/backplane/backplane/internal/testenv"
)

func TestAnExtensionFromAnotherModule(t *testing.T) {
	NotShort(t)
	dir := Build(t, "./cmd/backplane")
	program, library := dir+"/extension", dir+"/libbackplane-acme.so"
	Run(t, "env", "-C", "examples/extension", "CGO_ENABLED=0", "go", "build", "-buildvcs=false", "-o", program)
	Run(t, dir+"/backplane", "new", "acme", "--lang", "c", "--dir", dir+"/acme")
	Run(t, Tool(t, "cc"), "-Wall", "-Werror", "-shared", "-fPIC", "-pthread", "-I", dir+"/acme", "examples/extension/c/extension.c", "-o",
		library)

	for flags, mode := range map[string]string{"": "linked", "-isolate": "process", "-plugin " + library: "library", "-isolate -plugin " +
		library: "process"} {
		trace := t.TempDir() + "/trace.json"
		command := append([]string{"BACKPLANE_SANITIZE=1", "BACKPLANE_TRACE=" + trace, program}, strings.Fields(flags)...)
		want := `"anepl" {Sum:528 Largest:112} in ` + mode + " mode, with map[acme.colour:red compute-units:3]"
		if got := Run(t, "env", command...); strings.TrimSpace(got) != want {
			t.Errorf("with %q it says %s", flags, got)
		}
		Contains(t, string(Must(os.ReadFile(trace))), `"acme.bytes/roll"`, `"acme.bytes/sum"`)
		Contains(t, Run(t, "env", append(command, "-forget-wait")...), "written by acme.bytes/roll at ", "read by acme.bytes/roll at ",
			"main.go:")
	}
	Contains(t, Run(t, dir+"/backplane", "devices"), "acme.colour", "grey", "acme.bytes v1", "backplane.copy v1")
}

func TestAProgramCanLeaveGRPCOut(t *testing.T) {
	NotShort(t)
	const tag = "-tags=backplane_nogrpc"
	if deps := Run(t, "go", "list", tag, "-deps", "./examples/saxpy"); strings.Contains(deps, "google.golang.org/") ||
		strings.Contains(deps, "hashicorp") {
		t.Errorf("it still needs:\n%s", deps)
	}
	program := Build(t, tag, "./examples/saxpy") + "/saxpy"
	Contains(t, Run(t, program, "cpu"), "12285 on cpu:0")
	out, _ := exec.Command(program, "-isolate", "cpu").CombinedOutput() // Its output says that it failed.
	Contains(t, string(out), "backplane_nogrpc")
}
