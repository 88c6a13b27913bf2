// Package collectives implements [sdk.ExtCollective], the operations that several GPUs do together, over NVIDIA's NCCL
// or AMD's RCCL. Both are called "the library" here.
//
// The library moves the data, but does not say when something has gone wrong. It waits for ever for a peer that has
// died, and does not check that the ranks made the same call. After an abort, the driver reports the abandoned work as
// a success. Most of this package exists to turn those cases into errors.
//
// # One operation, step by step
//
// A group is one rank's membership: it has the library's communicator, a queue of unfinished work, and a watchdog.
//
//  1. group.submit puts the operation in a batch. The batch holds the notes in which the ranks describe the call to
//     each other, as package agreement explains.
//  2. Device.watched adds a groupWork to the group's queue. It has the stream raise a word of host memory before the
//     operation and after it, so the host can see the progress without asking the driver.
//  3. The communicator's thread has the library queue the notes, the operation itself, and the notes again.
//  4. The watchdog looks at the oldest work. When that has ended, the peers' notes decide whether it succeeded. If it
//     runs for too long, or the notes disagree, the group fails: its unfinished work is marked as failed, its notes are
//     withdrawn, and only then is the communicator aborted.
//  5. [Outcomes] remembers which streams and events come after the work, so that a wait for them returns the failure.
//
// In a capture, the operations only collect in one batch for each group. Step 2 then happens for each replay of the
// graph.
//
// Package gpu calls this package through [Device] and [Outcomes]. This package calls back only through the [GPU]
// interface.
package collectives
