package project_test

import (
	"fmt"
	"net"
	"os"
	"os/exec"
	"sync"
	"testing"

	. "github.com/backplane/backplane/internal/testenv"
)

func TestAllReduce(t *testing.T) {
	NotShort(t)
	Path(t, "nccl", "include/nccl.h") // Without it the simulator has no collectives.
	program := Build(t, "./examples/allreduce") + "/allreduce"
	host, port, _ := net.SplitHostPort(FreeAddress(t))
	run := func(rank, localRank int, driver string, args ...string) (string, error) {
		cmd := exec.Command(program, args...)
		cmd.Env = append(os.Environ(), fmt.Sprint("RANK=", rank), fmt.Sprint("LOCAL_RANK=", localRank), "WORLD_SIZE=3", "MASTER_ADDR="+host,
			"MASTER_PORT="+port,
			"BACKPLANE_CUDA_LIBRARY="+Path(t, "sim", driver), "BACKPLANE_SANITIZE=1")
		out, err := cmd.CombinedOutput()
		return string(out), err
	}
	var ranks sync.WaitGroup
	for rank, device := range []string{"cuda:0", "cuda:1", "cuda:0"} {
		ranks.Go(func() {
			out, err := run(rank, rank%2, "libcuda.so.1", fmt.Sprint("-isolate=", rank == 1), "cuda")
			if want := fmt.Sprintf("rank %d of 3 on %s (simulator, NCCL 0.0.0): the split product is right, and matches one device's\n", rank,
				device); out != want || err != nil {
				t.Errorf("%v: %s", err, out)
			}
		})
	}
	ranks.Wait()

	fails := func(want string, rank int, args ...string) {
		out, err := run(rank, rank, "libcuda.so.1", args...)
		Fails(t, err, nil)
		Contains(t, out, want)
	}
	fails("did not come", 0, "-timeout", "100ms", "cuda")
	fails("RANK", 3, "cuda")
	fails("the backend has 2 device(s)", 2, "cuda")
	fails("no collectives", 1, "cpu")
}
