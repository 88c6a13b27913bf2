package sdk

// Properties are facts about a device, by key. A value is an int64 or a string; the host takes
// a backend's other integers as int64. A backend leaves out what it does not know, and names
// its own keys "BACKEND.NAME".
type Properties map[string]any

// The keys that mean the same on every backend. All but the first two are integers.
const (
	PropArchitecture   = "architecture"     // The compiler's name for it, such as "sm_90".
	PropPCIAddress     = "pci-address"      // Such as "0000:41:00.0".
	PropComputeUnits   = "compute-units"    // Multiprocessors, or a CPU's cores.
	PropWarpSize       = "warp-size"        // The threads that run in step.
	PropMaxSharedBytes = "max-shared-bytes" // The most shared memory that a block can have.
	PropMaxGridX       = "max-grid-x"       // The most blocks of a grid, in each dimension.
	PropMaxGridY       = "max-grid-y"
	PropMaxGridZ       = "max-grid-z"
	PropMaxAllocation  = "max-allocation-bytes" // The largest allocation that could succeed.
	// PropMaxParameterBytes is the most bytes that a kernel's parameters can have together.
	PropMaxParameterBytes = "max-parameter-bytes"
	// Each of these three is 1 on a device that has that one of the [LaunchAttributes].
	PropCooperativeLaunch = "cooperative-launch"
	PropClusterLaunch     = "cluster-launch"
	PropDependentLaunch   = "dependent-launch"
	// PropArgumentAlignment is what the offset of a kernel's buffer argument must be a multiple
	// of, in bytes, if that is more than its element needs. It is a power of two. The host refuses other launches.
	PropArgumentAlignment = "argument-alignment"
	// PropMappingUnit is what the backend rounds the size of growing and of shareable memory up to, in bytes. The host
	// counts that much against a limit.
	PropMappingUnit = "mapping-unit-bytes"
	// PropHardwareQueues is how many queues the streams of one priority share. It sizes the
	// host's pool of streams.
	PropHardwareQueues = "hardware-queues"
	// PropQueueDepth is how many unfinished operations a stream takes before the next call blocks
	// in the driver, where it may hold up other streams. The host then waits in its place.
	PropQueueDepth = "queue-depth"
	// PropFaultStopsWork is 1 if no work runs on the device once its driver has given [ErrDeviceLost] with
	// a vendor's code. A spare may then write durable memory before the old plugin has exited.
	PropFaultStopsWork = "fault-stops-work"
)

// Int returns the value of key, if that is an integer.
func (p Properties) Int(key string) (int64, bool) {
	n, ok := p[key].(int64)
	return n, ok
}

// Text returns the value of key, if that is a string.
func (p Properties) Text(key string) (string, bool) {
	text, ok := p[key].(string)
	return text, ok
}
