package gpu

import (
	"cmp"
	"math"

	"github.com/backplane/backplane/plugins/internal/gpu/driverapi"
	"github.com/backplane/backplane/sdk"
)

// Hold queues a gate on s, which holds up the stream's later work until Release opens it. The gate is a wait for a word
// of pinned host memory to rise by one.
func (d *device) Hold(s sdk.Stream) (sdk.Gate, error) {
	word, err := d.pinned.TakeWord()
	if err != nil {
		return 0, err
	}
	gate := d.gates.Add(word)
	// The last argument is a mask, which only HIP's function takes.
	args := []uintptr{native(s), word.Device, uintptr(word.Host.Load() + 1), driverapi.WaitAtLeast, math.MaxUint32}
	if err := d.Call(&d.API.WaitValue, args[:d.API.WaitValue.Arity]...); err != nil {
		return 0, cmp.Or(err, d.Release(gate))
	}
	return gate, nil
}

// Release opens a gate. That is a plain store to host memory, so it works whatever the driver is doing.
func (d *device) Release(gate sdk.Gate) error {
	word, ok := d.gates.Remove(gate)
	if !ok {
		return sdk.Errorf(sdk.ErrInvalidArgument, "no gate has the handle %d", gate)
	}
	word.Host.Add(1)
	d.pinned.PutWord(word)
	return nil
}

// releaseGates opens the gates that are still closed when the device closes.
func (d *device) releaseGates() {
	for _, word := range d.gates.Drain() {
		word.Host.Add(1)
	}
}
