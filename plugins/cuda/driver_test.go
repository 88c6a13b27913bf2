package cuda_test

// These are the habits of real drivers and devices, as the simulator models them.

import (
	"bytes"
	"os"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/backplane/backplane/host"
	. "github.com/backplane/backplane/internal/testenv"
	"github.com/backplane/backplane/internal/testenv/suite"
	"github.com/backplane/backplane/plugins/cuda"
	"github.com/backplane/backplane/sdk"
)

func kernel(t *testing.T, d *host.Device, source string) *host.Kernel {
	return Must(Must(d.LoadModule(t.Context(), sdk.Source{Format: sdk.FormatCUDA, Code: []byte(source)})).Kernel("k"))
}

func withShared(bytes uint32) host.Geometry {
	g := host.Threads(1)
	g.SharedBytes = bytes
	return g
}

func TestStaticAndDynamicSharedMemoryAddUp(t *testing.T) {
	d := simulate(t, "").device("cuda")
	k, s := kernel(t, d, `extern "C" __global__ void k() { __shared__ char a[128]; }`), d.DefaultStream()
	const most = 227<<10 - 128
	OK(t, s.Launch(k, withShared(48<<10)), s.Launch(k, withShared(most)))
	Fails(t, s.Launch(k, withShared(most+1)), sdk.ErrInvalidArgument, "launch k", strconv.Itoa(most)+" bytes")
}

func TestALaunchLeavesTheSharedMemoryLimitAlone(t *testing.T) {
	sim := simulate(t, "13000")
	d := sim.device("cuda")
	k := kernel(t, d, `extern "C" __global__ void k() {}`)
	// With the launch as its only call, no stream can lower the limit for another.
	if n := sim.calls(func() { OK(t, d.DefaultStream().Launch(k, withShared(64<<10))) }); n != 1 {
		t.Errorf("the launch made %d calls", n)
	}
	var wg sync.WaitGroup
	for _, size := range []uint32{64 << 10, 200 << 10} {
		s := Must(d.NewStream(nil))
		wg.Go(func() {
			for range 200 {
				if err := s.Launch(k, withShared(size)); err != nil {
					t.Error(err)
				}
			}
		})
	}
	wg.Wait()
}

func TestPeerCopiesAreDirectWhereTheyCanBe(t *testing.T) {
	for setting, staged := range map[string]int{"PEERS=1": 0, "PEERS=0": 4} {
		sim := simulate(t, "", setting)
		from, to := sim.device("cuda:0"), sim.device("cuda:1")
		// Durable memory is descriptor-backed.
		for _, src := range []*host.Buffer{Must(from.Alloc(4)), Must(Must(from.AllocDurable(4)).Attach(from))} {
			OK(t, from.DefaultStream().Fill(src, 7), from.Synchronize(t.Context()))
			for _, dst := range []*host.Buffer{Must(to.Alloc(4)), Must(Must(to.AllocDurable(4)).Attach(to))} {
				got := make([]byte, 4)
				OK(t, to.DefaultStream().CopyPeer(t.Context(), dst, src), to.DefaultStream().Download(t.Context(), got, dst))
				if !bytes.Equal(got, []byte{7, 7, 7, 7}) {
					t.Errorf("with %s the copy gave %v", setting, got)
				}
			}
		}
		if n := sim.count("staged_copies"); n != staged {
			t.Errorf("with %s, %d copies went through the host", setting, n)
		}
	}
}

func TestADeviceWithoutRegistrationOrIPCHasFewerCapabilities(t *testing.T) {
	full := simulate(t, "").device("cuda").Info().Capabilities
	lacking := full &^ simulate(t, "", "TEGRA=1").device("cuda").Info().Capabilities
	if lacking != sdk.CapPinnedMemory|sdk.CapSharedMemory|sdk.CapSharedEvents|sdk.CapDurableMemory {
		t.Errorf("it lacks %v", lacking)
	}
	suite.Briefly(t, cuda.Provider())
}

// cuda.h says of each such error that the process must be relaunched.
func TestEveryErrorThatPoisonsTheProcessLosesTheDevice(t *testing.T) {
	header := Must(os.ReadFile(Path(t, "cuda13", "targets/*/include/cuda.h")))
	var found []int
	for _, match := range regexp.MustCompile(`(?s)/\*\*((?:[^*]|\*[^/])*)\*/\s*CUDA_ERROR_\w+\s*= (\d+)`).FindAllSubmatch(header, -1) {
		if !strings.Contains(string(match[1]), "relaunched") {
			continue
		}
		code, sim := Must(strconv.Atoi(string(match[2]))), simulate(t, "")
		d := sim.device("cuda")
		sim.faulted, found = true, append(found, code)
		sim.count("inject_fault", uintptr(code))
		Fails(t, d.Synchronize(t.Context()), sdk.ErrDeviceLost)
	}
	if len(found) < 12 {
		t.Errorf("the header was understood to list only %v", found)
	}
}

func TestAStubIsNamedAsOne(t *testing.T) {
	stub := Path(t, "cuda", "targets/*/lib/stubs/libcuda.so")
	if Alone(t) { // It would stay loaded as libcuda.so.1.
		Fails(t, ErrOf(cuda.Provider(cuda.WithLibrary(stub)).New().Describe(t.Context())), sdk.ErrUnavailable, stub, "toolkit's stub")
	}
}
