// Package soft provides streams and events in software, for a device that has none of its own. A stream here is a
// queue of Go functions, called tasks, which run one after another.
//
// Embed a [Queues] in the device. That gives the device every stream and event method of [sdk.Device], and the
// methods of the [Capabilities]. The device adds its memory methods. Those that queue work, such as Copy, hand a task
// to [Queues.Enqueue]. Those that block, such as Read, hand a task to [Queues.Run].
package soft

import "github.com/backplane/backplane/sdk"

// Capabilities are those that a device can declare because it embeds [Queues]. A device that leaves one of them out
// must also override its methods to return [sdk.ErrUnsupported].
const Capabilities = sdk.CapTiming | sdk.CapCallbacks | sdk.CapGates | sdk.CapCapture
