// Package driver gives every device all optional interfaces, so that the code
// above it and the layers around it need no type assertions.
package driver

import (
	"context"
	"time"

	"github.com/backplane/backplane/internal/sys/footprint"
	"github.com/backplane/backplane/sdk"
)

// DefaultStart is how long a plugin may take to start and list its devices.
const DefaultStart = 12 * time.Second

// DefaultStall is how long a call that should not wait may take in a plugin process.
const DefaultStall = time.Minute

// Device is an sdk.Device with every optional interface. A layer embeds it and
// overrides what it needs.
type Device struct {
	sdk.Device
	sdk.Timer
	sdk.Prioritizer
	sdk.Pinner
	sdk.Peer
	sdk.Notifier
	sdk.Gatekeeper
	sdk.Launcher
	sdk.Capturer
	sdk.ForeignCapturer
	sdk.Exchanger
	sdk.Native
	sdk.MemoryReporter
	sdk.MemorySharer
	sdk.EventSharer
	sdk.Extender
}

// Complete fills in what d lacks, or is not allowed by caps, with methods that
// return sdk.ErrUnsupported. absent is what caps declares and d does not have.
func Complete(d sdk.Device, caps sdk.Capabilities) (full Device, absent sdk.Capabilities) {
	if complete, ok := d.(Device); ok && caps == All {
		return complete, 0 // A second wrapper would cost every call another jump.
	}
	p := picker{device: d, declared: caps}
	full = Device{
		Device:          d,
		Timer:           pick[sdk.Timer](&p, sdk.CapTiming),
		Prioritizer:     pick[sdk.Prioritizer](&p, sdk.CapPriorities),
		Pinner:          pick[sdk.Pinner](&p, sdk.CapPinnedMemory),
		Peer:            pick[sdk.Peer](&p, sdk.CapPeer),
		Notifier:        pick[sdk.Notifier](&p, sdk.CapCallbacks),
		Gatekeeper:      pick[sdk.Gatekeeper](&p, sdk.CapGates),
		Launcher:        pick[sdk.Launcher](&p, sdk.CapKernels),
		Capturer:        pick[sdk.Capturer](&p, sdk.CapCapture),
		ForeignCapturer: pick[sdk.ForeignCapturer](&p, sdk.CapForeignCapture),
		Exchanger:       pick[sdk.Exchanger](&p, sdk.CapDLPack),
		Native:          pick[sdk.Native](&p, sdk.CapNative),
		MemoryReporter:  pick[sdk.MemoryReporter](&p, sdk.CapMemoryInfo),
		MemorySharer:    pick[sdk.MemorySharer](&p, sdk.CapSharedMemory),
		EventSharer:     pick[sdk.EventSharer](&p, sdk.CapSharedEvents),
		Extender:        pick[sdk.Extender](&p, 0),
	}
	return full, p.absent
}

// All lets [Complete] pass on every interface that the device has.
const All = ^sdk.Capabilities(0)

// Open opens a device of b and completes it. A device that declares a
// capability or an operation without its methods is refused.
func Open(ctx context.Context, b sdk.Backend, ordinal int, declared sdk.DeviceInfo) (Device, error) {
	d, err := b.Open(ctx, ordinal)
	if err != nil {
		return Device{}, err
	}
	full, absent := Complete(d, All)
	absent &= declared.Capabilities
	if absent != 0 {
		err = sdk.Errorf(sdk.ErrUnavailable, "the device declares %v but lacks the methods", absent)
	} else if _, plain := full.Extender.(missing); plain && len(declared.Operations) > 0 {
		err = sdk.Errorf(sdk.ErrUnavailable, "the device declares %v but lacks the method Invoke", declared.Operations)
	}
	if err != nil {
		_ = d.Close() // The broken declaration is the error to report.
		return Device{}, err
	}
	return full, nil
}

type picker struct {
	device           sdk.Device
	declared, absent sdk.Capabilities
}

func pick[I any](p *picker, c sdk.Capabilities) I {
	if p.declared.Has(c) {
		if impl, ok := p.device.(I); ok {
			return impl
		}
		p.absent |= c
	}
	return any(missing(c)).(I) // missing has every optional interface.
}

// Unsupported returns the error for a capability that a device does not have.
func Unsupported(c sdk.Capabilities) error {
	return sdk.Errorf(sdk.ErrUnsupported, "the device lacks the capability %v", c)
}

// Supervised is a backend that can die on its own: a plugin process.
type Supervised interface {
	// Lost is closed when the backend has died. Err then gives the cause.
	Lost() <-chan struct{}
	Err() error
	// Exited is closed once the process is gone and can touch no memory.
	Exited() <-chan struct{}
	// Kill stops the process at once, and does not block. Err then gives that cause, unless there was one before.
	Kill(cause Cause, why string)
}

// Cause is the kind of a loss.
type Cause string

// These are host.Cause's.
const (
	Fault        Cause = "fault"
	Crash        Cause = "crash"
	Unresponsive Cause = "unresponsive"
	Hang         Cause = "hang"
	Reset        Cause = "reset"
)

// Loss gives the details of a lost device their cause.
type Loss struct {
	Cause Cause
	Err   error
}

func (l *Loss) Error() string { return l.Err.Error() }
func (l *Loss) Unwrap() error { return l.Err }

// Process is a backend that runs in a process of its own.
type Process interface {
	PID() int
	// Measure asks the process what it holds. One that cannot tell gives sdk.ErrUnsupported.
	Measure(ctx context.Context) (footprint.Inside, error)
}

// A host sets these for the plugin process that it starts.
const (
	// EnvBackend names the backend that a program with several should serve.
	EnvBackend = "BACKPLANE_PLUGIN_BACKEND"
	// EnvLibrary names a shared-library plugin that the program should serve.
	EnvLibrary = "BACKPLANE_PLUGIN_LIBRARY"
)
