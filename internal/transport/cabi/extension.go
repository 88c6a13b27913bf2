package cabi

import (
	"context"
	"maps"
	"slices"
	"unsafe"

	"github.com/backplane/backplane/internal/driver"
	"github.com/backplane/backplane/internal/sys/ffi"
	"github.com/backplane/backplane/sdk"
)

// maxListed bounds a device's lists, whose lengths a broken plugin may have left unset.
const maxListed = 4096

func (b *backend) Configure(options map[string]string) error {
	if err := b.readTable(); err != nil {
		return err
	}
	if b.table.Configure == 0 {
		return driver.ErrNoOptions
	}
	for _, name := range slices.Sorted(maps.Keys(options)) {
		err := call(b.table.Configure, uintptr(unsafe.Pointer(ffi.CString(name))), uintptr(unsafe.Pointer(ffi.CString(options[name]))))
		if err != nil {
			return err
		}
	}
	return nil
}

func list[T any](addr, count uintptr) ([]T, bool) {
	if count > maxListed || (addr == 0 && count > 0) {
		return nil, false
	}
	return unsafe.Slice(ffi.Pointer[T](addr), count), true
}

// readLists copies a device's properties and operations into info.
func (b *backend) readLists(d *cDeviceInfo, info *sdk.DeviceInfo) error {
	properties, propertiesOK := list[cProperty](d.Properties, d.PropertyCount)
	operations, operationsOK := list[cOperation](d.Operations, d.OperationCount)
	switch {
	case !propertiesOK || !operationsOK:
		return b.unavailable("it claims %d properties at %#x and %d operations at %#x",
			d.PropertyCount, d.Properties, d.OperationCount, d.Operations)
	case len(operations) > 0 && b.table.Invoke == 0:
		return b.unavailable("it declares operations, but the entry invoke is NULL or beyond struct_size")
	}
	info.Properties = sdk.Properties{}
	for _, p := range properties {
		info.Properties[ffi.String(p.Key)] = p.Number
		if p.Text != 0 {
			info.Properties[ffi.String(p.Key)] = ffi.String(p.Text)
		}
	}
	for _, op := range operations {
		operands, ok := list[sdk.Operand](op.Operands, op.OperandCount)
		if !ok {
			return b.unavailable("its operation %q claims %d operands at %#x", ffi.String(op.Name), op.OperandCount, op.Operands)
		}
		info.Operations = append(info.Operations, sdk.Operation{
			Extension: sdk.Extension{Name: ffi.String(op.Extension), Version: int(op.Version)}, Name: ffi.String(op.Name),
			Mode: sdk.OpMode(op.Mode), Operands: slices.Clone(operands), PayloadSize: int(op.PayloadSize), ResultSize: int(op.ResultSize),
		})
	}
	return nil
}

// aligned returns size bytes at which C may put any struct of numbers.
func aligned(size int) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(&make([]uint64, size/8+1)[0])), size)
}

func (d *device) Invoke(_ context.Context, c *sdk.Call) error {
	index, err := driver.Find(d.operations, c.Op)
	if err != nil {
		return err
	}
	room := c.Op.ResultSize
	if room == sdk.VariableSize {
		room = sdk.MaxPayload
	}
	payload, result := aligned(len(c.Payload)), aligned(room)
	copy(payload, c.Payload)
	args := cCall{
		StructSize: unsafe.Sizeof(cCall{}), Operation: uintptr(index), Stream: c.Stream,
		Regions: unsafe.SliceData(c.Regions), RegionCount: uintptr(len(c.Regions)),
		Handles: unsafe.SliceData(c.Handles), HandleCount: uintptr(len(c.Handles)),
		Payload: unsafe.SliceData(payload), PayloadSize: uintptr(len(payload)), Result: unsafe.SliceData(result), ResultSize: uintptr(room),
	}
	if err := call(d.table.Invoke, d.self, uintptr(unsafe.Pointer(&args))); err != nil {
		return err
	}
	if args.ResultSize > uintptr(room) {
		return sdk.Errorf(sdk.ErrInternal, "the plugin claims a result of %d bytes for %v, where there was room for %d",
			args.ResultSize, c.Op, room)
	}
	c.Result = result[:args.ResultSize]
	return nil
}
