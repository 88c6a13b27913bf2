package faulty

import (
	"context"
	"slices"
	"sync/atomic"

	"github.com/backplane/backplane/internal/driver"
	"github.com/backplane/backplane/sdk"
)

// Bugs lists every bug, by subject.
var Bugs = slices.Concat(
	allocationBugs, transferBugs, sharingBugs, streamBugs, syncBugs, callbackBugs, eventBugs,
	moduleBugs, kernelBugs, launchBugs, graphBugs, orderBugs, failureBugs, deviceBugs, peerBugs, sizeBugs,
	stridedBugs, productBugs, placementBugs, collectiveBugs, coreBugsInC, extensionBugsInC,
)

// Bug is one way to break the contract of package sdk.
type Bug struct {
	// Name is lower-case words joined by '-'.
	Name string
	// What says in one sentence what goes wrong.
	What string

	// caughtBy has the ids of cases that must fail on this bug. Other cases may fail too.
	caughtBy []string
	// setUpBy has the ids of earlier cases that leave behind the state in which the bug shows. Most bugs need none.
	setUpBy []string
	// aimed is set if the bug was written to break the rules of the cases in caughtBy. No two such bugs share a case.
	aimed bool
	// hanging is set if the cases in caughtBy fail by running out of time.
	hanging bool

	// base is the correct backend that the bug is planted in.
	base base
	// edits make a bug in the C plugin.
	edits []edit
	// plant and describe make a bug in any other backend. Either may be nil.
	plant    plant
	describe description
}

// A plant puts a bug into a device that has just been opened, by replacing fields of f. d is the correct device.
type plant func(f *hooks, d device)

// A description changes what the backend b says of its device with that ordinal.
type description func(b *backend, ordinal int, info *sdk.DeviceInfo)

// missed stands in place of a case's id, for a bug that no case is known to catch.
const missed = ""

// blind returns a bug that was written without sight of the suite's cases.
func blind(name, what, caughtBy string, p plant) Bug {
	b := Bug{Name: name, What: what, plant: p}
	if caughtBy != missed {
		b.caughtBy = []string{caughtBy}
	}
	return b
}

// aimed returns a bug that was written to break the rule of the case caughtBy.
func aimed(name, what, caughtBy string, p plant) Bug {
	b := blind(name, what, caughtBy, p)
	b.aimed = true
	return b
}

// alsoCaughtBy returns b with one more case that must catch it.
func (b Bug) alsoCaughtBy(id string) Bug {
	b.caughtBy = append(b.caughtBy, id)
	return b
}

// needsFirst returns b as a bug that shows only after the case id has run on the same backend.
func (b Bug) needsFirst(id string) Bug {
	b.setUpBy = append(b.setUpBy, id)
	return b
}

// hangs returns b as a bug that makes its cases run out of time.
func (b Bug) hangs() Bug {
	b.hanging = true
	return b
}

// describing returns b as a bug that also changes what the backend says of its devices.
func (b Bug) describing(d description) Bug {
	b.describe = d
	return b
}

// deviceCount is how many devices a faulty backend has. Some bugs show only between a device and its second peer.
const deviceCount = 3

// Provider returns the backend with the bug in it, unless that is the C plugin. The zero Bug gives a correct backend.
func (b Bug) Provider() sdk.Provider {
	return sdk.Provider{Name: "faulty", New: func() sdk.Backend { return &backend{Backend: b.base.newBackend(), bug: b} }}
}

// backend is a backend with a bug. It also keeps what the bugs that span devices need to know.
type backend struct {
	sdk.Backend
	bug Bug

	// devices has the correct device that was last opened with each ordinal.
	devices table[int, device]
	// opens counts how often each device has been opened, and closes how often any has been closed.
	opens  table[int, int]
	closes atomic.Int64
	// state holds the value that [shared] returns.
	state atomic.Value
}

func (b *backend) Describe(ctx context.Context) (sdk.Info, error) {
	info, err := b.Backend.Describe(ctx)
	if err == nil && b.bug.describe != nil {
		for i := range info.Devices {
			b.bug.describe(b, i, &info.Devices[i])
		}
	}
	return info, err
}

func (b *backend) Open(ctx context.Context, ordinal int) (sdk.Device, error) {
	d, err := driver.Open(ctx, b.Backend, ordinal, sdk.DeviceInfo{})
	if err != nil {
		return nil, err
	}
	b.devices.put(ordinal, d)
	b.opens.update(ordinal, increment)
	f := newHooks(d, b, ordinal)
	if b.bug.plant != nil {
		b.bug.plant(f, d)
	}
	return f, nil
}

// timesOpened returns how often the device with that ordinal has been opened, which is zero if there is no such device.
func (b *backend) timesOpened(ordinal int) int64 {
	return int64(b.opens.at(ordinal))
}

// shared returns the one value that all devices of b have in common. The first caller's initial becomes that value.
func shared[T any](b *backend, initial T) T {
	b.state.CompareAndSwap(nil, initial)
	return b.state.Load().(T)
}
