package race

import (
	"slices"

	"github.com/tidwall/btree"

	"github.com/backplane/backplane/sdk"
)

// touch is an access to some memory.
type touch struct {
	Access
	point
	// in is the history of the device that owns the memory.
	in     history
	region sdk.Region
}

// history has, for each allocation, the touches that later work may not be ordered after.
type history map[sdk.Memory]*runs

// runs divides an allocation into runs of bytes that were touched alike. They do not overlap,
// and the key is where each ends.
type runs struct {
	btree.Map[int64, run]
}

type run struct {
	start, end int64
	// write is the latest, or nil. reads are those since.
	write *touch
	reads []*touch
}

// cut removes the bytes of r from the history, and returns their runs in order.
func (h history) cut(r sdk.Region) (inside []run) {
	all, start, end := h[r.Memory], r.Offset, r.Offset+r.Size
	if all == nil {
		return nil
	}
	all.Ascend(start+1, func(_ int64, x run) bool {
		if x.start < end {
			inside = append(inside, x)
		}
		return x.end < end
	})
	for i := range inside {
		x := &inside[i]
		all.Delete(x.end)
		if x.start < start {
			all.Set(start, run{x.start, start, x.write, slices.Clone(x.reads)})
			x.start = start
		}
		if x.end > end {
			all.Set(x.end, run{end, x.end, x.write, slices.Clone(x.reads)})
			x.end = end
		}
	}
	return inside
}

// add notes now, and calls conflict for each earlier touch that it races with.
func (h history) add(now *touch, conflict func(earlier *touch)) {
	r := now.region
	inside := h.cut(r)
	for _, x := range inside {
		if x.write != nil && !now.on.follows(x.write.point) {
			conflict(x.write)
		}
		for i := 0; now.Writes && i < len(x.reads); i++ {
			if !now.on.follows(x.reads[i].point) {
				conflict(x.reads[i])
			}
		}
	}
	if h[r.Memory] == nil {
		h[r.Memory] = new(runs)
	}
	all, at, end := h[r.Memory], r.Offset, r.Offset+r.Size
	if now.Writes {
		all.Set(end, run{start: at, end: end, write: now})
		return
	}
	// Bytes with nothing left to race with, and those never touched, become one run.
	fill := func(to int64) {
		if at < to {
			all.Set(to, run{start: at, end: to, reads: []*touch{now}})
		}
	}
	for _, x := range inside {
		x.addRead(now)
		if x.write != nil || len(x.reads) > 1 {
			fill(x.start)
			all.Set(x.end, x)
			at = x.end
		}
	}
	fill(end)
}

// addRead also drops the reads that now comes after, since whatever races with one of them races
// with now too. It looks only when the list is full, so many unordered readers cost little each.
func (x *run) addRead(now *touch) {
	if x.write != nil && x.write.at <= x.write.on.waited {
		x.write = nil
	}
	if len(x.reads) == cap(x.reads) {
		x.reads = slices.DeleteFunc(x.reads, func(old *touch) bool { return now.on.follows(old.point) })
		x.reads = slices.Grow(x.reads, len(x.reads))
	}
	x.reads = append(x.reads, now)
}
