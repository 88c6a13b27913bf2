package damage

import (
	"slices"
	"sort"
)

// flaw is a run of damaged bytes, from the offset from up to but not including to. cause is the failure that damaged
// them.
type flaw struct {
	from, to int64
	cause    error
}

// flaws are in the order of their bytes, and do not overlap.
type flaws []flaw

// overlapping returns the range of indexes whose flaws have a byte between from and to.
func (fs flaws) overlapping(from, to int64) (first, end int) {
	first = sort.Search(len(fs), func(i int) bool { return fs[i].to > from })
	end = sort.Search(len(fs), func(i int) bool { return fs[i].from >= to })
	return first, max(first, end)
}

// find returns the first flaw that has a byte between from and to.
func (fs flaws) find(from, to int64) (flaw, bool) {
	first, end := fs.overlapping(from, to)
	if first == end {
		return flaw{}, false
	}
	return fs[first], true
}

// without returns fs with the bytes between from and to made whole. It reuses the slice.
func (fs flaws) without(from, to int64) flaws {
	first, end := fs.overlapping(from, to)
	if first == end {
		return fs
	}
	var edges []flaw
	if left := fs[first]; left.from < from {
		edges = append(edges, flaw{left.from, from, left.cause})
	}
	if right := fs[end-1]; right.to > to {
		edges = append(edges, flaw{to, right.to, right.cause})
	}
	return slices.Replace(fs, first, end, edges...)
}

// with returns fs with the bytes of f damaged. Bytes that are damaged already keep their cause. It reuses the slice.
func (fs flaws) with(f flaw) flaws {
	first, end := fs.overlapping(f.from, f.to)
	var merged []flaw
	for _, old := range fs[first:end] {
		if f.from < old.from {
			merged = append(merged, flaw{f.from, old.from, f.cause})
		}
		merged = append(merged, old)
		f.from = old.to
	}
	if f.from < f.to {
		merged = append(merged, f)
	}
	return slices.Replace(fs, first, end, merged...)
}
