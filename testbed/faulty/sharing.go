package faulty

import (
	"context"
	"os"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/backplane/backplane/internal/sys/ffi"
	"github.com/backplane/backplane/internal/sys/shm"
	"github.com/backplane/backplane/sdk"
)

// sharingBugs are in memory that other code sees too: by its address, as in DLPack, or through a file.
var sharingBugs = []Bug{
	aimed("lend-gives-wrong-address", "Lend gives an address that is off by the 64 bytes of a header.",
		"backend.dlpack.lend", func(f *hooks, d device) {
			f.alloc = func(size int64, opts sdk.AllocOptions) (sdk.Memory, error) { return d.Alloc(size+64, opts) }
			f.lend = func(ctx context.Context, m sdk.Memory) (uintptr, error) { return must(d.Lend(ctx, m)) + 64, nil }
		}),
	aimed("borrow-copies", "Borrow copies the bytes that it should share.",
		"backend.dlpack.borrow", func(f *hooks, d device) {
			f.borrow = func(addr uintptr, size int64, _ sdk.AllocOptions) (sdk.Memory, error) {
				return d.Pin(slices.Clone(ffi.Bytes(addr, size)))
			}
		}),
	blind("borrows-share-one-handle", "Borrowing a range twice gives one uncounted handle, so the first Free ends both.",
		"backend.exchange.freed-loans", func(f *hooks, d device) {
			var known table[span, sdk.Memory]
			before(&f.free, func(m sdk.Memory) { forgetValue(&known, m) })
			f.borrow = func(addr uintptr, size int64, opts sdk.AllocOptions) (sdk.Memory, error) {
				return known.cached(span{addr, size}, func() (sdk.Memory, error) { return d.Borrow(addr, size, opts) })
			}
		}),
	blind("borrow-resolves-to-base", "An address inside the device's own allocation is borrowed from that allocation's start.",
		"backend.exchange.stable-loans", func(f *hooks, d device) {
			spans := tableUntil[span](&f.free)
			f.alloc = func(size int64, opts sdk.AllocOptions) (sdk.Memory, error) {
				m, err := d.Alloc(size, opts)
				if err != nil {
					return 0, err
				}
				addr, err := d.Lend(context.Background(), m)
				spans.put(m, span{addr, size})
				return m, err
			}
			f.borrow = func(addr uintptr, size int64, opts sdk.AllocOptions) (sdk.Memory, error) {
				for _, own := range spans.values() {
					if addr >= own.addr && addr < own.addr+uintptr(own.size) {
						addr = own.addr
					}
				}
				return d.Borrow(addr, size, opts)
			}
		}),
	blind("free-scrubs-borrowed-memory", "Free zeroes the first page of borrowed memory, which belongs to other code.",
		"backend.dlpack.borrow", func(f *hooks, d device) {
			heads := tableUntil[[]byte](&f.free)
			before(&f.free, func(m sdk.Memory) { clear(heads.at(m)) })
			f.borrow = func(addr uintptr, size int64, opts sdk.AllocOptions) (sdk.Memory, error) {
				m, err := d.Borrow(addr, size, opts)
				if err == nil {
					heads.put(m, ffi.Bytes(addr, min(size, 4096)))
				}
				return m, err
			}
		}),

	blind("second-export-leaks-file", "Each ShareMemory keeps a descriptor, and Free closes only the latest of them.",
		"backend.exchange.shared-files", func(f *hooks, _ device) {
			var exports table[sdk.Memory, int]
			after(&f.shareMemory, func(m sdk.Memory, export sdk.SharedMemory) {
				if fd, err := unix.FcntlInt(export.File.Fd(), unix.F_DUPFD_CLOEXEC, 0); err == nil {
					exports.put(m, fd)
				}
			})
			before(&f.free, func(m sdk.Memory) {
				if fd, ok := exports.take(m); ok {
					_ = unix.Close(fd)
				}
			})
		}),
	blind("export-file-cached", "Sharing memory again returns the first file, which its caller has closed.",
		"backend.exchange.shared-files", func(f *hooks, d device) {
			exports := tableUntil[sdk.SharedMemory](&f.free)
			f.shareMemory = func(m sdk.Memory) (sdk.SharedMemory, error) {
				return exports.cached(m, func() (sdk.SharedMemory, error) { return d.ShareMemory(m) })
			}
		}),

	blind("imports-keyed-by-descriptor", "OpenMemory knows a file by its descriptor's number, so a reused number gives an earlier import.",
		"backend.exchange.many-opened", func(f *hooks, d device) {
			type file struct {
				fd   uintptr
				size int64
			}
			var imports table[file, sdk.Memory]
			var users table[sdk.Memory, int]
			var mu sync.Mutex // It keeps the two tables in step.
			f.openMemory = func(from sdk.SharedMemory) (sdk.Memory, error) {
				mu.Lock()
				defer mu.Unlock()
				return imports.cached(file{from.File.Fd(), from.Size}, func() (sdk.Memory, error) { return d.OpenMemory(from) })
			}
			after(&f.openMemory, func(_ sdk.SharedMemory, m sdk.Memory) { users.update(m, increment) })
			f.free = func(m sdk.Memory) error {
				mu.Lock()
				defer mu.Unlock()
				if n, _ := users.take(m); n > 1 {
					users.put(m, n-1)
					return nil
				}
				forgetValue(&imports, m)
				return d.Free(m)
			}
		}),
	blind("import-keeps-file", "Opened memory holds a copy of its file until the device closes, rather than until Free.",
		"backend.exchange.many-opened", func(f *hooks, d device) {
			var files table[sdk.Memory, *os.File]
			after(&f.openMemory, func(from sdk.SharedMemory, m sdk.Memory) {
				if file, err := shm.Dup(from.File); err == nil {
					files.put(m, file)
				}
			})
			f.close = func() error {
				for _, file := range files.values() {
					_ = file.Close()
				}
				return d.Close()
			}
		}),
	blind("free-scrubs-opened-memory", "Freeing memory that was opened from a share zeroes it, though its owner still uses it.",
		"backend.exchange.opened-memory", onFreeingImport(func(d device, m sdk.Memory, from sdk.SharedMemory) {
			_ = zero(d, sdk.Region{Memory: m, Size: from.Size})
		})),
	blind("free-closes-callers-file", "Freeing opened memory closes the file, which is the caller's.",
		"backend.exchange.opened-memory", onFreeingImport(func(_ device, _ sdk.Memory, from sdk.SharedMemory) { _ = from.File.Close() })),
	blind("imports-are-not-counted", "Opening shared memory twice gives one handle, which the first Free ends for both users.",
		"backend.exchange.opened-memory", func(f *hooks, d device) {
			files := tableUntil[os.FileInfo](&f.free)
			f.openMemory = func(from sdk.SharedMemory) (sdk.Memory, error) {
				file, err := from.File.Stat()
				if err != nil {
					return d.OpenMemory(from)
				}
				if same := files.takeIf(func(_ sdk.Memory, other os.FileInfo) bool { return os.SameFile(file, other) }); len(same) > 0 {
					files.put(same[0], file)
					return same[0], nil
				}
				m, err := d.OpenMemory(from)
				if err == nil {
					files.put(m, file)
				}
				return m, err
			}
		}),
	blind("lend-waits-for-last-writer",
		"Lend waits for the stream that last queued a copy into the memory, although addresses are stable.",
		"backend.prompt.held", func(f *hooks, d device) {
			writers := tableUntil[sdk.Stream](&f.free)
			f.copy = func(s sdk.Stream, dst, src sdk.Region) error {
				writers.put(dst.Memory, s)
				return d.Copy(s, dst, src)
			}
			f.lend = func(ctx context.Context, m sdk.Memory) (uintptr, error) {
				if s, written := writers.get(m); written {
					e := must(d.NewEvent(sdk.EventOptions{}))
					defer func() { _ = d.DestroyEvent(e) }()
					if d.RecordEvent(e, s) == nil && d.SyncEvent(ctx, e) != nil && ctx.Err() != nil {
						return 0, ctx.Err()
					}
				}
				return d.Lend(ctx, m)
			}
		}),
	blind("failed-open-keeps-descriptor",
		"An OpenMemory that fails, as on a full device, never closes its own copy of the descriptor.",
		"backend.leak.errors", func(f *hooks, d device) {
			var lost table[*os.File, bool]
			f.openMemory = func(from sdk.SharedMemory) (sdk.Memory, error) {
				m, err := d.OpenMemory(from)
				if err != nil && from.File != nil {
					if own, dupErr := shm.Dup(from.File); dupErr == nil {
						lost.put(own, true)
					}
				}
				return m, err
			}
		}),
}

// span is a range of addresses.
type span struct {
	addr uintptr
	size int64
}

// onFreeingImport calls fn just before memory that came from OpenMemory is freed.
func onFreeingImport(fn func(d device, m sdk.Memory, from sdk.SharedMemory)) plant {
	return func(f *hooks, d device) {
		var imports table[sdk.Memory, sdk.SharedMemory]
		after(&f.openMemory, func(from sdk.SharedMemory, m sdk.Memory) { imports.put(m, from) })
		before(&f.free, func(m sdk.Memory) {
			if from, ok := imports.take(m); ok {
				fn(d, m, from)
			}
		})
	}
}
