package faulty_test

import (
	"context"
	"errors"
	"math/bits"
	"regexp"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/backplane/backplane/conformance"
	"github.com/backplane/backplane/dlpack"
	"github.com/backplane/backplane/internal/driver"
	"github.com/backplane/backplane/internal/sys/ffi"
	. "github.com/backplane/backplane/internal/testenv"
	"github.com/backplane/backplane/sdk"
)

// bug is one realistic fault, and the case that must catch it. cmd/backplane's
// tests add plugins that crash and that freeze.
type bug struct {
	caughtBy, what string
	plant          func(f *faulty, good driver.Device)
	describe       func(*sdk.DeviceInfo)
}

type device = driver.Device

func planted(caughtBy, what string, plant func(*faulty, device)) bug {
	return bug{caughtBy, what, plant, nil}
}

func described(caughtBy, what string, describe func(*sdk.DeviceInfo)) bug {
	return bug{caughtBy, what, nil, describe}
}

func atStart(r region) region { return region{Memory: r.Memory, Size: r.Size} }

func ignoreWait(f *faulty, _ device) { f.wait = func(stream, event) error { return nil } }

// onLaunch edits a copy of each launch.
func onLaunch(edit func(*sdk.Launch)) func(*faulty, device) {
	return func(f *faulty, d device) {
		f.launch = func(s stream, l *sdk.Launch) error {
			own := *l
			own.Args = append([]sdk.Arg{}, l.Args...)
			edit(&own)
			return d.Launch(s, &own)
		}
	}
}

var bugs = []bug{
	described("backend.device.described", "has no model", func(i *sdk.DeviceInfo) { i.Model = "" }),
	described("backend.device.capabilities", "claims formats without kernels", func(i *sdk.DeviceInfo) { i.Capabilities &^= sdk.CapKernels }),
	described("backend.stream.priorities", "claims priorities that it lacks", func(i *sdk.DeviceInfo) { i.Capabilities |= sdk.CapPriorities }),
	described("backend.event.elapsed-pending", "times events without declaring it", func(i *sdk.DeviceInfo) { i.Capabilities &^= sdk.CapTiming }),
	described("backend.dlpack.identity", "gives a wrong DLPack device type", func(i *sdk.DeviceInfo) { i.DLPack.Type = dlpack.CUDA }),
	planted("backend.device.any-thread", "keeps its context in the thread", func(f *faulty, d device) {
		var thread int
		f.newStream = func(o sdk.StreamOptions) (stream, error) { thread = syscall.Gettid(); return d.NewStream(o) }
		f.alloc = func(n int64, o sdk.AllocOptions) (sdk.Memory, error) {
			if syscall.Gettid() != thread {
				return 0, errors.New("invalid context")
			}
			return d.Alloc(n, o)
		}
	}),
	planted("backend.memory.round-trip", "writes whole words only", func(f *faulty, d device) {
		f.write = func(c ctx, s stream, r region, b []byte) error {
			return d.Write(c, s, r.Slice(0, r.Size&^3), b[:r.Size&^3])
		}
	}),
	planted("backend.memory.large", "stops at its staging buffer's size", func(f *faulty, d device) {
		f.write = func(c ctx, s stream, r region, b []byte) error {
			return d.Write(c, s, r.Slice(0, min(r.Size, 4<<20)), b)
		}
	}),
	planted("backend.memory.distinct", "gives out one block twice", func(f *faulty, d device) {
		m := Must(d.Alloc(1<<16, sdk.AllocOptions{}))
		f.alloc, f.free = func(int64, sdk.AllocOptions) (sdk.Memory, error) { return m, nil }, func(sdk.Memory) error { return nil }
	}),
	planted("backend.memory.write-offset", "drops a write's offset", func(f *faulty, d device) {
		f.write = func(c ctx, s stream, r region, b []byte) error { return d.Write(c, s, atStart(r), b) }
	}),
	planted("backend.memory.read-offset", "drops a read's offset", func(f *faulty, d device) {
		f.read = func(c ctx, s stream, b []byte, r region) error { return d.Read(c, s, b, atStart(r)) }
	}),
	planted("backend.memory.write-releases-source", "reads a write's source later", func(f *faulty, d device) {
		f.write = func(_ ctx, s stream, r region, b []byte) error {
			return d.Copy(s, r, region{Memory: Must(d.Pin(b)), Size: r.Size})
		}
	}),
	planted("backend.memory.write-in-order", "writes on the legacy stream", func(f *faulty, d device) {
		f.write = func(c ctx, _ stream, r region, b []byte) error {
			return f.aside(func(s stream) error { return d.Write(c, s, r, b) })
		}
	}),
	planted("backend.memory.read-in-order", "reads on the legacy stream", func(f *faulty, d device) {
		f.read = func(c ctx, _ stream, b []byte, r region) error {
			return f.aside(func(s stream) error { return d.Read(c, s, b, r) })
		}
	}),
	planted("backend.memory.read-canceled", "finishes a canceled read", func(f *faulty, d device) {
		f.read = func(c ctx, s stream, b []byte, r region) error {
			return errors.Join(d.Copy(s, region{Memory: Must(d.Pin(b)), Size: r.Size}, r), d.SyncStream(c, s))
		}
	}),
	planted("backend.memory.copy", "swaps a copy's sides", func(f *faulty, d device) {
		f.copy = func(s stream, dst, src region) error { return d.Copy(s, src, dst) }
	}),
	planted("backend.memory.copy-offsets", "drops a copy's source offset", func(f *faulty, d device) {
		f.copy = func(s stream, dst, src region) error { return d.Copy(s, dst, atStart(src)) }
	}),
	planted("backend.memory.copy-within", "skips a copy inside one allocation", func(f *faulty, d device) {
		f.copy = func(s stream, dst, src region) error {
			if dst.Memory == src.Memory {
				return nil
			}
			return d.Copy(s, dst, src)
		}
	}),
	planted("backend.memory.fill-widths", "fills big-endian", func(f *faulty, d device) {
		f.fill = func(s stream, r region, p uint32, w int) error {
			return d.Fill(s, r, bits.ReverseBytes32(p)>>(32-8*w), w)
		}
	}),
	planted("backend.memory.fill-offset", "takes a fill's size for a count", func(f *faulty, d device) {
		f.fill = func(s stream, r region, p uint32, w int) error { return d.Fill(s, r.Slice(0, r.Size*int64(w)), p, w) }
	}),
	planted("backend.memory.exhausted", "keeps a stale out-of-memory error", func(f *faulty, d device) {
		var last error
		f.alloc = func(n int64, o sdk.AllocOptions) (m sdk.Memory, _ error) {
			if last == nil {
				m, last = d.Alloc(n, o)
			}
			return m, last
		}
	}),
	planted("backend.memory.free-leaves-others", "frees the newest block early", func(f *faulty, d device) {
		var newest sdk.Memory
		f.alloc = func(n int64, o sdk.AllocOptions) (_ sdk.Memory, err error) {
			newest, err = d.Alloc(n, o)
			return newest, err
		}
		f.free = func(sdk.Memory) error { return d.Free(newest) }
	}),
	planted("backend.memory.info", "never frees", func(f *faulty, _ device) { f.free = func(sdk.Memory) error { return nil } }),
	planted("backend.memory.pinned-async", "copies pinned memory at the call", func(f *faulty, d device) {
		f.copy = func(_ stream, dst, src region) error {
			return f.aside(func(s stream) error { return d.Copy(s, dst, src) })
		}
	}),
	planted("backend.stream.distinct", "hands out a pool that wraps around", func(f *faulty, d device) {
		var pool []stream
		f.destroyStream = func(stream) error { return nil }
		f.newStream = func(o sdk.StreamOptions) (stream, error) {
			pool = append(pool, Must(d.NewStream(o)))
			return pool[(len(pool)-1)%32], nil
		}
	}),
	planted("backend.stream.gate", "has gates that hold nothing", func(f *faulty, _ device) {
		f.hold, f.release = func(stream) (sdk.Gate, error) { return 1, nil }, func(sdk.Gate) error { return nil }
	}),
	planted("backend.stream.fifo", "lets fills overtake copies", func(f *faulty, d device) {
		f.fill = func(_ stream, r region, p uint32, w int) error {
			return f.aside(func(s stream) error { return d.Fill(s, r, p, w) })
		}
	}),
	planted("backend.stream.independent", "hangs: all its streams are one queue", func(f *faulty, d device) {
		only := Must(d.NewStream(sdk.StreamOptions{}))
		f.newStream, f.destroyStream = func(sdk.StreamOptions) (stream, error) { return only, nil }, func(stream) error { return nil }
	}),
	planted("backend.stream.query", "takes not-ready for done", func(f *faulty, _ device) {
		f.queryStream = func(stream) (bool, error) { return true, nil }
	}),
	planted("backend.stream.sync", "only flushes in a wait", func(f *faulty, _ device) { f.syncStream = func(ctx, stream) error { return nil } }),
	planted("backend.stream.sync-canceled", "reports a canceled wait as finished", func(f *faulty, d device) {
		f.syncStream = func(c ctx, s stream) error { _ = d.SyncStream(c, s); return nil }
	}),
	planted("backend.stream.destroy-busy", "hangs: destroying a stream waits for it", func(f *faulty, d device) {
		f.destroyStream = func(s stream) error { return errors.Join(d.SyncStream(context.Background(), s), d.DestroyStream(s)) }
	}),
	planted("backend.stream.deep", "drops work when its ring is full", func(f *faulty, d device) {
		queued := 0
		f.fill = func(s stream, r region, p uint32, w int) error {
			if queued++; queued%1024 == 0 {
				return nil
			}
			return d.Fill(s, r, p, w)
		}
	}),
	planted("backend.stream.callback-waits", "runs a callback, as of a deleter, twice", func(f *faulty, d device) {
		f.callback = func(s stream, fn func()) error { return d.Callback(s, func() { fn(); fn() }) }
	}),
	planted("backend.stream.callback-holds", "does not wait for callbacks", func(f *faulty, d device) {
		f.callback = func(s stream, fn func()) error { return d.Callback(s, func() { go fn() }) }
	}),
	planted("backend.stream.many-callbacks", "runs out of callback slots", func(f *faulty, d device) {
		slots := 2000
		f.callback = func(s stream, fn func()) error {
			if slots--; slots < 0 {
				return errors.New("no slot is left")
			}
			return d.Callback(s, fn)
		}
	}),
	planted("backend.event.unrecorded", "takes an unrecorded event for pending", func(f *faulty, _ device) {
		f.queryEvent = func(event) (bool, error) { return false, nil }
	}),
	planted("backend.event.query", "completes events early", func(f *faulty, d device) {
		f.record = func(e event, _ stream) error { return f.aside(func(s stream) error { return d.RecordEvent(e, s) }) }
	}),
	planted("backend.event.sync", "only polls once in a wait", func(f *faulty, d device) {
		f.syncEvent = func(_ ctx, e event) error { return ErrOf(d.QueryEvent(e)) }
	}),
	planted("backend.event.wait", "ignores waits", ignoreWait),
	planted("backend.event.many-waiters", "lets one wait use an event up", func(f *faulty, d device) {
		f.wait = func(s stream, e event) error {
			return errors.Join(d.WaitEvent(s, e), f.aside(func(idle stream) error { return d.RecordEvent(e, idle) }))
		}
	}),
	planted("backend.event.rerecord", "records an event only once", func(f *faulty, d device) {
		var seen sync.Map
		f.record = func(e event, s stream) error {
			if _, again := seen.LoadOrStore(e, true); again {
				return nil
			}
			return d.RecordEvent(e, s)
		}
	}),
	planted("backend.event.wait-binds", "looks an event up when the wait runs", func(f *faulty, d device) {
		f.wait = func(s stream, e event) error {
			return d.Callback(s, func() { _ = d.SyncEvent(context.Background(), e) })
		}
	}),
	planted("backend.event.elapsed", "takes milliseconds for microseconds", func(f *faulty, d device) {
		f.elapsed = func(a, b event) (time.Duration, error) { t, err := d.Elapsed(a, b); return t / 1000, err }
	}),
	planted("backend.event.peer-wait", "ignores waits for other devices", func(f *faulty, _ device) {
		f.waitPeer = func(stream, int, event) error { return nil }
	}),
	planted("backend.kernel.writes", "launches a block too few", onLaunch(func(l *sdk.Launch) { l.Grid.X-- })),
	planted("backend.kernel.offsets", "drops an argument's offset", onLaunch(func(l *sdk.Launch) { l.Args[0].Region.Offset = 0 })),
	planted("backend.kernel.scalars", "cuts scalars to 32 bits", onLaunch(func(l *sdk.Launch) { l.Args[2].Bits &= 1<<32 - 1 })),
	planted("backend.kernel.grid", "swaps two axes", onLaunch(func(l *sdk.Launch) { l.Grid.Y, l.Grid.Z = l.Grid.Z, l.Grid.Y })),
	planted("backend.kernel.in-order", "launches on the default stream", func(f *faulty, d device) {
		f.launch = func(_ stream, l *sdk.Launch) error { return f.aside(func(s stream) error { return d.Launch(s, l) }) }
	}),
	planted("backend.kernel.copies-arguments", "keeps the caller's launch", func(f *faulty, d device) {
		f.launch = func(s stream, l *sdk.Launch) error {
			return d.Callback(s, func() { _ = f.aside(func(s stream) error { return d.Launch(s, l) }) })
		}
	}),
	planted("backend.kernel.unknown", "returns a null kernel", func(f *faulty, d device) {
		f.kernel = func(m sdk.Module, name string, p []sdk.Param) (sdk.Kernel, error) {
			k, _ := d.Kernel(m, name, p)
			return k, nil
		}
	}),
	planted("backend.capture.defers", "runs work as it captures it", func(f *faulty, d device) {
		f.endCapture = func(s stream) (sdk.Graph, error) { g := Must(d.EndCapture(s)); return g, d.LaunchGraph(s, g) }
	}),
	planted("backend.capture.any-stream", "replays on the stream that captured", func(f *faulty, d device) {
		f.launchGraph = func(_ stream, g sdk.Graph) error { return f.aside(func(s stream) error { return d.LaunchGraph(s, g) }) }
	}),
	planted("backend.dlpack.lend", "lends the address of a header", func(f *faulty, d device) {
		f.alloc = func(n int64, o sdk.AllocOptions) (sdk.Memory, error) { return d.Alloc(n+64, o) }
		f.lend = func(c ctx, m sdk.Memory) (uintptr, error) { return Must(d.Lend(c, m)) + 64, nil }
	}),
	planted("backend.dlpack.borrow", "copies what it should borrow", func(f *faulty, d device) {
		f.borrow = func(a uintptr, n int64, _ sdk.AllocOptions) (sdk.Memory, error) {
			return d.Pin(append([]byte{}, ffi.Bytes(a, n)...))
		}
	}),
}

func (b bug) check(t *testing.T, timeout time.Duration) conformance.Result {
	return Must(conformance.Check(t.Context(), b.provider(), &conformance.Options{Filter: regexp.MustCompile("^" + b.caughtBy + "$"), Timeout: timeout})).Cases[0]
}

func TestEveryBugIsCaught(t *testing.T) {
	catchers := map[string]bool{}
	for _, b := range slices.Concat(bugs, extensionBugs) {
		if catchers[b.caughtBy] {
			t.Errorf("two bugs break the rule of %s", b.caughtBy)
		}
		catchers[b.caughtBy] = true
		t.Run(b.what, func(t *testing.T) {
			hangs, timeout := strings.HasPrefix(b.what, "hangs"), conformance.DefaultTimeout
			if hangs {
				timeout = 200 * time.Millisecond
			}
			if testing.Short() && b.caughtBy == "backend.memory.read-canceled" {
				t.Skip("the bug is a data race")
			}
			result := b.check(t, timeout)
			if result.Status != conformance.Fail || strings.HasPrefix(result.Detail, "timed out") != hangs || strings.HasPrefix(result.Detail, "panic") {
				t.Errorf("got %+v", result)
			}
			if control := (bug{caughtBy: b.caughtBy}).check(t, conformance.DefaultTimeout); control.Status == conformance.Fail {
				t.Errorf("the case fails without the bug too: %+v", control)
			}
		})
	}
}

// A correct backend may queue work far faster than it runs it, above all on a busy machine.
func TestALongBacklogMayOutlastOneTimeout(t *testing.T) {
	for _, id := range []string{"backend.count.operations", "backend.thread.queuing"} {
		result := planted(id, "needs a whole timeout to catch up", func(f *faulty, d device) {
			f.read = func(c ctx, s stream, b []byte, r region) error {
				if deadline, _ := c.Deadline(); time.Until(deadline) < conformance.DefaultTimeout {
					return context.DeadlineExceeded
				}
				return d.Read(c, s, b, r)
			}
		}).check(t, conformance.DefaultTimeout)
		if result.Status != conformance.Pass {
			t.Errorf("got %+v", result)
		}
	}
}

func TestARandomProgramIsShrunkAndNamesItsSeed(t *testing.T) {
	result := planted("host.program.streams", "fills only with zeros", func(f *faulty, d device) {
		f.fill = func(s stream, r region, _ uint32, w int) error { return d.Fill(s, r, 0, w) }
	}).check(t, time.Minute)
	Contains(t, result.Detail, "of seed 0, shrunk to 1 steps", "fill")
}

func TestRandomProgramsFindAnIgnoredWait(t *testing.T) {
	if result := planted("host.program.streams", "", ignoreWait).check(t, time.Minute); result.Status != conformance.Fail {
		t.Errorf("got %+v", result)
	}
}
