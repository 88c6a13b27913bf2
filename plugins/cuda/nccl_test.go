package cuda

import "testing"

func TestFloat8IsReducedOnlyWhereNCCLCan(t *testing.T) {
	for architecture, want := range map[string]bool{"sm_80": false, "sm_89": false, "sm_90": true, "sm_120": true, "": false} {
		if nccl.HasFloat8(22703, architecture) != want || nccl.HasFloat8(22300, architecture) {
			t.Errorf("it is wrong for %q", architecture)
		}
	}
}
