// Package release_test holds today's code to a promise: a program or a plugin that follows the manual of the
// current release keeps working, apart from the upgrade steps in CHANGELOG.md.
//
// The baseline is the release's own source, which scripts/deps.sh unpacks. Some tests compare its interfaces with
// today's. Others run its examples and its plugins on today's code.
//
// To make another commit the current release, name it in the constant release, in scripts/deps.sh and in the
// Makefile's test-binding. Then add a report that it wrote to testdata.
package release_test

import (
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	. "github.com/backplane/backplane/internal/testenv"
)

const (
	// release is the commit of the current release, and releaseSuite is the version of its conformance suite.
	release, releaseSuite = "bec826f", "1.1"

	module = "github.com/backplane/backplane"
)

// releaseTree returns the folder with the release's source, by a path with no links. It skips the test under -short.
func releaseTree(t *testing.T) string {
	NotShort(t)
	return Must(filepath.EvalSymlinks(filepath.Dir(Path(t, "release-"+release, "go.mod"))))
}

func read(path string) string { return string(Must(os.ReadFile(path))) }

// A breakage is one difference that would break a user.
type breakage struct {
	// name is what CHANGELOG.md would call the broken thing, such as "backplane_close" or "host.Stream.Launch".
	name string
	// text is the differ's own description.
	text string
}

// A differ returns what a user of the source tree before would find broken in the source tree after.
type differ func(t *testing.T, before, after string) []breakage

// A change is an edit that a test plants in a copy of the release: the first from in the file becomes to. The differ
// must then report a breakage whose text has mention.
type change struct{ file, from, to, mention string }

var (
	// upgradeStep matches a row of CHANGELOG.md whose first cell is "Uses" and then only names, each in backquotes.
	// Other rows, and the advice in the second cell, name things that must go on working.
	upgradeStep = regexp.MustCompile("(?m)^\\| Uses ((?:`[\\w.]+`(?:,? or |, )?)+) \\|")
	backquoted  = regexp.MustCompile("`([^`]+)`")
)

// unlisted returns the text of each breakage for which the changelog has no upgrade step, one on each line.
func unlisted(breakages []breakage, changelog string) (text string) {
	var listed []string
	for _, step := range upgradeStep.FindAllStringSubmatch(changelog, -1) {
		for _, name := range backquoted.FindAllStringSubmatch(step[1], -1) {
			listed = append(listed, name[1])
		}
	}
	for _, b := range breakages {
		if !slices.Contains(listed, b.name) {
			text += b.text + "\n"
		}
	}
	return text
}

// check expects that diff finds nothing broken today but what CHANGELOG.md lists. A differ that looks in the wrong
// folder finds nothing either, so check then plants changes in a copy of the release, and expects diff to find each.
// It returns all that diff found in the copy.
func check(t *testing.T, diff differ, planted ...change) []breakage {
	tree := releaseTree(t)
	if text := unlisted(diff(t, tree, Root()), read(Root()+"/CHANGELOG.md")); text != "" {
		t.Errorf("users of %s are broken, and CHANGELOG.md has no row \"| Uses `NAME` | ... |\" for:\n%s", release, text)
	}
	broken := t.TempDir()
	OK(t, os.CopyFS(broken, os.DirFS(tree)))
	for _, c := range planted {
		path := filepath.Join(broken, c.file)
		if !strings.Contains(read(path), c.from) {
			t.Fatalf("the release's %s lacks %q", c.file, c.from)
		}
		OK(t, os.WriteFile(path, []byte(strings.Replace(read(path), c.from, c.to, 1)), 0o666))
	}
	found := diff(t, tree, broken)
	for _, c := range planted {
		Contains(t, unlisted(found, ""), c.mention)
	}
	return found
}

// checkNames expects a breakage with each of the names, so that CHANGELOG.md could list it by that name.
func checkNames(t *testing.T, found []breakage, names ...string) {
	t.Helper()
	for _, name := range names {
		if !slices.ContainsFunc(found, func(b breakage) bool { return b.name == name }) {
			t.Errorf("no breakage is named %s: %q", name, found)
		}
	}
}

func TestOnlyAnUpgradeStepExcusesABreakage(t *testing.T) {
	const changelog = "| Uses `a_gone`, `b.Gone` or `c` | Call `advised` |\n| Uses `mentioned` in a capture | Do not |\n"
	var breakages []breakage
	for _, name := range []string{"a_gone", "b.Gone", "c", "a", "a_gone_too", "advised", "mentioned"} {
		breakages = append(breakages, breakage{name, name})
	}
	if got := unlisted(breakages, changelog); got != "a\na_gone_too\nadvised\nmentioned\n" {
		t.Errorf("the breakages that are left are:\n%s", got)
	}
}
