package faulty

import (
	"sync"
	"sync/atomic"

	"github.com/backplane/backplane/sdk"
)

// allocationBugs are in Alloc, Free and MemoryInfo.
var allocationBugs = []Bug{
	aimed("alloc-gives-one-block", "Every allocation is the same block of 64 KiB.",
		"backend.memory.distinct", func(f *hooks, d device) {
			only := must(d.Alloc(1<<16, sdk.AllocOptions{}))
			f.alloc = func(int64, sdk.AllocOptions) (sdk.Memory, error) { return only, nil }
			f.free = func(sdk.Memory) error { return nil }
		}),
	aimed("free-does-nothing", "Free never gives memory back.",
		"backend.memory.info", func(f *hooks, _ device) { f.free = func(sdk.Memory) error { return nil } }),
	aimed("free-takes-newest-block", "Free releases the newest allocation, whichever one it is given.",
		"backend.memory.free-leaves-others", func(f *hooks, d device) {
			var newest sdk.Memory
			afterAlloc(f, func(whole sdk.Region, _ sdk.AllocOptions) { newest = whole.Memory })
			f.free = func(sdk.Memory) error { return d.Free(newest) }
		}),

	blind("alloc-rounding-gives-tiny-block", "Rounding a size near the largest integer overflows, so Alloc succeeds with a tiny block.",
		"backend.limit.allocation", func(f *hooks, d device) {
			f.alloc = func(size int64, opts sdk.AllocOptions) (sdk.Memory, error) {
				return d.Alloc(max(roundUp(size), granule), opts)
			}
		}),
	blind("alloc-rounding-gives-wrong-error", "Rounding a huge size overflows, and gives invalid argument in place of out of memory.",
		"backend.limit.allocation", func(f *hooks, d device) {
			f.alloc = func(size int64, opts sdk.AllocOptions) (sdk.Memory, error) {
				if roundUp(size) <= 0 {
					return 0, sdk.Errorf(sdk.ErrInvalidArgument, "the size %d is not positive", roundUp(size))
				}
				return d.Alloc(size, opts)
			}
		}),

	aimed("failed-alloc-fails-all-later", "After one allocation has failed, every later one returns its error.",
		"backend.memory.exhausted", func(f *hooks, d device) {
			var last error
			f.alloc = func(size int64, opts sdk.AllocOptions) (m sdk.Memory, _ error) {
				if last == nil {
					m, last = d.Alloc(size, opts)
				}
				return m, last
			}
		}),
	blind("failed-alloc-fails-next-launch", "A failed allocation stays as the driver's last error, which the next launch returns.",
		"backend.error.leaves-nothing", func(f *hooks, d device) {
			var last atomic.Pointer[sdk.Error]
			f.alloc = func(size int64, opts sdk.AllocOptions) (sdk.Memory, error) {
				m, err := d.Alloc(size, opts)
				if err != nil {
					last.Store(sdk.AsError(err))
				}
				return m, err
			}
			f.launch = func(s sdk.Stream, l *sdk.Launch) error {
				if err := last.Swap(nil); err != nil {
					return err
				}
				return d.Launch(s, l)
			}
		}),
	blind("failed-alloc-stays-reserved", "The bytes of a failed allocation stay counted as in use in MemoryInfo.",
		"backend.memory.info", func(f *hooks, d device) {
			var reserved atomic.Int64
			f.alloc = func(size int64, opts sdk.AllocOptions) (sdk.Memory, error) {
				reserved.Add(size)
				return d.Alloc(size, opts)
			}
			afterAlloc(f, func(whole sdk.Region, _ sdk.AllocOptions) { reserved.Add(-whole.Size) })
			f.memoryInfo = func() (free, total int64, err error) {
				free, total, err = d.MemoryInfo()
				return min(max(free-reserved.Load(), 0), total), total, err
			}
		}).needsFirst("backend.memory.exhausted"),

	blind("pool-to-64k-ignores-shareable", "A freed private block of up to 64 KiB is reused for memory that must be shareable.",
		"backend.sharing.names-memory", poolBlocks(64<<10, isPrivate, always)).needsFirst("backend.memory.copy"),
	blind("pool-to-1m-ignores-shareable", "A freed private block of up to 1 MiB is reused for memory that must be shareable.",
		"backend.sharing.names-memory", poolBlocks(1<<20, isPrivate, always)).needsFirst("backend.memory.copy"),
	blind("pool-recycles-exported-memory", "Freed shareable memory is handed out again while an importer still has it mapped.",
		"backend.exchange.opened-memory", poolBlocks(1<<20, isShareable, isShareable)),
	blind("pin-waits-for-an-unpin", "Freeing pinned memory waits for the device, as it may, but holds the lock that Pin needs meanwhile.",
		"backend.prompt.waiters", func(f *hooks, d device) {
			var registry sync.Mutex
			var pinned table[sdk.Memory, bool]
			streams := tableUntil[sdk.Stream](&f.destroyStream)
			after(&f.newStream, func(_ sdk.StreamOptions, s sdk.Stream) { streams.put(s, s) })
			after(&f.pin, func(_ []byte, m sdk.Memory) { _ = holding(&registry, func() error { pinned.put(m, true); return nil }) })
			before(&f.free, func(m sdk.Memory) {
				if _, ok := pinned.take(m); ok {
					registry.Lock()
					defer registry.Unlock()
					for _, s := range streams.values() {
						drain(d, s)
					}
				}
			})
		}),
}

const granule = 256

// roundUp rounds size up to a multiple of granule, with no care for overflow.
func roundUp(size int64) int64 { return (size + granule - 1) &^ (granule - 1) }

func isShareable(opts sdk.AllocOptions) bool { return opts.Shareable }
func isPrivate(opts sdk.AllocOptions) bool   { return !opts.Shareable }

// poolBlocks holds on to the block of up to limit bytes that was freed last, and reuses it for a request of the same size.
// keeps says which blocks may enter the pool, and serves which requests may draw on it.
func poolBlocks(limit int64, keeps, serves func(sdk.AllocOptions) bool) plant {
	return func(f *hooks, d device) {
		var sizes table[sdk.Memory, int64]
		var unused atomic.Uint64
		f.alloc = func(size int64, opts sdk.AllocOptions) (sdk.Memory, error) {
			if m := unused.Load(); m != 0 && serves(opts) && sizes.at(sdk.Memory(m)) == size && unused.CompareAndSwap(m, 0) {
				return sdk.Memory(m), nil
			}
			m, err := d.Alloc(size, opts)
			if err == nil && size <= limit && keeps(opts) {
				sizes.put(m, size)
			}
			return m, err
		}
		f.free = func(m sdk.Memory) error {
			if _, pooled := sizes.get(m); pooled {
				m = sdk.Memory(unused.Swap(uint64(m)))
				if m == 0 {
					return nil
				}
				sizes.take(m)
			}
			return d.Free(m)
		}
		f.close = func() error {
			if m := unused.Swap(0); m != 0 {
				_ = d.Free(sdk.Memory(m))
			}
			return d.Close()
		}
	}
}
