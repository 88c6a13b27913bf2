package conformance

import (
	"context"
	"slices"
	"strings"

	"github.com/backplane/backplane/host"
	"github.com/backplane/backplane/internal/driver"
	"github.com/backplane/backplane/internal/load"
	"github.com/backplane/backplane/sdk"
)

// subject is the backend under test, with its devices open. It is a backend
// itself, which hosts can open and close without touching the real one.
type subject struct {
	name    string
	backend sdk.Backend
	// chosen is the ordinal of the device under test. In info and devices it has changed places
	// with the first, so that cases need not know.
	chosen int
	info   sdk.Info
	// devices has nil for those that no case has needed yet. Hosts see the first hosted ones.
	devices []*probe
	hosted  int
	source  load.Source
	// absent is what a device declares without having the methods.
	absent   sdk.Capabilities
	hostCaps sdk.Capabilities
	importer *subject
}

func openSubject(ctx context.Context, p sdk.Provider, importer *sdk.Provider, chosen int) (_ *subject, err error) {
	s := &subject{name: p.Name, chosen: chosen, source: load.Linked(p), hosted: 1}
	if err := s.source.Validate(); err != nil {
		return nil, err
	}
	if s.backend, s.info, err = s.source.Start(ctx, load.Options{Start: DefaultTimeout}); err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			s.close()
		}
	}()
	if chosen < 0 || chosen >= len(s.info.Devices) {
		return nil, sdk.Errorf(sdk.ErrNotFound, "it has no device %d, but %d device(s) from 0 up", chosen, len(s.info.Devices))
	}
	s.info.Devices = s.arrange(s.info.Devices)
	s.devices = make([]*probe, len(s.info.Devices))
	if s.info.Devices[0].Capabilities.Has(sdk.CapPeer) {
		s.hosted = min(len(s.devices), 2)
	}
	for ordinal := range s.hosted {
		if _, err := s.device(ctx, ordinal); err != nil {
			return nil, err
		}
	}
	if importer != nil {
		if s.importer, err = openSubject(ctx, *importer, nil, chosen); err != nil {
			return nil, err
		}
	}
	runtime, err := s.newRuntime()
	if err != nil {
		return nil, err
	}
	devices, unavailable := runtime.Devices(ctx)
	if len(unavailable) > 0 {
		return nil, unavailable[0].Err
	}
	s.hostCaps = devices[0].Capabilities
	return s, runtime.Close()
}

// device returns a device, and opens it if it is not open.
func (s *subject) device(ctx context.Context, ordinal int) (*probe, error) {
	if s.devices[ordinal] == nil {
		d, err := s.backend.Open(ctx, s.realOrdinal(ordinal))
		if err != nil {
			return nil, err
		}
		info := s.info.Devices[ordinal]
		full, absent := driver.Complete(d, driver.All)
		s.absent |= absent & info.Capabilities
		s.devices[ordinal] = &probe{Device: full, ordinal: ordinal, info: info, realOrdinal: s.realOrdinal}
	}
	return s.devices[ordinal], nil
}

// reopen closes a device that has no live handles, runs meanwhile, and opens it again.
func (s *subject) reopen(ctx context.Context, d *probe, meanwhile func()) {
	s.devices[d.ordinal] = nil // If this fails halfway, it must not be closed twice.
	ok(d.Device.Close())
	meanwhile()
	d.Device = get(s.device(ctx, d.ordinal)).Device
	s.devices[d.ordinal] = d
}

// realOrdinal returns the backend's own ordinal for one that the cases use.
func (s *subject) realOrdinal(ordinal int) int {
	switch ordinal {
	case 0:
		return s.chosen
	case s.chosen:
		return 0
	}
	return ordinal
}

// arrange returns the backend's devices in the order that the cases see.
func (s *subject) arrange(devices []sdk.DeviceInfo) []sdk.DeviceInfo {
	devices = slices.Clone(devices)
	if s.chosen < len(devices) {
		devices[0], devices[s.chosen] = devices[s.chosen], devices[0]
	}
	return devices
}

func (s *subject) close() {
	if s.importer != nil {
		s.importer.close()
	}
	for _, d := range s.devices {
		if d != nil {
			_ = d.Device.Close() // Cases judge closing; here nothing could be done about it.
		}
	}
	_ = s.backend.Close()
}

func (s *subject) provider() sdk.Provider {
	return sdk.Provider{Name: s.name, New: func() sdk.Backend { return s }}
}

func (s *subject) newRuntime(options ...host.Option) (*host.Runtime, error) {
	options = append(options, host.WithLinked(s.provider()), host.WithSearchPath())
	if s.importer != nil {
		options = append(options, host.WithImporters(s.importer.provider()))
	}
	return host.New(options...)
}

func (s *subject) Describe(context.Context) (sdk.Info, error) {
	info := s.info
	info.Devices = info.Devices[:s.hosted]
	return info, nil
}

func (s *subject) Open(_ context.Context, ordinal int) (sdk.Device, error) {
	return s.devices[ordinal], nil
}

func (*subject) Close() error { return nil }

func (s *subject) capabilities(c Case) sdk.Capabilities {
	if strings.HasPrefix(c.ID, "host.") {
		return s.hostCaps
	}
	return s.info.Devices[0].Capabilities
}
