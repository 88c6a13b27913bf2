package devices

import (
	"cmp"
	"math"
	"slices"
	"strings"

	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/conformance/internal/harness"
	"github.com/backplane/backplane/sdk"
)

// integerProperties are the common properties whose values are integers.
var integerProperties = []string{
	sdk.PropComputeUnits, sdk.PropWarpSize, sdk.PropMaxSharedBytes, sdk.PropMaxGridX, sdk.PropMaxGridY, sdk.PropMaxGridZ,
	sdk.PropMaxAllocation, sdk.PropArgumentAlignment, sdk.PropHardwareQueues, sdk.PropQueueDepth,
	sdk.PropMaxParams, sdk.PropMaxParameterBytes, sdk.PropMappingUnit,
}

// flagProperties are the common properties whose values are 0 or 1.
var flagProperties = []string{sdk.PropCooperativeLaunch, sdk.PropClusterLaunch, sdk.PropDependentLaunch, sdk.PropFaultStopsWork}

// textProperties are the common properties whose values are strings.
var textProperties = []string{sdk.PropArchitecture, sdk.PropPCIAddress, sdk.PropLibrary, sdk.PropDriver, sdk.PropEmulation}

// checkFull allocates until the device refuses. It stops short if that would use up this machine's own memory.
func checkFull(t *harness.Trial) {
	s := t.Stream()
	kept := t.Arena(s, small, 1)
	free, total, err := t.MemoryInfo()
	check.OK(err)
	largest, _ := t.Info.Properties.Int(sdk.PropMaxAllocation)
	size := min(free/9, cmp.Or(largest, free)) &^ 0xFFFFF
	if size == 0 || !t.Has(sdk.CapStableAddresses) {
		return
	}
	t.Apart("filling the device", func(t *harness.Trial) {
		t.MeasurePace()
		for allocated := int64(0); t.MachineHasRoom(size); allocated += size {
			m, err := t.Alloc(size, sdk.AllocOptions{})
			if err != nil {
				check.Refused("an allocation with no room", err, sdk.ErrOutOfMemory)
				t.Gate(s)
				t.Promptly("an allocation with no room", func() { check.Refused("trying again", t.TryAlloc(2*size), sdk.ErrOutOfMemory) })
				return
			}
			t.Keep(m, size)
			check.That(allocated <= total, "the device has %d bytes, and gave out %d", total, allocated+size)
		}
	})
	t.Expect(s, "older memory", kept.Region, kept.Mirror)
	if t.MachineHasRoom(size) {
		size = min(3*size, cmp.Or(largest, free))
		check.That(t.TryAlloc(size) == nil, "after all was freed, %d bytes cannot be allocated", size)
	}
}

// Limits checks that the properties and the memory that a device declares are true.
var Limits = []harness.Case{
	harness.Rule("backend.limit.properties", harness.Core,
		"The common properties have their types and possible values, and no two devices share a UUID.", func(t *harness.Trial) {
			for i, d := range t.Subject.Info.Devices {
				number := t.RealOrdinal(i)
				for _, key := range integerProperties {
					n, isInt := d.Properties.Int(key)
					check.That(d.Properties[key] == nil || (isInt && (n > 0 || (n == 0 && key == sdk.PropMaxSharedBytes))),
						"device %d has the %s %#v", number, key, d.Properties[key])
				}
				for _, key := range flagProperties {
					value := d.Properties[key]
					check.That(value == nil || value == int64(0) || value == int64(1), "device %d has the %s %#v", number, key, value)
				}
				for key := range d.Properties {
					isCommon := slices.Contains(slices.Concat(integerProperties, flagProperties, textProperties), key)
					check.That(isCommon || strings.Contains(key, "."), "device %d has the key %q, which is neither common nor BACKEND.NAME", number, key)
				}
				parameters, _ := d.Properties.Int(sdk.PropMaxParams)
				check.That(parameters <= sdk.MaxDeclaredParams, "device %d claims to take %d parameters", number, parameters)
				for _, key := range textProperties {
					_, isText := d.Properties.Text(key)
					check.That(d.Properties[key] == nil || isText, "device %d has the %s %#v", number, key, d.Properties[key])
				}
				largest, _ := d.Properties.Int(sdk.PropMaxAllocation)
				check.That(d.TotalMemory == 0 || largest <= d.TotalMemory,
					"device %d has %d bytes, and claims that %d can be allocated", number, d.TotalMemory, largest)
				twin := slices.ContainsFunc(t.Subject.Info.Devices[:i], func(other sdk.DeviceInfo) bool { return other.UUID == d.UUID })
				check.That(d.UUID == "" || !twin, "two devices have the UUID %q", d.UUID)
			}
		}),
	// The sizes are those at which rounding up, or dropping the high bits, gives a small size that would fit.
	harness.Rule("backend.limit.allocation", harness.Core,
		"A size beyond the declared largest, or near the largest integer, gives the out-of-memory error.", func(t *harness.Trial) {
			sizes := []int64{1<<48 + small, 1<<56 + 1, 1 << 62, math.MaxInt64 - small, math.MaxInt64}
			if largest, declared := t.Info.Properties.Int(sdk.PropMaxAllocation); declared && largest < 1<<48 {
				sizes = append(sizes, largest+1, largest+1<<20)
			}
			for _, size := range sizes {
				for _, shareable := range []bool{false, t.Has(sdk.CapSharedMemory)} {
					m, err := t.Alloc(size, sdk.AllocOptions{Shareable: shareable})
					if err == nil {
						t.Keep(m, size)
					}
					check.That(err != nil, "allocating %d bytes succeeded", size)
					check.Refused("an allocation that cannot fit", err, sdk.ErrOutOfMemory)
				}
			}
			t.NewKit().Round(0)
		}),
	harness.Rule("backend.limit.mapping-unit", sdk.CapSharedMemory,
		"Shareable memory is rounded up no further than to the unit that the device declares.", func(t *harness.Trial) {
			unit, declared := t.Info.Properties.Int(sdk.PropMappingUnit)
			if !declared {
				unit = 2 << 20 // No system has larger pages for such sizes.
			}
			for _, size := range []int64{1, unit, unit + 1, 3*unit - 1, 1<<20 + 1, 2<<20 + 1, 32<<20 + 1, 129 << 20} {
				named, rounded := t.Share(t.MemoryOf(size, sdk.AllocOptions{Shareable: true})).Size, (size+unit-1)/unit*unit
				check.That(named >= size && named <= rounded, "with a unit of %d bytes, memory of %d is named as %d", unit, size, named)
				check.That(named == rounded || !declared || !t.Has(sdk.CapDurableMemory),
					"the device says that it rounds up to %d bytes, and memory of %d is named as %d", unit, size, named)
			}
		}),
	harness.Rule("backend.limit.full", sdk.CapMemoryInfo,
		"A device that is filled up refuses more at once, keeps what it has, and has all its memory again when that is freed.", checkFull),
	harness.Rule("backend.limit.memory-info", sdk.CapMemoryInfo,
		"The total agrees with the description, and free memory falls by what is allocated and rises when that is freed.",
		func(t *harness.Trial) {
			free, total, err := t.MemoryInfo()
			check.OK(err)
			described := t.Info.TotalMemory
			check.That(described == 0 || max(total-described, described-total) <= described/8,
				"the total is %d bytes, and the description says %d", total, described)
			s, size := t.Stream(), min(4*harness.MemorySlack, free/4)&^0xFFFFF
			// Other programs may use the device meanwhile, so one good try is enough.
			var before, during, after int64
			for range 5 {
				t.Apart("an allocation", func(t *harness.Trial) {
					before, _, _ = t.MemoryInfo()
					t.Set(s, t.Memory(size), 1)
					t.Sync(s)
					during, _, _ = t.MemoryInfo()
				})
				after, _, _ = t.MemoryInfo()
				if fell := before - during; fell > size*3/4 && fell < size*3/2 && after-during > size*3/4 {
					return
				}
			}
			check.Failf("%d bytes were free before an allocation of %d, %d with it, and %d after it", before, size, during, after)
		}),
}
