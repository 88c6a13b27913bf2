package order

import (
	"errors"

	"github.com/backplane/backplane/sdk"
)

// MayCapture is false if s is sure not to be in a capture. It calls no driver, so for a stream that other code knows it
// is always true.
func (s *Stream) MayCapture() bool { return s.exposed.Load() || s.capture.Load() != nil }

// capturing returns the capture that s is in, or nil. It asks the driver if other code may have begun a capture on s.
func (s *Stream) capturing() (*Capture, error) {
	c := s.capture.Load()
	if (c != nil && c.foreign == 0) || !s.exposed.Load() {
		return c, nil
	}
	return s.foreignCapture()
}

// IsCapturing reports whether s is in a capture, whoever began it.
func (s *Stream) IsCapturing() (bool, error) {
	c, err := s.capturing()
	return c != nil, err
}

// RefuseCapture returns an error if s is in a capture. what names the call that a capture cannot take.
func (s *Stream) RefuseCapture(what string) error {
	c, err := s.capturing()
	if c != nil {
		return errCapturing(what)
	}
	return err
}

// Recorder returns the recorder of the capture that began on s, or nil.
func (s *Stream) Recorder() Recorder {
	if c := s.capture.Load(); c != nil && c.Root == s {
		return c.recorder
	}
	return nil
}

// enterCaptureLocked puts s into the capture c, for which begin makes the backend's call. Once a stream is capturing, a
// fence on it would be captured too. So the stream's real work gets its fence first, and that fence stays the stream's
// tail until the capture ends.
func (s *Stream) enterCaptureLocked(c *Capture, begin func() error) error {
	if err := s.fenceTailLocked(); err != nil {
		return err
	}
	if err := begin(); err != nil {
		return err
	}
	s.frozen = true
	s.capture.Store(c)
	return nil
}

// joinLocked makes s follow f, which was recorded in a capture. Following such a fence is how a stream joins that
// capture. current is the capture that s is in already, or nil.
func (s *Stream) joinLocked(current *Capture, f *Fence) error {
	c, d := f.capture, s.Device
	wait := func() error {
		if c.Tape != nil {
			return c.Tape.WaitEvent(s.Handle, f.handle)
		}
		return d.Driver.WaitEvent(s.Handle, f.handle)
	}
	if c.foreign != 0 {
		d.AnyCapture() // It notices if c has ended.
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case c.ended.Load():
		return sdk.Errorf(sdk.ErrCapture, "the event was recorded in a capture that has ended")
	case c.dev != d:
		return sdk.Errorf(sdk.ErrCapture, "a capture cannot span devices")
	case current == c:
		return wait()
	case current != nil:
		return sdk.Errorf(sdk.ErrCapture, "a wait cannot merge two captures")
	case c.foreign != 0:
		s.exposed.Store(true)
		return wait()
	}
	err := s.enterCaptureLocked(c, wait)
	if err == nil {
		s.Retain()
		c.members = append(c.members, s)
	}
	return err
}

// AbandonCapture ends and discards the capture that began on s, if there is one.
func (s *Stream) AbandonCapture() {
	s.mu.Lock() // This also waits for a submission that is in progress, which shutting a device down relies on.
	c := s.capture.Load()
	s.mu.Unlock()
	if c == nil || c.Root != s {
		return
	}
	if _, _, err := c.End(nil, errAbandoned); !errors.Is(err, sdk.ErrCapture) {
		s.Device.Log("end capture", err)
	}
}
