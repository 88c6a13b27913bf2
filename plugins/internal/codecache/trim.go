package codecache

import (
	"errors"
	"io/fs"
	"os"
	"regexp"
	"slices"
)

// The tally tells a writer how full the cache is, without reading the whole folder. It is a file whose length counts:
// each byte stands for tallyUnit bytes of entries. Processes can append to a file at the same time, so the count needs
// no lock.
const (
	tallyName = "tally"
	tallyUnit = 1 << 10
	// A folder that has no tally is read at once to make one, unless it has fewEntries files or more.
	fewEntries = 1000
)

// ours matches the names of entries, finished or not. The folder may hold other files, which are never removed.
var ours = regexp.MustCompile(`^[0-9a-f]{64}\.code(\.\w+)?$`)

// units returns the number of bytes by which an entry of that size lengthens the tally.
func units(size int64) int64 { return (size + tallyUnit - 1) / tallyUnit }

// count adds a new entry of that size to the tally. If the cache is then over its limit, count trims it and corrects
// the tally.
func (c *Cache) count(folder *os.Root, size int64) {
	_, err := folder.Stat(tallyName)
	uncounted := errors.Is(err, fs.ErrNotExist)
	tally, err := folder.OpenFile(tallyName, os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o600)
	if err != nil {
		return
	}
	defer tally.Close()
	// Trimming goes below the limit. That makes room for many entries, so the cost of reading the folder is spread over
	// them.
	trimmed := c.limit / 16 * 15
	// A large folder with no tally is taken to have just been trimmed, which puts off reading it until the next trim is
	// due.
	if uncounted && hasMany(folder) {
		size, uncounted = size+trimmed, false
	}
	_, err = tally.Write(make([]byte, units(size)))
	if info, statErr := tally.Stat(); uncounted || err != nil || statErr != nil || info.Size()*tallyUnit > c.limit {
		_ = tally.Truncate(trim(folder, trimmed)) // If this fails, the next writer trims again.
	}
}

// hasMany reports whether the folder has at least fewEntries files.
func hasMany(folder *os.Root) bool {
	list, err := folder.Open(".")
	if err != nil {
		return false
	}
	defer list.Close()
	names, _ := list.Readdirnames(fewEntries) // After an error, the names that could be read will do.
	return len(names) == fewEntries
}

// trim drops the entries that were used longest ago, until the rest fit in limit bytes. It always keeps the newest
// entry. It returns the length that the tally should have for the entries that are left.
func trim(folder *os.Root, limit int64) (kept int64) {
	entries, _ := fs.ReadDir(folder.FS(), ".") // After an error, the names that could be read will do.
	var files []fs.FileInfo
	for _, entry := range entries {
		if info, err := entry.Info(); err == nil && ours.MatchString(entry.Name()) {
			files = append(files, info)
		}
	}
	slices.SortFunc(files, func(a, b fs.FileInfo) int { return b.ModTime().Compare(a.ModTime()) })
	var total int64
	for i, file := range files {
		total += units(file.Size())
		if i > 0 && total*tallyUnit > limit {
			_ = folder.Remove(file.Name()) // Another process may have removed it already.
		} else {
			kept = total
		}
	}
	return kept
}
