package faulty

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/backplane/backplane/sdk"
)

// orderBugs let work of several kinds run out of order, or skip work that seems repeated.
var orderBugs = []Bug{
	blind("repeated-copy-is-elided", "A copy that repeats its stream's last command is dropped, though another stream changed the source.",
		"backend.order.overwritten", func(f *hooks, d device) {
			last := tableUntil[[]sdk.Region](&f.destroyStream)
			watch(f, d, func(c command) error {
				previous, _ := last.take(c.stream)
				if c.kind == cmdCopy && !capturing(d, c.stream) {
					last.put(c.stream, c.regions)
					if slices.Equal(previous, c.regions) {
						return nil
					}
				}
				return c.queue()
			})
		}),
	blind("small-read-cache-misses-replays", "Small reads come from a cache that every command empties, except the replay of a graph.",
		"backend.order.every-operation", func(f *hooks, d device) {
			var cache table[sdk.Region, []byte]
			var replayed atomic.Bool
			watch(f, d, func(c command) error {
				if c.kind == cmdGraph {
					replayed.Store(true)
				} else {
					cache.takeIf(func(sdk.Region, []byte) bool { return true })
					replayed.Store(false)
				}
				return c.queue()
			})
			f.read = func(ctx context.Context, s sdk.Stream, dst []byte, src sdk.Region) error {
				err := d.Read(ctx, s, dst, src)
				if err != nil || len(dst) > 64 {
					return err
				}
				if old, ok := cache.get(src); ok && replayed.Load() {
					copy(dst, old)
				}
				cache.put(src, slices.Clone(dst))
				return nil
			}
		}),
	blind("staged-writes-share-a-slot", "Small writes to a busy stream are staged in one slot, so a second overwrites the first's data.",
		"backend.order.many-writes", func(f *hooks, d device) {
			const slotSize = 4096
			var slots table[sdk.Stream, [slotSize]byte]
			f.write = func(ctx context.Context, s sdk.Stream, dst sdk.Region, src []byte) error {
				if len(src) > slotSize || !busy(d, s) {
					return d.Write(ctx, s, dst, src)
				}
				slots.update(s, func(slot [slotSize]byte, _ bool) [slotSize]byte {
					copy(slot[:], src)
					return slot
				})
				return later(d, s, func(side sdk.Stream) error {
					slot := slots.at(s)
					return d.Write(context.Background(), side, dst, slot[:dst.Size])
				})
			}
		}),
	blind("sync-waits-for-later-work", "SyncStream waits until the stream is idle, and so also for work that was queued after the call.",
		"backend.order.wait-so-far", func(f *hooks, d device) {
			f.syncStream = func(ctx context.Context, s sdk.Stream) error {
				for {
					if err := d.SyncStream(ctx, s); err != nil {
						return err
					}
					if done, err := d.QueryStream(s); done || err != nil {
						return err
					}
				}
			}
		}).hangs(),
	blind("abandoned-event-wait-counts-as-done", "After a SyncEvent whose context ended, QueryEvent says that the record is complete.",
		"host.stream.close-busy", func(f *hooks, d device) {
			waited := tableUntil[bool](&f.destroyEvent)
			beforeRecord(f, func(e sdk.Event, _ sdk.Stream) { waited.take(e) })
			f.syncEvent = func(ctx context.Context, e sdk.Event) error {
				err := d.SyncEvent(ctx, e)
				waited.put(e, err != nil && ctx.Err() != nil)
				return err
			}
			f.queryEvent = func(e sdk.Event) (bool, error) {
				done, err := d.QueryEvent(e)
				return done || waited.at(e), err
			}
		}),
	blind("gates-share-a-counter", "The gates of a stream share a counter, so releasing a later gate opens the earlier ones too.",
		"backend.stream.gate-early", func(f *hooks, d device) {
			type place struct {
				stream sdk.Stream
				number int64
			}
			var closed table[sdk.Gate, place]
			var count atomic.Int64
			after(&f.hold, func(s sdk.Stream, g sdk.Gate) { closed.put(g, place{s, count.Add(1)}) })
			f.release = func(g sdk.Gate) (err error) {
				own := closed.at(g)
				reached := func(_ sdk.Gate, p place) bool { return p.stream == own.stream && p.number <= own.number }
				for _, other := range closed.takeIf(reached) {
					err = errors.Join(err, d.Release(other))
				}
				return err
			}
		}),
	blind("callbacks-merge-across-a-wait",
		"A callback joins the stream's previous one if that has not started, even if a wait for an event lies between them.",
		"backend.program.callbacks", func(f *hooks, d device) {
			type batch struct{ fns []func() }
			var mu sync.Mutex
			open := map[sdk.Stream]*batch{}
			seal := func(s sdk.Stream) {
				mu.Lock()
				defer mu.Unlock()
				delete(open, s)
			}
			watch(f, d, func(c command) error {
				if c.kind != cmdWait {
					seal(c.stream)
				}
				return c.queue()
			})
			before(&f.beginCapture, seal)
			f.callback = func(s sdk.Stream, fn func()) error {
				mu.Lock()
				defer mu.Unlock()
				if b := open[s]; b != nil {
					b.fns = append(b.fns, fn)
					return nil
				}
				b := &batch{fns: []func(){fn}}
				err := d.Callback(s, func() {
					mu.Lock()
					if open[s] == b {
						delete(open, s)
					}
					mu.Unlock()
					for _, fn := range b.fns {
						fn()
					}
				})
				if err == nil {
					open[s] = b
				}
				return err
			}
		}),
	blind("graph-drops-repeated-fill",
		"A capture leaves out a fill that repeats an earlier one, overlooking a kernel that wrote the memory in between.",
		"backend.order.overwritten",
		func(f *hooks, d device) {
			type fill struct {
				dst     sdk.Region
				pattern uint32
				width   int
			}
			captures := tableUntil[*table[sdk.Memory, fill]](&f.destroyStream)
			watch(f, d, func(c command) error {
				if filled := captures.at(c.stream); filled != nil && c.kind != cmdLaunch {
					filled.takeIf(func(m sdk.Memory, _ fill) bool {
						return len(c.regions) == 0 || c.regions[0].Memory == m || c.kind == cmdInvoke
					})
				}
				return c.queue()
			})
			f.beginCapture = func(s sdk.Stream) error {
				err := d.BeginCapture(s)
				if err == nil {
					captures.put(s, new(table[sdk.Memory, fill]))
				}
				return err
			}
			f.endCapture = func(s sdk.Stream) (sdk.Graph, error) {
				captures.take(s)
				return d.EndCapture(s)
			}
			f.fill = func(s sdk.Stream, dst sdk.Region, pattern uint32, width int) error {
				if filled, now := captures.at(s), (fill{dst, pattern, width}); filled != nil {
					if filled.at(dst.Memory) == now {
						return nil
					}
					filled.put(dst.Memory, now)
				}
				return d.Fill(s, dst, pattern, width)
			}
		}),
}
