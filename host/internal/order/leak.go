package order

import (
	"fmt"
	"runtime"
	"strings"

	"github.com/backplane/backplane/host/internal/damage"
	"github.com/backplane/backplane/sdk"
)

// Nothing in a device points at a storage that is in use, so the collector finds one that was
// forgotten. Setting a finalizer costs more than an allocation may, so the records are recycled
// with theirs in place.
const maxSpareStorages = 1024

// Leak is a host.Leak.
type Leak struct {
	Device    string
	Size      int64
	Stack     string
	Reclaimed bool
}

func (h *Heap) newStorageLocked(s *Stream, seg *Segment, offset, counted int64) *Storage {
	var st *Storage
	if n := len(h.spare); n > 0 {
		st, h.spare[n-1] = h.spare[n-1], nil
		h.spare = h.spare[:n-1]
	} else {
		st = &Storage{heap: h, ledger: damage.Ledger{Record: new(damage.Record)}}
		runtime.SetFinalizer(st, (*Storage).forgotten)
	}
	st.Segment, st.Offset, st.counted = seg, offset, counted
	st.setProducer(s)
	h.countLocked(counted, Span{st, 0, counted}.Region())
	if h.dev.OnLeak != nil {
		st.site = make([]uintptr, 32)
		st.site = st.site[:runtime.Callers(3, st.site)]
	}
	return st
}

// countLocked adds to the allocated bytes. fresh is the memory that has a new owner, if any.
func (h *Heap) countLocked(bytes int64, fresh sdk.Region) {
	h.stats.Allocated += bytes
	h.stats.Peak = max(h.stats.Peak, h.stats.Allocated)
	if h.dev.checker != nil || h.dev.trace != nil {
		h.observeLocked(fresh)
	}
}

func (h *Heap) keepSpareLocked(st *Storage) {
	if len(h.spare) < maxSpareStorages && !h.noSpares {
		h.spare = append(h.spare, st)
	}
}

// dropSpares lets the device be collected. The heap and its spares point at each other, and the
// collector never frees a cycle that has a finalizer in it.
func (h *Heap) dropSpares() {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, st := range h.spare {
		runtime.SetFinalizer(st, nil)
	}
	h.spare, h.noSpares = nil, true
}

// forgotten is the finalizer.
func (st *Storage) forgotten() {
	if st.Segment == nil {
		return
	}
	h, d := st.heap, st.heap.dev
	leak := Leak{Device: d.Name, Size: st.counted, Reclaimed: !st.exposed.Load()}
	switch {
	case st.lease.backing != nil:
		leak.Size = st.lease.backing.counted
	case st.block == nil && st.Segment.grown == 0:
		leak.Size = st.Segment.Size
	}
	h.mu.Lock()
	h.stats.Forgotten++
	h.mu.Unlock()
	d.Logger.Debug("a buffer was not closed", "device", leak.Device, "bytes", leak.Size)
	if d.OnLeak != nil {
		leak.Stack = formatStack(st.site)
		d.OnLeak(leak)
	}
	if leak.Reclaimed {
		st.refs.Reset()
		runtime.SetFinalizer(st, (*Storage).forgotten) // It may be recycled.
		st.soon(st.Release)
	}
}

// soon runs task, which releases st, on another goroutine. It is safe on any thread.
func (st *Storage) soon(task func()) {
	if d := st.heap.dev; st.block != nil {
		d.reclaimer.post(task)
	} else {
		d.disposer.add(task)
	}
}

func formatStack(site []uintptr) string {
	var text strings.Builder
	for frames, more := runtime.CallersFrames(site), len(site) > 0; more; {
		var f runtime.Frame
		f, more = frames.Next()
		fmt.Fprintf(&text, "%s\n\t%s:%d\n", f.Function, f.File, f.Line)
	}
	return text.String()
}
