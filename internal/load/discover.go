package load

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
)

const (
	executablePrefix = "backplane-"
	libraryPrefix    = "libbackplane-"
	librarySuffix    = ".so"
)

func nameOf(path string) string {
	base := strings.ToLower(filepath.Base(path))
	base = strings.TrimSuffix(base, filepath.Ext(base))
	return strings.TrimPrefix(strings.TrimPrefix(base, libraryPrefix), executablePrefix)
}

// SearchPath returns the folders of BACKPLANE_PLUGIN_PATH and the executable's.
// An empty entry or "." would make it matter where a program is run, so those
// are dropped.
func SearchPath() []string {
	dirs := slices.DeleteFunc(filepath.SplitList(os.Getenv("BACKPLANE_PLUGIN_PATH")), func(dir string) bool {
		return filepath.Clean(dir) == "."
	})
	if self, err := os.Executable(); err == nil {
		dirs = append(dirs, filepath.Dir(self))
	}
	return dirs
}

// Discover returns the plugins in dirs. The first of a name wins, and in one
// folder an executable comes before a library. It starts nothing.
func Discover(dirs []string) []Source {
	var found []Source
	self, _ := os.Executable() // Without it a program could only find itself.
	for _, dir := range dirs {
		entries, _ := os.ReadDir(dir) // As on PATH, a missing folder is ordinary.
		for _, entry := range entries {
			path := filepath.Join(dir, entry.Name())
			s := File(path, false)
			named := entry.Name() == executablePrefix+s.Name || entry.Name() == libraryPrefix+s.Name+librarySuffix
			if !named || s.Path == self || CheckName(s.Name) != nil {
				continue
			}
			if info, err := os.Stat(path); err == nil && info.IsDir() {
				continue
			}
			if !slices.ContainsFunc(found, func(other Source) bool { return other.Name == s.Name }) {
				found = append(found, s)
			}
		}
	}
	return found
}
