package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"math"
	"os"
	"os/signal"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"text/tabwriter"
	"time"

	"github.com/backplane/backplane/cmd/backplane/internal/report"
	"github.com/backplane/backplane/conformance"
	"github.com/backplane/backplane/internal/sys/platform"
)

// request is what conform was asked to do.
type request struct {
	arguments    []string
	mode, filter string
	list         bool
	rounds       int
	// job is the same for every target, but for that.
	job job
	outputs
	submitter, product string
}

func parseRequest(args []string) (r request, err error) {
	flags := newFlags()
	for name, value := range map[string]*string{
		"mode": &r.mode, "run": &r.filter, "submitter": &r.submitter, "product": &r.product,
		"json": &r.jsonPath, "junit": &r.junitPath, "html": &r.htmlPath, "sign": &r.keyPath,
	} {
		flags.StringVar(value, name, "", "")
	}
	var options repeated
	flags.Var(&options, "option", "")
	flags.BoolVar(&r.list, "list", false, "")
	flags.BoolVar(&r.job.FailFast, "fail-fast", false, "")
	flags.IntVar(&r.rounds, "repeat", 1, "")
	flags.IntVar(&r.job.Device, "device", 0, "")
	flags.Uint64Var(&r.job.Seed, "seed", 1, "")
	flags.DurationVar(&r.job.Timeout, "timeout", conformance.DefaultTimeout, "")
	if r.arguments, err = parse(flags, args, math.MaxInt); err != nil {
		return r, err
	}
	switch {
	case r.job.Timeout <= 0:
		return r, badUsage("the timeout %v is not positive", r.job.Timeout)
	case r.rounds < 1:
		return r, badUsage("--repeat needs at least 1")
	case len(options) > 0 && len(r.arguments) == 0:
		return r, badUsage("--option needs a target, since each backend has its own")
	}
	if r.job.Options, err = options.pairs(); err != nil {
		return r, err
	}
	if r.job.Cases, err = chooseCases(r.filter); err != nil {
		return r, err
	}
	return r, r.prepare()
}

func conform(ctx context.Context, args []string) error {
	req, err := parseRequest(args)
	if err != nil {
		return err
	}
	if req.list {
		return listCases(req.job.Cases)
	}
	targets, err := chooseTargets(req.arguments, req.mode)
	if err != nil {
		return err
	}

	// Only this command has something to end first, its workers. A signal ends the others as it is.
	ctx, stop := signal.NotifyContext(ctx, os.Interrupt, syscall.SIGTERM)
	defer stop()
	r := req.newReport()
	var problems []error
	var failures strings.Builder
	skipped := map[string]bool{}
	runs := schedule(ctx, req.job, req.rounds, targets)
	for i, t := range targets {
		if skipped[t.argument] {
			continue
		}
		req.job.Target = t
		switch o := runs[i](); {
		case o.err == nil && len(o.run.Cases) > 0:
			r.Runs = append(r.Runs, o.run)
			explainFailures(&failures, req.job, o.run, o.failedSeeds)
		case ctx.Err() != nil:
		case len(req.arguments) > 0:
			skipped[t.argument], problems = true, append(problems, fmt.Errorf("%s does not load in %s mode: %w", t.argument, t.Mode, o.err))
		default:
			skipped[t.argument] = true
			fmt.Fprintf(os.Stderr, "%s is unavailable: %s\n", t.Name, report.Lines(o.err.Error()))
		}
		if ctx.Err() != nil {
			r.Stopped, problems = "the run was interrupted", append(problems, errors.New("interrupted"))
			break
		}
		if req.job.FailFast && failures.Len() > 0 {
			r.Stopped = "the run stopped at its first failure"
			break
		}
	}
	if len(r.Runs) == 0 {
		return cmp.Or(errors.Join(problems...), errors.New("no backend is available in that mode"))
	}
	err = errors.Join(append(problems, report.Table(os.Stdout, r), req.write(r))...)
	fmt.Print(failures.String())
	if err == nil && failures.Len() > 0 {
		return verdict{errors.New("some cases failed")}
	}
	return err
}

func (req *request) newReport() *conformance.Report {
	r := &conformance.Report{
		Format: conformance.ReportFormat, SuiteVersion: conformance.SuiteVersion, Time: time.Now().UTC().Truncate(time.Second),
		Seed: req.job.Seed, Filter: req.filter, System: system(), Tool: toolVersion(), Submitter: req.submitter, Product: req.product,
		Timeout: req.job.Timeout.String(),
	}
	if req.rounds > 1 {
		r.Repeat = req.rounds
	}
	return r
}

func listCases(ids []string) error {
	table := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	for _, c := range conformance.Cases() {
		if slices.Contains(ids, c.ID) {
			fmt.Fprintf(table, "%s\t%s\t%s\n", c.ID, c.Profile, c.Rule)
		}
	}
	return table.Flush()
}

func chooseCases(filter string) (ids []string, err error) {
	pattern, err := regexp.Compile(filter)
	if err != nil {
		return nil, fmt.Errorf("--run: %w", err)
	}
	for _, c := range conformance.Cases() {
		if pattern.MatchString(c.ID) {
			ids = append(ids, c.ID)
		}
	}
	if len(ids) == 0 {
		return nil, fmt.Errorf("--run %q matches no case; --list shows them", filter)
	}
	return ids, nil
}

var plainWord = regexp.MustCompile(`^[\w./-]+$`)

func shellQuote(word string) string {
	if plainWord.MatchString(word) {
		return word
	}
	return "'" + strings.ReplaceAll(word, "'", `'\''`) + "'"
}

func explainFailures(w io.Writer, j job, run conformance.Run, seeds map[string]uint64) {
	t, options := j.Target, ""
	if j.Timeout != conformance.DefaultTimeout {
		options += " --timeout " + j.Timeout.String()
	}
	if j.Device != 0 {
		options += fmt.Sprint(" --device ", j.Device)
	}
	for _, name := range slices.Sorted(maps.Keys(j.Options)) {
		options += " --option " + shellQuote(name+"="+j.Options[name])
	}
	for _, result := range run.Cases {
		if result.Status == conformance.Fail {
			again := fmt.Sprintf("backplane conform %s --mode %s --seed %d%s --run '^%s$'",
				shellQuote(t.argument), t.Mode, seeds[result.ID], options, result.ID)
			fmt.Fprintf(w, "\nFAIL %s, on %s in %s mode\n  rule:  %s\n  seen:  %s\n", result.ID, t.Name, t.Mode,
				conformance.RuleOf(result.ID), indented(result.Detail))
			if result.Output != "" {
				fmt.Fprintf(w, "  said:  %s\n", indented(result.Output))
			}
			fmt.Fprintf(w, "  again: %s\n", report.Line(again))
		}
	}
}

func indented(text string) string { return strings.ReplaceAll(report.Lines(text), "\n", "\n         ") }

func system() string {
	return fmt.Sprintf("%s %s, %d cores, backplane %s", platform.Name(), runtime.GOARCH, runtime.NumCPU(), toolVersion())
}
