package hostcode

import (
	"errors"
	"fmt"
	"maps"

	"github.com/backplane/backplane/sdk"
)

// WithProbes returns a copy of modules that also has "backplane-probes", the module of library calls that the
// conformance suite uses and docs/vendors.md specifies. fill is the backend's own implementation of bp_fill.
func WithProbes(modules map[string]sdk.HostModule, fill sdk.HostFunc) map[string]sdk.HostModule {
	fail := func(*sdk.HostCall) error { return errors.New("it fails on purpose") }
	all := map[string]sdk.HostModule{"backplane-probes": func(int) (sdk.HostFuncs, error) {
		calls := 0
		count := func(*sdk.HostCall) error {
			calls++
			return fmt.Errorf("this is call %d of bp_count", calls)
		}
		return sdk.HostFuncs{Funcs: map[string]sdk.HostFunc{"bp_fill": fill, "bp_fail": fail, "bp_count": count}}, nil
	}}
	maps.Copy(all, modules)
	return all
}
