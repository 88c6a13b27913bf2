package report

import (
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/backplane/backplane/conformance"
)

// fact is one thing that a run was made with.
type fact struct {
	Name  string `xml:"name,attr"`
	Value string `xml:"value,attr"`
	// SelfReported is set for what the plugin said of itself, which the suite cannot check.
	SelfReported bool `xml:"-"`
}

// Label is the name as people are shown it.
func (f fact) Label() string {
	if f.SelfReported {
		return f.Name + " (self-reported)"
	}
	return f.Name
}

func pairs(values map[string]string) string {
	var all []string
	for _, name := range slices.Sorted(maps.Keys(values)) {
		all = append(all, name+"="+values[name])
	}
	return strings.Join(all, ", ")
}

// facts returns the same names, in the same order, for every run. A value may be empty.
func facts(r *conformance.Report, run conformance.Run) []fact {
	all := []fact{
		{"product", r.Product, false}, {"submitter", r.Submitter, false},
		{"device", Hardware(run), true}, {"device number", strconv.Itoa(run.Ordinal), false}, {"driver", run.Driver, true},
		{"library", run.Library, true}, {"library SHA-256", run.LibrarySHA256, false},
		{"plugin", run.Plugin, false}, {"plugin SHA-256", run.PluginSHA256, false}, {"options", pairs(run.Options), false},
		{"properties", pairs(run.Properties), true}, {"timeout", r.Timeout, false}, {"stopped", r.Stopped, false},
		{"capabilities", strings.Join(run.HostCapabilities, ", "), false}, {"features", strings.Join(run.Features, ", "), false},
		{"suite", r.SuiteVersion, false}, {"seed", strconv.FormatUint(r.Seed, 10), false}, {"rounds", strconv.Itoa(max(r.Repeat, 1)), false},
		{"tool", r.Tool, false}, {"system", r.System, false},
	}
	for i := range all {
		all[i].Value = Line(all[i].Value)
	}
	return all
}
