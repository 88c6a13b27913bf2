package sdk_test

import (
	"errors"
	"fmt"

	"github.com/backplane/backplane/sdk"
)

func ExampleErrorf() {
	err := sdk.Errorf(sdk.ErrOutOfMemory, "%d bytes", 1024)
	fmt.Println(err, errors.Is(err, sdk.ErrOutOfMemory))
	// Output: out of memory: 1024 bytes true
}

func ExampleWork_Range() {
	// The third block of a launch over 600 items, with 256 threads a block.
	w := sdk.Work{Block: sdk.Dim{X: 256, Y: 1, Z: 1}, First: 2, End: 3}
	fmt.Println(w.Range(600))
	// Output: 512 600
}
