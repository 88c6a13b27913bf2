// Package cpu is the backend for the host's own processor. It needs nothing
// installed.
//
// Its streams are truly asynchronous. Kernels are Go functions, spread over the
// cores, or functions of a C shared library as include/backplane_cpu.h describes.
package cpu
