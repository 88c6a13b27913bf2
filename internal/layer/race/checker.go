// Package race is a layer over a device that reports accesses from different
// streams with no ordering between them. It reasons from the calls alone, so it
// finds a race whether or not this run lost it.
package race

import (
	"fmt"
	"runtime"
	"slices"
	"strings"

	"github.com/backplane/backplane/internal/base/lock"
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

// Checker is shared by the devices of a runtime, whose streams wait for each other.
type Checker struct {
	report func(Report)

	// mu guards reported, and every timeline, history and map of the checker's devices.
	mu       lock.Mutex[lock.Checker]
	reported map[[2]string]bool
}

// New returns a checker that reports each pair of call sites once.
func New(report func(Report)) *Checker {
	return &Checker{report: report, reported: map[[2]string]bool{}}
}

func overlap(a, b sdk.Region) int64 {
	return min(a.Offset+a.Size, b.Offset+b.Size) - max(a.Offset, b.Offset)
}

// checkLocked adds one operation of t, and returns the new races. A capture passes scratch to
// keep its touches apart.
func (c *Checker) checkLocked(t *Timeline, touches []touch, scratch history) (races []Report) {
	t.count++
	t.touched = t.count
	for _, now := range touches {
		h := now.in
		if scratch != nil {
			h = scratch
		}
		now.point, now.Stream = point{t, t.count}, t.name
		h.add(&now, func(earlier *touch) {
			if sites := [2]string{earlier.Site, now.Site}; !c.reported[sites] {
				c.reported[sites] = true
				races = append(races, Report{earlier.Access, now.Access, overlap(earlier.region, now.region)})
			}
		})
	}
	return races
}

const module = "github.com/backplane/backplane/"

// ownCode has the starts of the names of functions that are not the program's.
var ownCode = []string{
	module + "host.", module + "blas.", module + "collective.", module + "host/internal/", module + "internal/",
	"runtime.", "sync.",
}

// ForeignCaller returns the place in a program of another language that is making this call, or "". A binding
// sets it before it makes a runtime.
var ForeignCaller = func() string { return "" }

// callSite returns the innermost caller outside Backplane, or "" on one of its own goroutines.
func callSite() string {
	if site := ForeignCaller(); site != "" {
		return site
	}
	var callers [32]uintptr
	for frames, more := runtime.CallersFrames(callers[:runtime.Callers(2, callers[:])]), true; more; {
		var f runtime.Frame
		f, more = frames.Next()
		if !slices.ContainsFunc(ownCode, func(prefix string) bool { return strings.HasPrefix(f.Function, prefix) }) {
			return fmt.Sprintf("%s:%d", f.File, f.Line)
		}
	}
	return ""
}
