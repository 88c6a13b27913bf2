// Package include holds the C headers that a vendor compiles against. backplane_plugin.h is the contract of a plugin
// that is a shared library, and backplane_host.h is that of library calls in C. The Go package gives the text of the
// first to tools that write it out.
package include

import _ "embed" // For the header.

//go:embed backplane_plugin.h
var plugin string

// Plugin returns the text of backplane_plugin.h.
func Plugin() string { return plugin }
