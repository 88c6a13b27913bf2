package order

import (
	"errors"

	"github.com/backplane/backplane/sdk"
)

// Fail names the device and the operation in err, unless that is nil, and notices a lost device.
func (d *Device) Fail(op string, err error) error {
	if err == nil {
		return nil
	}
	return d.describe(op, err)
}

// describe is apart from Fail so that the check for nil is inlined.
func (d *Device) describe(op string, err error) error {
	e := sdk.AsError(err)
	if e.Device != "" {
		return e // It has been here, or concerns another device.
	}
	if e.Code == sdk.ErrDeviceLost {
		d.Instance.Lose(err)
	}
	e.Op, e.Device = op, d.Name
	return e
}

// Note is Fail for an error that has no caller to go to.
func (d *Device) Log(op string, err error) {
	err = d.Fail(op, err)
	if err != nil && !errors.Is(err, sdk.ErrDeviceLost) && !errors.Is(err, sdk.ErrClosed) {
		d.Logger.Warn("housekeeping failed", "error", err)
	}
}

// IsWorkFailure reports whether the error of a wait is that of the work before it, rather
// than the wait's own. It may have any code: a plugin process reports a refused call this way.
func IsWorkFailure(err error) bool {
	if err == nil {
		return false
	}
	code := sdk.AsError(err).Code
	return code != sdk.ErrCanceled && code != sdk.ErrDeviceLost && code != sdk.ErrClosed && code != sdk.ErrCapture
}

// ErrClosed is for a handle that is used after its Close.
func ErrClosed(what string) error { return sdk.Errorf(sdk.ErrClosed, "the %s was closed", what) }

func errCapturing(what string) error {
	return sdk.Errorf(sdk.ErrCapture, "%s is not allowed while the stream is capturing", what)
}
