package conformance

import (
	"embed"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/backplane/backplane/conformance/internal/feature"
	"github.com/backplane/backplane/conformance/internal/harness"
)

// suites has the list of cases of each suite version. Every list is kept for good, so that the reports of that version
// can still be verified.
//
//go:embed suites/*.txt
var suites embed.FS

// listedCase is one line of a list in suites: a case's id, its profile, and the capabilities and features that it
// needs. A need may start with [harness.BesidePrefix].
type listedCase struct {
	id, profile string
	needs       []string
}

// lacks reports whether the case needs anything that is not offered. The lack is essential if the need is what the
// case's profile is about, so that the profile cannot be earned without it.
func (c listedCase) lacks(offered []string) (anything, essential bool) {
	for _, need := range c.needs {
		if name, beside := strings.CutPrefix(need, harness.BesidePrefix); !slices.Contains(offered, name) {
			anything, essential = true, essential || !beside
		}
	}
	return anything, essential
}

// suite returns the cases of a suite version.
func suite(version string) ([]listedCase, error) {
	text, err := suites.ReadFile("suites/" + version + ".txt")
	if err != nil {
		return nil, fmt.Errorf("the suite version %q is unknown; this one is %s", version, SuiteVersion)
	}
	var cases []listedCase
	for line := range strings.Lines(string(text)) {
		fields := strings.Fields(line)
		cases = append(cases, listedCase{fields[0], fields[1], fields[2:]})
	}
	return cases, nil
}

// Verdict is what one run of a report has earned.
type Verdict struct {
	// Profiles are those whose cases all passed. A case may be unsupported instead if all that it lacks is something
	// that its profile is not about, as DLPack is for a case of "capture".
	Profiles []string
}

// Verify works out the verdict of each run from the results of its cases, and returns the verdicts in the order of the
// runs. It uses the list of cases of the report's own suite version.
//
// Verify returns an error if the report was filtered or stopped early, if a plugin was only checked briefly, or if a case failed, is
// missing, or is unsupported although the backend declares what the case needs. The error lists the problems, up to a
// limit.
func (r *Report) Verify() (verdicts []Verdict, err error) {
	cases, err := suite(r.SuiteVersion)
	switch {
	case err != nil:
		return nil, err
	case r.Stopped != "":
		return nil, fmt.Errorf("the report is incomplete: %.100s", r.Stopped)
	case r.Filter != "":
		return nil, fmt.Errorf("the run was filtered by %q", r.Filter)
	case len(r.Runs) == 0:
		return nil, errors.New("the report has no runs")
	}
	// A brief run counts only beside a full run of the same plugin. Suite 1.0 does not record which a run is.
	knowsDepth := slices.ContainsFunc(cases, func(c listedCase) bool {
		return slices.Contains(c.needs, harness.BesidePrefix+feature.FullDepth)
	})
	checkedInFull := map[[2]string]bool{}
	for _, run := range r.Runs {
		if slices.Contains(run.Features, feature.FullDepth) {
			checkedInFull[[2]string{run.Backend, run.PluginSHA256}] = true
		}
	}
	const maxProblems = 200
	var problems []error
	var unlisted int
	for _, run := range r.Runs {
		passed, found := run.verify(cases)
		if knowsDepth && !checkedInFull[[2]string{run.Backend, run.PluginSHA256}] {
			found = append(found, "the run is brief, and the report has no full one of that plugin")
		}
		verdicts = append(verdicts, Verdict{passed})
		listed := min(len(found), maxProblems-len(problems))
		for _, problem := range found[:listed] {
			problems = append(problems, fmt.Errorf("%.100s in %.100s mode: %.300s", run.Backend, run.Mode, problem))
		}
		unlisted += len(found) - listed
	}
	if unlisted > 0 {
		problems = append(problems, fmt.Errorf("and %d more", unlisted))
	}
	return verdicts, errors.Join(problems...)
}

// verify compares the run's results with the suite's cases. It returns the profiles that the run has earned, and a
// sentence for each problem.
func (r *Run) verify(cases []listedCase) (profiles, problems []string) {
	if len(r.Cases) > 10*len(cases) {
		return nil, []string{fmt.Sprintf("it lists %d cases, and the suite has %d", len(r.Cases), len(cases))}
	}
	results := map[string]Status{}
	for _, result := range r.Cases {
		if _, twice := results[result.ID]; twice {
			problems = append(problems, result.ID+" is listed twice")
		}
		if !slices.ContainsFunc(cases, func(c listedCase) bool { return c.id == result.ID }) {
			problems = append(problems, result.ID+" is no case of this suite")
		}
		results[result.ID] = result.Status
	}
	incomplete := map[string]bool{}
	for _, c := range cases {
		declared := r.Capabilities
		if strings.HasPrefix(c.id, "host.") {
			declared = r.HostCapabilities
		}
		excused, essential := c.lacks(slices.Concat(declared, r.Features))
		switch status, ran := results[c.id]; {
		case !ran:
			problems = append(problems, c.id+" is missing")
		case status == Fail:
			problems = append(problems, c.id+" failed")
		case status == Unsupported && !excused:
			problems = append(problems, c.id+" is unsupported, although the backend declares all that it needs")
		case status == Pass && excused:
			problems = append(problems, c.id+" passed, although the backend does not declare what it needs")
		case status != Pass && status != Unsupported:
			problems = append(problems, fmt.Sprintf("%s has the unknown status %q", c.id, status))
		}
		if results[c.id] == Pass && !slices.Contains(profiles, c.profile) {
			profiles = append(profiles, c.profile)
		}
		beside := results[c.id] == Unsupported && excused && !essential
		incomplete[c.profile] = incomplete[c.profile] || (results[c.id] != Pass && !beside)
	}
	return slices.DeleteFunc(profiles, func(p string) bool { return incomplete[p] }), problems
}
