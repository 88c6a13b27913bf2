// Package lock fixes the order in which the host's mutexes are taken.
//
// Each mutex has a lock rank, which is a type in the list below. A goroutine may take a mutex only if all the mutexes
// that it holds have earlier lock ranks, so no two goroutines can wait for each other. With the build tag
// backplane_lockrank, taking a mutex out of order panics, whether or not it would have deadlocked this time. Without
// the tag a [Mutex] is a plain sync.Mutex.
package lock

// Rank is a position in the order of the mutexes.
type Rank interface{ position() int }

// The lock ranks, first to last. The first three belong to a [Cancelable], which may be held for long.
type (
	// Prepare is held while a failover runs the program's function that sets a device up. That function may use
	// other failovers, so this lock rank nests.
	Prepare struct{}
	// Opening is held while a backend's devices are opened, taken over or shut down.
	Opening struct{}
	// Replay is held while a replay is submitted, so that replays which share temporaries take turns.
	Replay struct{}
	// Attach is held while durable memory is attached to a device.
	Attach struct{}
	// Durable guards which device some durable memory is attached to.
	Durable struct{}
	// Mapping guards how far a segment has grown, and where it is mapped in this process.
	Mapping struct{}
	// Sweep is held while finished work is looked for, and what waited for that work is released.
	Sweep struct{}
	// Event guards which record of an event is the latest.
	Event struct{}
	// Stream is held across each call that queues work. It nests: the end of a capture locks the stream where the
	// capture began, and then the streams that joined.
	Stream struct{}
	// Temporaries guards which memory the buffers that were allocated in one capture have.
	Temporaries struct{}
	// Capture guards a capture's streams, and the resources that it keeps.
	Capture struct{}
	// Tape is held across each call that goes into a capture.
	Tape struct{}
	// Device guards a device's lists of streams and captures.
	Device struct{}
	// Heap guards an allocator's blocks and statistics.
	Heap struct{}
	// Resource guards the list of the work that uses a resource. The race checker is asked about that work under it.
	Resource struct{}
	// Checker guards all that the race checker knows.
	Checker struct{}
	// Trace guards the spans of one device that have not been written yet.
	Trace struct{}
	// TraceFile guards the file of a trace.
	TraceFile struct{}
	// Failover guards a failover's recovery, and what it has prepared on spares.
	Failover struct{}
	// Backend guards which instance of a backend serves, and which is the spare.
	Backend struct{}
	// Directory guards the list of the addresses that other libraries know.
	Directory struct{}
	// Journal guards the operations whose outcome is not known yet.
	Journal struct{}
	// Script guards the list of what a capture's operations use.
	Script struct{}
	// Leaf is for a mutex under which no other is taken.
	Leaf struct{}
)

func (Prepare) position() int     { return 1 }
func (Opening) position() int     { return 2 }
func (Replay) position() int      { return 3 }
func (Attach) position() int      { return 4 }
func (Durable) position() int     { return 5 }
func (Mapping) position() int     { return 6 }
func (Sweep) position() int       { return 7 }
func (Event) position() int       { return 8 }
func (Stream) position() int      { return 9 }
func (Temporaries) position() int { return 10 }
func (Capture) position() int     { return 11 }
func (Tape) position() int        { return 12 }
func (Device) position() int      { return 13 }
func (Heap) position() int        { return 14 }
func (Resource) position() int    { return 15 }
func (Checker) position() int     { return 16 }
func (Trace) position() int       { return 17 }
func (TraceFile) position() int   { return 18 }
func (Failover) position() int    { return 19 }
func (Backend) position() int     { return 20 }
func (Directory) position() int   { return 21 }
func (Journal) position() int     { return 22 }
func (Script) position() int      { return 23 }
func (Leaf) position() int        { return 24 }
