// Package graph turns a capture into a graph that can be replayed, and gives memory to the buffers that a program
// allocates during a capture.
//
// Package order knows which streams are in a capture, and which resources the captured work uses. This package adds
// what a capture that the host itself began needs on top of that. A buffer that is allocated in such a capture is a
// [Temporary], and may share its memory with other temporaries through a [Pool]. When the capture ends, a [Graph]
// takes over the references to everything that its work uses.
package graph
