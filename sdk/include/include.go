// Package include holds the C header of shared-library plugins, for tools that
// write it out.
package include

import _ "embed" // For the header.

//go:embed backplane_plugin.h
var plugin string

// Plugin returns the text of backplane_plugin.h.
func Plugin() string { return plugin }
