package harness

import (
	"context"
	"slices"
	"strings"

	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/host"
	"github.com/backplane/backplane/internal/driver"
	"github.com/backplane/backplane/internal/load"
	"github.com/backplane/backplane/sdk"
)

// Subject is the backend under test, with its devices open.
//
// A Subject is itself an [sdk.Backend], which the "host." cases give to a runtime. Closing that runtime leaves the real
// backend and its devices open for the next case.
type Subject struct {
	Name    string
	Backend sdk.Backend
	// Chosen is the backend's ordinal of the device under test. In Info and Devices that device is swapped with the
	// first, so that a case always finds it at 0.
	Chosen int
	Info   sdk.Info
	// Devices has nil for a device that no case has needed yet.
	Devices []*Tracked
	// hosted is how many of the first devices a host sees.
	hosted int
	// Source can start another instance of the backend.
	Source load.Source
	// Absent has the capabilities that an open device declares without having their methods.
	Absent sdk.Capabilities
	// HostCaps are the capabilities of the device under test as a program sees them through the host.
	HostCaps sdk.Capabilities
	// importer is the backend of Config.Importer, or nil.
	importer *Subject
}

// openSubject starts the backend, and opens the device whose ordinal is chosen. If that device has peers, a second
// device is opened too.
func openSubject(ctx context.Context, p sdk.Provider, importer *sdk.Provider, chosen int) (_ *Subject, err error) {
	s := &Subject{Name: p.Name, Chosen: chosen, Source: load.Linked(p), hosted: 1}
	if err := s.Source.Validate(); err != nil {
		return nil, err
	}
	s.Backend, s.Info, err = s.Source.Start(ctx, load.Options{Start: startTimeout})
	if err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			s.close()
		}
	}()
	if chosen < 0 || chosen >= len(s.Info.Devices) {
		return nil, sdk.Errorf(sdk.ErrNotFound, "it has no device %d, but %d device(s) from 0 up", chosen, len(s.Info.Devices))
	}
	s.Info.Devices = s.Arrange(s.Info.Devices)
	s.Devices = make([]*Tracked, len(s.Info.Devices))
	if s.Info.Devices[0].Capabilities.Has(sdk.CapPeer) {
		s.hosted = min(len(s.Devices), 2)
	}
	for ordinal := range s.hosted {
		if _, err := s.device(ctx, ordinal); err != nil {
			return nil, err
		}
	}
	if importer != nil {
		s.importer, err = openSubject(ctx, *importer, nil, chosen)
		if err != nil {
			return nil, err
		}
	}
	runtime, err := s.NewRuntime()
	if err != nil {
		return nil, err
	}
	devices, unavailable := runtime.Devices(ctx)
	if len(unavailable) > 0 {
		return nil, unavailable[0].Err
	}
	s.HostCaps = devices[0].Capabilities
	return s, runtime.Close()
}

// device returns the device with an ordinal that the cases use, and opens it first if it is not open.
func (s *Subject) device(ctx context.Context, ordinal int) (*Tracked, error) {
	if s.Devices[ordinal] == nil {
		d, err := s.Backend.Open(ctx, s.realOrdinal(ordinal))
		if err != nil {
			return nil, err
		}
		info := s.Info.Devices[ordinal]
		full, absent := driver.Complete(d, driver.All)
		s.Absent |= absent & info.Capabilities
		s.Devices[ordinal] = &Tracked{Device: full, Ordinal: ordinal, Info: info, RealOrdinal: s.realOrdinal}
	}
	return s.Devices[ordinal], nil
}

// Reopen closes a device that has no live handles, calls meanwhile, and opens the device again. Trials that refer to d
// go on working.
func (s *Subject) Reopen(ctx context.Context, d *Tracked, meanwhile func()) {
	s.Devices[d.Ordinal] = nil // If this fails halfway, it must not be closed twice.
	check.OK(d.Device.Close())
	meanwhile()
	d.Device = check.Get(s.device(ctx, d.Ordinal)).Device
	s.Devices[d.Ordinal] = d
}

// realOrdinal returns the backend's own ordinal for one that the cases use.
func (s *Subject) realOrdinal(ordinal int) int {
	switch ordinal {
	case 0:
		return s.Chosen
	case s.Chosen:
		return 0
	}
	return ordinal
}

// Arrange returns a copy of the backend's list of devices, in the order that the cases see.
func (s *Subject) Arrange(devices []sdk.DeviceInfo) []sdk.DeviceInfo {
	devices = slices.Clone(devices)
	if s.Chosen < len(devices) {
		devices[0], devices[s.Chosen] = devices[s.Chosen], devices[0]
	}
	return devices
}

// close closes the real devices and the real backend.
func (s *Subject) close() {
	if s.importer != nil {
		s.importer.close()
	}
	for _, d := range s.Devices {
		if d != nil {
			_ = d.Device.Close() // Cases judge closing; here nothing could be done about it.
		}
	}
	_ = s.Backend.Close()
}

// provider returns a provider whose backend is s.
func (s *Subject) provider() sdk.Provider {
	return sdk.Provider{Name: s.Name, New: func() sdk.Backend { return s }}
}

// NewRuntime returns a runtime that has s as its only backend. The caller must close it.
func (s *Subject) NewRuntime() (*host.Runtime, error) {
	options := []host.Option{host.WithLinked(s.provider()), host.WithSearchPath()}
	if s.importer != nil {
		options = append(options, host.WithImporters(s.importer.provider()))
	}
	return host.New(options...)
}

// Describe implements [sdk.Backend]. It shows a host only the devices that were opened for hosts.
func (s *Subject) Describe(context.Context) (sdk.Info, error) {
	info := s.Info
	info.Devices = info.Devices[:s.hosted]
	return info, nil
}

// Open implements [sdk.Backend], with a device that is open already.
func (s *Subject) Open(_ context.Context, ordinal int) (sdk.Device, error) {
	return s.Devices[ordinal], nil
}

// Close implements [sdk.Backend], and leaves the real backend open.
func (*Subject) Close() error { return nil }

// capabilities returns those that decide whether c can run. They are the ones that a program sees for a "host." case,
// and the backend's own for any other.
func (s *Subject) capabilities(c Case) sdk.Capabilities {
	if strings.HasPrefix(c.ID, "host.") {
		return s.HostCaps
	}
	return s.Info.Devices[0].Capabilities
}
