// Package hip is the backend for AMD GPUs, for ROCm 5, 6 and 7. It needs no cgo.
//
// Its devices pose as CUDA's: their type is "cuda", so a program that asks for
// "cuda:0" gets one where there is no NVIDIA GPU, and they take the same CUDA C.
// DLPack sees through that, and gets kDLROCM and ROCm's stream numbers.
//
// It loads libamdhip64, or BACKPLANE_HIP_LIBRARY. Modules are code objects, or
// CUDA C, for which it loads hiprtc, or BACKPLANE_HIPRTC_LIBRARY.
//
// It has not run on AMD hardware. docs/backends.md says what it has run on.
package hip
