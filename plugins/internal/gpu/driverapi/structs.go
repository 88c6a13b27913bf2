package driverapi

import "github.com/backplane/backplane/sdk"

// AllocationProp is CUmemAllocationProp, and hipMemAllocationProp from ROCm 6 on.
type AllocationProp struct {
	Type, HandleTypes int32
	Location          Location
	_                 [2]uint64
}

// Location is CUmemLocation.
type Location struct {
	Type, ID int32
}

// OnDevice returns the location that stands for the device with that handle.
func OnDevice(device int32) Location { return Location{Type: locationDevice, ID: device} }

// AccessDesc is CUmemAccessDesc.
type AccessDesc struct {
	Location Location
	Flags    int32
}

// LaunchConfig is CUlaunchConfig.
type LaunchConfig struct {
	Grid, Block sdk.Dim
	SharedBytes uint32
	Stream      uintptr
	Attributes  *LaunchAttribute
	Count       uint32
}

// LaunchAttribute is CUlaunchAttribute. Its value is a union, of which only integers are used here.
type LaunchAttribute struct {
	ID    uint32
	_     uint32
	Value [16]uint32
}
