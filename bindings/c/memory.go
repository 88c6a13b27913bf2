package main

// #include "support.h"
import "C"

import (
	"sync/atomic"
	"unsafe"

	"github.com/backplane/backplane/dlpack"
	"github.com/backplane/backplane/host"
	"github.com/backplane/backplane/internal/sys/ffi"
)

// buffer keeps one handle for a buffer that each resize replaces.
type buffer struct{ atomic.Pointer[host.Buffer] }

func newBuffer(first *host.Buffer, err error) (*buffer, error) {
	b := new(buffer)
	b.Store(first)
	return b, err
}

func (b *buffer) Device() *host.Device { return b.Load().Device() }

func (b *buffer) Close() error { return b.Load().Close() }

//export backplane_buffer_new
func backplane_buffer_new(s C.backplane_handle, size C.int64_t, out *C.backplane_handle) C.int32_t {
	return create(out, func() (*buffer, error) { return newBuffer(stream(s).Alloc(int64(size))) })
}

//export backplane_growing_new
func backplane_growing_new(h C.backplane_handle, size, capacity C.int64_t, out *C.backplane_handle) C.int32_t {
	return create(out, func() (*buffer, error) { return newBuffer(device(h).AllocGrowing(int64(size), int64(capacity))) })
}

//export backplane_pinned_new
func backplane_pinned_new(h C.backplane_handle, size C.int64_t, out *C.backplane_handle) C.int32_t {
	return create(out, func() (*buffer, error) { return newBuffer(device(h).AllocPinned(int64(size))) })
}

//export backplane_pinned_data
func backplane_pinned_data(h C.backplane_handle, out *unsafe.Pointer) C.int32_t {
	return yield(out, func() unsafe.Pointer {
		return unsafe.Pointer(ffi.Pointer[byte](ffi.Address(must(object[*buffer](h).Load().Bytes()))))
	})
}

//export backplane_buffer_size
func backplane_buffer_size(h C.backplane_handle, out *C.int64_t) C.int32_t {
	return yield(out, func() C.int64_t { return C.int64_t(object[*buffer](h).Load().Size()) })
}

//export backplane_buffer_resize
func backplane_buffer_resize(h C.backplane_handle, size C.int64_t) C.int32_t {
	return run(func() {
		b := object[*buffer](h)
		b.Store(must(b.Load().Resize(int64(size))))
	})
}

// memory returns the buffer of a tensor or a buffer, and where its first element is in that.
func memory(h C.backplane_handle) (b *host.Buffer, offset int64) {
	if b, ok := object[any](h).(*buffer); ok {
		return b.Load(), 0
	}
	return tensor(h).Buffer()
}

//export backplane_view
func backplane_view(
	h C.backplane_handle, offset C.int64_t, name *C.const_char, shape, strides *C.const_int64, ndim C.int32_t, out *C.backplane_handle,
) C.int32_t {
	return create(out, func() (*host.Tensor, error) {
		layout := dlpack.Layout{DType: dtype(name), Shape: numbers(shape, ndim)}
		if strides != nil {
			layout.Strides = numbers(strides, ndim)
		}
		b, origin := memory(h)
		return b.View(origin+int64(offset), layout)
	})
}

//export backplane_device_address
func backplane_device_address(h C.backplane_handle, out *C.uint64_t) C.int32_t {
	return yield(out, func() C.uint64_t {
		b, offset := memory(h)
		return C.uint64_t(must(await(b.DeviceAddress))) + C.uint64_t(offset)
	})
}

//export backplane_stream_mark_used
func backplane_stream_mark_used(s, h C.backplane_handle) C.int32_t {
	return run(func() {
		b, _ := memory(h)
		check(stream(s).MarkUsed(b))
	})
}

//export backplane_device_memory
func backplane_device_memory(h C.backplane_handle, out *C.backplane_memory_stats) C.int32_t {
	return yield(out, func() C.backplane_memory_stats {
		stats := device(h).MemoryStats()
		return C.backplane_memory_stats{
			allocated: C.int64_t(stats.Allocated), reserved: C.int64_t(stats.Reserved), peak: C.int64_t(stats.Peak),
			backend_allocations: C.int64_t(stats.BackendAllocations),
		}
	})
}

//export backplane_device_free_memory
func backplane_device_free_memory(h C.backplane_handle, free, total *C.int64_t) C.int32_t {
	return run(func() {
		unused, all, err := device(h).MemoryInfo()
		check(err)
		*nonNull(free), *nonNull(total) = C.int64_t(unused), C.int64_t(all)
	})
}
