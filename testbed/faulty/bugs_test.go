package faulty

import (
	"context"
	"os"
	"regexp"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/backplane/backplane/conformance"
	"github.com/backplane/backplane/internal/load"
	. "github.com/backplane/backplane/internal/testenv"
	"github.com/backplane/backplane/sdk"
	"github.com/backplane/backplane/sdk/plugin"
)

// The suite tries a fault in a plugin process before it makes one in a library.
func TestMain(m *testing.M) {
	plugin.ServeIfRequested()
	os.Exit(m.Run())
}

// check runs only the cases with those ids on the bug's backend.
func check(t *testing.T, b Bug, opts conformance.Options, ids ...string) []conformance.Result {
	provider := b.Provider()
	if b.IsInC() {
		Tool(t, "cc")
		provider = load.File(Must(b.Build(t.TempDir())), false).Provider(load.Options{})
	} else if dependency, file := b.base.library(); dependency != "" {
		Path(t, dependency, file)
	}
	opts.Filter = regexp.MustCompile("^(" + strings.Join(ids, "|") + ")$")
	return Must(conformance.Check(t.Context(), provider, &opts)).Cases
}

func TestTheListIsWellFormed(t *testing.T) {
	seen := map[string]bool{}
	for _, b := range Bugs {
		if !regexp.MustCompile(`^[a-z0-9]+(-[a-z0-9]+)+$`).MatchString(b.Name) || !strings.HasSuffix(b.What, ".") {
			t.Errorf("%q needs a name of words joined by '-', and a sentence", b.Name)
		}
		if slices.ContainsFunc(slices.Concat(b.caughtBy, b.setUpBy), func(id string) bool { return conformance.RuleOf(id) == "" }) {
			t.Errorf("%s names a case that the suite lacks", b.Name)
		}
		unique := []string{b.Name, b.What}
		if b.aimed {
			unique = append(unique, b.caughtBy...) // Each aimed bug proves a case of its own.
		}
		for _, text := range unique {
			if seen[text] {
				t.Errorf("%s repeats %q of another bug", b.Name, text)
			}
			seen[text] = true
		}
	}
}

// A case's failure shows nothing about a bug if the case also fails without the bug. The tests of the other bases run
// the whole suite on them.
func TestTheCasesPassWithoutABug(t *testing.T) {
	for _, correct := range []Bug{{}, {base: theCPlugin}} {
		var ids []string
		for _, b := range Bugs {
			if b.base == correct.base && (b.aimed || !testing.Short()) {
				ids = append(ids, b.caughtBy...)
			}
		}
		for _, result := range check(t, correct, conformance.Options{Brief: true}, ids...) {
			if result.Status == conformance.Fail {
				t.Errorf("got %+v", result)
			}
		}
	}
}

// Each bug runs in a process of its own, because a bug may leak or leave threads blocked, and the suite measures the whole
// process. The tests of cmd/backplane add plugins that crash and that freeze.
func TestEveryBugIsCaught(t *testing.T) {
	// A case that fails spends most of its time asleep, waiting for what does not happen. So many run at once.
	slots := make(chan struct{}, 16)
	var wg sync.WaitGroup
	for _, b := range Bugs {
		slots <- struct{}{}
		wg.Go(func() {
			defer func() { <-slots }()
			t.Run(b.Name, func(t *testing.T) { testCaught(t, b) })
		})
	}
	wg.Wait()
}

func testCaught(t *testing.T, b Bug) {
	if len(b.caughtBy) == 0 {
		t.Skip("no case is known to catch the bug")
	}
	if !b.aimed || b.Name == "read-is-copy-and-wait" {
		NotShort(t) // The race detector runs with -short. That one bug is a data race, as many blind ones are.
	}
	if !Alone(t) {
		return
	}
	for _, id := range b.caughtBy {
		result := catch(t, b, id)
		if result.Detail == "needs large-memory" {
			continue // The machine has no room for an allocation past 4 GiB.
		}
		if result.Status != conformance.Fail || timedOut(result) != b.hanging || strings.HasPrefix(result.Detail, "panic") {
			t.Errorf("got %+v", result)
		}
	}
}

func timedOut(result conformance.Result) bool { return strings.HasPrefix(result.Detail, "timed out") }

// catch runs one case on the bug's backend, and returns the result.
//
// On a very busy machine, work that ignores its stream can be too slow to overtake, and a short timeout can end a case that
// would not hang. So catch tries a few more times, each with a longer timeout.
func catch(t *testing.T, b Bug, id string) (result conformance.Result) {
	timeout := conformance.DefaultTimeout
	if b.hanging {
		timeout = 2 * time.Second
	}
	start := time.Now()
	for range 5 {
		results := check(t, b, conformance.Options{Timeout: timeout}, append([]string{id}, b.setUpBy...)...)
		result = results[len(results)-1]
		if (result.Status != conformance.Pass && timedOut(result) == b.hanging) || time.Since(start) > time.Minute {
			break
		}
		timeout *= 2
	}
	return result
}

// A correct backend may be slow, above all on a busy machine. Here the case takes longer than the timeout, and no step does.
func TestASlowBackendDoesNotTimeOut(t *testing.T) {
	NotShort(t)
	const timeout = 5 * time.Second
	slow := Bug{plant: func(f *hooks, d device) {
		var reads atomic.Int64
		f.read = func(ctx context.Context, s sdk.Stream, dst []byte, src sdk.Region) error {
			if reads.Add(1) <= 60 {
				time.Sleep(timeout / 50)
			}
			return d.Read(ctx, s, dst, src)
		}
	}}
	result := check(t, slow, conformance.Options{Timeout: timeout}, "backend.strided.regular")[0]
	if result.Status != conformance.Pass || result.Seconds < timeout.Seconds() {
		t.Errorf("got %+v", result)
	}
}

func TestARandomProgramIsShrunkAndNamesItsSeed(t *testing.T) {
	fillsWithZeros := Bug{plant: editFill(func(c *fillCall) { c.pattern = 0 })}
	result := check(t, fillsWithZeros, conformance.Options{Timeout: time.Minute}, "host.program.streams")[0]
	Contains(t, result.Detail, "of seed 0, shrunk to 1 steps", "fill")
}

func TestRandomProgramsFindAnIgnoredWait(t *testing.T) {
	result := check(t, Bug{plant: ignoreWaits}, conformance.Options{Timeout: time.Minute}, "host.program.streams")[0]
	if result.Status != conformance.Fail {
		t.Errorf("got %+v", result)
	}
}
