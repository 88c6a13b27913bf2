package conformance

import (
	"fmt"
	"reflect"

	"github.com/backplane/backplane/internal/driver"
	"github.com/backplane/backplane/internal/load"
	"github.com/backplane/backplane/sdk"
)

// onOthers returns a case that runs other cases on every device but the one under test.
func onOthers(id, text string, cases ...[]Case) Case {
	return rule("backend.devices."+id, core, text, func(t *trial) {
		for _, other := range t.all()[1:] {
			other.rerun("on "+other.name(), variant{}, cases...)
		}
	}).with(severalDevices).slowly() // It is dozens of cases, for each of any number of devices.
}

// useAll makes each kind of handle and each common call.
func (t *trial) useAll(n int) {
	t.apart("on "+t.name(), func(t *trial) {
		k := t.newKit()
		k.round(n)
		t.lifetime(n)
		if t.offers(&sdk.OpCopyStrided.Operation) {
			t.prepareStrided()
			ok(t.copyStrided(k.s, k.a, k.b, dense(small)))
		}
		if t.has(sdk.CapSharedMemory) {
			t.share(t.shareable(k.s, noise(small, 1)))
		}
	})
}

var everyDeviceCases = []Case{
	onOthers("memory", "The rules of memory hold on every device.", memoryCases, limitCases, dataProgramCases),
	onOthers("streams", "The rules of streams hold on every device.", quickStreamCases, deviceCases, repeatCases),
	onOthers("events", "The rules of events hold on every device.", eventCases, orderProgramCases, except(timingCases, "backend.timing.long")),
	onOthers("kernels", "The rules of kernels and graphs hold on every device that has them.", kernelCases,
		except(launchCases, "backend.launch.large-grids"), captureCases, only(failureCases, "backend.failure.programs")),
	onOthers("exchange", "The rules of lending and sharing hold on every device that has them.", interopCases, exchangeCases, stridedCases),
	rule("backend.devices.apart", core, "Devices share no memory, handles or gates, whichever a thread used last.", func(t *trial) {
		var kits []*kit
		var kept []sdk.Region
		for i, d := range t.all() {
			kits = append(kits, d.newKit())
			kept = append(kept, d.holding(kits[i].s, noise(small, byte(i))))
		}
		for i, k := range kits {
			open := k.hold(k.s)
			onFreshThread(func() {
				for j, other := range kits {
					if j != i {
						during("on "+other.name(), func() { other.round(i + j) })
						expect(!get(k.QueryStream(k.s)), "work on %s released a gate of %s", other.name(), k.name())
					}
				}
			})
			open()
		}
		together(len(kits), func(i int) {
			for round := range t.rounds(2, 30) {
				kits[i].round(round*len(kits) + i)
			}
			kits[i].holds(kits[i].s, "the memory of "+kits[i].name(), kept[i], noise(small, byte(i)))
		})
	}).with(severalDevices),
	rule("backend.devices.reopen", core, "A device that was closed opens again as good as new, and the description stays as it was.", func(t *trial) {
		for round := range t.rounds(2, 20) {
			t.useAll(round)
			t.subject.reopen(t.ctx, t.probe, func() {})
		}
		t.useAll(0)
		t.rerun("afterwards", variant{}, only(deviceCases, "backend.device.stable"))
	}),
	rule("backend.devices.reopen-beside", core, "Closing a device and opening it again leaves every other as it was.", func(t *trial) {
		devices := t.all()
		for i, closed := range devices {
			other := devices[(i+1)%len(devices)]
			closed.useAll(i)
			other.apart(fmt.Sprintf("on %s, while %s is reopened", other.name(), closed.name()), func(other *trial) {
				k := other.newKit()
				kept := other.holding(k.s, noise(small, 1))
				t.subject.reopen(t.ctx, closed.probe, func() { k.round(0); other.useAll(0) })
				closed.useAll(i)
				k.round(1)
				other.holds(k.s, "older memory", kept, noise(small, 1))
			})
		}
	}).with(severalDevices),
	rule("backend.devices.second-backend", core, "A second instance of the backend describes the same devices, or refuses to start, and leaves the first as it was.", func(t *trial) {
		k := t.newKit()
		kept := t.holding(k.s, noise(small, 1))
		t.apart("in the second backend", func(t *trial) {
			// A device may have room for one user only.
			backend, info, err := t.subject.source.Start(t.ctx, load.Options{Start: t.timeout})
			if err != nil {
				return
			}
			t.atEnd(release, func() { ok(backend.Close()) })
			identity := func(d sdk.DeviceInfo) []any { return []any{d.Model, d.UUID, d.Capabilities, d.DLPack} }
			expect(len(info.Devices) == len(t.subject.devices), "it has %d devices, and the first has %d", len(info.Devices), len(t.subject.devices))
			for i, d := range t.subject.arrange(info.Devices) {
				first := t.subject.info.Devices[i]
				expect(reflect.DeepEqual(identity(d), identity(first)), "it has %v where the first has %v", identity(d), identity(first))
			}
			together(min(len(info.Devices), 3), func(i int) {
				d, err := driver.Open(t.ctx, backend, t.realOrdinal(i), sdk.DeviceInfo{})
				if err != nil {
					return
				}
				t.atEnd(release, func() { ok(d.Close()) })
				second := t.child()
				second.probe = &probe{Device: d, ordinal: i, info: t.subject.info.Devices[i], realOrdinal: t.realOrdinal}
				second.useAll(i)
			})
			k.round(0)
		})
		k.round(1)
		t.useAll(1)
		t.holds(k.s, "the first backend's memory", kept, noise(small, 1))
	}),
}
