package driverapi

import "github.com/backplane/backplane/sdk"

// AllocationProp describes the physical memory that API.MemCreate should make. It has the layout of
// CUmemAllocationProp, and of hipMemAllocationProp from ROCm 6 on.
type AllocationProp struct {
	Type, HandleTypes int32
	Location          Location
	_                 [2]uint64
}

// Location says where memory lies, or who accesses it. It has the layout of CUmemLocation.
type Location struct {
	Type, ID int32
}

// OnDevice returns the location that stands for the device with that handle.
func OnDevice(device int32) Location { return Location{Type: locationDevice, ID: device} }

// AccessDesc says what one device may do with mapped memory. It has the layout of CUmemAccessDesc.
type AccessDesc struct {
	Location Location
	Flags    int32
}

// LaunchConfig describes a launch to API.LaunchEx. It has the layout of CUlaunchConfig.
type LaunchConfig struct {
	Grid, Block sdk.Dim
	SharedBytes uint32
	Stream      uintptr
	Attributes  *LaunchAttribute
	Count       uint32
}

// LaunchAttribute is one attribute of such a launch. It has the layout of CUlaunchAttribute, whose value is a union.
// The backend uses only the integers of that union.
type LaunchAttribute struct {
	ID    uint32
	_     uint32
	Value [16]uint32
}
