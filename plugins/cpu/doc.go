// Package cpu is the backend for the host's own processor. It needs nothing installed. Pass [Provider] to the host to
// link it into a program, or run the plugin in cmd/backplane-cpu.
//
// Its streams are asynchronous, like a GPU's: a launch returns before its work has run. A kernel is a Go function,
// whose work is spread over the cores, or a function of a C shared library as include/backplane_cpu.h describes.
package cpu
