package engine_test

import (
	"cmp"
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/backplane/backplane/blas"
	"github.com/backplane/backplane/dlpack"
	"github.com/backplane/backplane/host"
	. "github.com/backplane/backplane/internal/testenv"
	"github.com/backplane/backplane/sdk"
)

// An error is the one way back from a library call that needs no vendor's library. So "echo" tells its
// arguments that way, in Go and in C.
func echo(int) (sdk.HostFuncs, error) {
	calls := 0
	return sdk.HostFuncs{Funcs: map[string]sdk.HostFunc{
		"echo": func(c *sdk.HostCall) error {
			calls++
			return fmt.Errorf("call %d in %d: %d bytes at %d, null %d, %d, %d", calls, os.Getpid(), c.Args[0].Size, c.Args[0].Address,
				c.Args[1].Address,
				sdk.HostValue[int16](c.Args[2]), sdk.HostValue[[3]int64](c.Args[3])[2])
		},
		"panic": func(c *sdk.HostCall) error { return fmt.Errorf("%v", c.Args[0]) },
	}}, nil
}

const echoInC = `
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
struct triple { long at[3]; };
int bp_host_open(bp_host_call *c) { return !(c->state = calloc(1, sizeof(int))); }
int bp_host_close(bp_host_call *c) { free(c->state); return remove(CLOSED); }
int echo(bp_host_call *c) {
  return snprintf(c->message, sizeof c->message, "call %d in %d: %ld bytes at %lu, null %lu, %d, %ld",
                  ++*(int *)c->state, getpid(), c->sizes[0],
                  BP_HOST_ARG(c, 0, size_t), BP_HOST_ARG(c, 1, size_t), BP_HOST_ARG(c, 2, short), BP_HOST_ARG(c, 3, struct triple).at[2]);
}`

func hostLibrary(t *testing.T, code string, flags ...string) sdk.Source {
	header := Must(os.ReadFile(hostHeader))
	return sdk.Source{Format: sdk.FormatHostLibrary,
		Code: Must(os.ReadFile(Compile(t, "calls.c", string(header)+code, "calls.so", append(flags, "-shared")...)))}
}

var echoInGo = sdk.Source{Format: sdk.FormatHostBuiltin, Code: []byte("echo")}

func TestALibraryCallGetsItsArgumentsWhereTheBackendRuns(t *testing.T) {
	on(t, cpuAndGPUs, func(t *testing.T, s *host.Stream) {
		closed, b := Write(t, "open", ""), Must(s.Alloc(64))
		for _, src := range []sdk.Source{echoInGo, echoInGo, hostLibrary(t, echoInC, fmt.Sprintf("-DCLOSED=%q", closed))} {
			m := Must(s.Device().LoadModule(t.Context(), src))
			k := Must(m.Kernel("echo", sdk.In(dlpack.Uint8), sdk.In(dlpack.Uint8), sdk.Value(dlpack.Int16), sdk.Struct(24)))
			for call := 1; call <= 2; call++ {
				err := s.Launch(k, host.Geometry{}, b.Span(8, 5).Arg(), host.Null(), host.Scalar(int16(-3)), host.Struct([3]int64{1, 2, 77}))
				err = cmp.Or(err, s.Synchronize(t.Context()))
				Fails(t, err, sdk.ErrWorkFailed, fmt.Sprintf("call %d in", call),
					fmt.Sprintf("5 bytes at %d, null 0, -3, 77", Must(b.DeviceAddress(t.Context()))+8))
				if here := fmt.Sprintf(" in %d:", os.Getpid()); strings.Contains(err.Error(), here) != (s.Device().Info().Mode == host.Linked) {
					t.Errorf("it ran in the wrong process: %v", err)
				}
			}
			OK(t, m.Close())
		}
		Eventually(t, time.Minute, "bp_host_close", func() bool { return ErrOf(os.Stat(closed)) != nil })
	})
}

func TestALibraryThatPanicsOrDoesNotLoad(t *testing.T) {
	needed := Compile(t, "gone.c", "int gone;", "libgone.so", "-shared", "-Wl,-soname,libgone.so")
	whole := hostLibrary(t, "")
	bad := map[string]sdk.Source{
		"libgone.so": hostLibrary(t, "extern int gone; int *p = &gone;", needed),
		"no licence": hostLibrary(t, `int bp_host_open(bp_host_call *c) { __builtin_strcpy(c->message, "no licence"); return 1; }`),
		"cut short":  {Format: whole.Format, Code: whole.Code[:len(whole.Code)/2]},
		"echo]":      {Format: sdk.FormatHostBuiltin, Code: []byte("other")},
	}
	on(t, cpuAndGPUs, func(t *testing.T, s *host.Stream) {
		Fails(t, cmp.Or(s.Launch(kernel(t, s, echoInGo, "panic"), host.Geometry{}), s.Synchronize(t.Context())), sdk.ErrWorkFailed, "panic",
			"index out of range")
		for mention, src := range bad {
			Fails(t, ErrOf(s.Device().LoadModule(t.Context(), src)), sdk.ErrCompile, mention)
		}
		Fails(t, ErrOf(Must(s.Device().LoadModule(t.Context(),
			hostLibrary(t, echoInC, `-DCLOSED="/nonexistent"`, "-Dbp_host_close=unused"))).Kernel("getpid")), sdk.ErrNotFound)
		usable(t, s)
	})
}

func TestLayersSeeLibraryCallsAndProducts(t *testing.T) {
	for _, target := range []string{"cpu isolated", "cuda"} {
		t.Run(target, func(t *testing.T) {
			var races []host.Race
			trace := t.TempDir() + "/trace.json"
			t.Setenv("BACKPLANE_TRACE", trace)
			t.Cleanup(func() { // It runs after the runtime has closed, which finishes the trace.
				if !t.Skipped() {
					Contains(t, string(Must(os.ReadFile(trace))), "bp_fill", "gemm")
				}
			})
			s := open(t, target, host.WithRaceChecker(func(r host.Race) { races = append(races, r) }))
			other, library := Must(s.Device().NewStream(nil)), Must(blas.Open(t.Context(), s.Device()))
			fill := kernel(t, s, sdk.Source{Format: sdk.FormatHostBuiltin, Code: []byte("backplane-probes")}, "bp_fill", sdk.Out(dlpack.Float32),
				sdk.Struct(4))
			a, c := Must(s.NewTensor(dlpack.Float32, 2, 2)), Must(s.NewTensor(dlpack.Float32, 2, 2))
			OK(t, s.Launch(fill, host.Geometry{}, a.Arg(), host.Struct(float32(2))), library.Gemm(s, false, false, 1, a, a, 0, c),
				s.Synchronize(t.Context()))
			OK(t, library.Gemm(s, false, false, 1, a, a, 0, c), other.Launch(fill, host.Geometry{}, a.Arg(), host.Struct(float32(2))))
			if len(races) != 1 {
				t.Fatalf("got the races %v", races)
			}
			Contains(t, races[0].String(), "bp_fill", "gemm")
		})
	}
}
