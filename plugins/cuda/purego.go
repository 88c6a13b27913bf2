//go:build !gorgonia

package cuda

import "github.com/backplane/backplane/plugins/internal/gpu/driverapi"

const binding = ""

func reroute(*driverapi.API) {}
