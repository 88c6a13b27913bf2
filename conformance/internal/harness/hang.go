package harness

import (
	"context"
	"fmt"
	"reflect"
	"regexp"
	"runtime/pprof"
	"slices"
	"strings"
	"sync/atomic"

	"github.com/backplane/backplane/internal/driver"
)

// watch finds the calls of the backend that one attempt at a case is making. It reads them from the stacks of the
// attempt's goroutines, so the calls themselves pay nothing, and calls that earlier attempts left hanging do not count.
type watch struct{ label string }

var watches atomic.Int64

func newWatch() watch { return watch{fmt.Sprint("attempt ", watches.Add(1))} }

// run calls fn as the attempt. The goroutines that fn starts belong to the attempt too.
func (w watch) run(fn func()) {
	pprof.Do(context.Background(), pprof.Labels("conformance", w.label), func(context.Context) { fn() })
}

// frame matches a line of a goroutine profile, and finds its function's path and the last part of its name.
var frame = regexp.MustCompile(`(?m)^#\t0x\w+\t(\S+)\.(\w+)\+0x`)

// calls returns a phrase that names the device's methods which have been called and have not returned, or "".
func (w watch) calls() string {
	var profile strings.Builder
	_ = pprof.Lookup("goroutine").WriteTo(&profile, 1) // A Builder does not fail.
	var names []string
	for stack := range strings.SplitSeq(profile.String(), "\n\n") {
		if name := deviceCallIn(stack); name != "" && strings.Contains(stack, `"`+w.label+`"`) {
			names = append(names, name)
		}
	}
	if len(names) == 0 {
		return ""
	}
	slices.Sort(names)
	return ", while the backend was in " + strings.Join(slices.Compact(names), " and ")
}

// deviceCallIn returns the outermost method of a device that the suite or the host has called in a stack, or "".
func deviceCallIn(stack string) string {
	var hasCaller bool
	for _, match := range slices.Backward(frame.FindAllStringSubmatch(stack, -1)) {
		path, name := match[1], match[2]
		if strings.Contains(path, "/backplane/conformance") || strings.Contains(path, "/backplane/host") {
			hasCaller = true
			continue
		}
		if _, isMethod := reflect.TypeFor[driver.Device]().MethodByName(name); isMethod && hasCaller {
			return name
		}
	}
	return ""
}
