package devices

import (
	"errors"
	"fmt"
	"slices"

	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/conformance/internal/harness"
	"github.com/backplane/backplane/internal/driver"
	"github.com/backplane/backplane/internal/load"
	"github.com/backplane/backplane/internal/transport/cabi"
	"github.com/backplane/backplane/sdk"
)

// extensions has the operations of each of Backplane's extensions. A device that lists any operation of an extension must
// list all that are needed.
var extensions = []struct{ needed, optional []*sdk.Operation }{
	{ops(&sdk.OpCopyStrided.Operation), ops(&sdk.OpPrepareCopy.Operation)},
	{ops(&sdk.OpPrepareBLAS.Operation, &sdk.OpGemm.Operation, &sdk.OpGemmInto.Operation), nil},
	{nil, ops(&sdk.OpLaunch.Operation, &sdk.OpDescribeKernel.Operation)},
	{nil, ops(&sdk.OpAddress.Operation, &sdk.OpGrow.Operation)},
	{ops(&sdk.OpPlace.Operation, &sdk.OpProtect.Operation), nil},
	{ops(&sdk.OpParameters.Operation), nil},
	{ops(
		&sdk.OpReadModule.Operation, &sdk.OpSymbol.Operation, &sdk.OpFindGlobal.Operation, &sdk.OpWriteGlobal.Operation,
		&sdk.OpReadGlobal.Operation,
	), nil},
	{ops(
		&sdk.OpPrepareCollectives.Operation, &sdk.OpNewGroupID.Operation, &sdk.OpJoinGroup.Operation, &sdk.OpCheckGroup.Operation,
		&sdk.OpAbortGroup.Operation, &sdk.OpLeaveGroup.Operation, &sdk.OpAllReduce.Operation, &sdk.OpAllGather.Operation,
		&sdk.OpReduceScatter.Operation, &sdk.OpBroadcast.Operation, &sdk.OpReceiveBroadcast.Operation, &sdk.OpExchange.Operation,
	), ops(&sdk.OpEmptyCollective.Operation, &sdk.OpCloseGroups.Operation)},
}

func ops(all ...*sdk.Operation) []*sdk.Operation { return all }

// checkOperations checks the list of operations of the device with that number.
func checkOperations(number int, d sdk.DeviceInfo) {
	lists := func(op *sdk.Operation) bool {
		return check.ErrOf(driver.Index(d.Operations, op.Extension, op.Name)) == nil
	}
	for i, op := range d.Operations {
		check.That(check.Get(driver.Index(d.Operations, op.Extension, op.Name)) == i, "device %d lists %v twice", number, op)
	}
	for _, e := range extensions {
		all := slices.Concat(e.needed, e.optional)
		for _, op := range all {
			if lists(op) || (slices.Contains(e.needed, op) && slices.ContainsFunc(all, lists)) {
				err := check.ErrOf(driver.Find(d.Operations, op))
				check.That(err == nil, "device %d has a part of %s, and for %s: %v", number, op.Extension.Name, op.Name, err)
			}
		}
	}
	if lists(&sdk.OpPlace.Operation) {
		check.That(d.Capabilities.Has(sdk.CapDurableMemory) && lists(&sdk.OpGrow.Operation) && lists(&sdk.OpAddress.Operation),
			"device %d has %s without durable memory, or without all of %s", number, sdk.ExtPlacement.Name, sdk.ExtMemory.Name)
	}
	for _, key := range []string{sdk.PropCooperativeLaunch, sdk.PropClusterLaunch, sdk.PropDependentLaunch} {
		declared, _ := d.Properties.Int(key)
		check.That(declared == 0 || lists(&sdk.OpLaunch.Operation), "device %d declares %s without %v", number, key, sdk.OpLaunch.Operation)
	}
}

// lookalikes returns operations that a backend takes for op if it compares only a part of the version or of a name.
func lookalikes(op sdk.Operation) (all []sdk.Operation) {
	for _, change := range []func(*sdk.Operation){
		func(op *sdk.Operation) { op.Extension.Version += 1000 },
		func(op *sdk.Operation) { op.Extension.Version++ },
		func(op *sdk.Operation) { op.Extension.Version-- },
		func(op *sdk.Operation) { op.Extension.Version += 1 << 16 },
		func(op *sdk.Operation) { op.Extension.Name += "2" },
		func(op *sdk.Operation) { op.Name += "2" },
		func(op *sdk.Operation) { op.Name = op.Name[:len(op.Name)-1] },
	} {
		other := op
		change(&other)
		all = append(all, other)
	}
	return all
}

// Extensions checks how a backend declares its extensions, and what it does with a request that it does not know.
var Extensions = []harness.Case{
	harness.Rule("backend.extension.whole", harness.Core,
		"A device that lists one of Backplane's extensions lists all of it, as it is defined, and what it builds on.", func(t *harness.Trial) {
			for i, d := range t.Subject.Info.Devices {
				checkOperations(t.RealOrdinal(i), d)
			}
		}),
	harness.Rule("backend.extension.unknown", harness.Core,
		"An operation or a version that the device does not list gives the unsupported error.", func(t *harness.Trial) {
			unknown := []sdk.Operation{sdk.NewBlockingOp[struct{}, struct{}](sdk.Extension{Name: "none.such", Version: 1}, "prepare").Operation}
			for _, op := range t.Info.Operations {
				if op.Mode == sdk.Blocking && len(op.Operands) == 0 && op.PayloadSize == 0 {
					unknown = append(unknown, lookalikes(op)...)
				}
			}
			unknown = slices.DeleteFunc(unknown, func(op sdk.Operation) bool {
				return check.ErrOf(driver.Index(t.Info.Operations, op.Extension, op.Name)) == nil
			})
			for _, op := range unknown {
				check.Refused(fmt.Sprintf("version %d of %v", op.Extension.Version, op), t.Invoke(t.Ctx, &sdk.Call{Op: &op}), sdk.ErrUnsupported)
			}
		}),
	harness.Rule("backend.option.unknown", harness.Core,
		"An option that the backend does not know is refused.", func(t *harness.Trial) {
			source := t.Subject.Source
			for _, option := range [][2]string{{"none-such", "1"}, {"none-such", ""}, {source.Name + ".none-such", "1"}} {
				source.Options = map[string]string{option[0]: option[1]}
				backend, _, err := source.Start(t.Ctx, load.Options{Start: t.Timeout})
				if err == nil {
					check.OK(backend.Close())
				}
				// The unsupported error is the host's, for a backend that takes no options at all.
				check.That(errors.Is(err, sdk.ErrInvalidArgument) || errors.Is(err, sdk.ErrUnsupported),
					"starting with the option %s=%q gave %v, not the error %q", option[0], option[1], err, sdk.ErrInvalidArgument)
			}
			t.NewKit().Round(0)
		}),
	harness.Rule("backend.device.older-host", harness.Core,
		"A plugin in C touches nothing beyond the struct_size of an older host's structs.", func(t *harness.Trial) {
			check.OK(cabi.TryAsOlderHost(load.Started(t.Subject.Backend), t.RealOrdinal(t.Ordinal)))
		}),
}
