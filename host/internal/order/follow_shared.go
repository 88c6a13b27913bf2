package order

import (
	"context"

	"github.com/backplane/backplane/sdk"
)

// sharesEventsWith reports whether s is an importer's stream, and can follow other, a plugin's,
// on the device. Nothing ends such a wait if the plugin dies, so a device with gates uses those.
func (s *Stream) sharesEventsWith(other *Stream) bool {
	d, remote := s.Device, other.Device
	return remote.Mapped && d.Instance.Backend == remote.Importer && d.Info.UUID == remote.Info.UUID &&
		d.Has(sdk.CapSharedEvents) && remote.Has(sdk.CapSharedEvents) && !d.Has(sdk.CapGates) &&
		s.capture.Load() == nil && other.capture.Load() == nil
}

// followShared waits for an event that both processes have open.
func (s *Stream) followShared(ctx context.Context, other *Stream) error {
	d := s.Device
	source, token, err := other.shareTail(ctx)
	if err != nil {
		source.Release()
		return other.Device.Fail("share event", err)
	}
	h, err := d.Driver.OpenEvent(token)
	if err != nil {
		source.Release()
		return err
	}
	opened := d.adoptFence(h)
	err = s.Submit(ctx, Operation{}, nil, func() error { return d.Driver.WaitEvent(s.Handle, h) })
	d.After([]Position{{s, s.submitted.Load()}}, func() {
		opened.Release()
		source.Release()
	})
	return err
}

// shareTail returns a new fence, which the caller releases, and its name in other processes.
func (s *Stream) shareTail(ctx context.Context) (f *Fence, token []byte, err error) {
	if err := s.Device.Enter(); err != nil {
		return nil, nil, err
	}
	defer s.Device.Exit()
	c, err := s.lock(ctx)
	if err != nil {
		return nil, nil, err
	}
	err = s.recordLocked(&f, sdk.EventOptions{Shareable: true}, c)
	s.mu.Unlock()
	if err == nil {
		// The answer also confirms that the plugin has issued the record. A wait before that would
		// find the event complete.
		token, err = s.Device.Driver.ShareEvent(f.handle)
	}
	return f, token, err
}
