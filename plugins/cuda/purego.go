//go:build !gorgonia

package cuda

import "github.com/backplane/backplane/plugins/internal/gpu"

const binding = ""

func reroute(*gpu.API) {}
