package main

import (
	"context"
	"errors"
	"fmt"
	"math"
	"os"
	"slices"
	"strings"

	"github.com/backplane/backplane/cmd/backplane/internal/report"
	"github.com/backplane/backplane/cmd/backplane/internal/signature"
	"github.com/backplane/backplane/conformance"
	"github.com/backplane/backplane/internal/load"
)

// policy is what a report must show, beyond being complete and consistent.
type policy struct {
	plugin, pluginSHA256 string
	profiles, modes      []string
	trusted              []signature.Key
}

// finding is what verify makes of one file.
type finding struct {
	File  string `json:"file"`
	Valid bool   `json:"valid"`
	// Problem says why it is not valid.
	Problem      string         `json:"problem,omitempty"`
	SuiteVersion string         `json:"suite_version,omitempty"`
	Submitter    string         `json:"submitter,omitempty"`
	Product      string         `json:"product,omitempty"`
	Signer       *signature.Key `json:"signer,omitempty"`
	Runs         []earned       `json:"runs"`
}

type earned struct {
	Backend      string   `json:"backend"`
	Mode         string   `json:"mode"`
	Hardware     string   `json:"self_reported_device"`
	PluginSHA256 string   `json:"plugin_sha256"`
	Profiles     []string `json:"profiles"`
}

func verify(_ context.Context, args []string) error {
	flags := newFlags()
	var p policy
	var profiles, modes, keyFiles repeated
	flags.StringVar(&p.plugin, "plugin", "", "")
	flags.Var(&profiles, "require", "")
	flags.Var(&modes, "mode", "")
	flags.Var(&keyFiles, "trust", "")
	asJSON := flags.Bool("json", false, "")
	paths, err := parse(flags, args, math.MaxInt)
	if err != nil {
		return err
	}
	if len(paths) == 0 {
		return badUsage("a report is needed")
	}
	if err := p.complete(profiles, modes, keyFiles); err != nil {
		return err
	}

	var findings []finding
	var rejections, unreadable []error
	for _, path := range paths {
		f := finding{File: path, Runs: []earned{}}
		err := p.judge(&f)
		if _, no := errors.AsType[verdict](err); no {
			f.Problem, rejections = err.Error(), append(rejections, err)
		} else if err != nil {
			f.Problem, unreadable = err.Error(), append(unreadable, err)
		}
		f.Valid = err == nil
		findings = append(findings, f)
		if f.Valid && !*asJSON {
			f.print(len(paths) > 1)
		}
	}
	if *asJSON {
		unreadable = append(unreadable, writeJSON(os.Stdout, map[string]any{"reports": findings}))
	}
	if err := errors.Join(unreadable...); err != nil {
		return errors.New(errors.Join(append(rejections, err)...).Error()) // As text, so that it is no verdict.
	}
	return errors.Join(rejections...)
}

func (p *policy) complete(profiles, modes, keyFiles repeated) (err error) {
	var known []string
	for _, c := range conformance.Cases() {
		if !slices.Contains(known, c.Profile) {
			known = append(known, c.Profile)
		}
	}
	if p.profiles, err = profiles.among("profile", known); err != nil {
		return err
	}
	if p.modes, err = modes.among("mode", allModes); err != nil {
		return err
	}
	for _, path := range keyFiles {
		keys, err := signature.ReadTrusted(path)
		if err != nil {
			return err
		}
		p.trusted = append(p.trusted, keys...)
	}
	if p.plugin != "" {
		p.pluginSHA256, err = load.HashFile(p.plugin)
	}
	return err
}

// judge fills in f from its file. The error is a verdict unless that cannot be read.
func (p *policy) judge(f *finding) error {
	r, data, err := readSaved(f.File)
	if err != nil {
		return err
	}
	f.SuiteVersion, f.Submitter, f.Product = r.SuiteVersion, r.Submitter, r.Product
	if f.Signer, err = signature.Check(f.File, data, p.trusted); err != nil {
		return rejected(f.File, err)
	}
	verdicts, err := r.Verify()
	if err != nil {
		return rejected(f.File, err)
	}
	for i, run := range r.Runs {
		if p.plugin == "" || strings.EqualFold(run.PluginSHA256, p.pluginSHA256) {
			f.Runs = append(f.Runs, earned{run.Backend, run.Mode, report.Hardware(run), run.PluginSHA256, verdicts[i].Profiles})
		}
	}
	if len(f.Runs) == 0 {
		return rejected(f.File, fmt.Errorf("%s is not the plugin that was tested: no run has its SHA-256, %s", p.plugin, p.pluginSHA256))
	}
	if lacks := p.shortfalls(f.Runs); len(lacks) > 0 {
		return rejected(f.File, errors.New(strings.Join(lacks, "\n")))
	}
	return nil
}

// shortfalls wants each backend in each required mode, and each required profile in those
// modes. With none required, that is in every mode that was run.
func (p *policy) shortfalls(runs []earned) (lacks []string) {
	for _, run := range runs {
		for _, mode := range p.modes {
			lack := fmt.Sprintf("%.100s has no run in %s mode", run.Backend, mode)
			isWanted := func(other earned) bool { return other.Backend == run.Backend && other.Mode == mode }
			if !slices.Contains(lacks, lack) && !slices.ContainsFunc(runs, isWanted) {
				lacks = append(lacks, lack)
			}
		}
		if len(p.modes) > 0 && !slices.Contains(p.modes, run.Mode) {
			continue
		}
		for _, profile := range p.profiles {
			if !slices.Contains(run.Profiles, profile) {
				lacks = append(lacks, fmt.Sprintf("%.100s in %.100s mode has not earned the profile %s", run.Backend, run.Mode, profile))
			}
		}
	}
	return lacks
}

func (f *finding) print(withName bool) {
	say := func(format string, args ...any) {
		if withName {
			fmt.Print(report.Line(f.File), ": ")
		}
		fmt.Println(report.Line(fmt.Sprintf(format, args...)))
	}
	for _, run := range f.Runs {
		say("%s in %s mode, on %s (self-reported), passes suite %s: %s",
			run.Backend, run.Mode, run.Hardware, f.SuiteVersion, strings.Join(run.Profiles, ", "))
	}
	switch {
	case f.Signer == nil:
	case f.Signer.Trusted:
		say("signed by the trusted key %s %s", f.Signer.Fingerprint, f.Signer.Comment)
	default:
		say("signed by the key %s, which proves nothing unless --trust names it", f.Signer.Fingerprint)
	}
}
