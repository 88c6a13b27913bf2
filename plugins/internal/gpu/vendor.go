package gpu

import (
	"os"
	"strconv"
	"time"

	"github.com/backplane/backplane/dlpack"
	"github.com/backplane/backplane/internal/driver"
	"github.com/backplane/backplane/plugins/internal/gpu/collectives"
	"github.com/backplane/backplane/plugins/internal/gpu/compiler"
	"github.com/backplane/backplane/plugins/internal/gpu/driverapi"
	"github.com/backplane/backplane/plugins/internal/gpu/vendorblas"
	"github.com/backplane/backplane/sdk"
)

// Vendor describes everything in which one vendor's GPUs and libraries differ from another's.
type Vendor struct {
	Driver   driverapi.Vendor
	Compiler compiler.Vendor
	// BLAS is nil if matrix products always use the backend's own tiled kernel.
	BLAS        *vendorblas.Vendor
	Collectives collectives.Vendor

	// DLPack is the type of device that exported tensors have.
	DLPack dlpack.DeviceType
	// Binaries are the formats of module that the driver loads without a compiler. The first is the one that the
	// compiler makes.
	Binaries []sdk.Format
	// ProbesPTX and GemmPTX are [ProbeSource] and [GemmSource] compiled ahead of time, for a machine that has no
	// compiler. They are nil if the vendor has no such format.
	ProbesPTX, GemmPTX []byte
	// StridedBinary is [StridedSource] compiled ahead of time for all the vendor's devices, or nil if the vendor has no
	// such format.
	StridedBinary []byte
	// DefaultStream is the driver's handle of the legacy default stream.
	DefaultStream uintptr
	Attributes    Attributes
	// Architecture returns the name by which the compiler knows a device's architecture, or "" if the driver does not
	// say.
	Architecture func(api *driverapi.API, device int32) string
	// ArchitecturePrefix is put before that name to make the one that users know, as "sm_" makes "sm_90".
	ArchitecturePrefix string
	// MaxParameterBytes returns how many bytes a kernel's parameters may take on a device, with that version of the
	// driver.
	MaxParameterBytes func(api *driverapi.API, device int32, version int) int64
	// MappingDelay returns for how long a kernel may fail to see newly mapped memory on devices of an architecture. The
	// backend sleeps for that long after each mapping. MappingDelay may be nil.
	MappingDelay func(architecture string) time.Duration
	// HardwareQueues returns the number of hardware queues that the streams of one priority share.
	HardwareQueues func() int
	// Wrap puts the vendor's own layer over each device that is opened. It may be nil.
	Wrap func(driver.Device) sdk.Device
	// Traits returns how the driver of that version behaves.
	Traits func(version int) Traits
}

// Attributes has the numbers by which the vendor's driver knows the attributes of a device. A number is zero if the
// vendor has no such attribute.
type Attributes struct {
	MaxBlockThreads, MaxSharedOptIn int32
	// These attributes say whether a device has a feature. If the vendor has no such attribute, every device has the
	// feature.
	VirtualMemory, FileHandles, WaitValue, HostRegister, SharedEvents int32
	// These attributes also say whether a device has a feature, but if the vendor has no such attribute, no device has
	// it.
	CooperativeLaunch, ClusterLaunch int32
	// Integrated is the attribute of a device that shares the host's memory. Such a device has no IPC handles for
	// memory.
	Integrated int32
	// Properties has the attribute for each key of [sdk.Properties] whose value is simply the attribute's value.
	Properties map[string]int32
}

// Traits are the ways in which drivers, and versions of one driver, behave differently.
type Traits struct {
	// Version is the driver's version for people to read, such as "CUDA 13.0".
	Version string
	// StreamsCarryContext says that a call which names a stream or an event works with no driver context current.
	StreamsCarryContext bool
	// VirtualMemory says that the driver's structs for virtual memory have the layouts in package driverapi.
	VirtualMemory bool
	// NoFileHandles says that the driver has the functions that export and import virtual memory as a file descriptor,
	// but that they always fail.
	NoFileHandles bool
	// CopiesStayInPieces says that a copy or a fill must not span two pieces of growing memory.
	CopiesStayInPieces bool
	// AccessFromStart says that access to a piece can be set only together with access to all the pieces before it.
	AccessFromStart bool
	// PeersFirst says that granting another device access to a mapping after its owner has access can corrupt the
	// mapping.
	PeersFirst bool
	// FileByPointer says that the function which imports memory takes the address of the file descriptor, and not its
	// value.
	FileByPointer bool
	// RefusesAsFailure says that the driver refuses a launch that exceeds a kernel's bounds with the code of a kernel
	// that has crashed.
	RefusesAsFailure bool
	// FaultStopsWork says that devices have the property [sdk.PropFaultStopsWork].
	FaultStopsWork bool
}

// Setting returns a function that reads one of the driver's own environment variables. The function returns fallback
// unless the variable holds a positive number.
func Setting(variable string, fallback int) func() int {
	return func() int {
		if n, err := strconv.Atoi(os.Getenv(variable)); err == nil && n > 0 {
			return n
		}
		return fallback
	}
}
