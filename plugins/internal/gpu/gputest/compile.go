package gputest

import (
	"fmt"
	"os"
	"testing"

	"github.com/backplane/backplane/internal/testenv"
	"github.com/backplane/backplane/sdk"
)

// Compiles checks that a vendor's real compiler takes two kinds of source: templates whose headers are in memory, and
// the kernels of the Llama example. The simulator's compiler might accept those where a real one does not.
func Compiles(t *testing.T, compile func(sdk.Source) ([]byte, error)) {
	templated := sdk.Source{
		Code: []byte("#include \"deep/outer.h\"\n" +
			"namespace ns { template <class T, int N> __global__ void store(T *out) { *out = BASE + N; } }"),
		Headers: map[string][]byte{"deep/outer.h": []byte(`#include "base.h"`), "base.h": []byte("\uFEFF#define BASE 1\r\n")},
		Names:   []string{"ns::store<float, 4>"},
	}
	testenv.Contains(t, string(testenv.Must(compile(templated))), "_ZN2ns5storeIfLi4EEEvPT_")
	templated.Names = []string{"ns::other<1>"}
	testenv.Fails(t, testenv.ErrOf(compile(templated)), sdk.ErrCompile, "other")

	llama := testenv.Must(os.ReadFile(testenv.Root() + "/examples/llama/kernels.cu"))
	for weight, pack := range map[string]int{"float32": 1, "float16": 8, "bfloat16": 8} {
		options := []string{"-DWEIGHT=" + weight, fmt.Sprint("-DPACK=", pack),
			"-DHEAD=64", "-DCHUNK=256", "-DPAIRS=4", "-DTHREADS=256", "-DMOST_THREADS=1024"}
		testenv.Contains(t, string(testenv.Must(compile(sdk.Source{Code: llama, Options: options}))), "matvec")
	}
}
