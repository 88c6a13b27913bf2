package main

// #include "support.h"
import "C"

import (
	"context"
	"unsafe"

	"github.com/backplane/backplane/host"
	"github.com/backplane/backplane/internal/driver"
	"github.com/backplane/backplane/sdk"
)

type operation struct {
	sdk.Operation
	device *host.Device
}

//export backplane_operation_find
func backplane_operation_find(
	d C.backplane_handle, extension *C.const_char, version C.int32_t, name *C.const_char, out *C.backplane_handle,
) C.int32_t {
	return create(out, func() (operation, error) {
		declared := device(d).Info().Operations
		i := must(driver.Index(declared, sdk.Extension{Name: C.GoString(extension), Version: int(version)}, C.GoString(name)))
		return operation{declared[i], device(d)}, nil
	})
}

func operands(handles *C.const_handle, count C.int32_t) (all []host.Operand) {
	for _, h := range array(handles, count) {
		if k, ok := object[any](h).(kernel); ok {
			all = append(all, k.kernel)
		} else {
			all = append(all, object[host.Operand](h))
		}
	}
	return all
}

//export backplane_operation_enqueue
func backplane_operation_enqueue(
	h, s C.backplane_handle, payload *C.const_void, size C.int64_t, handles *C.const_handle, count C.int32_t,
) C.int32_t {
	return run(func() {
		check(stream(s).Invoke(object[operation](h).Operation, array((*byte)(unsafe.Pointer(payload)), size), operands(handles, count)...))
	})
}

//export backplane_operation_call
func backplane_operation_call(
	h C.backplane_handle, payload *C.const_void, size C.int64_t, handles *C.const_handle, count C.int32_t,
	result unsafe.Pointer, resultSize *C.int64_t,
) C.int32_t {
	return run(func() {
		op, room := object[operation](h), array((*byte)(result), *nonNull(resultSize))
		fit := func(size int) {
			if size > len(room) {
				*resultSize = C.int64_t(size)
				check(sdk.Errorf(sdk.ErrOutOfRange, "the result of %v has %d bytes, and there is room for %d", op.Operation, size, len(room)))
			}
		}
		fit(op.ResultSize)
		got := must(await(func(ctx context.Context) ([]byte, error) {
			return op.device.Invoke(ctx, op.Operation, array((*byte)(unsafe.Pointer(payload)), size), operands(handles, count)...)
		}))
		fit(len(got))
		*resultSize = C.int64_t(copy(room, got))
	})
}
