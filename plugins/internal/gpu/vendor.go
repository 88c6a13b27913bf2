// Package gpu is one backend for CUDA and HIP, whose driver APIs differ in little
// but names. A [Vendor] supplies the names and the differences.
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

// Vendor describes one driver API.
type Vendor struct {
	Driver   driverapi.Vendor
	Compiler compiler.Vendor
	// BLAS is nil if matrix products always use the tiled kernel.
	BLAS        *vendorblas.Vendor
	Collectives collectives.Vendor

	DLPack dlpack.DeviceType
	// Binaries are the formats that the driver loads itself.
	Binaries []sdk.Format
	// These stand in for [ProbeSource] and [GemmSource] where there is no compiler.
	ProbesPTX, GemmPTX []byte
	// StridedBinary is [StridedSource] compiled for every device, if the vendor has such a format.
	StridedBinary []byte
	// DefaultStream is the handle of the legacy default stream.
	DefaultStream uintptr
	Attributes    Attributes
	// Architecture returns the compiler's name for a device, or nothing if it has none.
	Architecture func(api *driverapi.API, device int32) string
	// ArchitecturePrefix makes that the name which users know.
	ArchitecturePrefix string
	// MaxParameterBytes returns the room for a kernel's parameters, with that version of the driver.
	MaxParameterBytes func(api *driverapi.API, device int32, version int) int64
	// MappingDelay, if set, returns how long work on a device of that architecture may miss a new mapping.
	MappingDelay func(architecture string) time.Duration
	// HardwareQueues returns how many queues the streams of one priority share.
	HardwareQueues func() int
	// Wrap, if set, puts a layer over each device that is opened.
	Wrap func(driver.Device) sdk.Device
	// Traits says how the driver of that version behaves.
	Traits func(version int) Traits
}

// Attributes holds the vendor's numbers for device attributes, or zero for one that it lacks.
type Attributes struct {
	MaxBlockThreads, MaxSharedOptIn int32
	// A device has each of these features unless its attribute is zero.
	VirtualMemory, FileHandles, WaitValue, HostRegister, SharedEvents int32
	// A device has these only if their attribute says so.
	CooperativeLaunch, ClusterLaunch int32
	// Integrated is set on a device that shares the host's memory, and has no IPC handles for it.
	Integrated int32
	// Properties has the attribute for each key of [sdk.Properties] that is simply its value.
	Properties map[string]int32
}

// Traits are the ways in which drivers differ.
type Traits struct {
	// Version is the version in words.
	Version string
	// StreamsCarryContext says that calls on a stream need no current context.
	StreamsCarryContext bool
	// VirtualMemory says that the structs for descriptor-backed memory have the
	// layout that this package uses.
	VirtualMemory bool
	// NoFileHandles says that the calls which export and import such memory are there, and always fail.
	NoFileHandles bool
	// CopiesStayInPieces says that a copy or a fill must not span two pieces of growing memory.
	CopiesStayInPieces bool
	// AccessFromStart says that access to a piece can only be set together with that of all the pieces before it.
	AccessFromStart bool
	// PeersFirst says that granting a peer access after the owner can corrupt a mapping.
	PeersFirst bool
	// FileByPointer says that importing memory takes the descriptor's address.
	FileByPointer bool
	// RefusesAsFailure says that a launch above a kernel's bounds gives the code of a crashed kernel.
	RefusesAsFailure bool
	// FaultStopsWork is as [sdk.PropFaultStopsWork].
	FaultStopsWork bool
}

// Setting returns a function that reads one of the driver's own variables, a positive number.
func Setting(variable string, fallback int) func() int {
	return func() int {
		if n, err := strconv.Atoi(os.Getenv(variable)); err == nil && n > 0 {
			return n
		}
		return fallback
	}
}
