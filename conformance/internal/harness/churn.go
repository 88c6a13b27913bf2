package harness

import (
	"context"
	"errors"
	"os"
	"slices"
	"time"

	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/internal/load"
	"github.com/backplane/backplane/internal/sys/footprint"
	"github.com/backplane/backplane/sdk"
)

// gauge is a reading of one thing that a backend's process can leak.
type gauge struct {
	what  string
	value int64
	// noise is how much the value may grow in a round without counting.
	noise int64
}

// gauges measures the process that the backend runs in, after a round of the given number of cycles. The gauges are
// always in the same order.
func (t *Trial) gauges(cycles int64) []gauge {
	pid, in := os.Getpid(), footprint.Inside{}
	if process := load.ProcessOf(t.Subject.Backend); process == nil {
		in = footprint.Self()
	} else {
		var err error
		in, err = process.Measure(t.Ctx)
		if !errors.Is(err, sdk.ErrUnsupported) {
			check.OK(err)
		}
		pid = process.PID()
	}
	out := check.Get(footprint.Of(pid))
	// A cycle that is too costly to be run often has a compiler or a whole driver in it. Those keep
	// a little of everything, so only a large leak counts.
	heapNoise := int64(MemorySlack)
	if cycles >= enoughCycles {
		heapNoise = 20 * cycles
	}
	mallocNoise := heapNoise
	if t.Subject.Info.Library != "" { // A vendor's library has caches that take far longer than a case to level off.
		mallocNoise = max(heapNoise, 4<<10*cycles)
	}
	var free int64
	if t.Has(sdk.CapMemoryInfo) {
		free, _, _ = t.MemoryInfo() // A case of its own judges this call.
	}
	return []gauge{
		{"bytes of heap", in.Heap, heapNoise}, {"bytes of malloc's heap", in.Malloc, mallocNoise},
		{"goroutines", in.Goroutines, 0}, {"threads", out.Threads, 0}, {"descriptors", out.Descriptors, 0},
		{"resident bytes", out.Resident, max(mallocNoise, 4<<20)}, {"mapped bytes", out.Mapped, max(mallocNoise, 512<<10)},
		{"bytes of device memory", -free, 0}, {"bytes into the count of free memory", free, 0},
	}
}

// enoughCycles is how many cycles a round needs before a leak of a few bytes in each cycle stands out from the noise.
const enoughCycles = 100

// fewCycles is how many cycles a round has otherwise. That shows leaks of threads, descriptors and megabytes.
const fewCycles = 3

// cachedStacks is how many bytes of the stacks of ended threads glibc keeps mapped, for later threads.
const cachedStacks = 40 << 20

// lastThreads is how long Churn waits for one more thread to end.
const lastThreads = 100 * time.Millisecond

// Churn repeats a cycle of calls that should leave nothing behind, and fails the case if the backend leaks.
//
// Pools and caches grow for a while and then stop, and a leak never stops. So Churn runs the cycle in rounds, and reads
// the gauges after each. A gauge is cleared once it has stayed within its noise in two rounds. The case fails if a
// gauge has not been cleared after eleven.
func (t *Trial) Churn(cycle func()) { t.churn(t.Length(fewCycles, enoughCycles), cycle) }

// ChurnCostly is [Trial.Churn] for a cycle that is costly in the sense of [Trial.CostlyRounds].
func (t *Trial) ChurnCostly(cycle func()) { t.churn(t.costlyLength(fewCycles, enoughCycles), cycle) }

// churn is [Trial.Churn] with so many cycles in each round.
func (t *Trial) churn(length int, cycle func()) {
	cycles := int64(length)
	const rounds, quietRounds = 10, 2
	cycle()
	first := t.gauges(0)
	last, quiet, total := first, make([]int, len(first)), int64(0)
	index := func(what string) int { return slices.IndexFunc(first, func(g gauge) bool { return g.what == what }) }
	threads, mapped := index("threads"), index("mapped bytes")
	for round, suspects := 0, len(first); suspects > 0; round++ {
		for range cycles {
			cycle()
			t.Progress()
		}
		now := t.gauges(cycles)
		// On a busy machine, threads that have been told to end can wait for their turn for longer than a round lasts.
		for falling := round >= quietRounds; falling && now[threads].value > last[threads].value; {
			t.Pause(lastThreads)
			before := now[threads].value
			now = t.gauges(cycles)
			falling = now[threads].value < before
		}
		total += cycles
		for i, g := range now {
			if g.value-last[i].value <= g.noise {
				quiet[i]++
				if quiet[i] == quietRounds {
					suspects--
				}
			}
			check.That(round < rounds || quiet[i] >= quietRounds,
				"%d cycles leaked %d %s, and it does not level off", total, g.value-first[i].value, g.what)
		}
		// Each new thread also maps a stack, so a pool that still grows keeps other gauges from being cleared.
		mayBePool := quiet[threads] < quietRounds || (suspects > 0 && now[threads].value > last[threads].value)
		last = now
		if process := load.ProcessOf(t.Subject.Backend); process != nil && round >= quietRounds && mayBePool {
			t.crowd(process.PID())
			last = t.gauges(cycles)
			// The crowd's threads took the stacks that were cached, and the next round's threads may map them anew.
			last[mapped].value += cachedStacks
		}
	}
}

// crowd makes a plugin process serve many calls at once, until its number of threads stops rising.
//
// A server's pool of threads can grow by chance, one thread at a time, for far longer than a case lasts. Python's does
// on a busy machine, and that looks like a leak. After a crowd the pool has unused threads and stops growing, while a
// leak goes on.
func (t *Trial) crowd(pid int) {
	const calls, steady = 128, 200 * time.Millisecond
	t.Apart("making many calls at once", func(t *Trial) {
		s := t.Stream()
		t.Gate(s)
		// The waits are given up and not released, since they may fill a pool that has a limit.
		ctx, giveUp := context.WithCancel(t.Ctx)
		check.Together(1+calls, func(i int) {
			if i > 0 {
				_ = t.SyncStream(ctx, s) // Other cases judge a wait.
				return
			}
			defer giveUp()
			for before, now := int64(-1), int64(0); now > before && ctx.Err() == nil; {
				time.Sleep(steady)
				before, now = now, check.Get(footprint.Of(pid)).Threads
			}
		})
	})
}
