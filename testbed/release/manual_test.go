package release_test

import (
	"io/fs"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	. "github.com/backplane/backplane/internal/testenv"
)

// manual is the set of Go names that a release shows to its users. A key has one of three forms:
//
//	host.New   New was seen after the word host and a dot
//	.Launch    Launch was seen after any dot, or as the key of a literal or the name of a method
//	Resize     Resize stands alone in a page's code, which leaves open what it belongs to
type manual map[string]bool

var (
	markdownCode = regexp.MustCompile("(?s)```.*?```|`[^`]+`")
	dottedName   = regexp.MustCompile(`(\w*)\.([A-Z]\w*)`)
	keyOrMethod  = regexp.MustCompile(`\b([A-Z]\w*):|func \([^)]*\) ([A-Z]\w*)\(`)
	loneName     = regexp.MustCompile(`(?:^|[^.\w])([A-Z]\w*)`)
)

// readManual collects the names in the README, the pages, the examples and the scaffolds of a source tree.
func readManual(t *testing.T, tree string) manual {
	m := manual{}
	for _, part := range []string{"README.md", "docs", "examples", "cmd/backplane/internal/scaffold/go"} {
		OK(t, filepath.WalkDir(filepath.Join(tree, part), func(path string, _ fs.DirEntry, err error) error {
			switch filepath.Ext(strings.TrimSuffix(path, ".tmpl")) {
			case ".go":
				m.addProgram(read(path))
			case ".md":
				m.addPage(read(path))
			}
			return err
		}))
	}
	return m
}

// addProgram adds the names that Go code takes from other packages. A name that stands alone is the program's own.
func (m manual) addProgram(code string) {
	for _, match := range dottedName.FindAllStringSubmatch(code, -1) {
		m[match[0]], m["."+match[2]] = true, true
	}
	for _, match := range keyOrMethod.FindAllStringSubmatch(code, -1) {
		m["."+match[1]+match[2]] = true
	}
}

// addPage adds the names in a page's blocks of code and backquotes. Its prose does not count.
func (m manual) addPage(page string) {
	for _, code := range markdownCode.FindAllString(page, -1) {
		m.addProgram(code)
		for _, match := range loneName.FindAllStringSubmatch(code, -1) {
			m[match[1]] = true
		}
	}
}

// shows reports whether the manual has a name of the form "package.Name" or "package.Type.Member". The manual is
// read as text, without types, so a member counts if the manual has any member of that name.
func (m manual) shows(name string) bool {
	parts := strings.Split(name, ".")
	last := parts[len(parts)-1]
	return m[last] || m[name] || (len(parts) > 2 && m["."+last])
}

func TestWhatTheManualShows(t *testing.T) {
	m := readManual(t, releaseTree(t))
	for name, want := range map[string]bool{
		"host.New":                   true,  // In the README.
		"hip.WithLibrary":            true,  // Alone, in a page.
		"host.FailoverOptions.Spare": true,  // As a key, in an example.
		"soft.Queues":                true,  // In the scaffold.
		"cpu.Option":                 true,  // In an example.
		"cuda.Option":                false, // Only the Option of other packages is shown.
		"sdk.StridedCopy.Dims":       false,
	} {
		if m.shows(name) != want {
			t.Errorf("shows(%q) is %t", name, !want)
		}
	}
}
