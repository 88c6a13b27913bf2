package report

import (
	"cmp"
	_ "embed" // For the page.
	"fmt"
	"html/template"
	"io"
	"slices"

	"github.com/backplane/backplane/conformance"
)

//go:embed page.html
var pageSource string

// column is one run of one report.
type column struct {
	conformance.Run
	// Source tells the report from the others on the page. It is empty if there are none.
	Source string
	Facts  []fact
	earned []string
}

type source struct {
	Saved
	// Problem is why the report certifies nothing, if it does not.
	Problem string
}

type caseRow struct {
	conformance.Case
	// Area is set on the first row of each.
	Area    string
	Results []conformance.Result
}

// A page has a cell for each case in each run, and repeats what a report says of itself for each of its runs. These
// limits keep a small report from making a huge page. A page of 1,000 runs of the whole suite is within them.
const mostCells, mostFactBytes = 500_000, 32 << 20

// HTML writes one page, which loads nothing else, with the runs of all the reports side by side.
func HTML(w io.Writer, reports ...Saved) error {
	page, err := template.New("").Funcs(template.FuncMap{"line": Line, "lines": Lines, "hardware": Hardware}).Parse(pageSource)
	if err != nil {
		return err
	}
	var sources []source
	var columns []column
	all := new(conformance.Report)
	for _, r := range reports {
		all.Runs = append(all.Runs, r.Runs...)
	}
	if cases := len(caseIDs(all.Runs...)); cases*len(all.Runs) > mostCells {
		return fmt.Errorf("%d runs of %d different cases are over the limit of %d cells on one page", len(all.Runs), cases, mostCells)
	}
	factBytes := 0
	for _, r := range reports {
		s := source{Saved: r}
		verdicts, err := r.Verify()
		if err != nil {
			s.Problem, verdicts = err.Error(), make([]conformance.Verdict, len(r.Runs))
		}
		sources = append(sources, s)
		for i, run := range r.Runs {
			c := column{Run: run, earned: verdicts[i].Profiles, Facts: facts(r.Report, run)}
			for _, f := range c.Facts {
				factBytes += len(f.Value)
			}
			if factBytes > mostFactBytes {
				return fmt.Errorf("the descriptions of the runs are over the limit of %d MiB on one page", mostFactBytes>>20)
			}
			if len(reports) > 1 {
				c.Source = r.Name
			}
			columns = append(columns, c)
		}
	}
	known := map[string]conformance.Case{}
	for _, c := range conformance.Cases() {
		known[c.ID] = c
	}
	profileOf := func(id string) string { return cmp.Or(known[id].Profile, "unknown") }
	profiles := groupBy(all, profileOf)
	for _, profile := range profiles {
		for i, c := range columns {
			profile.Tallies[i].Earned = slices.Contains(c.earned, profile.Name)
		}
	}
	return page.Execute(w, map[string]any{
		"Sources": sources, "Columns": columns, "Width": len(columns) + 1,
		"Rows": caseRows(all.Runs, known), "Profiles": append(profiles, totals(all)...),
	})
}

func caseRows(runs []conformance.Run, known map[string]conformance.Case) []caseRow {
	ids := caseIDs(runs...)
	rows := make([]caseRow, len(ids))
	for i, id := range ids {
		rows[i].ID, rows[i].Rule = id, cmp.Or(known[id].Rule, "This version does not know the case.")
		if i == 0 || area(ids[i-1]) != area(id) {
			rows[i].Area = area(id)
		}
	}
	for _, run := range runs {
		byID := results(run)
		for i, id := range ids {
			rows[i].Results = append(rows[i].Results, cmp.Or(byID[id], conformance.Result{Status: conformance.Unsupported, Detail: string(notRun)}))
		}
	}
	return rows
}
