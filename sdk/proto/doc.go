// Package proto is the gRPC contract between a host and a plugin process,
// generated from backplane.proto by "make generate". A plugin in Go does not need
// it: see sdk/plugin.
package proto
