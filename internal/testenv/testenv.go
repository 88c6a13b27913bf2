// Package testenv finds and builds what tests need.
package testenv

import (
	"encoding/json"
	"errors"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"strconv"
	"strings"
	"testing"
	"time"
)

// Root returns the checkout.
func Root() string {
	_, file, _, _ := runtime.Caller(0)
	return filepath.Join(filepath.Dir(file), "..", "..")
}

// Missing skips a test for lack of something, or in CI fails it.
func Missing(t testing.TB, what string) {
	t.Helper()
	if os.Getenv("CI") == "true" {
		t.Fatalf("needs %s", what)
	}
	t.Skipf("needs %s", what)
}

// Path returns the file that pattern matches in a dependency from "make deps".
func Path(t testing.TB, dependency, pattern string) string {
	t.Helper()
	if os.Getenv("BACKPLANE_TEST_QUICK") != "" {
		t.Skipf(`needs .deps/%s, which "make quick" leaves out`, dependency)
	}
	found, _ := filepath.Glob(filepath.Join(Root(), ".deps", dependency, pattern))
	if len(found) == 0 {
		Missing(t, ".deps/"+dependency+"/"+pattern+`, from "make deps"`)
	}
	return found[0]
}

// Tool returns a program on PATH.
func Tool(t testing.TB, name string) string {
	t.Helper()
	path, err := exec.LookPath(name)
	if err != nil {
		Missing(t, name)
	}
	return path
}

// Run runs a program in the checkout, and returns its output. It must succeed.
func Run(t testing.TB, name string, args ...string) string {
	t.Helper()
	return runIn(t, Root(), name, args...)
}

func runIn(t testing.TB, dir, name string, args ...string) string {
	t.Helper()
	cmd := exec.Command(name, args...)
	cmd.Dir = dir
	out, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("%s %.500s: %v\n%s", name, strings.Join(args, " "), err, out)
	}
	return string(out)
}

// Stdout is Run without what the program writes to its standard error.
func Stdout(t testing.TB, name string, args ...string) string {
	t.Helper()
	var stderr strings.Builder
	cmd := exec.Command(name, args...)
	cmd.Dir, cmd.Stderr = Root(), &stderr
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("%s %s: %v\n%s%s", name, strings.Join(args, " "), err, out, &stderr)
	}
	return string(out)
}

// NotShort skips a test under -short, which is the run with the race detector. It is for one that spends
// its time in other programs or in a vendor's compiler, where that sees nothing.
func NotShort(t testing.TB) {
	if testing.Short() {
		t.Skip("the run without -short has it")
	}
}

// Alone runs the calling test again in a process of its own, with env added, and reports
// whether this is that process. It is for what a process can do only once, or never undo.
func Alone(t *testing.T, env ...string) bool {
	t.Helper()
	const variable = "BACKPLANE_TEST_ALONE"
	if os.Getenv(variable) == t.Name() {
		return true
	}
	pattern := "^" + strings.ReplaceAll(regexp.QuoteMeta(t.Name()), "/", "$/^") + "$"
	cmd := exec.Command(Must(os.Executable()), "-test.v", "-test.short="+strconv.FormatBool(testing.Short()), "-test.run", pattern)
	cmd.Env = append(append(os.Environ(), env...), variable+"="+t.Name())
	if out, err := cmd.CombinedOutput(); err != nil || !strings.Contains(string(out), "--- PASS: "+t.Name()) {
		t.Errorf("in a process of its own: %v\n%s", err, out)
	}
	return false
}

// Link makes a link at path, and the folders above it.
func Link(t testing.TB, target, path string) {
	t.Helper()
	OK(t, os.MkdirAll(filepath.Dir(path), 0o777), os.Symlink(target, path))
}

// Build builds main packages of the checkout, without cgo, and returns their folder.
func Build(t testing.TB, packages ...string) string {
	t.Helper()
	dir := t.TempDir()
	Run(t, "env", append([]string{"CGO_ENABLED=0", "go", "build", "-ldflags=-s -w", "-o", dir + "/"}, packages...)...)
	return dir
}

// Write writes an executable file into a new folder, and returns its path.
func Write(t testing.TB, name, contents string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), name)
	OK(t, os.WriteFile(path, []byte(contents), 0o755))
	return path
}

// Overlay returns a flag that makes the go command see each of the sources at its path, whether or not a file is there.
func Overlay(t testing.TB, sources map[string]string) string {
	t.Helper()
	files := map[string]string{}
	for path, source := range sources {
		files[path] = Write(t, filepath.Base(path), source)
	}
	return "-overlay=" + Write(t, "overlay.json", string(Must(json.Marshal(map[string]any{"Replace": files}))))
}

// Compile compiles source, in the language of name's extension, and returns the
// path of the output, which is called output. It needs no checkout, which the GPU kit lacks.
func Compile(t testing.TB, name, source, output string, flags ...string) string {
	t.Helper()
	compiler := "cc"
	if strings.HasSuffix(name, ".cc") {
		compiler = "c++"
	}
	path := Write(t, name, source)
	output = filepath.Join(filepath.Dir(path), output)
	runIn(t, filepath.Dir(path), Tool(t, compiler), append([]string{"-Wall", "-Werror", "-fPIC", path, "-o", output}, flags...)...)
	return output
}

// Simulator returns a copy of a face of the simulated driver, so that it loads
// with a state of its own.
func Simulator(t testing.TB, face string) string {
	t.Helper()
	code, err := os.ReadFile(Path(t, "sim", face))
	OK(t, err)
	return Write(t, face, string(code))
}

// XLA returns the path of XLA's CPU plugin.
func XLA(t testing.TB) string {
	t.Helper()
	return Path(t, "xla", "pjrt/pjrt_cpu.so")
}

// OK ends the test at the first of errs that is not nil.
func OK(t testing.TB, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

// Must returns v, and panics on an error, for setting a test up.
func Must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// ErrOf drops a result.
func ErrOf[T any](_ T, err error) error { return err }

// Fails checks that err is want, if that is given, and that it has each of mentions.
func Fails(t testing.TB, err, want error, mentions ...string) {
	t.Helper()
	if err == nil || (want != nil && !errors.Is(err, want)) {
		t.Fatalf("got the error %v, want %v", err, want)
	}
	Contains(t, err.Error(), mentions...)
}

// Contains checks that text has each of mentions.
func Contains(t testing.TB, text string, mentions ...string) {
	t.Helper()
	for _, mention := range mentions {
		if !strings.Contains(text, mention) {
			t.Errorf("%q is missing from:\n%s", mention, text)
		}
	}
}

// Eventually waits, for limit at most, until happened returns true.
func Eventually(t testing.TB, limit time.Duration, what string, happened func() bool) {
	t.Helper()
	for deadline := time.Now().Add(limit); !happened(); time.Sleep(2 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("%s did not happen in %v", what, limit)
		}
	}
}

// Count returns how many entries a folder of /proc/self has, such as fd or task.
func Count(folder string) int { return len(Must(os.ReadDir("/proc/self/" + folder))) }

// FreeAddress returns a port at which nothing listens. It is on an address of loopback that nothing else
// is likely to use, so that no other program's connection takes the port meanwhile.
func FreeAddress(t testing.TB) string {
	listener := Must(net.Listen("tcp", "127.0.0.77:0"))
	OK(t, listener.Close())
	return listener.Addr().String()
}
