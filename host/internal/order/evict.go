package order

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/backplane/backplane/sdk"
)

const (
	// An allocation has no context, so when memory is short it waits only this long for the work
	// that still uses freed memory.
	scarcityWait = 5 * time.Second
	// minHostCache is how much host memory may always be cached.
	minHostCache = 256 << 20
)

// isScarce reports an error that giving back cached memory may cure. A backend is
// unavailable for an allocation when it is out of something else, such as descriptors.
func isScarce(err error) bool {
	return errors.Is(err, sdk.ErrOutOfMemory) || errors.Is(err, sdk.ErrUnavailable)
}

// retryWhenScarce repeats try, giving back more of the cache each time memory runs out.
func (h *Heap) retryWhenScarce(size int64, try func() (*Storage, error)) (*Storage, error) {
	st, err := try()
	if h.kind == stagingMemory || !isScarce(err) {
		return st, err
	}
	ctx, cancel := context.WithTimeout(h.dev.Instance.Context(), scarcityWait)
	defer cancel()
	// Each step may wait longer than the one before. Whatever it manages to release may be enough.
	for _, release := range []func(){h.freeUnused, func() { _ = h.dev.catchUp(ctx) }, func() { _ = h.empty(ctx) }} {
		if isScarce(err) && !h.dev.AnyCapture() {
			release()
			st, err = try()
		}
	}
	if errors.Is(err, sdk.ErrOutOfMemory) {
		return nil, h.errFull(size, err)
	}
	return st, err
}

// fits reports whether the limit leaves room for size more bytes, if need be once the cache is given back.
func (h *Heap) fits(size int64) bool {
	_, err := h.retryWhenScarce(size, func() (*Storage, error) {
		if stats := h.Stats(); stats.Limit > 0 && stats.Reserved+size > stats.Limit {
			return nil, sdk.ErrOutOfMemory
		}
		return nil, nil
	})
	return err == nil
}

// evict takes from the cache the segments that have no live block, and that their stream has
// passed according to upTo. It also returns the latest work on each stream's such segments.
func (h *Heap) evict(upTo func(*Stream) uint64) (evicted []*Segment, busy []position) {
	var streams []*Stream
	if h.kind == deviceMemory {
		streams = h.dev.allStreams()
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	evicted, _ = h.blocks.Evict(&h.idle, unbounded)
	for _, s := range streams {
		segments, latest := h.blocks.Evict(&s.cache, upTo(s))
		evicted = append(evicted, segments...)
		if p := (position{s, latest}); !p.finished() {
			busy = append(busy, p)
		}
	}
	return evicted, busy
}

func (h *Heap) evictFinished() ([]*Segment, []position) {
	return h.evict(func(s *Stream) uint64 { return s.finished.Load() })
}

// freeUnused frees, on this goroutine, the cached segments that no work uses.
func (h *Heap) freeUnused() {
	segments, _ := h.evictFinished()
	freeAll(segments)
}

func freeAll(segments []*Segment) {
	for _, seg := range segments {
		seg.object.Close()
	}
}

// trim empties a cache of host memory that is larger than the most that was ever in use. A GPU's
// cache is bounded by running out of memory, but by then the host would be swapping.
func (h *Heap) trim() {
	if h.kind == deviceMemory && h.dev.Info.Accelerator {
		return
	}
	h.mu.Lock()
	bound := max(h.stats.Peak, minHostCache)
	due := h.stats.Reserved-h.stats.Allocated > bound && h.stats.Reserved >= h.trimAt
	if due {
		h.trimAt = h.stats.Reserved + bound/2 // Fragments cannot be freed, so looking again at once is futile.
	}
	h.mu.Unlock()
	if !due {
		return
	}
	if segments, busy := h.evict(func(*Stream) uint64 { return unbounded }); len(segments) > 0 {
		h.dev.disposeAfter(busy, func() { freeAll(segments) })
	}
}

// EmptyCache gives back all cached memory. It blocks for the work that still uses it. The caller
// has entered the device.
func (d *Device) EmptyCache(ctx context.Context) (err error) {
	if d.AnyCapture() {
		return sdk.Errorf(sdk.ErrCapture, "memory cannot be freed during a capture")
	}
	for _, h := range d.heaps() {
		err = errors.Join(err, h.empty(ctx))
	}
	return err
}

func (h *Heap) empty(ctx context.Context) error {
	d := h.dev
	if err := d.catchUp(ctx); err != nil {
		return err
	}
	busy := d.reclaimer.watched()
	for range 2 { // What the first round releases may be cached behind more work.
		for _, p := range busy {
			if err := p.stream.waitUpTo(ctx, unbounded); err != nil && !IsWorkFailure(err) {
				return err
			}
		}
		if err := d.catchUp(ctx); err != nil {
			return err
		}
		var segments []*Segment
		segments, busy = h.evictFinished()
		d.disposer.add(func() { freeAll(segments) }) // A free cannot be interrupted, but waiting for it can.
	}
	_, err := d.disposer.wait(ctx)
	return err
}

func (h *Heap) errFull(size int64, cause error) error {
	d, stats := h.dev, h.Stats()
	text := fmt.Sprintf("asked for %s; %s allocated, %s cached", ByteSize(size), ByteSize(stats.Allocated), ByteSize(stats.Reserved-stats.Allocated))
	if h.kind == deviceMemory && d.Has(sdk.CapMemoryInfo) {
		if free, total, err := d.Driver.MemoryInfo(); err == nil {
			text += fmt.Sprintf(", %s free of %s", ByteSize(free), ByteSize(total))
		}
	}
	if stats.Limit > 0 {
		text += fmt.Sprintf(", limit %s", ByteSize(stats.Limit))
	}
	if d.captures.Load() > 0 {
		text += "; the cache cannot be released during a capture"
	}
	if cause == nil || sdk.AsError(cause).Err == nil {
		return &sdk.Error{Code: sdk.ErrOutOfMemory, Err: errors.New(text)}
	}
	// What ran out may be something that the figures do not show, such as mappings or lockable pages.
	e := sdk.AsError(cause)
	return &sdk.Error{Code: sdk.ErrOutOfMemory, VendorCode: e.VendorCode, Err: fmt.Errorf("%s (%w)", text, e.Err)}
}

// ByteSize prints with a unit.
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
