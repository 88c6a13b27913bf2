// Package cuda is the backend for NVIDIA GPUs. Pass [Provider] to the host to link it into a program, or run the plugin
// in cmd/backplane-cuda.
//
// The backend calls CUDA's driver API without cgo. It loads libcuda.so.1, or the library that BACKPLANE_CUDA_LIBRARY
// names. It works in each device's primary CUDA context, so it can share memory and streams with other CUDA libraries
// in the process.
//
// A module can be a cubin, PTX or CUDA C. To compile CUDA C the backend searches for NVRTC, or loads the library that
// BACKPLANE_NVRTC_LIBRARY names.
//
// With the build tag gorgonia, the calls that gorgonia.org/cu has go through that package. Such a build needs cgo, and
// does not start on a machine without a driver.
package cuda
