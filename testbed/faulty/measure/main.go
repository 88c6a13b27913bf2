// Command measure runs the conformance suite on each faulty backend, and says which case catches it first.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/backplane/backplane/conformance"
	"github.com/backplane/backplane/internal/load"
	"github.com/backplane/backplane/sdk/plugin"
	"github.com/backplane/backplane/testbed/faulty"
)

// envBug names the bug of a process that measure starts, and of the plugin process that such a process starts.
const envBug = "BACKPLANE_FAULTY_BUG"

// envLibrary gives such a process the C plugin that has its bug.
const envLibrary = "BACKPLANE_FAULTY_LIBRARY"

var (
	process  = flag.Bool("process", false, "run each backend only as a plugin process")
	brief    = flag.Bool("brief", false, "shorten the loops")
	bugNames = flag.String("bugs", "", "pick the bugs whose name matches this `regexp`")
	caseIDs  = flag.String("run", "", "pick the cases whose id matches this `regexp`")
	seed     = flag.Uint64("seed", 1, "the seed of the cases' random choices")
	timeout  = flag.Duration("timeout", conformance.DefaultTimeout, "how long a case may go without progress")
	parallel = flag.Int("parallel", 2, "how many backends to check at once")
)

// control is a correct backend. If the suite catches it, the machine is too busy for the other results to be trusted.
var control = faulty.Bug{Name: "no-bug"}

func main() {
	bugs := append([]faulty.Bug{control}, faulty.Bugs...)
	if i := slices.IndexFunc(bugs, func(b faulty.Bug) bool { return b.Name == os.Getenv(envBug) }); i >= 0 {
		plugin.ServeIfRequested(bugs[i].Provider())
		flag.Parse()
		check(bugs[i])
		return
	}
	flag.Parse()
	pattern := regexp.MustCompile(*bugNames)
	bugs = slices.DeleteFunc(bugs, func(b faulty.Bug) bool { return !pattern.MatchString(b.Name) })
	var planted, caught atomic.Int32
	var wg sync.WaitGroup
	slots := make(chan struct{}, *parallel)
	for _, bug := range bugs {
		slots <- struct{}{}
		wg.Go(func() {
			defer func() { <-slots }()
			by := checkModes(bug)
			if by != "" {
				fmt.Printf("caught %s: %s\n", bug.Name, by)
			} else {
				fmt.Printf("passed %s\n", bug.Name)
			}
			if bug.Name != control.Name {
				planted.Add(1)
				if by != "" {
					caught.Add(1)
				}
			}
		})
	}
	wg.Wait()
	fmt.Printf("%d of %d caught\n", caught.Load(), planted.Load())
}

// checkModes returns what caught the bug. Like "backplane conform", it follows the first mode with a brief run in a plugin process.
func checkModes(bug faulty.Bug) string {
	dir, err := os.MkdirTemp("", "faulty")
	if err != nil {
		log.Fatal(err)
	}
	defer os.RemoveAll(dir)
	var library string
	if bug.IsInC() {
		if library, err = bug.Build(dir); err != nil {
			log.Print(err)
			return ""
		}
	}
	by := checkApart(bug, library)
	if by != "" || *process {
		return by
	}
	by = checkApart(bug, library, "-process", "-brief")
	if by != "" {
		by = "in a plugin process, " + by
	}
	return by
}

// checkApart runs check with more flags in a process of its own, since a bug may crash it or leak, and returns what caught the bug.
func checkApart(bug faulty.Bug, library string, flags ...string) string {
	cmd := exec.Command("/proc/self/exe", slices.Concat(os.Args[1:], flags)...)
	cmd.Env = append(os.Environ(), envBug+"="+bug.Name, envLibrary+"="+library)
	out, err := cmd.Output()
	if exit, crashed := errors.AsType[*exec.ExitError](err); crashed {
		return fmt.Sprintf("a crash: %.100q", exit.Stderr)
	} else if err != nil {
		log.Fatal(err)
	}
	return strings.TrimSpace(string(out))
}

// check runs the suite on the bug's backend. At the first failure it prints that failure and ends the process.
func check(bug faulty.Bug) {
	provider := bug.Provider()
	switch {
	case bug.IsInC():
		provider = load.File(os.Getenv(envLibrary), *process).Provider(load.Options{})
	case *process:
		provider = load.Self(provider.Name).Provider(load.Options{})
	}
	_, err := conformance.Check(context.Background(), provider, &conformance.Options{
		Filter: regexp.MustCompile(*caseIDs), Seed: *seed, Timeout: *timeout, Brief: *brief,
		Finished: func(r conformance.Result) {
			if r.Status == conformance.Fail {
				fmt.Printf("%s: %.160q\n", r.ID, r.Detail)
				os.Exit(0)
			}
		},
	})
	if err != nil {
		fmt.Printf("it does not load: %v\n", err)
	}
}
