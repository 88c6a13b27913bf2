// Package soft provides streams and events in software, for a device that has
// none of its own.
//
// Embed a [Queues] in the device. It brings every stream and event method of
// [sdk.Device] and those of the [Capabilities]; the device adds its memory
// methods, which hand their work to [Queues.Enqueue] or [Queues.Run].
package soft

import "github.com/backplane/backplane/sdk"

// Capabilities are those that a device gets by embedding [Queues]. To leave
// one out, it also overrides the method to return [sdk.ErrUnsupported].
const Capabilities = sdk.CapTiming | sdk.CapCallbacks | sdk.CapGates | sdk.CapCapture
