package sdk_test

import (
	"reflect"
	"testing"

	"github.com/backplane/backplane/sdk"
)

// A plugin decodes whatever a program sends, so no payload may panic, and one that is taken must mean one thing.
func FuzzDecodeLaunch(f *testing.F) {
	launch := sdk.ExtendedLaunch{Launch: sdk.Launch{Args: []sdk.Arg{{Bits: 7}, {}}}, Structs: [][]byte{nil, []byte("twelve bytes")}}
	whole := launch.Encode().Payload
	for n := range len(whole) + 1 {
		f.Add(whole[:n], uint8(2))
	}
	f.Fuzz(func(t *testing.T, payload []byte, args uint8) {
		l, err := sdk.DecodeLaunch(&sdk.Call{Handles: []uint64{1}, Regions: make([]sdk.Region, args), Payload: payload})
		if err != nil {
			return
		}
		c := l.Encode()
		if again, err := sdk.DecodeLaunch(c); len(c.Payload) != len(payload) || !reflect.DeepEqual(again, l) {
			t.Errorf("%+v came back as %+v, %v", l, again, err)
		}
	})
}
