// Package report shows conformance reports: in a terminal, as JUnit, as HTML, and against each other.
package report

import (
	"fmt"
	"io"
	"strconv"
	"strings"
	"text/tabwriter"
	"unicode"

	"github.com/backplane/backplane/conformance"
)

// Line makes a plugin's text safe to show on one line: control and direction
// characters become their escapes.
func Line(text string) string {
	var out strings.Builder
	for _, r := range strings.ToValidUTF8(text, "\uFFFD") {
		if unicode.IsGraphic(r) {
			out.WriteRune(r)
		} else {
			out.WriteString(strings.Trim(strconv.QuoteRuneToASCII(r), "'"))
		}
	}
	return out.String()
}

// Lines is Line that keeps line breaks and indentation.
func Lines(text string) string {
	lines := strings.Split(strings.ReplaceAll(text, "\t", "    "), "\n")
	for i := range lines {
		lines[i] = Line(lines[i])
	}
	return strings.Join(lines, "\n")
}

// Hardware says what a run ran on, and never hides that it was an emulation.
func Hardware(run conformance.Run) string {
	if run.Emulation != "" {
		return fmt.Sprintf("%s [%s]", run.Device, run.Emulation)
	}
	return run.Device
}

// tally counts the outcomes of some cases.
type tally struct {
	Passed, Failed, Unsupported int
	// Earned is set if the cases are a profile that the run earned, which some unsupported ones need not prevent.
	Earned bool
}

func (t *tally) add(s conformance.Status) {
	switch s {
	case conformance.Pass:
		t.Passed++
	case conformance.Unsupported:
		t.Unsupported++
	default:
		t.Failed++
	}
}

func (t tally) String() string {
	switch all := t.Passed + t.Failed + t.Unsupported; {
	case t.Failed > 0:
		return fmt.Sprintf("%d FAILED", t.Failed)
	case t.Passed == 0:
		return "-"
	default:
		return fmt.Sprintf("%d/%d", t.Passed, all)
	}
}

// group is some cases, with a tally for each run.
type group struct {
	Name    string
	Tallies []tally
}

func groupBy(r *conformance.Report, key func(id string) string) (groups []group) {
	places := map[string]int{}
	for column, run := range r.Runs {
		for _, result := range run.Cases {
			name := key(result.ID)
			i, found := places[name]
			if !found {
				i, groups = len(groups), append(groups, group{name, make([]tally, len(r.Runs))})
				places[name] = i
			}
			groups[i].Tallies[column].add(result.Status)
		}
	}
	return groups
}

func area(id string) string { return id[:max(strings.LastIndex(id, "."), 0)] }

func totals(r *conformance.Report) []group { return groupBy(r, func(string) string { return "all" }) }

// Table writes areas by backends, and what each ran on.
func Table(w io.Writer, r *conformance.Report) error {
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	fmt.Fprint(table, "\nAREA")
	for _, run := range r.Runs {
		fmt.Fprintf(table, "\t%s/%s", run.Backend, run.Mode)
	}
	for _, g := range append(groupBy(r, area), totals(r)...) {
		fmt.Fprint(table, "\n", g.Name)
		for _, t := range g.Tallies {
			fmt.Fprint(table, "\t", t)
		}
	}
	fmt.Fprint(table, "\n\nCells give the cases that passed, of all; the rest need a capability or a feature that the device lacks.\n"+
		"Self-reported:\n")
	for _, run := range r.Runs {
		facts := fmt.Sprintf("%s/%s: %s; %s; %s", run.Backend, run.Mode, Hardware(run), run.Driver, run.Library)
		fmt.Fprintln(table, Line(strings.TrimRight(facts, "; ")))
	}
	return table.Flush()
}
