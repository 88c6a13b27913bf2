package devices

import (
	"math"
	"reflect"
	"runtime"

	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/conformance/internal/harness"
	"github.com/backplane/backplane/conformance/internal/sample"
	"github.com/backplane/backplane/internal/driver"
	"github.com/backplane/backplane/sdk"
)

// Basics checks a backend's description, and that its calls work on any thread.
var Basics = []harness.Case{
	harness.Rule("backend.device.described", harness.Core,
		"Every device has a model, no size or limit of it is negative, and one with shared memory says what memory that is.",
		func(t *harness.Trial) {
			for i, d := range t.Subject.Info.Devices {
				check.That(d.Model != "", "device %d has no model", i)
				check.That(d.TotalMemory >= 0 && d.MaxBlockThreads >= 0 && d.ImportAlignment >= 0, "device %d has a negative size: %+v", i, d)
				if d.Capabilities.Has(sdk.CapSharedMemory) {
					check.That(d.DLPack.Validate() == nil && (d.Accelerator || d.DLPack.Type.IsHost()),
						"device %d has shared memory, and its DLPack device is %v; it is an accelerator: %t", i, d.DLPack, d.Accelerator)
				}
			}
		}),
	harness.Rule("backend.device.stable", harness.Core,
		"Describing a backend again gives the same answer, also while a device is in use.", func(t *harness.Trial) {
			t.ExpectFillWorks(t.Stream(), "the buffer", t.Memory(4<<20).Slice(0, small), 1)
			again := check.Get(t.Subject.Backend.Describe(t.Ctx))
			again.Devices = t.Subject.Arrange(again.Devices)
			for i, d := range again.Devices { // The first answer has been through this too.
				again.Devices[i] = check.Get(driver.Normalize(d))
			}
			check.That(reflect.DeepEqual(again, t.Subject.Info), "first %+v, then %+v", t.Subject.Info, again)
		}),
	harness.Rule("backend.device.unknown", harness.Core,
		"Opening a device that was not described gives the not-found error.", func(t *harness.Trial) {
			for _, ordinal := range []int{-1, len(t.Subject.Info.Devices), 1 << 16, math.MaxInt32 + 1, math.MaxUint32 + 1} {
				check.Refused("opening a device beyond the list", check.ErrOf(t.Subject.Backend.Open(t.Ctx, ordinal)), sdk.ErrNotFound)
			}
		}),
	harness.Rule("backend.device.capabilities", harness.Core,
		"A declared capability has its methods, and those that it builds on.", func(t *harness.Trial) {
			caps := t.Info.Capabilities
			check.That(t.Subject.Absent == 0, "the device declares %v but lacks the methods", t.Subject.Absent)
			for c, base := range map[sdk.Capabilities]sdk.Capabilities{
				sdk.CapGrids: sdk.CapKernels, sdk.CapDurableMemory: sdk.CapSharedMemory, sdk.CapForeignCapture: sdk.CapNative,
			} {
				check.That(!caps.Has(c) || caps.Has(base), "the device declares %v without %v", c, base)
			}
			check.That(caps.Has(sdk.CapKernels) == (len(t.Info.Formats) > 0),
				"the device has the capabilities %v and the formats %v", caps, t.Info.Formats)
		}),
	// Each step runs on a thread that ends afterwards. A backend that relies on an earlier call to have made its driver
	// context current fails at the next step.
	harness.Rule("backend.device.any-thread", harness.Core,
		"Every call works on a thread that has never called the backend.", func(t *harness.Trial) {
			var s sdk.Stream
			var r sdk.Region
			var e sdk.Event
			check.OnFreshThread(
				func() { s = t.Stream() }, func() { r = t.Memory(small) }, func() { e = t.Event() },
				func() { t.Set(s, r, 7) }, func() { check.OK(t.RecordEvent(e, s)) }, func() { check.OK(t.SyncEvent(t.Ctx, e)) },
				func() { t.Expect(s, "the buffer", r, sample.Repeat(small, 7)) },
			)
		}),
	harness.Rule("backend.device.concurrent", harness.Core,
		"Many goroutines can use one device at once, each getting its own results.", func(t *harness.Trial) {
			check.Together(16, func(i int) {
				s, e, a, b := t.Stream(), t.Event(), t.Memory(small), t.Memory(small)
				for round := range 4 {
					value := byte(4*i + round)
					t.Set(s, a, value)
					runtime.Gosched()
					check.OK(t.Copy(s, b, a))
					check.OK(t.RecordEvent(e, s))
					runtime.Gosched()
					t.Expect(s, "a goroutine's buffer", b, sample.Repeat(small, value))
				}
			})
		}),
}
