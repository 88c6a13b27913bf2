// Package lock fixes the order in which the host's mutexes are taken.
//
// A goroutine may take a lock only if all that it holds come earlier in the list below. With
// the build tag backplane_lockrank, taking one out of order panics, whether or not it would
// have deadlocked. Without the tag a [Mutex] is a sync.Mutex.
package lock

// Rank is a place in the order.
type Rank interface {
	rank() (place int, name string)
}

// The ranks, first to last.
type (
	// Attach is held while durable memory is attached to a device.
	Attach struct{}
	// Durable guards which device a piece of durable memory is attached to.
	Durable struct{}
	// Mapping guards where a plugin's segment is mapped in this process.
	Mapping struct{}
	// Sweep is held while finished work is looked for, and what waited for it is released.
	Sweep struct{}
	// Event guards which record of an event is the latest.
	Event struct{}
	// Stream is held across each call that queues work. It is the only rank that nests: the
	// end of a capture takes its first stream, and then those that joined.
	Stream struct{}
	// Capture guards a capture's streams, and what it keeps.
	Capture struct{}
	// Tape is held across each call that goes into a capture.
	Tape struct{}
	// Device guards a device's lists of streams and captures.
	Device struct{}
	// Heap guards an allocator's blocks and statistics.
	Heap struct{}
	// Directory guards the list of the addresses that other libraries know.
	Directory struct{}
	// Journal guards the operations whose outcome is not known yet.
	Journal struct{}
	// Script guards the list of what a capture's operations use.
	Script struct{}
	// Leaf is for a lock under which no other is taken.
	Leaf struct{}
)

func (Attach) rank() (int, string)    { return 1, "Attach" }
func (Durable) rank() (int, string)   { return 2, "Durable" }
func (Mapping) rank() (int, string)   { return 3, "Mapping" }
func (Sweep) rank() (int, string)     { return 4, "Sweep" }
func (Event) rank() (int, string)     { return 5, "Event" }
func (Stream) rank() (int, string)    { return 6, "Stream" }
func (Capture) rank() (int, string)   { return 7, "Capture" }
func (Tape) rank() (int, string)      { return 8, "Tape" }
func (Device) rank() (int, string)    { return 9, "Device" }
func (Heap) rank() (int, string)      { return 10, "Heap" }
func (Directory) rank() (int, string) { return 11, "Directory" }
func (Journal) rank() (int, string)   { return 12, "Journal" }
func (Script) rank() (int, string)    { return 13, "Script" }
func (Leaf) rank() (int, string)      { return 14, "Leaf" }
