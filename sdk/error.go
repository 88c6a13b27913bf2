package sdk

import (
	"context"
	"errors"
	"fmt"
	"strings"
)

// Code is a kind of error that means the same on every backend. A program tests for one with [errors.Is]. An error
// keeps its code on the way from a plugin process or a C library to the host.
type Code int32

// The values are part of the C ABI and the gRPC contract.
const (
	ErrInternal        Code = 1 + iota // None of the others.
	ErrInvalidArgument                 // A value that the call never accepts.
	ErrOutOfRange                      // A range that leaves its buffer.
	ErrClosed                          // A handle that was closed.
	ErrWrongDevice                     // A handle of another device.
	ErrOutOfMemory                     // The device stays usable.
	ErrUnsupported                     // A capability that is not declared.
	ErrNotFound                        // No such device, kernel or backend.
	ErrUnavailable                     // A missing library, driver or plugin.
	ErrDeviceLost                      // The device or its plugin is gone for good.
	ErrCompile                         // A module that does not compile or load.
	ErrWorkFailed                      // Queued work failed; the device stays usable.
	ErrCapture                         // Not allowed in a capture, or a capture failed.
	ErrReadOnly                        // A write to read-only or lent memory.
	ErrNotTimed                        // An event without timing.
	ErrNotRecorded                     // An event that was never recorded.
	ErrNotReady                        // An event that is not complete.
	ErrCanceled                        // The context ended.
)

var codeTexts = [...]string{
	ErrInternal: "internal error", ErrInvalidArgument: "invalid argument", ErrOutOfRange: "out of range",
	ErrClosed: "closed handle", ErrWrongDevice: "wrong device", ErrOutOfMemory: "out of memory",
	ErrUnsupported: "unsupported", ErrNotFound: "not found", ErrUnavailable: "unavailable",
	ErrDeviceLost: "device lost", ErrCompile: "module does not load", ErrWorkFailed: "queued work failed",
	ErrCapture: "capture error", ErrReadOnly: "read-only", ErrNotTimed: "event has no timing",
	ErrNotRecorded: "event not recorded", ErrNotReady: "not ready", ErrCanceled: "canceled",
}

// Error returns a few words for the code, so that a Code can serve as an error by itself.
func (c Code) Error() string {
	if c <= 0 || int(c) >= len(codeTexts) {
		return fmt.Sprintf("error code %d", int32(c))
	}
	return codeTexts[c]
}

// Error is a failure with a [Code]. A backend sets Code, Err and, if it has one, VendorCode. The host adds Op and
// Device.
type Error struct {
	Code Code
	// Op names the call that failed, and Device the device on which it failed.
	Op     string
	Device string
	// VendorCode is the vendor's own number for the error, or zero.
	VendorCode int64
	// Err gives the details.
	Err error
}

// Errorf returns an [*Error] whose details are formatted as by [fmt.Errorf].
func Errorf(code Code, format string, args ...any) error {
	return &Error{Code: code, Err: fmt.Errorf(format, args...)}
}

// Error returns the device, the call, the code and the details. It leaves the code out if the details already give
// it.
func (e *Error) Error() string {
	var parts []string
	if where := strings.TrimSpace(e.Device + " " + e.Op); where != "" {
		parts = append(parts, where)
	}
	var details string
	if e.Err != nil {
		details = e.Err.Error()
	}
	if !errors.Is(e.Err, e.Code) || !strings.Contains(details, e.Code.Error()) {
		parts = append(parts, e.Code.Error())
	}
	if e.Err != nil {
		parts = append(parts, details)
	}
	return strings.Join(parts, ": ")
}

// Is reports whether target is the error's code. An error with [ErrUnsupported] also matches [errors.ErrUnsupported].
func (e *Error) Is(target error) bool {
	return target == e.Code || (e.Code == ErrUnsupported && target == errors.ErrUnsupported)
}

// Unwrap returns the details.
func (e *Error) Unwrap() error { return e.Err }

// AsError converts err, which is not nil, to an [*Error] that says the same. The result is new, so the caller may
// change it. If err has no [Code], the result's code is [ErrCanceled] for a context's error, and otherwise
// [ErrInternal].
func AsError(err error) *Error {
	if e, ok := err.(*Error); ok { //nolint:errorlint // Only an unwrapped one can be copied whole.
		same := *e
		return &same
	}
	if code, ok := err.(Code); ok { //nolint:errorlint // As above.
		return &Error{Code: code}
	}
	out := &Error{Code: ErrInternal, Err: err}
	if e, ok := errors.AsType[*Error](err); ok {
		out.Code, out.VendorCode = e.Code, e.VendorCode
	} else if code, ok := errors.AsType[Code](err); ok {
		out.Code = code
	} else if errors.Is(err, context.Canceled) || errors.Is(err, context.DeadlineExceeded) {
		out.Code = ErrCanceled
	}
	return out
}
