package devices

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"

	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/conformance/internal/harness"
	"github.com/backplane/backplane/conformance/internal/probes"
	"github.com/backplane/backplane/conformance/internal/sample"
	"github.com/backplane/backplane/sdk"
)

// threads is how many goroutines call the backend at once.
const threads = 6

// hammer has all threads call fn at once, up to most times each, and returns how many calls each made. A race needs
// calls that overlap, so the threads start together and fn should do little besides calling the backend.
func hammer(t *harness.Trial, most int, fn func(thread, round int)) (made [threads]int) {
	var ready sync.WaitGroup
	ready.Add(threads)
	check.Together(threads, func(thread int) {
		ready.Done()
		ready.Wait()
		for round := range t.Rounds(min(most, 3), most) {
			fn(thread, round)
			made[thread]++
		}
	})
	return made
}

// distinct makes handles on all threads at once, and checks that none was given out twice.
func distinct[H comparable](t *harness.Trial, kind string, most int, create func() H) {
	var made [threads][]H
	hammer(t, most, func(thread, _ int) { made[thread] = append(made[thread], create()) })
	var zero H
	seen := map[H]bool{zero: true}
	for _, handles := range made {
		for _, h := range handles {
			check.That(!seen[h], "the %s handle %v is zero or was given out twice", kind, h)
			seen[h] = true
		}
	}
}

// bothWays runs try with a stream for each thread, and then with one for all.
func bothWays(t *harness.Trial, try func(t *harness.Trial, streams []sdk.Stream)) {
	t.Apart("on a stream each", func(t *harness.Trial) { try(t, t.Streams(threads)) })
	t.Apart("on one stream", func(t *harness.Trial) { try(t, slices.Repeat(t.Streams(1), threads)) })
}

// Threads checks that each kind of call is safe on several threads at once. Each thread has values of its own, so that
// a backend which shares scratch state between calls gives one thread another's result.
var Threads = []harness.Case{
	harness.Rule("backend.thread.calls", harness.Core,
		"Several threads can each make every common call at once.", func(t *harness.Trial) {
			first := t.NewKit()
			kits := sample.List(threads, func(int) *harness.Kit { return t.KitWith(first.Iota) })
			hammer(t, 40, func(thread, round int) { kits[thread].Round(round*threads + thread) })
		}),
	harness.Rule("backend.thread.handles", harness.Core,
		"Several threads can make and release handles of every kind at once, and get different ones.", func(t *harness.Trial) {
			t.Apart("making handles", func(t *harness.Trial) {
				distinct(t, "event", 500, t.Event)
				distinct(t, "stream", 40, t.Stream)
				distinct(t, "memory", 100, func() sdk.Region { return t.Memory(64) })
				s := t.Stream()
				distinct(t, "gate", t.QueueDepth(600)/threads, func() sdk.Gate {
					g := check.Get(t.Hold(s))
					t.AtEnd(harness.Unblock, func() { check.OK(t.Release(g)) })
					return g
				})
			})
			hammer(t, 25, func(thread, round int) { t.Lifetime(round*threads + thread) })
		}),
	harness.Rule("backend.thread.transfers", harness.Core,
		"Writes and reads of every size from several threads do not mix, on one stream or on several.", func(t *harness.Trial) {
			bothWays(t, func(t *harness.Trial, streams []sdk.Stream) {
				for _, size := range []int64{8, 3, 101, small, 1<<16 + 1, 1<<20 + 8} {
					all := t.Memory(threads * size)
					data := sample.List(threads, func(thread int) []byte { return sample.Noise(size+400, byte(thread)) })
					hammer(t, int(min(400, 8<<20/size)), func(thread, round int) {
						r, want := all.Slice(int64(thread)*size, size), data[thread][round:][:size]
						check.OK(t.Write(t.Ctx, streams[thread], r, want))
						t.Expect(streams[thread], fmt.Sprintf("a thread's %d bytes", size), r, want)
					})
				}
			})
		}),
	harness.Rule("backend.thread.queuing", harness.Core,
		"Fills and copies that several threads queue at once all run, each thread's in its order.", func(t *harness.Trial) {
			const most = 1500
			bothWays(t, func(t *harness.Trial, streams []sdk.Stream) {
				logs := sample.List(threads, func(thread int) sdk.Region { return t.MemoryWith(streams[thread], make([]byte, 4*most)) })
				cells := t.Memory(threads) // Neighbouring bytes, so that a wider write would undo another thread's.
				value := func(thread, round int) byte { return byte(round%40*threads + thread + 1) }
				made := hammer(t, most, func(thread, round int) {
					cell := cells.Slice(int64(thread), 1)
					t.Set(streams[thread], cell, value(thread, round))
					check.OK(t.Copy(streams[thread], logs[thread].Slice(4*int64(round), 1), cell))
				})
				for thread, n := range made {
					t.Expect(streams[thread], "a thread's record", logs[thread].Slice(0, 4*int64(n)),
						sample.Series(n, func(i int) uint32 { return uint32(value(thread, i)) }))
				}
			})
		}).Slowly(), // One wait covers thousands of operations.
	harness.Rule("backend.thread.every-operation", harness.Core,
		"Work of every kind from several threads at once does not mix.", func(t *harness.Trial) {
			streams := t.Streams(threads)
			for _, size := range []int64{7, small} {
				jobs := sample.List(threads, func(thread int) []harness.Job { return t.Jobs(streams[thread], size) })
				for kind := range jobs[0] {
					hammer(t, 60, func(thread, _ int) {
						s, j := streams[thread], jobs[thread][kind]
						t.Set(s, j.Dst, 9)
						j.Queue(s)
						t.Expect(s, "the result of "+j.Name, j.Dst, j.Want)
					})
				}
			}
		}),
	harness.Rule("backend.thread.any", harness.Core,
		"A handle of every kind works on other threads than the one that made it.", func(t *harness.Trial) {
			var s sdk.Stream
			var jobs []harness.Job
			var open func()
			check.OnFreshThread(func() { s = t.Stream() }, func() { jobs = t.Jobs(s, small) })
			for _, j := range jobs {
				check.OnFreshThread(
					func() { open = t.Gate(s) }, func() { j.Queue(s) }, func() { open() }, func() { t.Expect(s, "the result of "+j.Name, j.Dst, j.Want) },
				)
			}
		}),
	harness.Rule("backend.thread.events", harness.Core,
		"Several threads can record, query and wait for one event, and queue waits for it, at once.", func(t *harness.Trial) {
			held, issued := t.Stream(), t.Issued()
			streams, r := t.Streams(threads), t.Zeroed(held)
			open, e := t.Gate(held), t.Recorded(held)
			hammer(t, t.QueueDepth(1800)/3/threads, func(thread, _ int) {
				check.OK(t.RecordEvent(e, held))
				check.That(!check.Get(t.QueryEvent(e)), "an event whose records are all behind a gate is reported as complete")
				check.OK(t.WaitEvent(streams[thread], e))
				check.That(!check.Get(t.QueryStream(held)), "a held stream is reported as idle")
			})
			issued()
			for _, s := range streams {
				check.That(!check.Get(t.QueryStream(s)), "a stream that waits for an event behind a gate is reported as idle")
			}
			open()
			hammer(t, 200, func(thread, _ int) {
				t.Set(streams[thread], r.Slice(int64(64*thread), 64), 1)
				check.OK(t.RecordEvent(e, streams[thread]))
				check.OK(t.SyncEvent(t.Ctx, e))
			})
		}),
	harness.Rule("backend.thread.memories", harness.Core,
		"Several threads can make, use and free memory of every kind at once, and the device's count of it stays right.", func(t *harness.Trial) {
			streams, kinds := t.Streams(threads), t.MemoryKinds()
			for _, name := range slices.Sorted(maps.Keys(kinds)) {
				hammer(t, map[bool]int{true: 400, false: 20}[kinds[name] == nil], func(thread, round int) {
					t.Apart("with "+name+" memory", func(t *harness.Trial) {
						t.Allocate = kinds[name]
						r := t.Memory(map[bool]int64{true: 8 << 20, false: small}[kinds[name] == nil]).Slice(0, 64)
						if round%20 == 0 {
							t.ExpectFillWorks(streams[thread], "a thread's memory", r, byte(thread))
						}
					})
				})
			}
		}),
	harness.Rule("backend.thread.answers", harness.Core,
		"Each call of a blocking operation has its own result, which later calls and other threads leave alone.", func(t *harness.Trial) {
			if !t.Offers(&sdk.OpAddress.Operation) {
				return
			}
			s := t.Stream()
			regions := sample.List(threads, func(int) sdk.Region { return t.Zeroed(s) })
			ask := func(thread int) []byte {
				c := &sdk.Call{Op: &sdk.OpAddress.Operation, Regions: []sdk.Region{regions[thread]}}
				check.OK(t.Invoke(t.Ctx, c))
				return c.Result
			}
			want, kept := sample.List(threads, func(thread int) []byte { return slices.Clone(ask(thread)) }), sample.List(threads, ask)
			hammer(t, 200, func(thread, _ int) { check.Same("the address of a thread's memory", ask(thread), want[thread]) })
			for thread := range threads {
				check.Same("the result of an earlier call", kept[thread], want[thread])
			}
		}),
	harness.Rule("backend.thread.graphs", sdk.CapCapture,
		"Several threads can launch one graph at once, and capture and destroy their own meanwhile.", func(t *harness.Trial) {
			streams := t.Streams(threads)
			src, dst := t.Arena(streams[0], 64*64, 1), t.Memory(64*64)
			common := t.Capture(streams[0], func() {
				for at := int64(0); at < dst.Size; at += 64 {
					check.OK(t.Copy(streams[0], dst.Slice(at, 64), src.Slice(at, 64)))
				}
			})
			own := sample.List(threads, func(int) sdk.Region { return t.Memory(small) })
			for range t.Rounds(2, 20) {
				t.Store(streams[0], dst, make([]byte, dst.Size))
				hammer(t, 3, func(thread, round int) {
					t.Apart("on a thread", func(t *harness.Trial) {
						s, value := streams[thread], byte(threads*round+thread)
						check.OK(t.LaunchGraph(s, common))
						t.RunAsGraph(s, func() { t.Set(s, own[thread], value) })
						t.Expect(s, "what the common graph wrote", dst, src.Mirror)
						t.Expect(s, "what the thread's own graph wrote", own[thread], sample.Repeat(small, value))
					})
				})
			}
		}),
	harness.Rule("backend.thread.errors", harness.Core,
		"Calls that fail in different ways on several threads at once each give their own error.", func(t *harness.Trial) {
			streams := t.Streams(2 * threads)
			mistakes := sample.List(threads, func(thread int) []harness.Call {
				// Some mistakes hold a stream, and a GPU cannot hold so many apart.
				return slices.DeleteFunc(mistakesOf(t, streams[thread], streams[threads+thread]), func(c harness.Call) bool {
					return strings.HasPrefix(c.Name, "canceled") || c.Name == "timing a pending event" || c.Name == "code that does not load"
				})
			})
			hammer(t, 300, func(thread, round int) {
				mistakes[thread][(thread+round)%len(mistakes[thread])].Make()
				check.That(check.Get(t.QueryStream(streams[thread])), "an idle stream is reported as busy")
			})
		}),
	harness.Rule("backend.thread.peers", sdk.CapPeer,
		"Threads can copy and wait between two devices in both directions at once.", func(t *harness.Trial) {
			devices := []*harness.Trial{t, t.Peer()}
			type end struct {
				stream sdk.Stream
				event  sdk.Event
				source harness.Arena
				copied sdk.Region
			}
			ends := sample.List(threads, func(thread int) end {
				d := devices[thread%2]
				s := d.Stream()
				return end{s, d.Event(), d.Arena(s, small, byte(thread)), d.Memory(small)}
			})
			hammer(t, 400, func(thread, round int) {
				d, mine, theirs := devices[thread%2], ends[thread], ends[thread^1]
				check.OK(d.RecordEvent(mine.event, mine.stream))
				check.OK(d.WaitPeerEvent(mine.stream, 1-d.Ordinal, theirs.event))
				check.OK(d.CopyPeer(mine.stream, mine.copied, 1-d.Ordinal, theirs.source.Region))
				if round%50 == 0 {
					d.Expect(mine.stream, "the copy", mine.copied, theirs.source.Mirror)
				}
			})
		}),
	harness.Rule("backend.thread.launches", sdk.CapKernels,
		"Several threads can launch one kernel at once, each with its own arguments.", func(t *harness.Trial) {
			k := t.Probe("bp_axpy")
			bothWays(t, func(t *harness.Trial, streams []sdk.Stream) {
				x := t.MemoryWith(streams[0], probes.Ramp(1))
				ys := sample.List(threads, func(thread int) sdk.Region { return t.Zeroed(streams[thread]) })
				made := hammer(t, 1500, func(thread, _ int) {
					check.OK(t.Launch(streams[thread], probes.Axpy(k, ys[thread], x, float32(thread+1))))
				})
				for thread, n := range made {
					harness.ExpectValues[float32](t, streams[thread], "a thread's sum", ys[thread], probes.Ramp(float32(n*(thread+1))))
				}
			})
		}),
	harness.Rule("backend.thread.modules", sdk.CapKernels,
		"Several threads can load, search and unload modules at once, and each gets its own errors.", func(t *harness.Trial) {
			shared := t.ProbeModule()
			hammer(t, 200, func(thread, _ int) {
				check.Refused("an unknown kernel", check.ErrOf(t.Kernel(shared, fmt.Sprint("bp_absent", thread), nil)), sdk.ErrNotFound)
			})
			check.Together(threads, func(thread int) {
				for round := range t.CostlyRounds(1, 20) {
					t.Apart("with a module for each thread", func(t *harness.Trial) {
						s, out, start := t.Stream(), t.Memory(small), uint32(round*threads+thread)
						check.OK(t.Launch(s, probes.OverArray(t.ProbeOf(shared, "bp_empty"))))
						t.ExpectLaunch(s, "the output", probes.Iota(t.Probe("bp_iota"), out, start), probes.Counting(start))
					})
				}
			})
		}),
}
