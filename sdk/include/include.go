// Package include holds the C header of shared-library plugins, for tools that
// write it out.
package include

import _ "embed" // For the header.

// Plugin is the text of backplane_plugin.h.
//
//go:embed backplane_plugin.h
var Plugin string
