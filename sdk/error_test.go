package sdk_test

import (
	"fmt"
	"testing"

	"github.com/backplane/backplane/sdk"
)

func TestACodeIsSaidOnce(t *testing.T) {
	inner := sdk.Errorf(sdk.ErrDeviceLost, "sticky")
	for err, want := range map[error]string{
		sdk.AsError(fmt.Errorf("freeing: %w", inner)):      "freeing: device lost: sticky",
		sdk.Errorf(sdk.ErrOutOfMemory, "after: %w", inner): "out of memory: after: device lost: sticky",
	} {
		if err.Error() != want {
			t.Errorf("got %q, want %q", err, want)
		}
	}
}
