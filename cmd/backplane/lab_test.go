//go:build linux

package main

import (
	"bytes"
	"encoding/json"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/backplane/backplane/conformance"
	. "github.com/backplane/backplane/internal/testenv"
)

// released returns the path of a copy of a report that the first release wrote, after an edit.
func released(t *testing.T, edit func(*conformance.Report)) string {
	r := Must(conformance.ReadReport(bytes.NewReader(Must(os.ReadFile(Root() + "/conformance/testdata/format-1.json")))))
	second := r.Runs[0]
	second.Mode, second.Cases = "library", slices.Clone(second.Cases)
	r.Runs = []conformance.Run{r.Runs[0], second}
	r.Runs[0].Mode = "process"
	edit(r)
	var text bytes.Buffer
	OK(t, r.WriteJSON(&text))
	return Write(t, "report.json", text.String())
}

func unchanged(*conformance.Report) {}

func TestListingCases(t *testing.T) {
	if lines := strings.Count(command(t, 0, "conform", "--list"), "\n"); lines != len(conformance.Cases()) {
		t.Errorf("it lists %d cases", lines)
	}
	got := command(t, 0, "conform", "--list", "--run", "device.stable")
	if got != "backend.device.stable  core  "+conformance.RuleOf("backend.device.stable")+"\n" {
		t.Errorf("got %q", got)
	}
}

func TestChoosingADeviceWithOptions(t *testing.T) {
	cases := `peer|devices\.[^r]|reopen-beside`
	if testing.Short() {
		cases = "peer|devices.apart|reopen-beside"
	}
	r, _ := reportOf(t, "cpu", "--run", cases, "--device", "2", "--option", "devices=3", "--submitter", "A lab", "--product", "Three CPUs")
	if run := r.Runs[1]; run.Ordinal != 2 || run.Devices != 3 || run.Options["devices"] != "3" ||
		r.Submitter != "A lab" || r.Product != "Three CPUs" || len(r.Tool) < 10 || r.Timeout != "30s" ||
		run.Properties["max-parameter-bytes"] != "32764" {
		t.Errorf("got %+v", r)
	}
	Contains(t, command(t, 2, "conform", "cpu", "--device", "2"), "no device 2")
	Contains(t, command(t, 2, "conform", "cpu", "--option", "colour=red"), `no option "colour"`)
	Contains(t, command(t, 2, "conform", "cpu", "--option", "devices"), "NAME=VALUE")
	Contains(t, command(t, 2, "conform", "cpu", "--repeat", "0"), "at least 1")
}

func TestOnlyTheChosenDeviceIsChecked(t *testing.T) {
	plugin := vendorPlugin(t, "two", "c", "device_count = 1", "device_count = 2",
		"  /* VENDOR: create the device's context. */", "  broken = ordinal;",
		"static void run(const task *t) {",
		"static int broken;\nstatic void run(const task *t) {\n  if (broken) return;") + "/libbackplane-two.so"
	args := []string{"conform", plugin, "--mode", "library", "--run", "backend.memory.fill"}
	command(t, 0, args...)
	Contains(t, command(t, 1, append(args, "--device", "1")...), "--seed 1 --device 1 --run")
}

func TestASoakKeepsAFailureOfAnyRound(t *testing.T) {
	// Each round opens the device once, and its fills do nothing in the second.
	count := t.TempDir() + "/opened"
	plugin := vendorPlugin(t, "flaky", "c", "  /* VENDOR: create the device's context. */",
		`  FILE *f = fopen("`+count+`", "a"); fputc('x', f); broken = ftell(f) == 2; fclose(f);`,
		"static void run(const task *t) {",
		"static int broken;\nstatic void run(const task *t) {\n  if (broken) return;") + "/libbackplane-flaky.so"
	isFill := func(c conformance.Case) bool { return strings.HasPrefix(c.ID, "backend.memory.fill") }
	id := conformance.Cases()[slices.IndexFunc(conformance.Cases(), isFill)].ID
	out := command(t, 1, "conform", plugin, "--mode", "library", "--run", "^"+id+"$", "--repeat", "3", "--seed", "7")
	Contains(t, out, "in round 2 of 3, with seed 8", "--seed 8 --run")
	if len(Must(os.ReadFile(count))) != 3 {
		t.Error("it did not run three times")
	}
}

func TestVerifyingManyReportsAgainstAPolicy(t *testing.T) {
	whole, cut := released(t, unchanged), released(t, func(r *conformance.Report) { r.Runs = r.Runs[1:] })
	Contains(t, command(t, 0, "verify", whole, cut, "--require", "Core, caching"), whole+": ", cut+": ", "(self-reported)")
	Contains(t, command(t, 1, "verify", cut, whole, "--mode", "library,process"), cut+" is rejected", "has no run in process mode", whole+": ")
	Contains(t, command(t, 1, "verify", whole, "--require", "native"), "has not earned the profile native")
	Contains(t, command(t, 2, "verify", whole, "--require", "nativ"), `unknown profile "nativ"`)
	Contains(t, command(t, 2, "verify", cut, whole+".gone", "--mode", "process"), "no such file", "has no run")

	var got struct{ Reports []finding }
	out := command(t, 1, "verify", whole, cut, "--mode", "process", "--json")
	OK(t, json.NewDecoder(strings.NewReader(out)).Decode(&got))
	if r := got.Reports; len(r) != 2 || !r[0].Valid || !slices.Contains(r[0].Runs[1].Profiles, "core") || r[1].Valid || r[1].Problem == "" {
		t.Errorf("got %s", out)
	}
}

func TestDiffingTwoReports(t *testing.T) {
	const hostile = "\x1b[2J<b>"
	before, first := released(t, unchanged), conformance.Cases()[0].ID
	broken := released(t, func(r *conformance.Report) {
		r.Runs[1].Driver, r.Runs[1].Cases[0].Status, r.Runs[1].Cases[0].Detail = "581", conformance.Fail, hostile
		slices.Reverse(r.Runs)
	})
	Contains(t, command(t, 0, "report", "diff", before, before), "every case has the same result")
	Contains(t, command(t, 1, "report", "diff", before, broken),
		"WORSE   "+first+`: pass -> fail: \x1b[2J`, "driver (self-reported): ", "-> 581", "1 case(s)")
	Contains(t, command(t, 0, "report", "diff", broken, before), "better  "+first)
	shorter := released(t, func(r *conformance.Report) { r.Runs[0].Cases = r.Runs[0].Cases[1:] })
	Contains(t, command(t, 1, "report", "diff", before, shorter), "pass -> not run")
	Contains(t, command(t, 1, "report", "diff", before, released(t, func(r *conformance.Report) { r.Runs = r.Runs[:1] })), "it is not in")
	Contains(t, command(t, 2, "report", "diff", before, released(t, func(r *conformance.Report) { r.SuiteVersion = "7.0" })), `"1.0"`, `"7.0"`)
	Contains(t, command(t, 2, "report", "diff", before), "two reports")
}

func TestOnePageOfManyReports(t *testing.T) {
	const hostile = "<script>alert(1)</script>\u202E"
	good, out := released(t, unchanged), t.TempDir()+"/page.html"
	odd := released(t, func(r *conformance.Report) {
		r.Product, r.Submitter, r.Tool, r.SuiteVersion, r.Runs = hostile, hostile, hostile, hostile, r.Runs[:1]
		r.Runs[0].Mode, r.Runs[0].PluginSHA256, r.Runs[0].Options = hostile, hostile, map[string]string{hostile: hostile}
		r.Runs[0].Cases = []conformance.Result{{ID: hostile + ".new", Status: hostile, Detail: hostile}}
	})
	command(t, 0, "report", "html", odd, "--out", out)
	if strings.Contains(string(Must(os.ReadFile(out))), ">✓") {
		t.Error("a report that does not verify has earned a profile")
	}
	command(t, 0, "report", "html", good, odd, "--out", out)
	Contains(t, string(Must(os.ReadFile(out))), `class="pass">✓`)
	page := string(Must(os.ReadFile(out)))
	if strings.Contains(page, "<script") || strings.Contains(page, "\u202E") || strings.Count(page, "certifies nothing") != 1 {
		t.Error("text did not stay text, or the wrong reports are marked")
	}
	for row := range strings.SplitSeq(page, `<tr><th scope="row">`) {
		if cells := strings.Count(row, "<td"); cells != 3 && !strings.HasPrefix(row, "<!doctype") {
			t.Fatalf("a row has %d cells: %s", cells, row)
		}
	}
	Contains(t, page, "not run", "self-reported", "does not know the case")
	Contains(t, command(t, 2, "report", "html", good, "--out", good), "would replace")
	Contains(t, command(t, 1, "report", "html", out, "--out", out+"2"), "not a JSON report")
}

func newKey(t *testing.T, kind, passphrase string) string {
	path := t.TempDir() + "/key"
	Run(t, Tool(t, "ssh-keygen"), "-q", "-t", kind, "-N", passphrase, "-C", "the lab", "-f", path)
	return path
}

func TestOpenSSHChecksOurSignatures(t *testing.T) {
	for _, kind := range []string{"ed25519", "ecdsa", "rsa"} {
		key, path := newKey(t, kind, ""), t.TempDir()+"/report.json"
		command(t, 0, "conform", "cpu", "--mode", "linked", "--run", "device.stable", "--json", path, "--sign", key)
		signers := Write(t, "allowed_signers", "lab "+string(Must(os.ReadFile(key+".pub"))))
		check := exec.Command("ssh-keygen", "-Y", "verify", "-f", signers, "-I", "lab", "-n", "backplane-report", "-s", path+".sig")
		check.Stdin = bytes.NewReader(Must(os.ReadFile(path)))
		if out, err := check.CombinedOutput(); err != nil {
			t.Errorf("%s: %v: %s", kind, err, out)
		}
	}
	args := []string{"conform", "cpu", "--json", t.TempDir() + "/report.json", "--sign"}
	locked := newKey(t, "ed25519", "a passphrase")
	Contains(t, command(t, 2, append(args, locked)...), "has a passphrase", "ssh-keygen -Y sign")
	Contains(t, command(t, 2, append(args, locked+".pub")...), "not a private SSH key")
	Contains(t, command(t, 2, "conform", "cpu", "--json", locked, "--sign", locked), "would replace the key")
}

func TestWeCheckOpenSSHsSignatures(t *testing.T) {
	key, other, path := newKey(t, "ed25519", ""), newKey(t, "ed25519", ""), released(t, unchanged)
	Contains(t, command(t, 1, "verify", path, "--trust", key+".pub"), "is not signed")
	Run(t, "ssh-keygen", "-Y", "sign", "-n", "git", "-f", key, path)
	Contains(t, command(t, 1, "verify", path, "--trust", key+".pub"), `made for "git"`)
	OK(t, os.Remove(path+".sig"))
	Run(t, "ssh-keygen", "-Y", "sign", "-n", "backplane-report", "-f", key, path)

	both := "\uFEFF# Saved on Windows.\n\n" + string(Must(os.ReadFile(other+".pub"))) + string(Must(os.ReadFile(key+".pub")))
	Contains(t, command(t, 0, "verify", path, "--trust", Write(t, "keys", strings.ReplaceAll(both, "\n", "\r\n"))),
		"trusted key SHA256:", "the lab")
	Contains(t, command(t, 0, "verify", path), "proves nothing")
	Contains(t, command(t, 1, "verify", path, "--trust", other+".pub"), "unknown key SHA256:")
	Contains(t, command(t, 2, "verify", path, "--trust", key), "line 1", "not a public key")

	Run(t, "ssh-keygen", "-q", "-s", other, "-I", "lab", key+".pub")
	OK(t, os.Remove(path+".sig"))
	Run(t, "ssh-keygen", "-Y", "sign", "-n", "backplane-report", "-f", key+"-cert.pub", path)
	Contains(t, command(t, 0, "verify", path, "--trust", key+".pub"), "trusted key SHA256:")
	Contains(t, command(t, 1, "verify", path, "--trust", other+".pub"), "unknown key") // It only vouches for the key.

	OK(t, os.WriteFile(path, bytes.Replace(Must(os.ReadFile(path)), []byte(`"library"`), []byte(`"Library"`), 1), 0o666))
	Contains(t, command(t, 1, "verify", path, "--trust", key+".pub"), "edited")
	Contains(t, command(t, 1, "verify", path), "edited")
}

func TestFilesPastALimitAreRefusedByName(t *testing.T) {
	out := t.TempDir() + "/page.html"
	for want, edit := range map[string]func(*conformance.Report){
		"limit of 500000 cells": func(r *conformance.Report) {
			r.Runs = make([]conformance.Run, 800)
			for i := range r.Runs {
				r.Runs[i].Cases = []conformance.Result{{ID: strconv.Itoa(i)}}
			}
		},
		"descriptions of the runs": func(r *conformance.Report) {
			r.Product, r.Runs = strings.Repeat("x", 1<<20), make([]conformance.Run, 40)
		},
	} {
		Contains(t, command(t, 2, "report", "html", released(t, edit), "--out", out), want)
	}
	crowded := Write(t, "crowded.json", `{"format": 1, "suite_version": "1.0", "runs": [{"cases": [{}`+strings.Repeat(",{}", 400_000)+`]}]}`)
	Contains(t, command(t, 1, "verify", crowded), "400001 results")

	report, huge := released(t, unchanged), Write(t, "huge", "")
	OK(t, os.Truncate(huge, 4<<30))
	Contains(t, command(t, 2, "verify", report, "--trust", huge), "over the limit of 4 MiB")
	OK(t, os.Rename(huge, report+".sig"))
	Contains(t, command(t, 1, "verify", report), "over the limit of 4 MiB")
}
