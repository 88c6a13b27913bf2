// Package blas is one matrix product for every backend: cuBLAS on CUDA, the machine's BLAS on the CPU, dot_general
// on XLA, and a tiled kernel on HIP and where cuBLAS is absent. A vendor's plugin supplies its own as
// [sdk.ExtBLAS].
//
// A product is queued work like a launch: it is ordered, captured, traced and race-checked, and runs
// inside the plugin process when the backend is isolated. Other operators are a framework's job.
package blas
