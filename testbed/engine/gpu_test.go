//go:build gpu

package engine_test

import (
	_ "embed"
	"testing"

	"github.com/backplane/backplane/dlpack"
	"github.com/backplane/backplane/host"
	. "github.com/backplane/backplane/internal/testenv"
	"github.com/backplane/backplane/sdk"
)

//go:embed together.cu
var together string

const (
	hostHeader   = "backplane_host.h"
	faults       = 200
	durableBytes = 32 << 30
)

func findDriver(t testing.TB, _ string) { t.Setenv("BACKPLANE_HIP_LIBRARY", "./libamdhip64.so") }

func torchrun(t testing.TB) string { return Tool(t, "torchrun") }

// rankTargets leaves out HIP, which has no RCCL here.
var rankTargets = []string{"cuda", "cuda isolated"}

func TestBlocksWorkTogether(t *testing.T) {
	on(t, []string{"cuda", "cuda isolated"}, func(t *testing.T, s *host.Stream) {
		m, device := Must(s.Device().LoadModule(t.Context(), source(together))), s.Device().Info().Properties
		find := func(name string) *host.Kernel { return Must(m.Kernel(name, sdk.InOut(dlpack.Uint32))) }
		counts := func() *host.Buffer {
			b := Must(s.Alloc(8))
			OK(t, s.Fill(b, 0))
			return b
		}

		units, _ := device.Int(sdk.PropComputeUnits)
		k, g, b := find("whole_grid"), grid(1, 128), counts()
		blocks := uint32(units * Must(k.Info(t.Context(), g)).BlocksPerUnit)
		g.Grid.X, g.Attributes.Cooperative = blocks, true
		OK(t, s.Replay(Must(s.Capture(func() error { return s.Launch(k, g, b.Arg()) }))))
		holds(t, s, b, blocks, blocks)

		if has, _ := device.Int(sdk.PropClusterLaunch); has == 0 {
			t.Skip("needs a GPU with clusters and dependent launches")
		}
		g, b = grid(8, 1), counts()
		g.Attributes.Cluster.X = 4
		OK(t, s.Launch(find("clusters"), g, b.Arg()))
		holds[uint32](t, s, b, 8*4, 8*3)

		g, b = grid(1, 1), counts()
		OK(t, s.Launch(find("early"), g, b.Arg()))
		g.Attributes.Dependent = true
		OK(t, s.Launch(find("late"), g, b.Arg()))
		holds[uint32](t, s, b, 5, 6)
	})
}
