// Package order keeps a device's streams in order, and its memory alive for as long as queued
// work uses it. Those two cannot be separated: freeing asks the streams how far they are, and a
// stream's work keeps what it uses. Arguments have been checked by package host.
//
// Each [Stream] numbers the operations that are submitted to it. A [resource] remembers the
// number of its latest use on each stream, which is a [position], and each successful wait
// raises the stream's finished count. Most questions of "is it still in use?" thus compare two
// numbers. Otherwise a [Fence] is recorded, and the reclaimer polls it.
//
// All work is counted and ordered by [Stream.Submit], or its two halves. docs/design.md
// follows a launch and a free step by step, and package lock has the order of the mutexes.
//
// A method whose name ends in Locked needs its receiver's mutex. "Entered" means that the
// caller is between [Device.Enter] and [Device.Exit].
package order
