package order

import (
	"errors"

	"github.com/backplane/backplane/sdk"
)

// Fail returns err with the names of the operation and the device, or nil if err is nil. Every error of the backend
// passes through here, so Fail also ends the instance if err says that the device is lost.
func (d *Device) Fail(op string, err error) error {
	if err == nil {
		return nil
	}
	return d.describe(op, err)
}

// describe is a function apart from Fail so that the compiler inlines Fail's check for nil.
func (d *Device) describe(op string, err error) error {
	e := sdk.AsError(err)
	if e.Device != "" {
		return e // It has been here, or concerns another device.
	}
	if loss := d.Instance.Loss(); loss != nil && e.Code == sdk.ErrWorkFailed {
		// The call raced the loss, and may have met bytes that the loss has just torn. A program recovers on the loss.
		e, err = sdk.AsError(loss), loss
	}
	if e.Code == sdk.ErrDeviceLost {
		d.Instance.Lose(err)
	}
	e.Op, e.Device = op, d.Name
	return e
}

// Log is Fail for the error of housekeeping, which has no caller to be returned to.
func (d *Device) Log(op string, err error) {
	err = d.Fail(op, err)
	if err != nil && !errors.Is(err, sdk.ErrDeviceLost) && !errors.Is(err, sdk.ErrClosed) {
		d.Logger.Warn("housekeeping failed", "error", err)
	}
}

// IsWorkFailure reports whether the error of a wait comes from the work that was waited for, and not from the wait
// itself. Such an error may have any code, because a plugin process reports a call that it refused only at the next
// wait.
func IsWorkFailure(err error) bool {
	if err == nil {
		return false
	}
	code := sdk.AsError(err).Code
	return code != sdk.ErrCanceled && code != sdk.ErrDeviceLost && code != sdk.ErrClosed && code != sdk.ErrCapture
}

// ErrClosed returns the error for a handle that is used after its Close. what is the kind of handle, such as "stream".
func ErrClosed(what string) error { return sdk.Errorf(sdk.ErrClosed, "the %s was closed", what) }

func errCapturing(what string) error {
	return sdk.Errorf(sdk.ErrCapture, "%s is not allowed while the stream is capturing", what)
}
