//go:build !gpu

package engine_test

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/backplane/backplane/collective"
	"github.com/backplane/backplane/dlpack"
	"github.com/backplane/backplane/host"
	"github.com/backplane/backplane/internal/driver"
	. "github.com/backplane/backplane/internal/testenv"
	"github.com/backplane/backplane/plugins/cuda"
	"github.com/backplane/backplane/sdk"
)

// devicesOf returns a stream of each of n simulated devices of one runtime.
func devicesOf(t *testing.T, target string, n int, options ...host.Option) (streams []*host.Stream) {
	t.Setenv("BACKPLANE_SIM_DEVICES", "3")
	needNCCL(t)
	r, backend := newRuntime(t, target, options...)
	for i := range n {
		streams = append(streams, Must(Must(r.Device(t.Context(), backend+":"+strconv.Itoa(i))).NewStream(nil)))
	}
	return streams
}

// ranksOf leaves the groups to the test, or to the runtime's Close.
func ranksOf(t *testing.T, streams []*host.Stream, timeout time.Duration) (ranks []rank) {
	var devices []*host.Device
	for _, s := range streams {
		devices = append(devices, s.Device())
	}
	ctx, cancel := context.WithTimeout(t.Context(), 2*patient)
	defer cancel()
	for i, g := range Must(collective.JoinAll(ctx, timeout, devices...)) {
		ranks = append(ranks, rank{g, streams[i]})
	}
	return ranks
}

func onRanks(t *testing.T, n int, test func(t *testing.T, ranks []rank)) {
	for _, target := range gpus {
		t.Run(target, func(t *testing.T) { test(t, ranksOf(t, devicesOf(t, target, n), patient)) })
	}
}

func TestDevicesOfOneProcess(t *testing.T) {
	onRanks(t, 3, everyOperation)
	t.Run("alone", func(t *testing.T) {
		s := devicesOf(t, "cuda", 1)[0]
		everyOperation(t, []rank{{join(t, s.Device(), collective.Config{Size: 1}, 0), s}})
	})
}

func TestCollectivesKeepTheOrderOfTheirStreams(t *testing.T) {
	onRanks(t, 2, func(t *testing.T, ranks []rank) {
		a, b := ranks[0], ranks[1]
		x, y := floats(t, a.s, []float32{1}, 1), floats(t, b.s, []float32{10}, 1)
		later, result := floats(t, b.s, []float32{20}, 1), Must(b.s.NewTensor(dlpack.Float32, 1))
		gate := Must(b.s.Hold())
		OK(t, b.s.Copy(y, later), b.AllReduce(b.s, result, y, collective.Sum), y.Close(), a.sum(x))
		if Must(a.s.Query()) {
			t.Error("rank 0 has finished before rank 1 began")
		}
		OK(t, gate.Release())
		holds(t, a.s, x, float32(21))
		holds(t, b.s, result, float32(21))
	})
}

func TestTimeBehindOtherWorkDoesNotCount(t *testing.T) {
	NotShort(t)
	const timeout = 2 * time.Second
	r := ranksOf(t, devicesOf(t, "cuda", 1), timeout)[0]
	x, gate := floats(t, r.s, []float32{1}, 1), Must(r.s.Hold())
	OK(t, r.sum(x))
	time.Sleep(timeout + timeout/4)
	OK(t, gate.Release(), r.s.Synchronize(t.Context()), r.Check(t.Context()))
}

func TestAFailureReachesEveryWaitAfterIt(t *testing.T) {
	onRanks(t, 2, func(t *testing.T, ranks []rank) {
		r, ctx := ranks[0], t.Context()
		d, x, y := r.Device(), floats(t, r.s, []float32{1}, 1), floats(t, ranks[1].s, []float32{2}, 1)
		follower, bystander := Must(d.NewStream(nil)), Must(d.NewStream(nil))
		before, after := Must(d.NewEvent(nil)), Must(d.NewEvent(nil))
		graph := Must(r.s.Capture(func() error { return r.sum(x) }))
		OK(t, r.sum(x), before.Record(r.s), ranks[1].sum(y), ranks[1].s.Synchronize(ctx), before.Synchronize(ctx))
		OK(t, r.sum(x), after.Record(r.s), follower.Wait(after), ranks[1].s.Wait(after), bystander.Wait(before), r.Check(ctx), r.Abort(ctx))

		aborted := func(err error) { t.Helper(); Fails(t, err, sdk.ErrWorkFailed, "rank 0 of 2", "aborted") }
		for range 2 {
			aborted(after.Synchronize(ctx))
			aborted(ErrOf(after.Query()))
		}
		aborted(r.s.Synchronize(ctx))
		aborted(follower.Synchronize(context.Background()))
		aborted(ranks[1].s.Synchronize(ctx))
		// A stream reports it once.
		OK(t, r.s.Synchronize(ctx), follower.Synchronize(ctx), bystander.Synchronize(ctx), before.Synchronize(ctx))
		aborted(r.Check(ctx))
		aborted(ErrOf(x.ToBytes(ctx))) // The data keeps it.
		aborted(cmp.Or(r.s.Fill(x, 0), r.sum(x), r.s.Synchronize(ctx)))
		aborted(cmp.Or(r.s.Fill(x, 0), r.s.Replay(graph), r.s.Synchronize(ctx)))

		OK(t, r.Close(), ranks[1].Close())
		everyOperation(t, ranksOf(t, []*host.Stream{r.s, ranks[1].s}, patient))
	})
}

func TestNoRankSucceedsOnTheGarbageOfOneThatAborts(t *testing.T) {
	onRanks(t, 2, func(t *testing.T, ranks []rank) {
		early, late, ctx := ranks[0], ranks[1], t.Context()
		x, y := floats(t, early.s, []float32{1}, 1), floats(t, late.s, []float32{2}, 1)
		gate := Must(late.s.Hold())
		OK(t, early.sum(x), late.sum(y), early.Abort(ctx))
		Fails(t, early.s.Synchronize(ctx), sdk.ErrWorkFailed, "aborted")
		OK(t, gate.Release())
		Fails(t, late.s.Synchronize(ctx), sdk.ErrWorkFailed, "rank 0 has given it up")
	})
}

func TestAGroupOnALostDeviceCloses(t *testing.T) {
	r := ranksOf(t, devicesOf(t, "cuda", 1), patient)[0]
	w := Must(newWorker(t.Context(), r.Device()))
	w.s = r.s
	x, gate := floats(t, r.s, []float32{1}, 1), Must(r.s.Hold())
	b, _ := x.Buffer()
	OK(t, w.launch("trap", b, b), r.sum(x), gate.Release(), r.Close())
	Fails(t, r.Device().Err(), sdk.ErrDeviceLost)
}

func TestATimeoutMustEndBeforeThePluginIsKilled(t *testing.T) {
	for _, limits := range []host.Timeouts{{Stall: 40 * time.Second}, {Progress: 40 * time.Second}} {
		d := devicesOf(t, "cuda isolated", 1, host.WithTimeouts(limits))[0].Device()
		Fails(t, ErrOf(collective.JoinAll(t.Context(), 31*time.Second, d)), sdk.ErrInvalidArgument, "at most 30s", "Stall")
		OK(t, Must(collective.JoinAll(t.Context(), 0, d))[0].Close())
	}
	ranksOf(t, devicesOf(t, "cuda", 1, host.WithTimeouts(host.Timeouts{Stall: time.Second})), time.Hour)
}

func TestAGraphKeepsItsGroupAndNothingLeaks(t *testing.T) {
	streams, ctx := devicesOf(t, "cuda", 2), t.Context()
	tensors := []*host.Tensor{floats(t, streams[0], []float32{1}, 1), floats(t, streams[1], []float32{1}, 1)}
	round := func(abort bool) {
		var graphs []*host.Graph
		for i, r := range ranksOf(t, streams, patient) {
			graphs = append(graphs, Must(r.s.Capture(func() error { return r.sum(tensors[i]) })))
			Fails(t, ErrOf(r.s.Capture(func() error { return cmp.Or(r.sum(tensors[i]), os.ErrInvalid) })), os.ErrInvalid)
			if abort {
				OK(t, r.Abort(ctx))
			}
			OK(t, r.Close())
			Fails(t, r.Close(), sdk.ErrClosed)
			Fails(t, r.sum(tensors[i]), sdk.ErrClosed)
		}
		for i, s := range streams {
			if !abort {
				OK(t, s.Replay(graphs[i]))
			}
			OK(t, graphs[i].Close())
		}
		OK(t, streams[0].Device().Synchronize(ctx), streams[1].Device().Synchronize(ctx))
	}
	round(false)
	round(true)
	holds(t, streams[0], tensors[0], float32(2))
	Eventually(t, patient, "freeing the communicators", func() bool { return counter("communicators") == 0 })
}

func TestCollectivesAreTracedAndRaceChecked(t *testing.T) {
	needNCCL(t) // The subtest would be skipped alone, and the checks after it would fail.
	var races []host.Race
	trace := t.TempDir() + "/trace.json"
	t.Run("", func(t *testing.T) {
		streams := devicesOf(t, "cuda isolated", 2, host.WithTrace(trace), host.WithRaceChecker(func(r host.Race) { races = append(races, r) }))
		ranks := ranksOf(t, streams, patient)
		if everyOperation(t, ranks); len(races) > 0 {
			t.Fatalf("a correct program has the races %v", races)
		}
		r, other := ranks[0], Must(streams[0].Device().NewStream(nil))
		sent, received := floats(t, r.s, []float32{1}, 1), floats(t, r.s, []float32{0}, 1)
		OK(t, r.s.Synchronize(t.Context()))
		gate := Must(r.s.Hold())
		OK(t, r.Exchange(r.s, collective.Send(sent, 0), collective.Receive(received, 0)))
		OK(t, other.Copy(Must(other.Alloc(4)), sent), other.Copy(Must(other.Alloc(4)), received), other.Synchronize(t.Context()), gate.Release())
	})
	if len(races) != 1 || races[0].First.Op != "backplane.collective/exchange" ||
		!strings.Contains(races[0].First.Site, "collective_test.go") {
		t.Errorf("the races are %v", races)
	}
	Contains(t, string(Must(os.ReadFile(trace))), "collective/all-reduce", "collective/all-gather", "collective/reduce-scatter",
		"collective/broadcast", "collective/exchange")
}

func TestBadCollectivesFailAtTheCall(t *testing.T) {
	onRanks(t, 2, func(t *testing.T, ranks []rank) {
		r, s, invalid := ranks[0], ranks[0].s, sdk.ErrInvalidArgument
		of := func(dtype dlpack.DType, n int64) *host.Tensor { return Must(s.NewTensor(dtype, n)) }
		two, four, empty := of(dlpack.Float32, 2), of(dlpack.Float32, 4), of(dlpack.Float32, 0)
		memory, _ := four.Buffer()
		strided := Must(memory.View(0, dlpack.Layout{DType: dlpack.Float32, Shape: []int64{2}, Strides: []int64{2}}))

		Fails(t, r.AllReduce(s, two, four, collective.Sum), invalid, "all-reduce", "float32[4]", "float32[2]")
		Fails(t, r.AllReduce(s, two, of(dlpack.Int32, 2), collective.Sum), invalid, "int32[2]")
		Fails(t, r.AllGather(s, two, two), invalid, "2 times as many")
		Fails(t, r.ReduceScatter(s, four, two, collective.Sum), invalid, "2 times as many")
		for _, dtype := range []dlpack.DType{dlpack.Int16, dlpack.Bool, dlpack.Complex64} {
			Fails(t, r.sum(of(dtype, 2)), sdk.ErrUnsupported, "CCL", dtype.String())
		}
		Fails(t, r.AllReduce(s, two, two, collective.Average+1), invalid, "no reduction")
		Fails(t, r.sum(strided), invalid, "contiguous")
		Fails(t, r.sum(nil), invalid, "nil")
		Fails(t, r.AllReduce(nil, two, two, collective.Sum), invalid, "nil")
		Fails(t, r.AllReduce(ranks[1].s, two, two, collective.Sum), sdk.ErrWrongDevice)
		Fails(t, ranks[1].sum(two), sdk.ErrWrongDevice)
		Fails(t, r.Broadcast(s, two, 2), invalid, "rank 2 is out of range")
		Fails(t, r.Exchange(s, collective.Send(two, -1)), invalid, "rank -1")
		Fails(t, r.Exchange(s, collective.Transfer{}), invalid, "nil")
		Fails(t, r.Exchange(s, collective.Send(two, 0)), invalid, "sends itself")
		Fails(t, r.Exchange(s, collective.Send(four, 1), collective.Receive(part(four, 1, 2), 1)), invalid, "overlaps")
		Fails(t, r.Exchange(s, slices.Repeat([]collective.Transfer{collective.Send(two, 1)}, collective.MaxTransfers+1)...), invalid, "the most")
		peer, peersEmpty := ranks[1], Must(ranks[1].s.NewTensor(dlpack.Float32, 0))
		OK(t, r.sum(empty), r.Exchange(s), r.Exchange(s, collective.Send(empty, 1)))
		OK(t, peer.sum(peersEmpty), peer.Exchange(peer.s, collective.Receive(peersEmpty, 0)), s.Synchronize(t.Context()))
		// Only the backend knows where a view lies.
		Fails(t, cmp.Or(r.AllGather(s, four, part(four, 1, 2)), s.Synchronize(t.Context())), invalid, "not in place")

		OK(t, s.Fill(two, 0), r.sum(two), ranks[1].sum(floats(t, ranks[1].s, []float32{5, 6}, 2)))
		holds[float32](t, s, two, 5, 6)
	})
}

func TestBadJoins(t *testing.T) {
	for _, target := range gpus {
		t.Run(target, func(t *testing.T) {
			streams, ctx := devicesOf(t, target, 2), t.Context()
			d, other := streams[0].Device(), streams[1].Device()
			fails := func(c collective.Config, code error, mentions ...string) {
				t.Helper()
				Fails(t, ErrOf(collective.Join(ctx, d, c)), code, mentions...)
			}
			id := Must(collective.NewID(ctx, d))
			fails(collective.Config{Rank: 2, Size: 2, ID: id}, sdk.ErrInvalidArgument, "rank 2 is out of range")
			fails(collective.Config{}, sdk.ErrInvalidArgument, "0 ranks")
			fails(collective.Config{Size: 2}, sdk.ErrInvalidArgument, "an address or an id")
			fails(collective.Config{Size: 2, Address: "nowhere"}, sdk.ErrInvalidArgument, "missing port")
			fails(collective.Config{Size: 2, ID: id, Timeout: hasty}, sdk.ErrUnavailable, "has not come")
			fails(collective.Config{Size: 2, ID: collective.ID(bytes.Repeat([]byte(rand.Text()[:15]+"\x00"), 8))}, sdk.ErrUnavailable, "CCL")
			Fails(t, ErrOf(collective.JoinAll(ctx, 0, d, other, d)), sdk.ErrInvalidArgument, "twice")

			// The one that comes second is refused, and then the first is given up.
			twice, giveUp := context.WithCancel(ctx)
			c, errs := collective.Config{Size: 2, ID: Must(collective.NewID(ctx, d))}, make(chan error)
			for _, device := range []*host.Device{d, other} {
				go func() { errs <- ErrOf(collective.Join(twice, device, c)) }()
			}
			Fails(t, <-errs, sdk.ErrInvalidArgument, "rank 0 was given twice")
			giveUp()
			Fails(t, <-errs, context.Canceled)
			usable(t, streams[0])
		})
	}
}

// The context ends just as the backend has joined, so the caller never hears of the group.
func TestAGroupThatIsJoinedTooLateIsLeft(t *testing.T) {
	needNCCL(t)
	findDriver(t, "cuda")
	ctx, cancel := context.WithCancel(t.Context())
	late := sdk.Provider{Name: "cuda", New: func() sdk.Backend { return lateBackend{cuda.Provider().New(), cancel} }}
	r := closed(t, Must(host.New(host.WithLinked(late), host.WithSearchPath())))
	Fails(t, ErrOf(collective.Join(ctx, Must(r.Device(ctx, "cuda")), collective.Config{Size: 1})), sdk.ErrCanceled)
	Eventually(t, patient, "freeing the communicator", func() bool { return counter("communicators") == 0 })
}

type lateBackend struct {
	sdk.Backend
	cancel func()
}

type lateDevice struct {
	driver.Device
	cancel func()
}

func (b lateBackend) Open(ctx context.Context, ordinal int) (sdk.Device, error) {
	d, _ := driver.Complete(Must(b.Backend.Open(ctx, ordinal)), driver.All)
	return lateDevice{d, b.cancel}, nil
}

func (d lateDevice) Invoke(ctx context.Context, c *sdk.Call) error {
	err := d.Device.Invoke(ctx, c)
	if c.Op.Name == sdk.OpJoinGroup.Name && err == nil {
		d.cancel()
		return ctx.Err()
	}
	return err
}

func TestWithoutALibraryOfCollectives(t *testing.T) {
	alone := collective.Config{Size: 1}
	for _, target := range []string{"cpu", "cpu isolated"} {
		Fails(t, ErrOf(collective.Join(t.Context(), open(t, target).Device(), alone)), errors.ErrUnsupported, "cpu:0", "no collectives")
	}
	named := open(t, "cuda", host.WithOptions("cuda", map[string]string{"collectives": Simulator(t, "libcuda-bare.so")}))
	Fails(t, ErrOf(collective.Join(t.Context(), named.Device(), alone)), sdk.ErrUnavailable, `"collectives"`, "lacks nccl")
	t.Setenv("BACKPLANE_NCCL_LIBRARY", "/absent/libnccl.so.2")
	Fails(t, ErrOf(collective.NewID(t.Context(), open(t, "cuda isolated").Device())), sdk.ErrUnavailable, "NCCL", "/absent")
}

// NVIDIA's own library is loaded, in a plugin process. Without a GPU it can only say what it is.
func TestNCCLIsFoundWherePipAndCondaPutIt(t *testing.T) {
	NotShort(t)
	site := t.TempDir()
	Link(t, Path(t, "nccl", "lib/libnccl.so.2"), site+"/nvidia/nccl/lib/libnccl.so.2")
	for variable, folder := range map[string]string{"PYTHONPATH": site, "CONDA_PREFIX": Path(t, "nccl", "")} {
		t.Run(variable, func(t *testing.T) {
			t.Setenv(variable, folder)
			s := open(t, "cuda isolated", host.WithOptions("cuda", map[string]string{"library": Simulator(t, "libcuda-bare.so")}))
			library := Must(host.Call(t.Context(), s.Device(), sdk.OpPrepareCollectives, struct{}{}))
			if Contains(t, string(library.Name[:]), "NCCL 2."); !slices.Contains(library.Types[:], dlpack.Float32) {
				t.Errorf("its types are %v", library.Types)
			}
		})
	}
}
