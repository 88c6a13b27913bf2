package wire

import (
	"encoding/binary"
	"reflect"
	"testing"

	"github.com/backplane/backplane/sdk"
)

var region = sdk.Region{Memory: 1, Offset: 2, Size: 3}

var samples = []Command{
	{Op: OpCopy, Stream: 9, Dst: region, Src: region.Slice(4, 5)},
	{Op: OpFill, Stream: 9, Dst: region, Pattern: 0xFFFFFFFE, Width: 4},
	{Op: OpLaunch, Stream: 9, Launch: &sdk.Launch{
		Kernel: 7, Grid: sdk.Dim{X: 1, Y: 2, Z: 3}, Block: sdk.Dim{X: 4, Y: 5, Z: 6}, SharedBytes: 8, Ticket: 0xABCDEF,
		Args: []sdk.Arg{{Region: region}, {Bits: 1 << 63}},
	}},
	{Op: OpNewEvent, Device: 3, Handle: 4, Event: sdk.EventOptions{Shareable: true}},
	{Op: OpDestroyEvent, Handle: 4}, {Op: OpRecordEvent, Stream: 9, Handle: 4}, {Op: OpWaitEvent, Stream: 9, Handle: 4},
	{Op: OpDestroyStream, Stream: 9}, {Op: OpCallback, Stream: 9, Handle: 4}, {Op: OpLaunchGraph, Stream: 9, Handle: 4},
	{Op: OpCall, Stream: 9, Call: &Call{
		Operation: 2, Ticket: 77, Regions: []sdk.Region{region, {}}, Handles: []uint64{5}, Payload: []byte("eleven byte"),
	}},
}

func TestBothEncodingsCarryEveryCommand(t *testing.T) {
	for _, want := range samples {
		var fromRing Command
		ringErr := fromRing.SetWords(want.AppendWords(nil), new(Room))
		fromProto, protoErr := CommandOf(want.Proto())
		if ringErr != nil || protoErr != nil || !reflect.DeepEqual(fromRing, want) || !reflect.DeepEqual(fromProto, want) {
			t.Errorf("%+v became %+v (%v) and %+v (%v)", want, fromRing, ringErr, fromProto, protoErr)
		}
	}
}

func FuzzSetWords(f *testing.F) {
	for _, c := range append(samples, Command{Op: OpSyncEvent, Handle: 1, Slot: 200, Patient: true}) {
		data, _ := binary.Append(nil, binary.LittleEndian, c.AppendWords(nil))
		f.Add(data)
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		words := make([]uint64, len(data)/8)
		_, _ = binary.Decode(data, binary.LittleEndian, words)
		var first, second Command
		if first.SetWords(words, new(Room)) != nil {
			return
		}
		if err := second.SetWords(first.AppendWords(nil), new(Room)); err != nil || !reflect.DeepEqual(first, second) {
			t.Fatalf("%+v became %+v (%v)", first, second, err)
		}
	})
}
