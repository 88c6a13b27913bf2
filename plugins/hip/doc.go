// Package hip is the backend for AMD GPUs, with ROCm 5, 6 or 7. Pass [Provider] to the host to link it into a program,
// or run the plugin in cmd/backplane-hip. It needs no cgo.
//
// The backend's devices have the type "cuda" and take the same CUDA C as NVIDIA's. So a program that asks for "cuda:0"
// gets an AMD GPU on a machine that has no NVIDIA GPU. DLPack is told the truth: tensors have the device type kDLROCM,
// and streams have ROCm's numbers.
//
// The backend loads libamdhip64, or the library that BACKPLANE_HIP_LIBRARY names. A module can be a code object or CUDA
// C. To compile CUDA C the backend searches for hiprtc, or loads the library that BACKPLANE_HIPRTC_LIBRARY names.
//
// This backend has not run on AMD hardware. docs/backends.md says what it has run on.
package hip
