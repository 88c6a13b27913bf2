// Package gputest holds the checks that the CUDA and HIP tests share.
package gputest

import (
	"slices"

	"github.com/backplane/backplane/internal/testenv/abi"
	"github.com/backplane/backplane/plugins/internal/gpu"
	"github.com/backplane/backplane/plugins/internal/gpu/compiler"
	"github.com/backplane/backplane/plugins/internal/gpu/driverapi"
)

// Header returns assertions for every symbol and constant that v uses, but those
// in newer, which the header is too old for.
func Header(v *gpu.Vendor, name func(driverapi.Constant) string, newer ...string) *abi.Checks {
	c := new(abi.Checks)
	for _, s := range append(v.Driver.Symbols(new(driverapi.API)), v.Compiler.Symbols(new(compiler.API))...) {
		if !slices.Contains(newer, s.Name) {
			c.Takes(s.Name, s.Signature)
		}
	}
	for _, constant := range driverapi.Constants {
		if n := name(constant); n != "" && !slices.Contains(newer, n) {
			c.Equal(n, constant.Value)
		}
	}
	return c
}

// VirtualMemory adds the structs of descriptor-backed memory, whose names start with prefix.
func VirtualMemory(c *abi.Checks, prefix, handleTypes string) {
	c.Struct(prefix+"AllocationProp", driverapi.AllocationProp{}, "Type=type Location=location HandleTypes="+handleTypes)
	c.Struct(prefix+"Location", driverapi.Location{}, "Type=type ID=id")
	c.Struct(prefix+"AccessDesc", driverapi.AccessDesc{}, "Location=location Flags=flags")
}
