package main

// #include "support.h"
import "C"

import (
	"context"
	"sync/atomic"
	"unsafe"

	"github.com/backplane/backplane/dlpack"
	"github.com/backplane/backplane/host"
	"github.com/backplane/backplane/sdk"
)

var tensor = object[*host.Tensor]

// lastType is the type that was parsed last. Most allocations name the same type again, and so skip the parsing.
var lastType atomic.Pointer[namedType]

type namedType struct {
	name  string
	dtype dlpack.DType
}

func dtype(name *C.char) dlpack.DType {
	text := C.GoString(name)
	if last := lastType.Load(); last != nil && last.name == text {
		return last.dtype
	}
	t, err := dlpack.ParseDType(text)
	if err != nil {
		check(&sdk.Error{Code: sdk.ErrInvalidArgument, Err: err})
	}
	lastType.Store(&namedType{text, t})
	return t
}

//export backplane_dtype_name
func backplane_dtype_name(code, bits, lanes C.int32_t, out **C.char) C.int32_t {
	return yield(out, func() *C.char {
		t := dlpack.DType{Code: dlpack.TypeCode(code), Bits: uint8(bits), Lanes: uint16(lanes)}
		if err := t.Validate(); err != nil {
			check(&sdk.Error{Code: sdk.ErrInvalidArgument, Err: err})
		}
		return C.CString(t.String())
	})
}

//export backplane_dtype_bits
func backplane_dtype_bits(name *C.const_char, out *C.int64_t) C.int32_t {
	return yield(out, func() C.int64_t { return C.int64_t(dlpack.Layout{DType: dtype(name)}.ElementBits()) })
}

//export backplane_tensor_new
func backplane_tensor_new(
	s C.backplane_handle, name *C.const_char, shape *C.const_int64, ndim C.int32_t, out *C.backplane_handle,
) C.int32_t {
	return create(out, func() (*host.Tensor, error) {
		return stream(s).NewTensor(dtype(name), numbers(shape, ndim)...)
	})
}

//export backplane_tensor_describe
func backplane_tensor_describe(h C.backplane_handle, out *C.backplane_tensor_info) C.int32_t {
	return yield(out, func() C.backplane_tensor_info {
		t := tensor(h)
		layout, where := t.Layout(), t.DLPackDevice()
		info := C.backplane_tensor_info{
			size: C.int64_t((layout.Len()*layout.ElementBits() + 7) / 8), ndim: C.int32_t(len(layout.Shape)),
			readonly: flag(t.ReadOnly()), copied: flag(t.Copied()), device_type: C.int32_t(where.Type), device_id: C.int32_t(where.ID),
		}
		for i := range layout.Shape {
			info.shape[i], info.strides[i] = C.int64_t(layout.Shape[i]), C.int64_t(layout.Strides[i])
		}
		for i, c := range layout.DType.String() {
			info.dtype[i] = C.char(c)
		}
		return info
	})
}

//export backplane_tensor_producer
func backplane_tensor_producer(h C.backplane_handle, out *C.backplane_handle) C.int32_t {
	return create(out, func() (*host.Stream, error) {
		b, _ := tensor(h).Buffer()
		return b.Producer()
	})
}

//export backplane_tensor_write
func backplane_tensor_write(h, s C.backplane_handle, data *C.const_void, size C.int64_t) C.int32_t {
	upload := func(ctx context.Context) error {
		return stream(s).Upload(ctx, tensor(h), array((*byte)(unsafe.Pointer(data)), size))
	}
	return run(func() { check(interruptibly(upload)) })
}

//export backplane_tensor_download
func backplane_tensor_download(h, s C.backplane_handle, data unsafe.Pointer, size C.int64_t) C.int32_t {
	download := func(ctx context.Context) error { return stream(s).Download(ctx, array((*byte)(data), size), tensor(h)) }
	return run(func() { check(interruptibly(download)) })
}

//export backplane_tensor_read
func backplane_tensor_read(h C.backplane_handle, data unsafe.Pointer, size C.int64_t) C.int32_t {
	return run(func() {
		bytes := must(await(tensor(h).ToBytes))
		if len(bytes) != int(size) {
			check(sdk.Errorf(sdk.ErrOutOfRange, "the tensor has %d bytes, not %d", len(bytes), size))
		}
		copy(array((*byte)(data), size), bytes)
	})
}

//export backplane_tensor_copy
func backplane_tensor_copy(h, s C.backplane_handle, out *C.backplane_handle) C.int32_t {
	return create(out, func() (*host.Tensor, error) {
		return await(func(ctx context.Context) (*host.Tensor, error) { return tensor(h).CopyTo(ctx, stream(s)) })
	})
}

//export backplane_tensor_fill
func backplane_tensor_fill(h, s C.backplane_handle, pattern *C.const_void, size C.int32_t) C.int32_t {
	return run(func() { check(stream(s).Fill(tensor(h), array((*byte)(unsafe.Pointer(pattern)), size)...)) })
}

//export backplane_tensor_copy_into
func backplane_tensor_copy_into(dst, src, s C.backplane_handle) C.int32_t {
	return run(func() { check(stream(s).CopyTensor(forever, tensor(dst), tensor(src))) })
}
