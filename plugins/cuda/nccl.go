package cuda

import (
	"slices"

	"github.com/backplane/backplane/plugins/internal/gpu"
	"github.com/backplane/backplane/plugins/internal/install"
)

var nccl = gpu.Collectives{
	Name: "NCCL", EnvLibrary: "BACKPLANE_NCCL_LIBRARY", Float8Since: 22400,
	Advice: "Install libnccl2 from NVIDIA, nccl from conda-forge, or pip's nvidia-nccl-cu12 or -cu13",
	Libraries: func(folder string) []string {
		roots := slices.Concat(install.Glob(install.SitePackages(), "nvidia/nccl"), toolkits())
		return inToolkits(folder, roots, []string{"libnccl.so.2"})
	},
}
