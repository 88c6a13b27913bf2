package faulty

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/backplane/backplane/sdk"
)

// eventBugs are in events: in their records, in the waits of streams and of the host, and in their times.
var eventBugs = slices.Concat(recordBugs, streamWaitBugs, hostWaitBugs, elapsedBugs)

var recordBugs = []Bug{
	aimed("record-ignores-stream", "An event is complete as soon as it is recorded.",
		"backend.event.query", ignoreStream(cmdRecord)),
	aimed("record-works-once", "Recording an event again does nothing.",
		"backend.event.rerecord", func(f *hooks, d device) {
			var records table[sdk.Event, int]
			f.recordEvent = func(e sdk.Event, s sdk.Stream) error {
				if records.update(e, increment) > 1 {
					return nil
				}
				return d.RecordEvent(e, s)
			}
		}),
	blind("record-elided-after-wait", "Recording an untimed event again is skipped if the stream has been given only waits since.",
		"backend.failure.programs", func(f *hooks, d device) {
			type position struct {
				stream sdk.Stream
				count  int
			}
			counts := countWork(f, d, cmdRecord, cmdWait)
			var untimed table[sdk.Event, position]
			after(&f.newEvent, func(opts sdk.EventOptions, e sdk.Event) {
				if !opts.Timing {
					untimed.put(e, position{})
				}
			})
			f.recordEvent = func(e sdk.Event, s sdk.Stream) error {
				now := position{s, counts.at(s)}
				if last, ok := untimed.get(e); last == now {
					return nil
				} else if ok {
					untimed.put(e, now)
				}
				return d.RecordEvent(e, s)
			}
		}),
	blind("event-pool-keeps-record", "A new event reuses a destroyed one with the same options, and still stands for its last record.",
		"backend.order.fresh-handles", poolEvents(1, always)),
	blind("plain-event-pool-of-1-keeps-record", "A new event without options reuses a destroyed one, with its last record.",
		"backend.order.fresh-handles", poolEvents(1, isPlain)),
	blind("plain-event-pool-of-8-keeps-record", "A new event without options reuses the oldest of eight destroyed ones, with its record.",
		"backend.order.fresh-handles", poolEvents(8, isPlain)),
}

var streamWaitBugs = []Bug{
	aimed("wait-ignored", "WaitEvent does nothing.", "backend.event.wait", ignoreWaits),
	aimed("wait-uses-event-up", "The first wait for an event completes it for all later ones.",
		"backend.event.many-waiters", func(f *hooks, d device) {
			f.waitEvent = func(s sdk.Stream, e sdk.Event) error {
				return errors.Join(d.WaitEvent(s, e), aside(d, func(side sdk.Stream) error { return d.RecordEvent(e, side) }))
			}
		}),
	aimed("wait-binds-late", "A wait looks the event's record up when the stream reaches it, and not at the call.",
		"backend.event.wait-binds", func(f *hooks, d device) {
			f.waitEvent = func(s sdk.Stream, e sdk.Event) error {
				return d.Callback(s, func() { _ = d.SyncEvent(context.Background(), e) })
			}
		}),
	blind("repeated-wait-skipped", "A stream skips a wait for the event that it last waited for, even if that was recorded again.",
		"host.program.streams", func(f *hooks, d device) {
			last := tableUntil[sdk.Event](&f.destroyStream)
			f.waitEvent = func(s sdk.Stream, e sdk.Event) error {
				if last.at(s) == e {
					return nil
				}
				err := d.WaitEvent(s, e)
				if err == nil {
					last.put(s, e)
				}
				return err
			}
		}),
	blind("wait-skips-complete-event", "A wait for a complete event is dropped, even in a capture, with the failure that it should pass on.",
		"backend.failure.programs", func(f *hooks, d device) {
			skipWaits(f, d, func(_ sdk.Stream, e sdk.Event) bool { return complete(d, e) })
		}),
	blind("uncaptured-wait-skips-complete-event", "Outside a capture, a wait for a complete event is dropped along with its failure.",
		"backend.failure.programs", func(f *hooks, d device) {
			skipWaits(f, d, func(s sdk.Stream, e sdk.Event) bool { return complete(d, e) && !capturing(d, s) })
		}),
	blind("wait-skips-destroyed-stream", "A wait is dropped if the event's stream was destroyed, though its work still runs.",
		"backend.program.order", func(f *hooks, d device) {
			streams := recordedOn(f)
			before(&f.destroyStream, func(s sdk.Stream) { forgetValue(streams, s) })
			skipWaits(f, d, func(_ sdk.Stream, e sdk.Event) bool { return streams.at(e) == 0 })
		}),
	blind("wait-skipped-on-first-stream", "A wait is skipped on the stream that first recorded the event, even after a record on another.",
		"backend.program.order", func(f *hooks, d device) {
			var homes table[sdk.Event, sdk.Stream]
			beforeRecord(f, func(e sdk.Event, s sdk.Stream) { homes.first(e, s) })
			skipWaits(f, d, func(s sdk.Stream, e sdk.Event) bool { return homes.at(e) == s })
		}),
	blind("wait-compares-two-timelines", "A repeated wait is dropped if the event has moved to a stream whose record count is no higher.",
		"backend.program.order", compareTimelines(func(device, sdk.Event) bool { return true })),
	blind("pending-wait-compares-two-timelines", "A repeated wait for a pending event is dropped by the record count of another stream.",
		"backend.program.order", compareTimelines(func(d device, e sdk.Event) bool {
			done, err := d.QueryEvent(e)
			return !done && err == nil
		})),
	blind("record-generation-has-eight-bits",
		"A stream skips a wait for a record that it has waited for already, and tells an event's records apart by an 8-bit count that wraps.",
		"backend.count.wraps", func(f *hooks, d device) {
			type pair struct {
				s sdk.Stream
				e sdk.Event
			}
			records := tableUntil[int](&f.destroyEvent)
			var waited table[pair, uint8]
			before(&f.destroyEvent, func(e sdk.Event) { waited.takeIf(func(p pair, _ uint8) bool { return p.e == e }) })
			beforeRecord(f, func(e sdk.Event, _ sdk.Stream) { records.update(e, increment) })
			f.waitEvent = func(s sdk.Stream, e sdk.Event) error {
				if _, err := d.QueryEvent(e); err != nil || capturing(d, s) {
					return d.WaitEvent(s, e)
				}
				generation := uint8(records.at(e))
				if old, ok := waited.get(pair{s, e}); ok && old == generation {
					return nil
				}
				err := d.WaitEvent(s, e)
				if err == nil {
					waited.put(pair{s, e}, generation)
				}
				return err
			}
		}),
}

var hostWaitBugs = []Bug{
	aimed("event-never-complete", "QueryEvent says that every event is pending, even one that was never recorded.",
		"backend.event.unrecorded", func(f *hooks, _ device) { f.queryEvent = func(sdk.Event) (bool, error) { return false, nil } }),
	blind("event-query-forgets-failure", "A query remembers that the event is complete but not that it failed, so later ones succeed.",
		"backend.failure.programs", func(f *hooks, d device) {
			var known table[sdk.Event, bool]
			var mu sync.Mutex // It keeps a query of the old record from storing its answer after a new record.
			f.recordEvent = func(e sdk.Event, s sdk.Stream) error {
				mu.Lock()
				defer mu.Unlock()
				known.take(e)
				return d.RecordEvent(e, s)
			}
			f.queryEvent = func(e sdk.Event) (bool, error) {
				mu.Lock()
				defer mu.Unlock()
				if known.at(e) {
					return true, nil
				}
				done, err := d.QueryEvent(e)
				known.put(e, done)
				return done, err
			}
		}),
	aimed("event-sync-polls-once", "SyncEvent queries the event once, and returns.",
		"backend.event.sync", func(f *hooks, d device) {
			f.syncEvent = func(_ context.Context, e sdk.Event) error {
				_, err := d.QueryEvent(e)
				return err
			}
		}),
	blind("event-sync-completes-new-record", "A SyncEvent that returns marks the event complete, even if it was recorded again meanwhile.",
		"backend.order.later-waiter", func(f *hooks, d device) {
			var known table[sdk.Event, bool]
			beforeRecord(f, func(e sdk.Event, _ sdk.Stream) { known.take(e) })
			f.syncEvent = func(ctx context.Context, e sdk.Event) error {
				err := d.SyncEvent(ctx, e)
				if err == nil {
					known.put(e, true)
				}
				return err
			}
			f.queryEvent = func(e sdk.Event) (bool, error) {
				if known.at(e) {
					return true, nil
				}
				return d.QueryEvent(e)
			}
		}),
	blind("event-sync-clears-stream", "A SyncEvent that returns a failure also clears it from the stream that recorded the event.",
		"backend.failure.reported-once", func(f *hooks, d device) {
			streams := recordedOn(f)
			f.syncEvent = func(ctx context.Context, e sdk.Event) error {
				err := d.SyncEvent(ctx, e)
				if errors.Is(err, sdk.ErrWorkFailed) {
					_, _ = d.QueryStream(streams.at(e))
				}
				return err
			}
		}),
	blind("event-sync-sees-only-deadline", "SyncEvent turns a context's deadline into the driver's timeout, and misses a cancellation.",
		"backend.prompt.canceled", func(f *hooks, d device) {
			f.syncEvent = func(ctx context.Context, e sdk.Event) error {
				if deadline, ok := ctx.Deadline(); ok && ctx.Err() == nil {
					timed, cancel := context.WithDeadline(context.Background(), deadline)
					defer cancel()
					ctx = timed
				}
				return d.SyncEvent(ctx, e)
			}
		}),
	blind("event-sync-blocks-destroy", "SyncEvent holds the event table's read lock while it waits, so destroying any event blocks.",
		"backend.prompt.waiters", func(f *hooks, d device) {
			var mu sync.RWMutex
			f.syncEvent = func(ctx context.Context, e sdk.Event) error {
				return holding(mu.RLocker(), func() error { return d.SyncEvent(ctx, e) })
			}
			f.destroyEvent = func(e sdk.Event) error { return holding(&mu, func() error { return d.DestroyEvent(e) }) }
		}),
	blind("event-sync-blocks-record", "SyncEvent holds the event's lock while it waits, so recording that event again blocks.",
		"backend.order.later-waiter", func(f *hooks, d device) {
			var locks table[sdk.Event, *sync.RWMutex]
			f.syncEvent = func(ctx context.Context, e sdk.Event) error {
				return holding(locks.first(e, new(sync.RWMutex)).RLocker(), func() error { return d.SyncEvent(ctx, e) })
			}
			f.recordEvent = func(e sdk.Event, s sdk.Stream) error {
				return holding(locks.first(e, new(sync.RWMutex)), func() error { return d.RecordEvent(e, s) })
			}
		}).hangs(),
}

var elapsedBugs = []Bug{
	aimed("elapsed-wrong-unit", "Elapsed takes the driver's milliseconds for microseconds.",
		"backend.event.elapsed", editElapsed(func(t time.Duration) time.Duration { return t / 1000 })),
	blind("elapsed-32-bit-nanoseconds", "Elapsed keeps nanoseconds in a signed 32-bit integer, which wraps after 2.1 seconds.",
		"backend.timing.long", editElapsed(func(t time.Duration) time.Duration { return time.Duration(int32(t)) })),
	blind("elapsed-cached-by-start", "The time between two events is remembered until the start is recorded again, even if the end is.",
		"backend.timing.one-record", func(f *hooks, d device) {
			type interval struct {
				end    sdk.Event
				length time.Duration
			}
			var byStart table[sdk.Event, interval]
			beforeRecord(f, func(e sdk.Event, _ sdk.Stream) { byStart.take(e) })
			f.elapsed = func(start, end sdk.Event) (time.Duration, error) {
				if known := byStart.at(start); known.end == end {
					return known.length, nil
				}
				length, err := d.Elapsed(start, end)
				if err == nil {
					byStart.put(start, interval{end, length})
				}
				return length, err
			}
		}),
	blind("elapsed-waits-for-start", "Elapsed checks only that the end is complete, and blocks on a start that is not.",
		"backend.timing.either-pending", func(f *hooks, d device) {
			f.elapsed = func(start, end sdk.Event) (time.Duration, error) {
				if complete(d, end) {
					_ = d.SyncEvent(context.Background(), start) // A failed event has a time too.
				}
				return d.Elapsed(start, end)
			}
		}).hangs(),
	blind("elapsed-checks-only-end", "Elapsed gives zero instead of not ready when the end is complete and the start is not.",
		"backend.timing.either-pending", func(f *hooks, d device) {
			f.elapsed = func(start, end sdk.Event) (time.Duration, error) {
				if length, err := d.Elapsed(start, end); !errors.Is(err, sdk.ErrNotReady) {
					return length, err
				}
				return d.Elapsed(end, end)
			}
		}),
	blind("elapsed-checks-only-the-end", "Elapsed gives zero in place of ErrNotReady when the end is complete and the start is not.",
		"backend.timing.either-pending", func(f *hooks, d device) {
			f.elapsed = func(start, end sdk.Event) (time.Duration, error) {
				done, _ := d.QueryEvent(end)
				elapsed, err := d.Elapsed(start, end)
				if done && errors.Is(err, sdk.ErrNotReady) {
					return 0, nil
				}
				return elapsed, err
			}
		}),
}

// complete reports whether the latest record of e has passed, with or without a failure.
func complete(d device, e sdk.Event) bool {
	done, _ := d.QueryEvent(e)
	return done
}

// recordedOn returns a table with the stream of each event's latest record.
func recordedOn(f *hooks) *table[sdk.Event, sdk.Stream] {
	streams := tableUntil[sdk.Stream](&f.destroyEvent)
	beforeRecord(f, streams.put)
	return streams
}

func isPlain(opts sdk.EventOptions) bool { return opts == sdk.EventOptions{} }

// poolEvents keeps up to size destroyed events for each set of options that keeps accepts, and hands them out again as they are.
func poolEvents(size int, keeps func(sdk.EventOptions) bool) plant {
	return func(f *hooks, d device) {
		var pools table[sdk.EventOptions, pool[sdk.Event]]
		var options table[sdk.Event, sdk.EventOptions]
		f.newEvent = func(opts sdk.EventOptions) (sdk.Event, error) {
			return pools.first(opts, make(pool[sdk.Event], size)).reuse(func() (sdk.Event, error) { return d.NewEvent(opts) })
		}
		after(&f.newEvent, func(opts sdk.EventOptions, e sdk.Event) { options.put(e, opts) })
		f.destroyEvent = func(e sdk.Event) error {
			if opts, ok := options.take(e); ok && keeps(opts) && pools.at(opts).offer(e) {
				return nil
			}
			return d.DestroyEvent(e)
		}
	}
}

func ignoreWaits(f *hooks, d device) {
	skipWaits(f, d, func(sdk.Stream, sdk.Event) bool { return true })
}

// skipWaits makes WaitEvent do nothing whenever skips says so.
func skipWaits(f *hooks, d device, skips func(sdk.Stream, sdk.Event) bool) {
	f.waitEvent = func(s sdk.Stream, e sdk.Event) error {
		if skips(s, e) {
			return nil
		}
		return d.WaitEvent(s, e)
	}
}

// compareTimelines numbers the records of each stream. A stream skips a wait for an event that applies accepts, if it has
// waited for that event at the same number or a higher one. That is wrong once the event has moved to another stream.
func compareTimelines(applies func(device, sdk.Event) bool) plant {
	type waiter struct {
		stream sdk.Stream
		event  sdk.Event
	}
	return func(f *hooks, d device) {
		var records table[sdk.Stream, int]
		var numbers table[sdk.Event, int]
		var waited table[waiter, int]
		beforeRecord(f, func(e sdk.Event, s sdk.Stream) { numbers.put(e, records.update(s, increment)) })
		skipWaits(f, d, func(s sdk.Stream, e sdk.Event) bool {
			number := numbers.at(e)
			if applies(d, e) && number <= waited.at(waiter{s, e}) {
				return true
			}
			waited.put(waiter{s, e}, number)
			return false
		})
	}
}

// editElapsed changes each time that Elapsed gives.
func editElapsed(edit func(time.Duration) time.Duration) plant {
	return func(f *hooks, d device) {
		f.elapsed = func(start, end sdk.Event) (time.Duration, error) {
			length, err := d.Elapsed(start, end)
			return edit(length), err
		}
	}
}
