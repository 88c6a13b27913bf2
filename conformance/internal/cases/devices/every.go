package devices

import (
	"fmt"
	"math/rand/v2"
	"reflect"
	"sync/atomic"
	"time"

	"github.com/backplane/backplane/conformance/internal/cases/kernels"
	"github.com/backplane/backplane/conformance/internal/cases/memory"
	"github.com/backplane/backplane/conformance/internal/cases/products"
	"github.com/backplane/backplane/conformance/internal/cases/programs"
	"github.com/backplane/backplane/conformance/internal/cases/streams"
	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/conformance/internal/feature"
	"github.com/backplane/backplane/conformance/internal/harness"
	"github.com/backplane/backplane/conformance/internal/sample"
	"github.com/backplane/backplane/internal/driver"
	"github.com/backplane/backplane/internal/load"
	"github.com/backplane/backplane/internal/sys/ffi"
	"github.com/backplane/backplane/internal/sys/shm"
	"github.com/backplane/backplane/sdk"
)

// onOthers returns a case that reruns the given cases on every device except the one under test.
func onOthers(id, text string, cases ...[]harness.Case) harness.Case {
	return harness.Rule("backend.devices."+id, harness.Core, text, func(t *harness.Trial) {
		for _, other := range t.AllDevices()[1:] {
			other.Rerun("on "+other.Name(), harness.Variant{}, cases...)
		}
	}).With(feature.SeveralDevices)
}

// useAll makes each kind of handle and each common call on the trial's device, and releases the handles again. The
// number n varies the data.
func useAll(t *harness.Trial, n int) {
	t.Apart("on "+t.Name(), func(t *harness.Trial) {
		k := t.NewKit()
		k.Round(n)
		t.Lifetime(n)
		if t.Offers(&sdk.OpCopyStrided.Operation) {
			t.PrepareStrided()
			check.OK(t.CopyStrided(k.Main, k.A, k.B, harness.Dense(small)))
		}
		if t.Has(sdk.CapSharedMemory) {
			t.Share(t.Shareable(k.Main, sample.Noise(small, 1)))
		}
	})
}

// readyExtensions prepares the extensions that load code of their own, and returns a function that checks their work without
// preparing them again. A backend may share that code among its devices, and unload it when one of them closes.
func readyExtensions(t *harness.Trial) (use func()) {
	s, dst := t.Stream(), t.Memory(256)
	var jobs []harness.Job
	if t.Offers(&sdk.OpGemm.Operation) {
		jobs = products.Work.Jobs(t, s, dst)
	}
	if t.Offers(&sdk.OpCopyStrided.Operation) {
		jobs = append(jobs, memory.StridedWork.Jobs(t, s, dst)...)
	}
	use = func() {
		for _, j := range jobs {
			t.Set(s, j.Dst, 9)
			j.Queue(s)
			t.Expect(s, "the result of "+j.Name+" on "+t.Name(), j.Dst, j.Want)
		}
	}
	use()
	return use
}

// copyFromThird queues on s a wait for the device with that ordinal and a copy from it, if there are at least three devices and
// the two are peers. The result checks the copy.
func copyFromThird(t *harness.Trial, s sdk.Stream, ordinal int) (expect func()) {
	if len(t.Subject.Devices) < 3 || !t.Has(sdk.CapPeer) || !t.On(ordinal).Has(sdk.CapPeer) {
		return func() {}
	}
	third, dst, data := t.On(ordinal), t.Memory(small), sample.Noise(small, 3)
	theirs := third.Stream()
	check.OK(t.WaitPeerEvent(s, ordinal, third.Recorded(theirs)))
	check.OK(t.CopyPeer(s, dst, ordinal, third.MemoryWith(theirs, data)))
	return func() { t.Expect(s, "a held copy from "+third.Name(), dst, data) }
}

// checkCommonPages lends the same pages of the host to every device, and frees one device's handle after another. A backend
// whose driver registers pages for the whole process must count those handles.
func checkCommonPages(t *harness.Trial) {
	pages, data := check.Get(shm.Private(small)), sample.Noise(small, 1)
	t.FreeAtEnd(pages.Close)
	copy(pages.Bytes, data)
	var frees, uses []func()
	for _, d := range t.AllDevices() {
		if d.Info.Accelerator || !d.Has(sdk.CapDLPack) || !d.Info.DLPack.Type.IsHost() || d.Info.ImportAlignment > small {
			continue
		}
		s, dst, m := d.Stream(), d.Memory(small), check.Get(d.Borrow(ffi.Address(pages.Bytes), small, harness.BytesOf(small)))
		frees = append(frees, t.AtEnd(harness.Release, func() { check.OK(d.Free(m)) }))
		uses = append(uses, func() {
			d.Set(s, dst, 0)
			check.OK(d.Copy(s, dst, sdk.Region{Memory: m, Size: small}))
			d.Expect(s, "a copy of the pages that "+d.Name()+" has borrowed", dst, data)
		})
	}
	for i, free := range frees {
		for _, use := range uses[i:] {
			use()
		}
		free()
	}
}

// Every checks the backend's other devices, and that devices and instances of the backend do not disturb one another.
var Every = []harness.Case{
	onOthers("memory", "The rules of memory hold on every device.", memory.Basics, Limits, programs.Data),
	onOthers("streams", "The rules of streams hold on every device.", streams.Quick, Basics, Repeats),
	onOthers("events", "The rules of events hold on every device.", streams.Events, programs.Order,
		harness.Except(streams.Timing, "backend.timing.long")),
	onOthers("kernels", "The rules of kernels and graphs hold on every device that has them.", kernels.Basics,
		harness.Except(kernels.Launches, "backend.launch.large-grids"), streams.Captures,
		harness.Only(streams.Failures, "backend.failure.programs"), harness.Only(kernels.Parameters, "backend.signature.probes"),
		harness.Only(kernels.ExtendedLaunches, "backend.launch.occupancy", "backend.launch.structs")),
	onOthers("exchange", "The rules of lending and sharing hold on every device that has them.", memory.Interop, memory.Exchange,
		memory.Strided),
	// Each device in turn is held by a gate, while one thread makes every common call on all the others. A backend whose
	// devices share a table of gates, or that goes by the thread's last device, then releases the gate or uses the wrong
	// memory.
	harness.Rule("backend.devices.apart", harness.Core,
		"Devices share no memory, handles or gates, whichever a thread used last.", func(t *harness.Trial) {
			var kits []*harness.Kit
			var kept []sdk.Region
			var extensions []func()
			for i, d := range t.AllDevices() {
				extensions = append(extensions, readyExtensions(d))
				kits = append(kits, d.NewKit())
				kept = append(kept, d.MemoryWith(kits[i].Main, sample.Noise(small, byte(i))))
			}
			for i, k := range kits {
				open := k.Gate(k.Main)
				check.OnFreshThread(func() {
					for j, other := range kits {
						if j != i {
							check.During("on "+other.Name(), func() { other.Round(i + j) })
							check.That(!check.Get(k.QueryStream(k.Main)), "work on %s released a gate of %s", other.Name(), k.Name())
						}
					}
				})
				open()
			}
			check.Together(len(kits), func(i int) {
				for round := range t.Rounds(2, 30) {
					kits[i].Round(round*len(kits) + i)
					extensions[i]()
				}
				kits[i].Expect(kits[i].Main, "the memory of "+kits[i].Name(), kept[i], sample.Noise(small, byte(i)))
			})
		}).With(feature.SeveralDevices),
	harness.Rule("backend.devices.common-pages", sdk.CapDLPack,
		"Several devices can borrow the same pages of the host, and each handle outlives the others.", checkCommonPages,
	).With(feature.SeveralDevices),
	harness.Rule("backend.devices.reopen", harness.Core,
		"A device that was closed opens again as good as new, and the description stays as it was.", func(t *harness.Trial) {
			for round := range t.CostlyRounds(2, 20) {
				useAll(t, round)
				t.Subject.Reopen(t.Ctx, t.Tracked, func() {})
			}
			useAll(t, 0)
			t.Rerun("afterwards", harness.Variant{}, harness.Only(Basics, "backend.device.stable"))
		}),
	harness.Rule("backend.devices.close-busy", sdk.CapCallbacks,
		"The work of a destroyed stream still runs if its device is closed straight away.", func(t *harness.Trial) {
			var ran atomic.Int32
			s := check.Get(t.NewStream(t.StreamOptions))
			for range 3 {
				check.OK(t.Callback(s, func() { time.Sleep(check.Patience); ran.Add(1) }))
			}
			check.OK(t.DestroyStream(s))
			t.Subject.Reopen(t.Ctx, t.Tracked, func() {})
			check.Eventually(t.Ctx, "the last callback", func() bool { return ran.Load() == 3 })
		}),
	harness.Rule("backend.devices.reopen-beside", harness.Core,
		"Closing a device and opening it again leaves every other as it was.", func(t *harness.Trial) {
			devices := t.AllDevices()
			for i, closed := range devices {
				other := devices[(i+1)%len(devices)]
				useAll(closed, i)
				closed.Apart("before it is closed", func(closed *harness.Trial) { readyExtensions(closed) })
				other.Apart(fmt.Sprintf("on %s, while %s is reopened", other.Name(), closed.Name()), func(other *harness.Trial) {
					k, useExtensions := other.NewKit(), readyExtensions(other)
					kept := other.MemoryWith(k.Main, sample.Noise(small, 1))
					held, capturer := other.Stream(), other.Stream()
					r, reopen := other.Zeroed(held), func() { t.Subject.Reopen(t.Ctx, closed.Tracked, func() { k.Round(0) }) }
					open := other.Gate(held)
					other.Set(held, r, 1)
					expectCopied := copyFromThird(other, held, (i+2)%len(devices))
					if other.Has(sdk.CapCapture) {
						g := other.Capture(capturer, func() { other.Set(capturer, r.Slice(0, 1), 2); reopen() })
						check.OK(other.LaunchGraph(capturer, g))
						other.Expect(capturer, "what a capture across that wrote", r.Slice(0, 2), []byte{2, 0})
					} else {
						reopen()
					}
					other.ExpectBlocked(held, "its gate is closed")
					open()
					other.Expect(held, "what held work wrote", r, sample.Repeat(small, 1))
					expectCopied()
					useExtensions()
					t.Subject.Reopen(t.Ctx, closed.Tracked, func() { useExtensions(); useAll(other, 0) })
					useAll(closed, i)
					k.Round(1)
					other.Expect(k.Main, "older memory", kept, sample.Noise(small, 1))
				})
			}
		}).With(feature.SeveralDevices),
	harness.Rule("backend.devices.second-backend", harness.Core,
		"A second instance of the backend describes the same devices, or refuses to start, and leaves the first as it was.",
		func(t *harness.Trial) {
			k, useExtensions := t.NewKit(), readyExtensions(t)
			kept := t.MemoryWith(k.Main, sample.Noise(small, 1))
			held, open := t.Stream(), func() {}
			if !t.Info.Accelerator { // Closing a GPU may wait for all its work.
				open = t.Gate(held)
			}
			r := t.Zeroed(k.Main)
			t.Set(held, r, 1)
			t.Apart("in the second backend", func(t *harness.Trial) {
				// A device may have room for one user only.
				backend, info, err := t.Subject.Source.Start(t.Ctx, load.Options{Start: t.Timeout})
				if err != nil {
					return
				}
				t.AtEnd(harness.Release, func() { check.OK(backend.Close()) })
				identity := func(d sdk.DeviceInfo) []any {
					return []any{d.Type, d.Model, d.UUID, d.Capabilities, d.DLPack, d.MaxBlockThreads, len(d.Formats), len(d.Operations)}
				}
				check.That(len(info.Devices) == len(t.Subject.Devices),
					"it has %d devices, and the first has %d", len(info.Devices), len(t.Subject.Devices))
				for i, d := range t.Subject.Arrange(info.Devices) {
					first := t.Subject.Info.Devices[i]
					check.That(reflect.DeepEqual(identity(d), identity(first)), "it has %v where the first has %v", identity(d), identity(first))
				}
				check.Together(min(len(info.Devices), 3), func(i int) {
					d, err := driver.Open(t.Ctx, backend, t.RealOrdinal(i), sdk.DeviceInfo{})
					if err != nil {
						check.That(t.Info.Accelerator || t.Subject.Info.Library != "",
							"it started, and opening a device that needs neither hardware nor a vendor's library gave %v", err)
						return
					}
					t.AtEnd(harness.Release, func() { check.OK(d.Close()) })
					second := t.Child()
					second.Tracked = &harness.Tracked{Device: d, Ordinal: i, Info: t.Subject.Info.Devices[i], RealOrdinal: t.RealOrdinal}
					useAll(second, i)
					second.Rand = rand.New(rand.NewPCG(t.Seed, uint64(i))) // Only one goroutine may use a generator.
					second.Apart("with the extensions", func(second *harness.Trial) { readyExtensions(second) })
				})
				k.Round(0)
			})
			if !t.Info.Accelerator {
				t.ExpectBlocked(held, "its gate is closed")
			}
			open()
			t.Expect(held, "what held work wrote", r, sample.Repeat(small, 1))
			k.Round(1)
			useExtensions()
			useAll(t, 1)
			t.Expect(k.Main, "the first backend's memory", kept, sample.Noise(small, 1))
		}),
}
