package main

// #include "support.h"
import "C"

import (
	"context"
	"unsafe"

	"github.com/backplane/backplane/dlpack"
	"github.com/backplane/backplane/host"
	"github.com/backplane/backplane/internal/sys/ffi"
	"github.com/backplane/backplane/sdk"
)

//export backplane_tensor_export
func backplane_tensor_export(h C.backplane_handle, r *C.const_request, out *unsafe.Pointer) C.int32_t {
	return run(func() {
		nonNull(out)
		req := dlpack.Request{
			Stream: dlpack.StreamNumber(int64(nonNull(r).stream)), Legacy: r.legacy != 0,
			Copy: dlpack.CopyPolicy(r.copy), Device: dlpackDevice(r.device_type, r.device_id),
		}
		if r.default_stream != 0 {
			req.Stream = dlpack.DefaultStream()
		}
		m := must(awaitRarely(func(ctx context.Context) (*dlpack.Managed, error) { return tensor(h).DLPack(ctx, req) }))
		*out = unsafe.Pointer(ffi.Pointer[byte](must(m.Detach())))
		C.support_guard_deleter(*out, r.legacy)
	})
}

func take(managed unsafe.Pointer, legacy C.int32_t) *dlpack.Managed {
	C.support_unguard_deleter(managed, legacy) // Backplane knows its own tensors by their deleter.
	if legacy != 0 {
		return dlpack.TakeLegacy(uintptr(managed))
	}
	return dlpack.Take(uintptr(managed))
}

//export support_release
func support_release(managed unsafe.Pointer, legacy C.int32_t) { take(managed, legacy).Release() }

type producer struct {
	where   dlpack.Device
	fn      C.backplane_producer
	context unsafe.Pointer
}

func (p producer) DLPackDevice() dlpack.Device { return p.where }

func (p producer) DLPack(ctx context.Context, req dlpack.Request) (*dlpack.Managed, error) {
	number, numbered := req.Stream.Number()
	r := C.backplane_request{stream: C.int64_t(number), default_stream: flag(!numbered), copy: C.int32_t(req.Copy)}
	var managed unsafe.Pointer
	var legacy C.int32_t
	var failed bool
	onCaller(ctx, func() { failed = p.fn == nil || C.support_produce(p.fn, p.context, &r, &managed, &legacy) != 0 })
	if failed {
		return nil, sdk.Errorf(sdk.ErrInvalidArgument, "the producer is NULL, or it failed")
	}
	return take(managed, legacy), nil
}

// importTo waits interruptibly only where it may have to copy.
func importTo(s *host.Stream, p dlpack.Producer, policy C.int32_t) (*host.Tensor, error) {
	opts := &host.ImportOptions{Copy: dlpack.CopyPolicy(policy)}
	if opts.Copy == dlpack.CopyNever {
		return s.Import(forever, p, opts)
	}
	return await(func(ctx context.Context) (*host.Tensor, error) { return s.Import(ctx, p, opts) })
}

//export backplane_tensor_import
func backplane_tensor_import(
	s C.backplane_handle, kind, id C.int32_t, fn C.backplane_producer, context unsafe.Pointer, policy C.int32_t, out *C.backplane_handle,
) C.int32_t {
	return create(out, func() (*host.Tensor, error) {
		return importTo(stream(s), producer{dlpackDevice(kind, id), fn, context}, policy)
	})
}

//export backplane_tensor_adopt
func backplane_tensor_adopt(
	runtime, scope, s C.backplane_handle, managed unsafe.Pointer, legacy, policy C.int32_t, out *C.backplane_handle,
) C.int32_t {
	m := take(managed, legacy)
	defer m.Release()
	return create(out, func() (*host.Tensor, error) {
		if s != 0 {
			return importTo(stream(s), m, policy)
		}
		view, err := m.View()
		if err != nil {
			return nil, &sdk.Error{Code: sdk.ErrUnsupported, Err: err}
		}
		current := object[*host.Scope](scope).StreamOn(must(object[*host.Runtime](runtime).DeviceOf(forever, view.Device)))
		defer current.Close()
		return importTo(current, m, policy)
	})
}
