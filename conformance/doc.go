// Package conformance checks a backend against the rules of package sdk.
//
// The same cases run on every backend in every mode. Those whose id starts with
// "backend." drive the [sdk.Backend] itself, so that nothing in the host can hide
// a bug; those with "host." run the public API on top of it.
//
// From go test, call [Test]. The backplane command runs the same cases in a
// process that it can kill, and writes a [Report].
package conformance
