package memory

import (
	"cmp"
	"fmt"
	"runtime"
	"strings"

	"github.com/backplane/backplane/host/internal/damage"
	"github.com/backplane/backplane/host/internal/order"
)

// A program may forget to close a buffer. Nothing in a device points at a storage that is in use, so the garbage
// collector finds the forgotten storage, and its finalizer releases it. Setting a finalizer takes longer than a whole
// cached allocation. So a heap keeps up to this many released Storage values, finalizers and all, and reuses them.
const maxUnusedStorages = 1024

// Leak has the fields of host.Leak, which explains them.
type Leak struct {
	Device    string
	Size      int64
	Stack     string
	Reclaimed bool
}

// newStorageLocked returns a storage of zero bytes with one reference. s is the stream that will write it first, or nil.
func (h *Heap) newStorageLocked(s *order.Stream, origin Origin) *Storage {
	var st *Storage
	if last := len(h.unused) - 1; last >= 0 {
		st, h.unused[last] = h.unused[last], nil
		h.unused = h.unused[:last]
	} else {
		st = &Storage{heap: h, ownRecord: new(damage.Record)}
		st.Ledger.Record = st.ownRecord
		runtime.SetFinalizer(st, (*Storage).forgotten)
	}
	st.origin, st.Offset, st.size = origin, 0, 0
	st.SetProducer(s)
	if h.onLeak != nil {
		st.site = make([]uintptr, 32)
		st.site = st.site[:runtime.Callers(3, st.site)]
	}
	return st
}

func (h *Heap) keepUnusedLocked(st *Storage) {
	if len(h.unused) < maxUnusedStorages && !h.closed {
		h.unused = append(h.unused, st)
	}
}

// Close lets the garbage collector have a device that was destroyed. The heap and its unused storages point at each
// other, and the collector never frees a cycle that has a finalizer in it.
func (h *Heap) Close() {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, st := range h.unused {
		runtime.SetFinalizer(st, nil)
	}
	h.unused, h.closed = nil, true
}

// forgotten is the finalizer. It reports the leak, and releases the storage unless the program has its address.
func (st *Storage) forgotten() {
	if st.Segment == nil {
		return
	}
	h := st.heap
	h.mu.Lock()
	h.stats.Forgotten++
	leak := Leak{Device: h.Device.Name, Size: cmp.Or(st.counted, st.size), Reclaimed: !st.exposed.Load()}
	h.mu.Unlock()
	h.Device.Logger.Debug("a buffer was not closed", "device", leak.Device, "bytes", leak.Size)
	if h.onLeak != nil {
		leak.Stack = formatStack(st.site)
		h.onLeak(leak)
	}
	if leak.Reclaimed {
		st.Refs.Reset()
		runtime.SetFinalizer(st, (*Storage).forgotten) // A finalizer runs once, and the Storage may be reused.
		st.soon(st.Release)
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
