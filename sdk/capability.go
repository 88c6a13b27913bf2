package sdk

import "strings"

// Capabilities is a set of optional features, which a device declares in its [DeviceInfo]. Most capabilities stand
// for an interface that the device implements.
//
// One Go type may serve devices that differ, so a device may implement the interface of a capability that it does not
// declare. The methods of that interface then return [ErrUnsupported].
type Capabilities uint64

// Each capability is shown with its interface, or else with what it promises. The values are part of the C ABI and
// the gRPC contract.
const (
	CapTiming          Capabilities = 1 << iota // [Timer]
	CapPriorities                               // [Prioritizer]
	CapPinnedMemory                             // [Pinner]
	CapPeer                                     // [Peer]
	CapCallbacks                                // [Notifier]
	CapGates                                    // [Gatekeeper]
	CapKernels                                  // [Launcher]
	CapGrids                                    // Kernels run over the grid that a [Launch] gives.
	CapCapture                                  // [Capturer]
	CapForeignCapture                           // [ForeignCapturer]
	CapDLPack                                   // [Exchanger]
	CapNative                                   // [Native]
	CapStableAddresses                          // Memory is plain bytes that never move, so the host may split it.
	CapMemoryInfo                               // [MemoryReporter]
	CapSharedMemory                             // [MemorySharer]
	CapSharedEvents                             // [EventSharer]
	CapDurableMemory                            // Shared memory has a file, and lives as long as that does.
)

// capabilityNames is indexed by the number of a capability's bit.
var capabilityNames = [...]string{
	"timing", "priorities", "pinned-memory", "peer", "callbacks", "gates", "kernels", "grids",
	"capture", "foreign-capture", "dlpack", "native", "stable-addresses", "memory-info",
	"shared-memory", "shared-events", "durable-memory",
}

// Has reports whether c includes all of want.
func (c Capabilities) Has(want Capabilities) bool { return c&want == want }

// Names returns the names of the capabilities in c. It leaves out any bit that this version of Backplane does not
// know.
func (c Capabilities) Names() []string {
	names := []string{}
	for i, name := range capabilityNames {
		if c.Has(1 << i) {
			names = append(names, name)
		}
	}
	return names
}

// String returns the names of the capabilities in c, separated by commas.
func (c Capabilities) String() string { return strings.Join(c.Names(), ", ") }
