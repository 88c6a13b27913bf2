// Package gputest has the checks that the tests of packages cuda and hip share.
package gputest

import (
	"slices"

	"github.com/backplane/backplane/internal/testenv/abi"
	"github.com/backplane/backplane/plugins/internal/gpu"
	"github.com/backplane/backplane/plugins/internal/gpu/compiler"
	"github.com/backplane/backplane/plugins/internal/gpu/driverapi"
)

// Header returns assertions that the symbols of v, and the backend's constants, match the vendor's header. name returns
// a constant's name in that header, or "" if it has none. newer lists the symbols and constants that the header is too
// old to have.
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

// VirtualMemory adds assertions for the structs of virtual memory. prefix is the start of the structs' names in the
// header, and handleTypes is the header's name for the field HandleTypes.
func VirtualMemory(c *abi.Checks, prefix, handleTypes string) {
	c.Struct(prefix+"AllocationProp", driverapi.AllocationProp{}, "Type=type Location=location HandleTypes="+handleTypes)
	c.Struct(prefix+"Location", driverapi.Location{}, "Type=type ID=id")
	c.Struct(prefix+"AccessDesc", driverapi.AccessDesc{}, "Location=location Flags=flags")
}
