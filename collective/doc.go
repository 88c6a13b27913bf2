// Package collective makes devices work together: all-reduce, all-gather, reduce-scatter, broadcast, and
// sends and receives. It runs on NCCL on CUDA and on RCCL on HIP, and a vendor's plugin supplies its own
// as [sdk.ExtCollective].
//
// Each device is a rank of a [Group]. Ranks that are processes call [Join], usually with the [Config]
// from [FromEnvironment], and the devices of one process call [JoinAll].
//
// An operation is queued work like a launch: it is ordered, captured, traced and race-checked, and runs
// inside the plugin process when the backend is isolated. When a rank dies, the others' waits end with
// [sdk.ErrWorkFailed] after [Config.Timeout] at most, and the time that it takes to end the operations
// queued behind. Their devices stay usable, and they can join a new group.
package collective
