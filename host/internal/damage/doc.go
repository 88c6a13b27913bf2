// Package damage keeps a failure with the data that it has spoiled.
//
// Bytes are damaged if the work that should have written them failed, or read damaged bytes itself. They stay
// damaged until they are overwritten. Each piece of memory has a [Record] of its damaged bytes, and the host
// refuses every operation that would read them.
//
// The host learns of a failure only at a later wait, when more work may have been queued behind the
// operation that failed. So each device has a [Journal] of the operations whose outcome is not known yet. When a
// wait reports a failure, the journal traces the data from the failed operation through all later ones.
// A graph has a [Script] of its operations, which stands in the journal for each replay.
//
// The package knows nothing of backends, and never blocks.
package damage
