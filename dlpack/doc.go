// Package dlpack implements DLPack 1.3, the format in which array libraries
// share tensors without copying.
//
// [Export] puts a [View] into a C struct that any consumer can take, and [Take]
// accepts one from any producer. Both give a [Managed], which sees to it that
// the deleter runs exactly once. [Producer] and [Request] are the Go form of
// the __dlpack__ protocol. The package needs neither cgo nor a device.
package dlpack

import "errors"

var (
	// ErrInvalid marks a tensor or request that breaks DLPack's rules.
	ErrInvalid = errors.New("invalid DLPack value")
	// ErrUnsupported marks a version, data type or device type that is not understood.
	ErrUnsupported = errors.New("unsupported DLPack value")
	// ErrConsumed marks a tensor that was already handed on or released.
	ErrConsumed = errors.New("the DLPack tensor was already consumed")
)
