package cabi

import (
	"fmt"
	"os"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/backplane/backplane/internal/driver"
	. "github.com/backplane/backplane/internal/testenv"
	"github.com/backplane/backplane/internal/testenv/abi"
	"github.com/backplane/backplane/sdk"
	"github.com/backplane/backplane/sdk/proto"
)

func TestStructsMatchTheHeader(t *testing.T) {
	var c abi.Checks
	for name, v := range map[string]any{
		"error": cError{}, "info": cInfo{}, "device_info": cDeviceInfo{}, "param": cParam{}, "alloc_options": cAllocOptions{},
		"stream_options": cStreamOptions{}, "event_options": cEventOptions{}, "source": cSource{}, "launch": cLaunch{},
		"property": cProperty{}, "operation": cOperation{}, "call": cCall{},
		"shared": cShared{}, "plugin": cPlugin{}, "region": sdk.Region{}, "arg": sdk.Arg{},
		"strided_copy": sdk.StridedCopy{}, "strides": sdk.Strides{}, "block_shape": sdk.BlockShape{}, "kernel_info": sdk.KernelInfo{},
		"module_page": sdk.ModulePage{}, "global_info": sdk.GlobalInfo{}, "gemm": sdk.Gemm{}, "matrix": sdk.Matrix{},
		"collective_library": sdk.CollectiveLibrary{}, "group_member": sdk.GroupMember{}, "collective": sdk.Collective{},
		"empty_collective": sdk.EmptyCollective{}, "route": sdk.Route{},
	} {
		var pairs string
		for field := range reflect.TypeOf(v).Fields() {
			if field.Name != "_" {
				pairs += fmt.Sprintf(" %s=%s", field.Name, snakeCase(field.Name))
			}
		}
		c.Struct("bp_"+name, v, pairs)
	}
	for name, value := range map[string]int{
		"QUEUED": int(sdk.Queued), "QUEUED_OUTSIDE_CAPTURE": int(sdk.QueuedOutsideCapture), "BLOCKING": int(sdk.Blocking),
		"OPERAND_IN": int(sdk.OperandIn), "OPERAND_OUT": int(sdk.OperandOut), "OPERAND_IN_OUT": int(sdk.OperandInOut),
		"OPERAND_MODULE": int(sdk.OperandModule), "OPERAND_KERNEL": int(sdk.OperandKernel), "OPERAND_GRAPH": int(sdk.OperandGraph),
		"OPERAND_ARGUMENTS": int(sdk.OperandArguments), "OPERAND_REPEAT": int(sdk.OperandRepeat),
	} {
		c.Equal("BP_"+name, value)
		if int(proto.Mode_value["MODE_"+name]+proto.Operand_value[name]) != value {
			t.Errorf("the contract has another value for %s", name)
		}
	}
	for i, name := range strings.Fields("SUM PRODUCT MAX MIN AVERAGE") {
		c.Equal("BP_REDUCE_"+name, []sdk.Reduction{sdk.ReduceSum, sdk.ReduceProduct, sdk.ReduceMax, sdk.ReduceMin, sdk.ReduceAverage}[i])
	}
	for name, kind := range map[string]sdk.CollectiveKind{
		"ALL_REDUCE": sdk.KindAllReduce, "ALL_GATHER": sdk.KindAllGather, "REDUCE_SCATTER": sdk.KindReduceScatter, "BROADCAST": sdk.KindBroadcast,
	} {
		c.Equal("BP_KIND_"+name, uint32(kind))
	}
	c.Equal("BP_PART_LOG", sdk.PartLog)
	c.Equal("BP_PART_FORMAT", sdk.PartFormat)
	c.Equal("BP_VARIABLE_SIZE", sdk.VariableSize)
	c.Equal("BP_MAX_PAYLOAD", sdk.MaxPayload)
	c.Equal("BP_MAX_REPEATED", sdk.MaxRepeated)
	c.Equal("BP_ABI_MAJOR", abiMajor)
	c.Equal("BP_ABI_MINOR", abiMinor)
	for number, name := range proto.Code_name {
		if number != 0 {
			c.Equal("BP_"+name[len("CODE_"):], number)
			c.Equal("BACKPLANE_"+name[len("CODE_"):], number)
		}
	}
	for i, name := range driver.All.Names() {
		upper := strings.ToUpper(strings.ReplaceAll(name, "-", "_"))
		c.Equal("BP_CAP_"+upper, 1<<i)
		inProcess := sdk.CapNative | sdk.CapForeignCapture | sdk.CapDLPack
		if !inProcess.Has(1<<i) && proto.Capability_value["CAPABILITY_"+upper] != 1<<i {
			t.Errorf("the contract has another value for %s", name)
		}
	}
	c.Run(t, "#include <sdk/include/backplane_plugin.h>\n#include <bindings/c/backplane.h>", "-I", Root())
	Compile(t, "plain.c", "#include <sdk/include/backplane_plugin.h>\n#include <bindings/c/backplane.h>\n",
		"plain.o", "-c", "-std=c99", "-pedantic", "-I", Root())
}

// A field that is added in padding does not change struct_size, so its reader could not
// tell whether the other side knows of it.
func TestStructsHaveNoPadding(t *testing.T) {
	Compile(t, "padded.c", "#include <sdk/include/backplane_plugin.h>\n", "padded.o", "-c", "-Wpadded", "-I", Root())
}

func TestCodesMatchTheContract(t *testing.T) {
	source := string(Must(os.ReadFile(Root() + "/sdk/error.go")))
	_, list, _ := strings.Cut(source, "const (\n")
	list, _, _ = strings.Cut(list, "\n)")
	lines := strings.Split(list, "\n")
	for i, line := range lines {
		if name := "CODE_" + strings.ToUpper(snakeCase(strings.Fields(line)[0][len("Err"):])); proto.Code_value[name] != int32(i+1) {
			t.Errorf("the contract does not have %s as %d", name, i+1)
		}
	}
	if len(lines) != len(proto.Code_value)-1 {
		t.Errorf("Go has %d codes, and the contract %d", len(lines), len(proto.Code_value)-1)
	}
}

func TestEveryMethodIsInTheHeaderAndTheContract(t *testing.T) {
	var contract []string
	for i, services := 0, proto.File_backplane_proto.Services(); i < services.Len(); i++ {
		for j, methods := 0, services.Get(i).Methods(); j < methods.Len(); j++ {
			contract = append(contract, snakeCase(string(methods.Get(j).Name())))
		}
	}
	for i, ops := 0, new(proto.Command).ProtoReflect().Descriptor().Oneofs().Get(0).Fields(); i < ops.Len(); i++ {
		contract = append(contract, string(ops.Get(i).Name()))
	}
	// Peer calls are plain ones in the contract, and the rest need one address space.
	absent := strings.Fields("copy_peer wait_peer_event capture_id on_graph_release unobtrusively " +
		"lend reclaim borrow import_stream native_stream wrap_stream bind unbind")
	device := reflect.TypeFor[driver.Device]()
	for method := range device.Methods() {
		if _, ok := reflect.TypeFor[cPlugin]().FieldByName(method.Name); !ok {
			t.Errorf("the header lacks %s", method.Name)
		}
		if name := snakeCase(method.Name); slices.Contains(contract, name) == slices.Contains(absent, name) {
			t.Errorf("the contract lacks %s, or has it unexpectedly", method.Name)
		}
	}
	const ownFields = 7 // The size, two versions, and configure, describe, describe_device and open.
	if n := reflect.TypeFor[cPlugin]().NumField() - ownFields; n != device.NumMethod() {
		t.Errorf("the header has %d device entries, and Go %d methods", n, device.NumMethod())
	}
}
