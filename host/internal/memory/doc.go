// Package memory allocates a device's memory, and keeps it alive for as long as queued work uses it.
//
// A [Segment] is one allocation of the backend. A [Heap] gets segments from the backend, cuts them into blocks, and
// caches the free blocks by stream. A [Storage] is the memory behind one or more of the program's buffers, and a
// [Span] is a range of a storage.
//
// Storages come in several kinds: a block of the cache, a whole segment, a part of a graph's pool, and so on. The
// common code does not tell them apart. Each storage has an [Origin], which takes the memory back, and each segment
// has a [Backing], which grows it and cleans up after it. Packages graph and durable bring their own.
//
// This package asks package order how far the streams have come. To trace a free, start at [Storage.Release].
// A method whose name ends in Locked needs the heap's mutex.
package memory
