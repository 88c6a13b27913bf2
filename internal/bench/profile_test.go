package bench_test

import (
	"os"
	"testing"

	"github.com/backplane/backplane/internal/bench"
	"github.com/backplane/backplane/internal/load"
	. "github.com/backplane/backplane/internal/testenv"
	"github.com/backplane/backplane/plugins/cuda"
)

// BenchmarkCUDA is for profiling the operations, on BACKPLANE_CUDA_LIBRARY or else
// the simulator.
func BenchmarkCUDA(b *testing.B) {
	const library = "BACKPLANE_CUDA_LIBRARY"
	if os.Getenv(library) == "" {
		b.Setenv(library, Simulator(b, "libcuda.so.1"))
	}
	s := Must(bench.Open(b.Context(), load.Linked(cuda.Provider()), load.Options{}, "cuda:0"))
	defer s.Close()
	for _, op := range Must(s.Ops()) {
		b.Run(op.Name, func(b *testing.B) {
			b.ReportAllocs()
			Must(op.Run(b.N))
		})
	}
}
