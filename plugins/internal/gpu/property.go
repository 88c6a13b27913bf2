package gpu

import (
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/backplane/backplane/sdk"
)

// queueDepth is a little under the 1,021 launches that NVIDIA's driver was seen to take on one
// stream. AMD's queues are longer.
const queueDepth = 1008

// properties needs no context, so listing devices creates none.
func (b *backend) properties(device int32, memory int64) sdk.Properties {
	v := b.vendor
	p := sdk.Properties{sdk.PropMaxAllocation: memory, sdk.PropHardwareQueues: int64(v.HardwareQueues()), sdk.PropQueueDepth: int64(queueDepth)}
	for key, attribute := range v.Attributes.Properties {
		if value := b.attribute(device, attribute, 0); value > 0 {
			p[key] = int64(value)
		}
	}
	p[sdk.PropMaxParameterBytes] = v.MaxParameterBytes(&b.api, device, b.version)
	if have(&b.api.LaunchCooperative) && b.attribute(device, v.Attributes.CooperativeLaunch, 0) != 0 {
		p[sdk.PropCooperativeLaunch] = int64(1)
	}
	// Dependent launches have no attribute. They came with the same generation as clusters.
	if have(&b.api.LaunchEx) && b.attribute(device, v.Attributes.ClusterLaunch, 0) != 0 {
		p[sdk.PropClusterLaunch], p[sdk.PropDependentLaunch] = int64(1), int64(1)
	}
	var unit int64
	prop := &AllocationProp{Type: allocationPinned, Location: Location{locationDevice, device}}
	if b.canGrow(device) && b.api.MemGranularity.Call(uintptr(unsafe.Pointer(&unit)), uintptr(unsafe.Pointer(prop)), granularityMinimum) == 0 {
		p[sdk.PropMappingUnit] = unit
	}
	if b.traits.FaultStopsWork {
		p[sdk.PropFaultStopsWork] = int64(1)
	}
	if name := v.Architecture(&b.api, device); name != "" {
		p[sdk.PropArchitecture] = v.ArchitecturePrefix + name
	}
	if address := b.busID(device); address != "" {
		p[sdk.PropPCIAddress] = strings.ToLower(address) // As in /sys/bus/pci/devices.
	}
	return p
}

// busID returns nothing for a device that is not on a PCI bus.
func (b *backend) busID(device int32) string {
	var address [32]byte
	if b.api.DeviceBusID.Call(uintptr(unsafe.Pointer(&address)), uintptr(len(address)), uintptr(device)) != 0 {
		return ""
	}
	return unix.ByteSliceToString(address[:])
}
