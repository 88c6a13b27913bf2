package install

import (
	"os"
	"slices"
	"testing"

	. "github.com/backplane/backplane/internal/testenv"
)

func TestOnlyAnEnvironmentAboveTheProgramIsSearched(t *testing.T) {
	root, args := t.TempDir(), os.Args
	defer func() { os.Args = args }()
	Link(t, Tool(t, "true"), root+"/bin/python")
	os.Args = []string{root + "/bin/python"}
	if slices.Contains(Prefixes(), root) {
		t.Error("a plain folder is searched")
	}
	OK(t, os.WriteFile(root+"/pyvenv.cfg", nil, 0o666))
	if !slices.Contains(Prefixes(), root) {
		t.Error("the virtual environment is not searched")
	}
}
