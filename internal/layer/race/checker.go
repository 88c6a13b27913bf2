// Package race is a layer over a device that reports accesses from different
// streams with no ordering between them. It reasons from the calls alone, so it
// finds a race whether or not this run lost it.
package race

import (
	"fmt"
	"maps"
	"runtime"
	"slices"
	"strings"
	"sync"

	"github.com/backplane/backplane/sdk"
)

// Access is one side of a race.
type Access struct {
	// Op is the operation, and Site the file and line that called it.
	Op, Site string
	// Stream says where its stream was made.
	Stream string
	Writes bool
}

// Report is a pair of accesses to the same bytes, the earlier call first.
type Report struct {
	First, Second Access
	Bytes         int64
}

// clock counts, for each timeline, the operations that something comes after.
type clock map[*timeline]uint64

func (c clock) join(other clock) {
	for t, n := range other {
		c[t] = max(c[t], n)
	}
}

// timeline is a stream, or a stream's part in one capture.
type timeline struct {
	name  string
	clock clock
}

func newTimeline(name string) *timeline { return &timeline{name, clock{}} }

// Checker is shared by the devices of a runtime, whose streams wait for each other.
type Checker struct {
	report func(Report)

	mu sync.Mutex
	// host is what the program has waited for. All later work comes after it.
	host     clock
	reported map[[2]string]bool
}

// New returns a checker that reports each pair of call sites once.
func New(report func(Report)) *Checker {
	return &Checker{report: report, host: clock{}, reported: map[[2]string]bool{}}
}

// touch is an access to some memory.
type touch struct {
	Access
	in     *history
	region sdk.Region
	by     *timeline
	at     uint64
}

// history holds a device's touches that later work may not be ordered after.
type history map[sdk.Memory][]touch

func overlap(a, b sdk.Region) int64 {
	return min(a.Offset+a.Size, b.Offset+b.Size) - max(a.Offset, b.Offset)
}

// check adds one operation of t. A capture passes scratch to keep its touches
// apart. It needs the lock, and returns the new races.
func (c *Checker) check(t *timeline, touches []touch, scratch *history) (races []Report) {
	t.clock[t]++
	for _, now := range touches {
		h := now.in
		if scratch != nil {
			h = scratch
		}
		now.by, now.at, now.Stream = t, t.clock[t], t.name
		earlier := slices.DeleteFunc((*h)[now.region.Memory], func(old touch) bool {
			if old.at <= c.host[old.by] {
				return true
			}
			shared, sites := overlap(old.region, now.region), [2]string{old.Site, now.Site}
			if old.at <= t.clock[old.by] {
				// Whatever races with old then races with this one too.
				return shared == old.region.Size && (now.Writes || !old.Writes)
			}
			if shared > 0 && (old.Writes || now.Writes) && !c.reported[sites] {
				c.reported[sites] = true
				races = append(races, Report{old.Access, now.Access, shared})
			}
			return false
		})
		(*h)[now.region.Memory] = append(earlier, now)
	}
	return races
}

// snapshot returns what an event recorded on t now stands for. It needs the lock.
func (t *timeline) snapshot() clock { return maps.Clone(t.clock) }

const module = "github.com/backplane/backplane/"

// callSite returns the innermost caller outside Backplane, or "" on one of its own goroutines.
func callSite() string {
	var callers [32]uintptr
	for frames, more := runtime.CallersFrames(callers[:runtime.Callers(2, callers[:])]), true; more; {
		var f runtime.Frame
		f, more = frames.Next()
		if !slices.ContainsFunc([]string{module + "host.", module + "internal/", "runtime.", "sync."}, func(prefix string) bool {
			return strings.HasPrefix(f.Function, prefix)
		}) {
			return fmt.Sprintf("%s:%d", f.File, f.Line)
		}
	}
	return ""
}
