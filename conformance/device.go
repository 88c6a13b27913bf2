package conformance

import (
	"reflect"
	"runtime"

	"github.com/backplane/backplane/internal/driver"
	"github.com/backplane/backplane/sdk"
)

var deviceCases = []Case{
	rule("backend.device.described", core, "Every device has a model, and no size or limit of it is negative.", func(t *trial) {
		for i, d := range t.subject.info.Devices {
			expect(d.Model != "", "device %d has no model", i)
			expect(d.TotalMemory >= 0 && d.MaxBlockThreads >= 0 && d.ImportAlignment >= 0, "device %d has a negative size: %+v", i, d)
		}
	}),
	rule("backend.device.stable", core, "Describing a backend again gives the same answer.", func(t *trial) {
		again := get(t.subject.backend.Describe(t.ctx))
		again.Devices = t.subject.arrange(again.Devices)
		for i, d := range again.Devices { // The first answer has been through this too.
			again.Devices[i] = get(driver.Normalize(d))
		}
		expect(reflect.DeepEqual(again, t.subject.info), "first %+v, then %+v", t.subject.info, again)
	}),
	rule("backend.device.unknown", core, "Opening a device that was not described gives the not-found error.", func(t *trial) {
		for _, ordinal := range []int{-1, len(t.subject.info.Devices)} {
			refused("opening a device beyond the list", errOf(t.subject.backend.Open(t.ctx, ordinal)), sdk.ErrNotFound)
		}
	}),
	rule("backend.device.capabilities", core, "A declared capability has its methods, and those that it builds on.", func(t *trial) {
		caps := t.info.Capabilities
		expect(t.subject.absent == 0, "the device declares %v but lacks the methods", t.subject.absent)
		for c, base := range map[sdk.Capabilities]sdk.Capabilities{
			sdk.CapGrids: sdk.CapKernels, sdk.CapDurableMemory: sdk.CapSharedMemory, sdk.CapForeignCapture: sdk.CapNative,
		} {
			expect(!caps.Has(c) || caps.Has(base), "the device declares %v without %v", c, base)
		}
		expect(caps.Has(sdk.CapKernels) == (len(t.info.Formats) > 0), "the device has the capabilities %v and the formats %v", caps, t.info.Formats)
	}),
	rule("backend.device.any-thread", core, "Every call works on a thread that has never called the backend.", func(t *trial) {
		var s sdk.Stream
		var r sdk.Region
		var e sdk.Event
		for _, step := range []func(){
			func() { s = t.stream() }, func() { r = t.alloc(small) }, func() { e = t.event() },
			func() { t.set(s, r, 7) }, func() { ok(t.RecordEvent(e, s)) }, func() { ok(t.SyncEvent(t.ctx, e)) },
			func() { t.holds(s, "the buffer", r, repeat(small, 7)) },
		} {
			onFreshThread(step)
		}
	}),
	rule("backend.device.concurrent", core, "Many goroutines can use one device at once, each getting its own results.", func(t *trial) {
		together(16, func(i int) {
			s, e, a, b := t.stream(), t.event(), t.alloc(small), t.alloc(small)
			for round := range 4 {
				value := byte(4*i + round)
				t.set(s, a, value)
				runtime.Gosched()
				ok(t.Copy(s, b, a))
				ok(t.RecordEvent(e, s))
				runtime.Gosched()
				t.holds(s, "a goroutine's buffer", b, repeat(small, value))
			}
		})
	}),
}
