// Package model_test runs random programs beside a model of what their memory must hold.
//
// A program is several workers on one device, each on a goroutine with buffers of its own. They mix captures, pools,
// Resize, closed streams, failed work and losses. Every read must give the model's words or an error, and only
// failed work, a loss or a broken rule excuses an error.
package model_test

import (
	"flag"
	"fmt"
	"os"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/backplane/backplane/host"
	. "github.com/backplane/backplane/internal/testenv"
	"github.com/backplane/backplane/plugins/cpu"
	"github.com/backplane/backplane/sdk"
	"github.com/backplane/backplane/sdk/plugin"
)

var programs = flag.Int("programs", 48, "how many programs to run in each mode")

const workers, steps = 3, 150

var backend = cpu.Provider(cpu.WithModule("model", map[string]sdk.KernelFunc{
	"increment": func(w *sdk.Work) error {
		for i := range sdk.BufferArg[uint32](w, 0) {
			sdk.BufferArg[uint32](w, 0)[i]++
		}
		return nil
	},
	"mark":  func(w *sdk.Work) error { sdk.BufferArg[uint32](w, 0)[0] = mark; return nil },
	"spoil": func(w *sdk.Work) error { sdk.BufferArg[uint32](w, 0)[0] = 0xBAD; return os.ErrInvalid },
	"fault": func(*sdk.Work) error { return sdk.Errorf(sdk.ErrDeviceLost, "planned") },
}))

func TestMain(m *testing.M) {
	plugin.ServeIfRequested(backend)
	os.Exit(m.Run())
}

// program is what the workers of one run share.
type program struct {
	runtime *host.Runtime
	// fails and loses say whether the workers may queue work that fails, and work that loses the device.
	fails, loses bool
	losses       atomic.Int32
	reads        *readCounts
}

// readCounts counts the reads that gave words, and those that were rightly refused.
type readCounts struct{ right, refused atomic.Int64 }

func TestEveryReadGivesTheModelsWordsOrAnError(t *testing.T) {
	for mode, option := range map[string]host.Option{"linked": host.WithLinked(backend), "isolated": host.WithIsolated(backend)} {
		var reads readCounts
		ran := 0
		for seed := range uint64(*programs) {
			t.Run(fmt.Sprint(mode, "/", seed), func(t *testing.T) {
				p := &program{runtime: Must(host.New(option, host.WithSearchPath())), fails: seed%4 > 0, loses: seed%4 == 3, reads: &reads}
				var running sync.WaitGroup
				for number := range uint64(workers) {
					running.Go(func() { newWorker(t, p, seed, number).run() })
				}
				running.Wait()
				OK(t, p.runtime.Close())
				ran++
			})
		}
		if t.Logf("%s: %d reads were right, and %d refused", mode, reads.right.Load(), reads.refused.Load()); ran > 10 &&
			min(reads.right.Load(), reads.refused.Load()) < int64(ran) {
			t.Error("the programs read too little to prove anything")
		}
	}
}
