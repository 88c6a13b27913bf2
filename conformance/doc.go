// Package conformance checks that a backend keeps the rules of package sdk.
//
// The suite is a list of cases. Each [Case] states one rule in a sentence, and tries to make the backend break it.
// The same cases run on every backend, whether it is linked into the program, loaded as a C library or started as a
// plugin process. A case whose id starts with "backend." drives the [sdk.Backend] itself, so that nothing in the host
// can hide a bug. A case whose id starts with "host." uses the public API of package host on top of the backend.
//
// The author of a backend in Go runs the suite from a test:
//
//	func TestConformance(t *testing.T) { conformance.Test(t, provider) }
//
// [Check] does the same with options, and returns the results. The command "backplane conform" calls it in a process
// that it can kill, so that a crash or a hang fails one case only, and writes a [Report]. Whoever receives a report
// reads it with [ReadReport], and learns from [Report.Verify] which profiles, or groups of cases, the backend has earned.
//
// The cases themselves are in the packages under conformance/internal/cases, whose doc says how to add one.
package conformance
