package faulty

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/backplane/backplane/sdk"
)

// graphBugs are in captures, and in the replay of their graphs.
var graphBugs = slices.Concat(captureBugs, replayBugs)

var captureBugs = []Bug{
	aimed("capture-runs-work", "The work of a capture also runs once when the capture ends.",
		"backend.capture.defers", func(f *hooks, d device) {
			f.endCapture = func(s sdk.Stream) (sdk.Graph, error) {
				g := must(d.EndCapture(s))
				return g, d.LaunchGraph(s, g)
			}
		}),
	blind("capture-clears-earlier-failure", "BeginCapture checks the stream with a query, and throws away the failure that this clears.",
		"backend.failure.graph", func(f *hooks, d device) {
			f.beginCapture = func(s sdk.Stream) error {
				if _, err := d.QueryStream(s); errors.Is(err, sdk.ErrCapture) {
					return err
				}
				return d.BeginCapture(s)
			}
		}),
	blind("empty-capture-gives-zero-handle", "A capture with nothing in it ends with no error and the handle zero.",
		"backend.capture.empty", func(f *hooks, d device) {
			counts := countWork(f, d, cmdRecord)
			began := trackCaptures(f, d, counts.at)
			f.endCapture = func(s sdk.Stream) (sdk.Graph, error) {
				g, err := d.EndCapture(s)
				if count, _ := began.take(s); err == nil && count == counts.at(s) {
					return 0, d.DestroyGraph(g)
				}
				return g, err
			}
		}),
	blind("capture-bound-to-thread", "EndCapture fails on a thread other than the one that called BeginCapture.",
		"backend.capture.empty", func(f *hooks, d device) { ruinCapturesOnChange(f, d, unix.Gettid) }),
	blind("free-ruins-captures", "Freeing unrelated memory makes every capture in progress on the device fail.",
		"backend.graph.bystanders", func(f *hooks, d device) {
			var frees atomic.Int64
			before(&f.free, func(sdk.Memory) { frees.Add(1) })
			ruinCapturesOnChange(f, d, frees.Load)
		}),
	blind("capture-forbids-other-reads", "While any stream is capturing, Read fails on every other stream of the device.",
		"backend.capture.others-run", func(f *hooks, d device) {
			began := trackCaptures(f, d, always)
			f.read = func(ctx context.Context, s sdk.Stream, dst []byte, src sdk.Region) error {
				if len(began.values()) > 0 {
					return sdk.Errorf(sdk.ErrCapture, "a blocking copy is not allowed during a capture")
				}
				return d.Read(ctx, s, dst, src)
			}
		}),

	blind("failed-capture-stays-open", "An EndCapture that fails leaves its stream capturing.",
		"backend.capture.unjoined", func(f *hooks, d device) {
			began := trackCaptures(f, d, always)
			f.endCapture = func(s sdk.Stream) (sdk.Graph, error) {
				g, err := d.EndCapture(s)
				if _, ok := began.take(s); ok && err != nil {
					_ = d.BeginCapture(s)
				}
				return g, err
			}
		}),
	blind("failed-capture-strands-joined", "An EndCapture that fails leaves the streams that joined still capturing.",
		"backend.capture.unjoined", func(f *hooks, d device) {
			streams := recordedOn(f)
			var joined table[sdk.Stream, []sdk.Stream]
			f.waitEvent = func(s sdk.Stream, e sdk.Event) error {
				err := d.WaitEvent(s, e)
				if _, state := d.QueryEvent(e); err == nil && errors.Is(state, sdk.ErrCapture) && streams.at(e) != s {
					joined.update(streams.at(e), func(others []sdk.Stream, _ bool) []sdk.Stream { return append(others, s) })
				}
				return err
			}
			f.endCapture = func(s sdk.Stream) (sdk.Graph, error) {
				g, err := d.EndCapture(s)
				if others, _ := joined.take(s); err != nil {
					for _, other := range others {
						_ = d.BeginCapture(other)
					}
				}
				return g, err
			}
		}),

	blind("capture-takes-512-launches", "A capture has room for 512 launches, and drops the rest without an error.",
		"backend.count.launches", func(f *hooks, d device) {
			launches := trackCaptures(f, d, func(sdk.Stream) int { return 0 })
			drop(f, d, cmdLaunch, func(c command) bool {
				_, began := launches.get(c.stream)
				return began && launches.update(c.stream, increment) > 512
			})
		}),
	blind("captured-fill-taken-for-dead", "A captured fill is dropped if a copy to the same address follows, even one that is shorter.",
		"backend.program.graphs", func(f *hooks, d device) {
			// Each captured fill is held back until the next command shows whether it is needed.
			var held table[sdk.Stream, command]
			began := trackCaptures(f, d, always)
			watch(f, d, func(c command) error {
				last, ok := held.take(c.stream)
				if ok && !overwritesStart(c, last.regions[0]) {
					if err := last.queue(); err != nil {
						return err
					}
				}
				if c.kind == cmdFill && began.at(c.stream) {
					held.put(c.stream, c)
					return nil
				}
				return c.queue()
			})
			f.endCapture = func(s sdk.Stream) (sdk.Graph, error) {
				began.take(s)
				if last, ok := held.take(s); ok {
					_ = last.queue() // The capture must end whatever happens.
				}
				return d.EndCapture(s)
			}
		}),
	blind("extension-escapes-capture", "An extension's operation on any capturing stream runs at once, and is missing from the graph.",
		"backend.graph.every-operation", func(f *hooks, d device) {
			invokeAside(f, d, func(s sdk.Stream) bool { return capturing(d, s) })
		}),
	blind("extension-escapes-capture-origin", "An extension's operation runs at once on the stream where a capture began, but not on others.",
		"backend.graph.every-operation", func(f *hooks, d device) { invokeAside(f, d, trackCaptures(f, d, always).at) }),
	blind("captured-launch-keeps-arguments", "A captured launch keeps the caller's slice of arguments, and reads it at each replay.",
		"backend.graph.copies-arguments", readArgumentsLate(func(d device, s sdk.Stream, _ *sdk.Launch) bool { return capturing(d, s) })),
	blind("captured-launches-share-arguments", "Captured launches of a kernel point to one block, so all replay with the latest arguments.",
		"backend.graph.copies-arguments", func(f *hooks, d device) {
			var latest table[sdk.Kernel, *sdk.Launch]
			f.launch = func(s sdk.Stream, l *sdk.Launch) error {
				if !capturing(d, s) {
					return d.Launch(s, l)
				}
				kernel := l.Kernel
				latest.put(kernel, cloneLaunch(l))
				return later(d, s, func(side sdk.Stream) error { return d.Launch(side, latest.at(kernel)) })
			}
		}),
	blind("capture-room-counts-waits",
		"A capture's table of 32 joined streams gets an entry at each wait, so one stream that waits often is refused.",
		"backend.graph.crowded", func(f *hooks, d device) {
			type capture struct {
				origin sdk.Stream
				used   atomic.Int64
			}
			var members table[sdk.Stream, *capture]
			records := tableUntil[*capture](&f.destroyEvent)
			f.beginCapture = func(s sdk.Stream) error {
				err := d.BeginCapture(s)
				if err == nil {
					members.put(s, &capture{origin: s})
				}
				return err
			}
			f.endCapture = func(s sdk.Stream) (sdk.Graph, error) {
				members.takeIf(func(_ sdk.Stream, c *capture) bool { return c.origin == s })
				return d.EndCapture(s)
			}
			beforeRecord(f, func(e sdk.Event, s sdk.Stream) { records.put(e, members.at(s)) })
			f.waitEvent = func(s sdk.Stream, e sdk.Event) error {
				c := records.at(e)
				if c != nil && c.origin != s && c.used.Add(1) > 32 {
					return sdk.Errorf(sdk.ErrCapture, "too many streams have joined the capture")
				}
				err := d.WaitEvent(s, e)
				if err == nil && c != nil {
					members.put(s, c)
				}
				return err
			}
		}),
	blind("captures-share-room-for-forks",
		"The room for 16 streams that join is the device's, so captures that are in progress together each have less.",
		"backend.graph.crowded", func(f *hooks, d device) {
			const room = 16
			var mu sync.Mutex                      // It guards origins and forks.
			origins := map[sdk.Stream]sdk.Stream{} // For each capturing stream, the one on which its capture began.
			forks := 0
			recordedIn := tableUntil[sdk.Stream](&f.destroyEvent)
			f.beginCapture = func(s sdk.Stream) error {
				return holding(&mu, func() error {
					err := d.BeginCapture(s)
					if err == nil {
						origins[s] = s
					}
					return err
				})
			}
			beforeRecord(f, func(e sdk.Event, s sdk.Stream) {
				mu.Lock()
				defer mu.Unlock()
				recordedIn.put(e, origins[s])
			})
			f.waitEvent = func(s sdk.Stream, e sdk.Event) error {
				return holding(&mu, func() error {
					origin := recordedIn.at(e)
					joins := origin != 0 && origins[s] == 0
					if joins && forks == room {
						return sdk.Errorf(sdk.ErrCapture, "no more streams can join the capture")
					}
					err := d.WaitEvent(s, e)
					if joins && err == nil {
						origins[s] = origin
						forks++
					}
					return err
				})
			}
			f.endCapture = func(s sdk.Stream) (sdk.Graph, error) {
				mu.Lock()
				defer mu.Unlock()
				for member, origin := range origins {
					if origin == s {
						delete(origins, member)
						if member != s {
							forks--
						}
					}
				}
				return d.EndCapture(s)
			}
		}),
}

var replayBugs = []Bug{
	aimed("replay-ignores-stream", "A graph runs at once, ahead of the work on the stream that it is launched on.",
		"backend.capture.any-stream", ignoreStream(cmdGraph)),
	blind("replay-loses-failure", "A graph runs on an inner stream, whose failure never reaches the one that it was launched on.",
		"backend.failure.graph", func(f *hooks, d device) {
			f.launchGraph = func(s sdk.Stream, g sdk.Graph) error {
				if capturing(d, s) {
					return d.LaunchGraph(s, g)
				}
				return later(d, s, func(side sdk.Stream) error {
					err := d.LaunchGraph(side, g)
					_ = d.SyncStream(context.Background(), side)
					return err
				})
			}
		}),
	blind("graph-cached-by-shape", "A graph runs as an earlier one with the same commands and buffers, whose patterns and scalars differ.",
		"backend.graph.many", func(f *hooks, d device) {
			var recording table[sdk.Stream, string]
			var built table[string, sdk.Graph]
			shapes := tableUntil[string](&f.destroyGraph)
			before(&f.destroyGraph, func(g sdk.Graph) { forgetValue(&built, g) })
			before(&f.beginCapture, func(s sdk.Stream) { recording.first(s, "") })
			watch(f, d, func(c command) error {
				if c.kind == cmdWait || c.kind == cmdGraph {
					recording.take(c.stream) // Only a plain chain is cached.
				} else if shape, ok := recording.get(c.stream); ok {
					recording.put(c.stream, shape+fmt.Sprint(c.kind, c.regions))
				}
				return c.queue()
			})
			f.endCapture = func(s sdk.Stream) (sdk.Graph, error) {
				g, err := d.EndCapture(s)
				if shape, ok := recording.take(s); ok && err == nil {
					shapes.put(g, shape)
					built.first(shape, g)
				}
				return g, err
			}
			launchGraph := f.launchGraph
			f.launchGraph = func(s sdk.Stream, g sdk.Graph) error {
				if shape, ok := shapes.get(g); ok {
					g = built.first(shape, g)
				}
				return launchGraph(s, g)
			}
		}),
	blind("replay-behind-itself-dropped", "Launching a graph right behind its own unfinished run adds no second run.",
		"backend.graph.in-flight", func(f *hooks, d device) {
			var last table[sdk.Stream, sdk.Graph]
			watch(f, d, func(c command) error {
				last.take(c.stream)
				return c.queue()
			})
			f.launchGraph = func(s sdk.Stream, g sdk.Graph) error {
				if last.at(s) == g && busy(d, s) {
					return nil
				}
				last.put(s, g)
				return d.LaunchGraph(s, g)
			}
		}),
	blind("pending-replays-coalesced", "Launching a graph only sets a flag, so a launch is lost while an earlier one has not started.",
		"backend.graph.in-flight", func(f *hooks, d device) {
			var pending table[sdk.Graph, int]
			f.launchGraph = func(s sdk.Stream, g sdk.Graph) error {
				if pending.update(g, increment) > 1 {
					return nil
				}
				if d.Callback(s, func() { pending.take(g) }) != nil {
					pending.take(g)
				}
				return d.LaunchGraph(s, g)
			}
		}),
	blind("replays-chained-across-streams", "A run of a graph waits for its previous run, also on another stream.",
		"backend.order.every-operation", func(f *hooks, d device) {
			var mu sync.Mutex // It guards lastRun, and keeps the three steps of a run together.
			lastRun := map[sdk.Graph]chan struct{}{}
			f.launchGraph = func(s sdk.Stream, g sdk.Graph) error {
				mu.Lock()
				defer mu.Unlock()
				if previous, ok := lastRun[g]; ok {
					_ = d.Callback(s, func() { <-previous })
				}
				err := d.LaunchGraph(s, g)
				done := make(chan struct{})
				if d.Callback(s, func() { close(done) }) == nil {
					lastRun[g] = done
				}
				return err
			}
		}).hangs(),
	blind("event-keeps-its-first-stream", "A stream skips the wait for an event that it recorded first, though another recorded it since.",
		"host.capture.fork-join", func(f *hooks, d device) {
			home := tableUntil[sdk.Stream](&f.destroyEvent)
			beforeRecord(f, func(e sdk.Event, s sdk.Stream) { home.first(e, s) })
			f.waitEvent = func(s sdk.Stream, e sdk.Event) error {
				if home.at(e) == s {
					return nil
				}
				return d.WaitEvent(s, e)
			}
		}),
	blind("unload-ruins-captures", "Unloading an unrelated module makes the captures that are in progress fail.",
		"backend.graph.bystanders", func(f *hooks, d device) {
			var unloads atomic.Int64
			began := tableUntil[int64](&f.destroyStream)
			before(&f.unloadModule, func(sdk.Module) { unloads.Add(1) })
			before(&f.beginCapture, func(s sdk.Stream) { began.put(s, unloads.Load()) })
			f.endCapture = func(s sdk.Stream) (sdk.Graph, error) {
				g, err := d.EndCapture(s)
				if err == nil && began.at(s) != unloads.Load() {
					return 0, errors.Join(sdk.Errorf(sdk.ErrCapture, "the capture was invalidated"), d.DestroyGraph(g))
				}
				return g, err
			}
		}),
	blind("graph-merges-equal-fills", "A capture keeps only the first of two equal fills, though work between them changes the memory.",
		"backend.graph.unjoined", func(f *hooks, d device) {
			type node struct {
				stream  sdk.Stream
				dst     sdk.Region
				pattern uint32
				width   int
			}
			var nodes table[node, int]
			f.fill = func(s sdk.Stream, dst sdk.Region, pattern uint32, width int) error {
				if capturing(d, s) && nodes.update(node{s, dst, pattern, width}, increment) > 1 {
					return nil
				}
				return d.Fill(s, dst, pattern, width)
			}
			f.endCapture = func(s sdk.Stream) (sdk.Graph, error) {
				nodes.takeIf(func(node, int) bool { return true })
				return d.EndCapture(s)
			}
		}),
}

// trackCaptures returns a table of the streams on which a capture has begun and not ended, with what atBegin gave for each.
// A bug that replaces endCapture afterwards must remove the stream from the table itself.
func trackCaptures[V any](f *hooks, d device, atBegin func(sdk.Stream) V) *table[sdk.Stream, V] {
	began := new(table[sdk.Stream, V])
	f.beginCapture = func(s sdk.Stream) error {
		err := d.BeginCapture(s)
		if err == nil {
			began.put(s, atBegin(s))
		}
		return err
	}
	f.endCapture = func(s sdk.Stream) (sdk.Graph, error) {
		began.take(s)
		return d.EndCapture(s)
	}
	return began
}

// ruinCapturesOnChange makes EndCapture fail if state gives another value than it did when the capture began.
func ruinCapturesOnChange[V comparable](f *hooks, d device, state func() V) {
	began := trackCaptures(f, d, func(sdk.Stream) V { return state() })
	f.endCapture = func(s sdk.Stream) (sdk.Graph, error) {
		g, err := d.EndCapture(s)
		if atBegin, _ := began.take(s); err == nil && atBegin != state() {
			_ = d.DestroyGraph(g)
			return 0, sdk.Errorf(sdk.ErrCapture, "the capture was invalidated")
		}
		return g, err
	}
}

// overwritesStart reports whether c is a copy from other memory to the address at which r starts.
func overwritesStart(c command, r sdk.Region) bool {
	return c.kind == cmdCopy && c.regions[0].Slice(0, r.Size) == r && c.regions[1].Memory != r.Memory
}

// invokeAside runs an extension's operation at once on a stream of its own, if escapes accepts the operation's stream.
func invokeAside(f *hooks, d device, escapes func(sdk.Stream) bool) {
	onCommand(f, d, cmdInvoke, func(c command) error {
		if escapes(c.stream) {
			return aside(d, c.queueOn)
		}
		return c.queue()
	})
}
