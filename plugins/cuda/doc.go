// Package cuda is the backend for NVIDIA GPUs. It calls the driver API without
// cgo, on the primary context, which it shares with other CUDA libraries.
//
// It loads libcuda.so.1, or BACKPLANE_CUDA_LIBRARY. Modules are cubins, PTX, or
// CUDA C, for which it loads NVRTC, or BACKPLANE_NVRTC_LIBRARY.
//
// With the build tag gorgonia, calls go through gorgonia.org/cu where that has
// them. Such a build needs cgo, and does not start without a driver.
package cuda
