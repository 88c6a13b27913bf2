package faulty

import (
	"errors"
	"sync"
	"sync/atomic"

	"github.com/backplane/backplane/internal/base/handle"
	"github.com/backplane/backplane/sdk"
)

// callbackBugs are in callbacks and gates, the two ways in which a stream waits for the host.
var callbackBugs = []Bug{
	aimed("callback-runs-twice", "A callback, such as a deleter, runs twice.",
		"backend.stream.callback-waits", func(f *hooks, d device) {
			f.callback = func(s sdk.Stream, fn func()) error {
				return d.Callback(s, func() {
					fn()
					fn()
				})
			}
		}),
	aimed("callback-not-awaited", "A stream goes on without waiting for its callback to return.",
		"backend.stream.callback-holds", func(f *hooks, d device) {
			f.callback = func(s sdk.Stream, fn func()) error { return d.Callback(s, func() { go fn() }) }
		}),
	aimed("callback-slots-run-out", "A device takes 2,000 callbacks in its life, and refuses the rest.",
		"backend.stream.many-callbacks", func(f *hooks, d device) {
			var used atomic.Int64
			f.callback = func(s sdk.Stream, fn func()) error {
				if used.Add(1) > 2000 {
					return errors.New("no slot is left")
				}
				return d.Callback(s, fn)
			}
		}),
	blind("callbacks-share-one-thread", "The callbacks of all streams run one at a time, so one that blocks holds up other streams.",
		"backend.order.callbacks", callbackThreads(1)).hangs(),
	blind("callbacks-share-four-threads", "Callbacks share four threads, so four that block hold up those of every other stream.",
		"backend.order.callbacks", callbackThreads(4)),
	blind("callback-not-run-after-failure", "A callback does not run if the work before it has failed by the time the stream reaches it.",
		"backend.failure.later-work", func(f *hooks, d device) {
			f.callback = func(s sdk.Stream, fn func()) error {
				status := must(d.NewEvent(sdk.EventOptions{}))
				err := d.RecordEvent(status, s)
				if err == nil {
					err = d.Callback(s, func() {
						if _, failure := d.QueryEvent(status); failure == nil {
							fn()
						}
						_ = d.DestroyEvent(status)
					})
				}
				if err != nil {
					_ = d.DestroyEvent(status)
				}
				return err
			}
		}),
	blind("callback-not-queued-after-failure", "A callback is not queued on a stream whose earlier work has already failed.",
		"backend.failure.later-work", func(f *hooks, d device) {
			drop(f, d, cmdCallback, func(c command) bool {
				_, status := peek(d, c.stream)
				return errors.Is(status, sdk.ErrWorkFailed)
			})
		}),
	blind("destroy-stream-drops-callbacks", "Callbacks that are still queued when their stream is destroyed never run.",
		"backend.order.callbacks", func(f *hooks, d device) {
			live := tableUntil[bool](&f.destroyStream)
			f.callback = func(s sdk.Stream, fn func()) error {
				live.put(s, true)
				return d.Callback(s, func() {
					if live.at(s) {
						fn()
					}
				})
			}
		}).hangs(),

	aimed("gates-hold-nothing", "Hold returns a gate that does not stop its stream.",
		"backend.stream.gate", func(f *hooks, _ device) {
			f.hold = func(sdk.Stream) (sdk.Gate, error) { return 1, nil }
			f.release = func(sdk.Gate) error { return nil }
		}),
	blind("release-opens-older-gates", "All gates of a device wait on one rising counter, so releasing a gate opens every older one.",
		"backend.stream.gate-early", func(f *hooks, d device) {
			gates := trackGates(f, d)
			f.release = func(g sdk.Gate) error {
				return gates.open(func(other sdk.Gate, _ sdk.Stream) bool { return other <= g })
			}
		}),
	blind("release-opens-older-gates-of-stream", "A stream's gates wait on one counter, so releasing a later gate opens the earlier ones.",
		"backend.stream.gate-early", func(f *hooks, d device) {
			gates := trackGates(f, d)
			f.release = func(g sdk.Gate) error {
				s := gates.closed.at(g)
				return gates.open(func(other sdk.Gate, held sdk.Stream) bool { return held == s && other <= g })
			}
		}),
	blind("destroy-stream-opens-gates", "Destroying a stream opens its gates, so the held work runs early.",
		"host.stream.close-busy", func(f *hooks, d device) {
			gates := trackGates(f, d)
			f.release = func(g sdk.Gate) error {
				return gates.open(func(other sdk.Gate, _ sdk.Stream) bool { return other == g })
			}
			before(&f.destroyStream, func(s sdk.Stream) { _ = gates.open(func(_ sdk.Gate, held sdk.Stream) bool { return held == s }) })
		}),
	blind("gates-share-four-threads", "A gate blocks one of four threads, so with four closed a fifth stream stays held after its release.",
		"backend.count.independent", func(f *hooks, d device) {
			var gates handle.Table[sdk.Gate, chan struct{}]
			onThread := threads(4)
			f.hold = func(s sdk.Stream) (sdk.Gate, error) {
				open := make(chan struct{})
				if err := d.Callback(s, onThread(func() { <-open })); err != nil {
					return 0, err
				}
				return gates.Add(open), nil
			}
			f.release = func(g sdk.Gate) error {
				open, ok := gates.Remove(g)
				if !ok {
					return sdk.ErrInvalidArgument
				}
				close(open)
				return nil
			}
			f.close = func() error {
				for _, open := range gates.Drain() {
					close(open)
				}
				return d.Close()
			}
		}).hangs(),
	blind("callback-batch-spans-peer-wait",
		"Callbacks in a row are delivered as one batch, and a wait for a peer's event does not end the batch, so a callback overtakes it.",
		"backend.order.separated", func(f *hooks, d device) {
			type batch struct {
				fns     []func()
				count   int
				started bool
			}
			var mu sync.Mutex // It guards every batch.
			counts := countWork(f, d, cmdCallback, cmdPeerWait)
			latest := tableUntil[*batch](&f.destroyStream)
			f.callback = func(s sdk.Stream, fn func()) error {
				mu.Lock()
				defer mu.Unlock()
				if b := latest.at(s); b != nil && !b.started && b.count == counts.at(s) {
					b.fns = append(b.fns, fn)
					return nil
				}
				b := &batch{fns: []func(){fn}, count: counts.at(s)}
				err := d.Callback(s, func() {
					mu.Lock()
					fns := b.fns
					b.fns, b.started = nil, true
					mu.Unlock()
					for _, fn := range fns {
						fn()
					}
				})
				if err == nil {
					latest.put(s, b)
				}
				return err
			}
		}),
}

// threads stands for a pool of n threads. Its result wraps functions so that no more than n of them run at once.
func threads(n int) func(fn func()) func() {
	running := make(chan struct{}, n)
	return func(fn func()) func() {
		return func() {
			running <- struct{}{}
			defer func() { <-running }()
			fn()
		}
	}
}

// callbackThreads runs the callbacks of all streams on n threads.
func callbackThreads(n int) plant {
	return func(f *hooks, d device) {
		onThread := threads(n)
		f.callback = func(s sdk.Stream, fn func()) error { return d.Callback(s, onThread(fn)) }
	}
}

// gateList knows the closed gates of a device, with their streams. A later gate has a higher handle.
type gateList struct {
	device device
	closed table[sdk.Gate, sdk.Stream]
}

// trackGates returns a list that learns of each gate that the device closes.
func trackGates(f *hooks, d device) *gateList {
	gates := &gateList{device: d}
	after(&f.hold, func(s sdk.Stream, g sdk.Gate) { gates.closed.put(g, s) })
	return gates
}

// open releases the closed gates that match. It is no error if none does, since a gate may have been opened early.
func (l *gateList) open(match func(sdk.Gate, sdk.Stream) bool) (err error) {
	for _, g := range l.closed.takeIf(match) {
		err = errors.Join(err, l.device.Release(g))
	}
	return err
}
