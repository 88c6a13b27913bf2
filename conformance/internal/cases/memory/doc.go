// Package memory has the cases for a backend's memory: allocating, writing, reading, copying and filling, and memory
// that is lent, shared, grown or placed.
//
// [Basics] and [Interop] check each rule once. The other lists look for the corners in which a backend's shortcuts go
// wrong, such as odd sizes, misaligned offsets and offsets past 4 GiB. Many keep a mirror on the host of what the
// memory should hold, and compare the bytes around an operation as well, to find stray writes.
//
// Package harness explains how a case is written, and package cases how to add one.
package memory

import "github.com/backplane/backplane/conformance/internal/sample"

// small is the size of most buffers, under a name that keeps the cases short.
const small = sample.Small
