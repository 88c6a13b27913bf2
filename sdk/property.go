package sdk

// Properties are facts about a device, by key. A value is an int64 or a string, and the host converts a backend's
// other integers to int64. A backend leaves out a fact that it does not know, and names its own keys "BACKEND.NAME".
type Properties map[string]any

// These keys mean the same on every backend. The values of the first five are strings, and all others are integers.
const (
	// These three are for a backend whose devices differ, as when one Vulkan instance lists a GPU beside a software device.
	// Each stands for the field of [Info] with its name, on that device alone. An empty text means none.
	PropLibrary   = "library"
	PropDriver    = "driver"
	PropEmulation = "emulation"

	PropArchitecture   = "architecture"     // The compiler's name for it, such as "sm_90".
	PropPCIAddress     = "pci-address"      // Such as "0000:41:00.0".
	PropComputeUnits   = "compute-units"    // Multiprocessors, or a CPU's cores.
	PropWarpSize       = "warp-size"        // The threads that run in step.
	PropMaxSharedBytes = "max-shared-bytes" // The most shared memory that a block can have.
	PropMaxGridX       = "max-grid-x"       // The most blocks of a grid. The default is 70,000, or 65,535 on an accelerator.
	PropMaxGridY       = "max-grid-y"
	PropMaxGridZ       = "max-grid-z"
	PropMaxAllocation  = "max-allocation-bytes" // The largest allocation that could succeed.
	// PropMaxParams is for a device whose kernels are whole programs, and take more than [MaxParams] parameters. It is
	// the most that they take, up to [MaxDeclaredParams].
	PropMaxParams = "max-parameters"
	// PropMaxParameterBytes is the most bytes that a kernel's parameters can have together.
	PropMaxParameterBytes = "max-parameter-bytes"
	// Each of these three is 1 on a device that has the matching field of [LaunchAttributes].
	PropCooperativeLaunch = "cooperative-launch"
	PropClusterLaunch     = "cluster-launch"
	PropDependentLaunch   = "dependent-launch"
	// PropArgumentAlignment is for a device whose kernels need a buffer argument to be aligned more strictly than its
	// elements are. It is the power of two, in bytes, that the argument's offset must be a multiple of. The host refuses
	// other launches.
	PropArgumentAlignment = "argument-alignment"
	// PropMappingUnit is the unit, in bytes, to which the backend rounds up the size of growing and of shareable memory.
	// The host counts the rounded size against a program's memory limit.
	PropMappingUnit = "mapping-unit-bytes"
	// PropHardwareQueues is how many queues of the hardware the streams of one priority share. The host sizes its pool
	// of streams by it.
	PropHardwareQueues = "hardware-queues"
	// PropQueueDepth is how many unfinished operations a stream takes before the next call blocks in the driver. A call
	// that blocks there may hold up other streams, so the host waits for room itself instead. An operation counts once more
	// for each whole 2 KiB of its payload. A matrix product counts as four, since a library may run several kernels for it.
	PropQueueDepth = "queue-depth"
	// PropFaultStopsWork is 1 if no work runs on the device once its driver has given [ErrDeviceLost] with a vendor's
	// code. A spare, which is a plugin process that stands by to take over, may then write durable memory before the old
	// plugin has exited.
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
