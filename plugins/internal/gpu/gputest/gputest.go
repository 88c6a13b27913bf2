// Package gputest holds the checks that the CUDA and HIP tests share.
package gputest

import (
	"slices"

	"github.com/backplane/backplane/internal/testenv/abi"
	"github.com/backplane/backplane/plugins/internal/gpu"
)

// Header returns assertions for every symbol and constant that v uses, but those
// in newer, which the header is too old for.
func Header(v *gpu.Vendor, name func(gpu.Constant) string, newer ...string) *abi.Checks {
	c := new(abi.Checks)
	for _, s := range append(v.Symbols(new(gpu.API)), v.Compiler.Symbols(new(gpu.CompilerAPI))...) {
		if !slices.Contains(newer, s.Name) {
			c.Takes(s.Name, s.Signature)
		}
	}
	for _, constant := range gpu.Constants {
		if n := name(constant); n != "" && !slices.Contains(newer, n) {
			c.Equal(n, constant.Value)
		}
	}
	return c
}

// VirtualMemory adds the structs of descriptor-backed memory, whose names start with prefix.
func VirtualMemory(c *abi.Checks, prefix, handleTypes string) {
	c.Struct(prefix+"AllocationProp", gpu.AllocationProp{}, "Type=type Location=location HandleTypes="+handleTypes)
	c.Struct(prefix+"Location", gpu.Location{}, "Type=type ID=id")
	c.Struct(prefix+"AccessDesc", gpu.AccessDesc{}, "Location=location Flags=flags")
}
