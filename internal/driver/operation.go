package driver

import (
	"context"
	"fmt"
	"reflect"
	"slices"

	"github.com/backplane/backplane/sdk"
)

// Find returns the index of want among a device's operations, or says how they differ.
func Find(declared []sdk.Operation, want *sdk.Operation) (int, error) {
	i, err := Index(declared, want.Extension, want.Name)
	if err != nil {
		return 0, err
	}
	if op := &declared[i]; op.Mode != want.Mode || op.PayloadSize != want.PayloadSize || op.ResultSize != want.ResultSize ||
		!slices.Equal(op.Operands, want.Operands) {
		return 0, sdk.Errorf(sdk.ErrInvalidArgument, "the program's %v has %s, and the device's has %s", want, signature(want), signature(op))
	}
	return i, nil
}

// Index is Find by name alone. Its error says which part of the name the device does not know.
func Index(declared []sdk.Operation, e sdk.Extension, operation string) (int, error) {
	for i := range declared {
		if op := &declared[i]; op.Name == operation && op.Extension == e {
			return i, nil
		}
	}
	name, version := e.Name, e.Version
	var versions []int
	for _, op := range declared {
		if op.Extension.Name == name && !slices.Contains(versions, op.Extension.Version) {
			versions = append(versions, op.Extension.Version)
		}
	}
	switch {
	case len(versions) == 0:
		return 0, sdk.Errorf(sdk.ErrUnsupported, "the device lacks the extension %q; it has %q", name, Extensions(declared))
	case !slices.Contains(versions, version):
		return 0, sdk.Errorf(sdk.ErrUnsupported, "the device lacks version %d of the extension %q; it has %v", version, name, versions)
	}
	return 0, sdk.Errorf(sdk.ErrUnsupported,
		"the device's extension %q lacks the operation %q, so its plugin may be older than the program", name, operation)
}

// Extensions returns the extensions that operations belong to, as in "acme.math v1".
func Extensions(operations []sdk.Operation) []string {
	names := []string{}
	for _, op := range operations {
		if name := fmt.Sprintf("%s v%d", op.Extension.Name, op.Extension.Version); !slices.Contains(names, name) {
			names = append(names, name)
		}
	}
	return names
}

// Repeated returns the regions that a call of op gives once or more, or nil if it has no such list.
func Repeated(op *sdk.Operation) []sdk.Operand {
	last := len(op.Operands) - 1
	if last < 1 || op.Operands[last] != sdk.OperandRepeat {
		return nil
	}
	if slices.ContainsFunc(op.Operands[:last], func(o sdk.Operand) bool { return o.Access() == 0 }) {
		return nil
	}
	return op.Operands[:last]
}

// Operands returns the kinds of the operands in a call of op that has n of them. The result has
// another length if op does not take that many.
func Operands(op *sdk.Operation, n int) []sdk.Operand {
	if round := Repeated(op); round != nil {
		return slices.Repeat(round, max(min(n, sdk.MaxRepeated)/len(round), 1))
	}
	return op.Operands
}

func signature(op *sdk.Operation) string {
	return fmt.Sprintf("mode %d, operands %v, a payload of %d bytes and a result of %d", op.Mode, op.Operands, op.PayloadSize, op.ResultSize)
}

func fits(size, declared int) bool {
	return size == declared || (declared == sdk.VariableSize && size <= sdk.MaxPayload)
}

// CheckPayload reports a payload that op does not take.
func CheckPayload(op *sdk.Operation, payload []byte) error {
	switch {
	case fits(len(payload), op.PayloadSize):
		return nil
	case op.PayloadSize == sdk.VariableSize:
		return sdk.Errorf(sdk.ErrInvalidArgument, "the payload has %d bytes, and the most is %d", len(payload), sdk.MaxPayload)
	}
	return sdk.Errorf(sdk.ErrInvalidArgument, "the payload has %d bytes, and %v takes %d", len(payload), op, op.PayloadSize)
}

// CheckResult reports a result that a backend should not have given.
func CheckResult(c *sdk.Call) error {
	if !fits(len(c.Result), c.Op.ResultSize) {
		return sdk.Errorf(sdk.ErrInternal, "the backend gave a result of %d bytes for %v, which declares %d",
			len(c.Result), c.Op, c.Op.ResultSize)
	}
	return nil
}

// Describe asks b for its devices, and returns each as [Normalize] does.
func Describe(ctx context.Context, b sdk.Backend) (sdk.Info, error) {
	info, err := b.Describe(ctx)
	info.Devices = slices.Clone(info.Devices) // The backend may keep its list.
	for i := 0; i < len(info.Devices) && err == nil; i++ {
		info.Devices[i], err = Normalize(info.Devices[i])
	}
	return info, err
}

// Normalize returns a backend's description of a device in the form that the rest relies on, or
// says what is wrong with it.
func Normalize(d sdk.DeviceInfo) (sdk.DeviceInfo, error) {
	validSize := func(n int) bool { return n >= sdk.VariableSize && n <= sdk.MaxPayload }
	unknown := func(o sdk.Operand) bool { return o < sdk.OperandIn || o > sdk.OperandRepeat }
	var known []sdk.Operation
	for _, op := range d.Operations {
		switch {
		case op.Mode > sdk.Blocking || slices.ContainsFunc(op.Operands, unknown):
			// A newer plugin's. It keeps its place, since transports go by index, and no call can match it.
			op.Mode, op.Operands = 0, nil
		case op.Extension.Name == "" || op.Name == "" || op.Mode == 0 || len(op.Operands) > sdk.MaxParams ||
			(slices.Contains(op.Operands, sdk.OperandArguments) && !op.TakesArguments()) ||
			(slices.Contains(op.Operands, sdk.OperandRepeat) && Repeated(&op) == nil) ||
			!validSize(op.PayloadSize) || !validSize(op.ResultSize) || (op.Mode != sdk.Blocking && op.ResultSize != 0):
			return d, sdk.Errorf(sdk.ErrUnavailable, "it declares the operation %q with %s, which is not valid", op, signature(&op))
		}
		known = append(known, op)
	}
	properties := sdk.Properties{}
	for key, value := range d.Properties {
		switch v := reflect.ValueOf(value); {
		case v.CanInt():
			properties[key] = v.Int()
		case v.CanUint():
			properties[key] = int64(v.Uint())
		default:
			properties[key] = fmt.Sprint(value)
		}
	}
	if value, declared := properties[sdk.PropArgumentAlignment]; declared {
		if n, _ := value.(int64); n < 1 || n&(n-1) != 0 {
			return d, sdk.Errorf(sdk.ErrUnavailable, "it declares the %s %v, which is no power of two", sdk.PropArgumentAlignment, value)
		}
	}
	d.Operations, d.Properties = known, properties
	return d, nil
}

// ArgumentMask returns the bits that must be clear in the offset of a kernel's buffer argument, on
// a device whose description has been normalized.
func ArgumentMask(d sdk.DeviceInfo) int64 {
	alignment, _ := d.Properties.Int(sdk.PropArgumentAlignment)
	return max(alignment, 1) - 1
}

// Configure passes options, if there are any, to a backend that has not been described yet.
func Configure(b sdk.Backend, options map[string]string) error {
	if len(options) == 0 {
		return nil
	}
	c, ok := b.(sdk.Configurer)
	if !ok {
		return ErrNoOptions
	}
	return c.Configure(options)
}

// ErrNoOptions is for a backend that was given options, and would have ignored them.
var ErrNoOptions = sdk.Errorf(sdk.ErrUnsupported, "it was given options, and takes none")

// CheckParams returns an error if a kernel of the device cannot have that many parameters.
func CheckParams(properties sdk.Properties, count int) error {
	declared, _ := properties.Int(sdk.PropMaxParams)
	if most := min(max(declared, sdk.MaxParams), sdk.MaxDeclaredParams); int64(count) > most {
		return sdk.Errorf(sdk.ErrInvalidArgument, "%d parameters, and the most is %d", count, most)
	}
	return nil
}

// Origin returns the library, the driver and the emulation of one of a backend's devices. They are the backend's, unless
// the device has properties that say otherwise.
func Origin(backend *sdk.Info, ordinal int) (library, driver, emulation string) {
	text := func(key, otherwise string) string {
		if own, declared := backend.Devices[ordinal].Properties.Text(key); declared {
			return own
		}
		return otherwise
	}
	return text(sdk.PropLibrary, backend.Library), text(sdk.PropDriver, backend.Driver), text(sdk.PropEmulation, backend.Emulation)
}

// ProductSlots is how many operations a matrix product counts as, against a device's [sdk.PropQueueDepth].
const ProductSlots = 4

// Slots returns how many operations a queued call counts as, against a device's [sdk.PropQueueDepth].
func Slots(c *sdk.Call) int {
	if c.Op.Extension.Name == sdk.ExtBLAS.Name {
		return ProductSlots
	}
	const slotBytes = 2 << 10
	return 1 + len(c.Payload)/slotBytes
}
