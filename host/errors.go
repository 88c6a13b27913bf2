package host

import (
	"cmp"
	"errors"

	"github.com/backplane/backplane/dlpack"
	"github.com/backplane/backplane/internal/driver"
	"github.com/backplane/backplane/sdk"
)

// fail returns err with the names of the operation and the device, or nil if err is nil. It also notices a lost device.
func (d *Device) fail(op string, err error) error { return d.core.Fail(op, err) }

// need returns an error that names the capabilities in c which the device lacks, if any.
func (d *Device) need(c sdk.Capabilities) error {
	if !d.info.Capabilities.Has(c) {
		return driver.Unsupported(c &^ d.info.Capabilities)
	}
	return nil
}

func errNil(what string) error {
	return sdk.Errorf(sdk.ErrInvalidArgument, "the %s is nil or a zero value", what)
}

// errForeign explains why a handle that belongs to the device owner cannot be used on d.
func (d *Device) errForeign(what string, owner *Device) error {
	if owner == nil {
		return sdk.Errorf(sdk.ErrInvalidArgument, "the %s was not made by a device", what)
	}
	if err := cmp.Or(owner.Err(), d.Err()); err != nil {
		return err
	}
	if owner.info.Name == d.info.Name {
		return sdk.Errorf(sdk.ErrWrongDevice, "the %s belongs to the %v of another runtime", what, owner)
	}
	return sdk.Errorf(sdk.ErrWrongDevice, "the %s belongs to %v, not to %v", what, owner, d)
}

// coded gives an error of package dlpack the [sdk.Code] that callers test for.
func coded(err error) error {
	var code sdk.Code
	switch {
	case errors.Is(err, dlpack.ErrInvalid):
		code = sdk.ErrInvalidArgument
	case errors.Is(err, dlpack.ErrUnsupported):
		code = sdk.ErrUnsupported
	case errors.Is(err, dlpack.ErrConsumed):
		code = sdk.ErrClosed
	default:
		return err
	}
	return &sdk.Error{Code: code, Err: err}
}
