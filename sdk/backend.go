package sdk

import (
	"context"

	"github.com/backplane/backplane/dlpack"
)

// Provider is a backend's name and the function that makes the backend. A vendor hands a Provider to a host, to
// plugin.Serve or to the conformance suite, and each of those makes a backend when it needs one.
type Provider struct {
	// Name is the backend's name: lower-case letters, digits, '-' and '_'.
	Name string
	// New makes a fresh backend. It is cheap: the backend does not load the vendor's library until Describe is called.
	New func() Backend
	// NewImporter is nil for most backends. It is for one whose GPU memory really belongs to another backend, and makes
	// that other backend. The host opens it in its own process when it shares a tensor through DLPack, in order to map a
	// plugin's memory and to order a consumer's stream. It finds the device there by its UUID.
	NewImporter func() Backend
}

// Backend stands for one vendor's library, and gives access to that library's devices.
type Backend interface {
	// Describe lists the devices without preparing any of them for use. It returns [ErrUnavailable] if the library or
	// the hardware is missing.
	Describe(ctx context.Context) (Info, error)
	// Open prepares the device whose index in [Info.Devices] is ordinal, or returns [ErrNotFound]. The caller owns the
	// device, and closes it before opening the same ordinal again on this backend. Opening and closing a device leaves
	// the other devices, and other backends, as they are.
	Open(ctx context.Context, ordinal int) (Device, error)
	// Close releases the backend. The caller has closed the backend's devices first.
	Close() error
}

// Configurer is a backend that takes options from the program, in place of environment variables.
type Configurer interface {
	// Configure is called before Describe, and only if the program gave options. It does not block or keep the map. An
	// option that the backend does not know gives [ErrInvalidArgument].
	Configure(options map[string]string) error
}

// Info describes a backend and its devices. [Backend.Describe] returns it.
type Info struct {
	// Library is the path of the vendor's library that was loaded, if any.
	Library string
	// Driver is the version of the driver or library, in the vendor's words.
	Driver string
	// Emulation is empty on real hardware. Otherwise it says what stands in for the hardware, such as "simulator", and
	// the conformance suite's reports repeat that text.
	Emulation string
	// Devices has an entry for each device. A device's index here is called its ordinal.
	Devices []DeviceInfo
}

// DeviceInfo describes a device. Programs choose a device by it, and the host learns from it which optional calls it
// may make.
type DeviceInfo struct {
	// Type is the name by which programs ask for the device. It is the backend's
	// name unless the device poses as another kind: HIP's is "cuda".
	Type string
	// Model is the product's name.
	Model string
	// UUID identifies the device: it is the same in every process, and differs from that of other devices. It may be
	// empty.
	UUID string
	// Accelerator is false for a device that computes on the host's processor.
	Accelerator bool
	// TotalMemory is in bytes, or zero if unknown.
	TotalMemory int64
	// Capabilities declares the optional features that the device has.
	Capabilities Capabilities
	// Formats lists the kinds of code that [Launcher.LoadModule] accepts, the best first.
	Formats []Format
	// MaxBlockThreads is the most threads that one block of a [Launch] may have. Zero means no bound. The block may have any
	// shape, but an accelerator may refuse one with more than 128 threads in Y, or more than 64 in Z.
	MaxBlockThreads int
	// DLPack is the type and number by which other libraries know the device. It is the device's true identity, also if
	// the device poses as another Type. A device with [CapDLPack] or [CapSharedMemory] sets it.
	DLPack dlpack.Device
	// ImportAlignment is the alignment, in bytes, that [Exchanger.Borrow] needs of an address beyond the element's own.
	ImportAlignment int64
	// Properties has the facts that are asked for by key. Like the other fields, they are known without opening the
	// device, so that a program can choose a device by them.
	Properties Properties
	// Operations lists the operations of the device's extensions. A device that lists any implements [Extender].
	Operations []Operation
}
