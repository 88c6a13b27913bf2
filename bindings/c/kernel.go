package main

// #include "support.h"
import "C"

import (
	"github.com/backplane/backplane/host"
	"github.com/backplane/backplane/internal/base/plain"
	"github.com/backplane/backplane/sdk"
)

// kernel is what a kernel's handle stands for. A backplane_arg has no type, so a launch reads it by the parameter.
type kernel struct {
	kernel *host.Kernel
	params []sdk.Param
}

//export backplane_module_kernel
func backplane_module_kernel(
	h C.backplane_handle, name *C.const_char, params *C.const_param, count C.int32_t, out *C.backplane_handle,
) C.int32_t {
	return create(out, func() (k kernel, err error) {
		for _, p := range array(params, count) {
			k.params = append(k.params, sdk.Param{DType: dtype(p.dtype), Access: sdk.Access(p.access)})
		}
		k.kernel, err = module(h).Kernel(C.GoString(name), k.params...)
		return k, err
	})
}

//export backplane_launch_with
func backplane_launch_with(s, h C.backplane_handle, geometry *C.const_geometry, given *C.const_arg, count C.int32_t) C.int32_t {
	return run(func() {
		var room [8]host.Arg // Most launches allocate nothing.
		k, args := frequent[kernel](h), room[:0]
		for i, a := range array(given, count) {
			args = append(args, host.Arg{})
			if i < len(k.params) { // Or else the launch says that there are too many.
				args[i] = argumentOf(k.params[i], a)
			}
		}
		check(stream(s).Launch(k.kernel, geometryOf(geometry), args...))
	})
}

// argumentOf converts one argument of a launch, for the parameter p.
func argumentOf(p sdk.Param, a C.backplane_arg) host.Arg {
	value := array((*byte)(a.value), a.size)
	switch {
	case a.memory != 0:
		if t, ok := frequent[any](a.memory).(*host.Tensor); ok {
			return t.Arg()
		}
		return object[*buffer](a.memory).Load().Arg()
	case len(value) == 0:
		return host.Null()
	case !p.IsBuffer() && !p.IsStruct() && int64(len(value)) == p.Size():
		var bits uint64
		copy(plain.Bytes(&bits), value)
		return host.ScalarBits(p.DType, bits)
	}
	return host.Struct(value) // If that is not what p is, the launch says so.
}

func geometryOf(given *C.const_geometry) host.Geometry {
	g := nonNull(given)
	dim := func(n [3]C.uint32_t) sdk.Dim { return sdk.Dim{X: uint32(n[0]), Y: uint32(n[1]), Z: uint32(n[2])} }
	return host.Geometry{
		Grid: dim(g.grid), Block: dim(g.block), SharedBytes: uint32(g.shared_bytes),
		Attributes: sdk.LaunchAttributes{Cooperative: g.cooperative != 0, Dependent: g.dependent != 0, Cluster: dim(g.cluster)},
	}
}

//export backplane_kernel_describe
func backplane_kernel_describe(h C.backplane_handle, geometry *C.const_geometry, out *C.backplane_kernel_info) C.int32_t {
	return yield(out, func() C.backplane_kernel_info {
		info := must(object[kernel](h).kernel.Info(forever, geometryOf(geometry)))
		return C.backplane_kernel_info{
			registers: C.int64_t(info.Registers), local_bytes: C.int64_t(info.LocalBytes), max_block_threads: C.int64_t(info.MaxBlockThreads),
			static_shared_bytes: C.int64_t(info.StaticSharedBytes), max_shared_bytes: C.int64_t(info.MaxSharedBytes),
			blocks_per_unit: C.int64_t(info.BlocksPerUnit),
		}
	})
}
