package codecache

import (
	"errors"
	"io/fs"
	"os"
	"regexp"
	"slices"
)

// The tally tells a writer how full the cache is without reading the folder. It is a file with one byte for each
// tallyUnit of entries, since processes can append to a file with no lock.
const (
	tallyName = "tally"
	tallyUnit = 1 << 10
	// fewEntries is the size of a folder that is read at once if it has no tally.
	fewEntries = 1000
)

// ours matches entries, and those that a writer has not finished. The folder may hold other files.
var ours = regexp.MustCompile(`^[0-9a-f]{64}\.code(\.\w+)?$`)

func units(size int64) int64 { return (size + tallyUnit - 1) / tallyUnit }

// count adds a new entry to the tally, and trims the cache if it is over its limit.
func (c *Cache) count(folder *os.Root, size int64) {
	_, err := folder.Stat(tallyName)
	uncounted := errors.Is(err, fs.ErrNotExist)
	tally, err := folder.OpenFile(tallyName, os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o600)
	if err != nil {
		return
	}
	defer tally.Close()
	// Trimming makes room for many entries, so that its cost is spread over them.
	trimmed := c.limit / 16 * 15
	if uncounted && hasMany(folder) {
		size, uncounted = size+trimmed, false // Taking the folder for trimmed puts the reading off by as much.
	}
	_, err = tally.Write(make([]byte, units(size)))
	if info, statErr := tally.Stat(); uncounted || err != nil || statErr != nil || info.Size()*tallyUnit > c.limit {
		_ = tally.Truncate(trim(folder, trimmed)) // If it fails, the next writer trims again.
	}
}

func hasMany(folder *os.Root) bool {
	list, err := folder.Open(".")
	if err != nil {
		return false
	}
	defer list.Close()
	names, _ := list.Readdirnames(fewEntries) // It returns those that it could read.
	return len(names) == fewEntries
}

// trim drops the entries that were used longest ago until the rest fit in limit, and returns their units. It always
// keeps the newest.
func trim(folder *os.Root, limit int64) (kept int64) {
	entries, _ := fs.ReadDir(folder.FS(), ".") // It returns those that it could read.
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
			_ = folder.Remove(file.Name()) // Another process may have been first.
		} else {
			kept = total
		}
	}
	return kept
}
