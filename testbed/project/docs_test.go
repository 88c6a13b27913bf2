package project_test

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	. "github.com/backplane/backplane/internal/testenv"
)

// readmeProgram gives the README's lines the names that they use.
const readmeProgram = `package main

import (
	"context"
	"fmt"

	"github.com/backplane/backplane/dlpack"
	"github.com/backplane/backplane/host"
	"github.com/backplane/backplane/plugins/cpu"
	"github.com/backplane/backplane/plugins/cuda"
	"github.com/backplane/backplane/plugins/hip"
	"github.com/backplane/backplane/sdk"
)

var goSource = sdk.Source{Format: sdk.FormatGo, Funcs: map[string]sdk.KernelFunc{"scale": func(w *sdk.Work) error {
	for i, end := w.Range(4096); i < end; i++ {
		sdk.BufferArg[float32](w, 0)[i] *= sdk.ScalarArg[float32](w, 1)
	}
	return nil
}}}

var cudaSource = sdk.Source{Format: sdk.FormatCUDA, Code: []byte(
	"extern \"C\" __global__ void scale(float *x, float a) { x[blockIdx.x * blockDim.x + threadIdx.x] *= a; }")}

func main() {
	ctx, data := context.Background(), append(make([]byte, 4*4095), 0, 0, 0x80, 0x3F)
	%s
	fmt.Printf("%%x %%v", data[4*4095:], err)
}`

func TestTheREADMEsCodeRuns(t *testing.T) {
	NotShort(t)
	_, code, _ := strings.Cut(string(Must(os.ReadFile(Root()+"/README.md"))), "```go\n")
	code, _, _ = strings.Cut(code, "```")
	Contains(t, Run(t, "env", "CGO_ENABLED=0", "go", "run", Write(t, "main.go", fmt.Sprintf(readmeProgram, code))), "00000040 <nil>") // 1.0 became 2.0.
}

func TestTheCodeOnCollectivesRuns(t *testing.T) {
	NotShort(t)
	Path(t, "nccl", "include/nccl.h") // Without it the simulator has no collectives.
	_, code, _ := strings.Cut(string(Must(os.ReadFile(Root()+"/docs/collectives.md"))), "```go\n")
	code, _, _ = strings.Cut(code, "```")
	const program = `package main

import (
	"context"
	"fmt"

	"github.com/backplane/backplane/collective"
	"github.com/backplane/backplane/dlpack"
	"github.com/backplane/backplane/host"
	"github.com/backplane/backplane/plugins/cuda"
)

func main() {
	ctx := context.Background()
	runtime, _ := host.New(host.WithLinked(cuda.Provider()))
	%s
	fmt.Println(group, err)
}`
	Contains(t, Run(t, "env", "CGO_ENABLED=0", "RANK=0", "WORLD_SIZE=1", "BACKPLANE_CUDA_LIBRARY="+Path(t, "sim", "libcuda.so.1"),
		"go", "run", Write(t, "main.go", fmt.Sprintf(program, strings.ReplaceAll(code, "\nerr = stream.Sync", "\nfmt.Print(err)\nerr = stream.Sync")))), "<nil>rank 0 of 1 on cuda:0 <nil>")
}

// A line of the page that prints has its output in a comment.
func TestTheCodeOnKernelsRuns(t *testing.T) {
	NotShort(t)
	page := string(Must(os.ReadFile(Root() + "/docs/kernels.md")))
	var declarations, statements, want string
	for _, block := range regexp.MustCompile("(?s)```go\n(.*?)```").FindAllStringSubmatch(page, -1) {
		if strings.HasPrefix(block[1], "func ") {
			declarations += block[1]
		} else {
			statements += block[1]
		}
	}
	for _, line := range regexp.MustCompile(`(?m)^(?:show|fmt.Println)\(.* // (.*\n)`).FindAllStringSubmatch(statements, -1) {
		want += line[1]
	}
	program := strings.NewReplacer("DECLARATIONS", declarations, "STATEMENTS", statements).Replace(string(Must(os.ReadFile("testdata/kernels.go.txt"))))
	got := Run(t, "env", "CGO_ENABLED=0", "BACKPLANE_CUDA_LIBRARY="+Path(t, "sim", "libcuda.so.1"), "go", "run", Write(t, "main.go", program))
	if want == "" || got != want+want {
		t.Errorf("linked and then isolated, it printed:\n%s\nThe page says:\n%s", got, want)
	}
}

func TestLinksLeadSomewhere(t *testing.T) {
	link, code := regexp.MustCompile(`\]\(([^)#:]*)(?:#([^)]*))?\)`), regexp.MustCompile("(?s)```.*?```")
	heading, dropped := regexp.MustCompile(`(?m)^#+ (.*)`), regexp.MustCompile(`[^\w -]`)
	hasHeading := func(path, anchor string) bool {
		return slices.ContainsFunc(heading.FindAllStringSubmatch(string(Must(os.ReadFile(path))), -1), func(h []string) bool {
			return strings.ReplaceAll(dropped.ReplaceAllString(strings.ToLower(h[1]), ""), " ", "-") == anchor
		})
	}
	for _, page := range append(Must(filepath.Glob(Root()+"/docs/*.md")), Root()+"/README.md") {
		for _, match := range link.FindAllStringSubmatch(code.ReplaceAllString(string(Must(os.ReadFile(page))), ""), -1) {
			target := filepath.Join(filepath.Dir(page), cmp.Or(match[1], filepath.Base(page)))
			if _, err := os.Stat(target); err != nil {
				t.Errorf("%s: %v", filepath.Base(page), err)
			} else if match[2] != "" && !hasHeading(target, match[2]) {
				t.Errorf("%s: %s has no heading for #%s", filepath.Base(page), match[1], match[2])
			}
		}
	}
}
