package memory

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/backplane/backplane/host/internal/order"
	"github.com/backplane/backplane/sdk"
)

const (
	// ScarcityWait bounds how long an allocation waits, when memory is short, for work that still uses freed memory.
	// An allocation takes no context, so its caller could not end a longer wait.
	ScarcityWait = 5 * time.Second
	// minHostCache is how much host memory may always stay cached.
	minHostCache = 256 << 20
)

// isScarce reports whether giving cached memory back may cure err. A backend calls itself unavailable for an
// allocation when it has run out of something else that each allocation takes, such as file descriptors.
func isScarce(err error) bool {
	return errors.Is(err, sdk.ErrOutOfMemory) || errors.Is(err, sdk.ErrUnavailable)
}

// retryWhenScarce calls try, which takes size bytes. Each time that memory runs out, it gives more of the cache back
// to the backend and calls try again.
func (h *Heap) retryWhenScarce(size int64, try func() error) error {
	err := try()
	if h.kind == StagingMemory || !isScarce(err) {
		return err
	}
	ctx, cancel := context.WithTimeout(h.Device.Instance.Context(), ScarcityWait)
	defer cancel()
	// Each step may wait longer than the one before. A step that fails may still have released enough.
	steps := []func(){h.freeUnused, func() { _ = h.Device.CatchUp(ctx) }, func() { _ = h.Empty(ctx) }}
	for _, release := range steps {
		if isScarce(err) && !h.Device.AnyCapture() {
			release()
			err = try()
		}
	}
	if errors.Is(err, sdk.ErrOutOfMemory) {
		return h.ErrFull(size, err)
	}
	return err
}

// MakeRoom returns an error unless the heap's limit leaves room for size more bytes. It gives the cache back if that
// helps, and then blocks as an allocation does.
func (h *Heap) MakeRoom(size int64) error {
	return h.retryWhenScarce(size, func() error {
		if stats := h.Stats(); stats.Limit > 0 && stats.Reserved+size > stats.Limit {
			return sdk.ErrOutOfMemory
		}
		return nil
	})
}

// evict takes segments out of the cache, for the caller to free. It takes a segment if all its blocks are free, and
// were last used no later than the operation that upTo gives for their stream. busy has, for each stream, the latest
// unfinished work on any of its wholly free segments, whether or not they were taken.
func (h *Heap) evict(upTo func(*order.Stream) uint64) (evicted []*Segment, busy []order.Position) {
	var streams []*order.Stream
	if h.kind == DeviceMemory {
		streams = h.Device.Streams()
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	evicted, _ = h.blocks.Evict(&h.idle, order.Unbounded)
	for _, s := range streams {
		segments, latest := h.blocks.Evict(h.poolOf(s), upTo(s))
		evicted = append(evicted, segments...)
		if p := (order.Position{Stream: s, Seq: latest}); !p.Finished() {
			busy = append(busy, p)
		}
	}
	return evicted, busy
}

// freeUnused frees, on this goroutine, the cached segments that no work uses.
func (h *Heap) freeUnused() {
	segments, _ := h.evict((*order.Stream).Finished)
	freeAll(segments)
}

func freeAll(segments []*Segment) {
	for _, seg := range segments {
		seg.Object.Close()
	}
}

// trim empties a cache of host memory that has grown larger than the most that was ever in use. A GPU's cache is
// emptied when the GPU runs out of memory, but a host would begin to swap long before it ran out.
func (h *Heap) trim() {
	if h.kind == DeviceMemory && h.Device.Info.Accelerator {
		return
	}
	h.mu.Lock()
	bound := max(h.stats.Peak, minHostCache)
	due := h.stats.Reserved-h.stats.Allocated > bound && h.stats.Reserved >= h.trimAt
	if due {
		h.trimAt = h.stats.Reserved + bound/2 // A segment with one live block cannot be freed, so looking again at once is futile.
	}
	h.mu.Unlock()
	if !due {
		return
	}
	segments, busy := h.evict(func(*order.Stream) uint64 { return order.Unbounded })
	if len(segments) > 0 {
		h.Device.DisposeAfter(busy, func() { freeAll(segments) })
	}
}

// Empty gives all cached memory back to the backend. It blocks for the work that still uses that memory. The caller
// has entered the device, and has seen that no capture is in progress.
func (h *Heap) Empty(ctx context.Context) error {
	d := h.Device
	if err := d.CatchUp(ctx); err != nil {
		return err
	}
	busy := d.Awaited()
	for range 2 { // A block that the first round returns to the cache may still have work on its own stream.
		for _, p := range busy {
			if err := p.Stream.WaitUpTo(ctx, order.Unbounded); err != nil && !order.IsWorkFailure(err) {
				return err
			}
		}
		if err := d.CatchUp(ctx); err != nil {
			return err
		}
		var segments []*Segment
		segments, busy = h.evict((*order.Stream).Finished)
		d.Dispose(func() { freeAll(segments) }) // A free cannot be interrupted, but a wait for the disposer can.
	}
	return d.WaitForDisposer(ctx)
}

// ErrFull returns the error for an allocation of size bytes that found no room, with the heap's figures. cause is the
// backend's own error, or nil.
func (h *Heap) ErrFull(size int64, cause error) error {
	d, stats := h.Device, h.Stats()
	text := fmt.Sprintf("asked for %s; %s allocated, %s cached",
		ByteSize(size), ByteSize(stats.Allocated), ByteSize(stats.Reserved-stats.Allocated))
	if h.kind == DeviceMemory && d.Has(sdk.CapMemoryInfo) {
		if free, total, err := d.Driver.MemoryInfo(); err == nil {
			text += fmt.Sprintf(", %s free of %s", ByteSize(free), ByteSize(total))
		}
	}
	if stats.Limit > 0 {
		text += fmt.Sprintf(", limit %s", ByteSize(stats.Limit))
	}
	if d.MayBeCapturing() {
		text += "; the cache cannot be released during a capture"
	}
	if cause == nil || sdk.AsError(cause).Err == nil {
		return &sdk.Error{Code: sdk.ErrOutOfMemory, Err: errors.New(text)}
	}
	// What ran out may be something that the figures do not show, such as mappings or lockable pages.
	e := sdk.AsError(cause)
	return &sdk.Error{Code: sdk.ErrOutOfMemory, VendorCode: e.VendorCode, Err: fmt.Errorf("%s (%w)", text, e.Err)}
}

// ByteSize is a number of bytes that prints with a unit, as in "1.5 MiB".
type ByteSize int64

func (n ByteSize) String() string {
	value, unit := float64(n), "bytes"
	for _, larger := range []string{"KiB", "MiB", "GiB", "TiB", "PiB", "EiB"} {
		if value < 1024 {
			break
		}
		value, unit = value/1024, larger
	}
	return fmt.Sprintf("%.4g %s", value, unit)
}
