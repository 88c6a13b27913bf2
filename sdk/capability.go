package sdk

import "strings"

// Capabilities is a set of optional features. A device that implements the
// interface of one that it does not declare returns [ErrUnsupported] from it.
type Capabilities uint64

// The values are part of the C ABI and the gRPC contract.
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

var capabilityNames = [...]string{
	"timing", "priorities", "pinned-memory", "peer", "callbacks", "gates", "kernels", "grids",
	"capture", "foreign-capture", "dlpack", "native", "stable-addresses", "memory-info",
	"shared-memory", "shared-events", "durable-memory",
}

// Has reports whether c includes all of want.
func (c Capabilities) Has(want Capabilities) bool { return c&want == want }

// Names returns the names of the capabilities that this version knows.
func (c Capabilities) Names() []string {
	names := []string{}
	for i, name := range capabilityNames {
		if c.Has(1 << i) {
			names = append(names, name)
		}
	}
	return names
}

func (c Capabilities) String() string { return strings.Join(c.Names(), ", ") }
