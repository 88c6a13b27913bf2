// Package gpu is one backend for CUDA and HIP, whose driver APIs differ in little
// but names. A [Vendor] supplies the names and the differences.
package gpu

import (
	"github.com/backplane/backplane/dlpack"
	"github.com/backplane/backplane/sdk"
)

// Vendor describes one driver API.
type Vendor struct {
	// EnvLibrary names the variable that overrides Libraries.
	EnvLibrary string
	Libraries  func() []string
	// Advice says how to get the library.
	Advice string
	// Symbols binds the calls of api that the vendor has.
	Symbols  func(api *API) []Symbol
	Compiler Compiler

	DLPack dlpack.DeviceType
	// Binaries are the formats that the driver loads itself.
	Binaries []sdk.Format
	// ProbesPTX stands in for the probe kernels' source where there is no compiler.
	ProbesPTX []byte
	// DefaultStream is the handle of the legacy default stream.
	DefaultStream uintptr
	Attributes    Attributes
	// Traits says how the driver of that version behaves.
	Traits func(version int) Traits
	// Describe returns the driver's name and text for an error.
	Describe func(api *API, code int32) string
}

// Attributes holds the vendor's numbers for device attributes.
type Attributes struct {
	MaxBlockThreads, VirtualMemory, FileHandles, WaitValue int32
	// ComputeMajor and ComputeMinor are zero if the compiler finds the target itself.
	ComputeMajor, ComputeMinor int32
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
	// FileByPointer says that importing memory takes the descriptor's address.
	FileByPointer bool
}
