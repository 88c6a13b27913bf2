// Package hostapi has the cases whose id starts with "host.". They use the public API of package host on top of the
// backend under test, as a framework would, and so show that the host's promises hold on that backend.
//
// A case here is made with this package's rule, which adds the prefix to the id. The case gets a hostTrial, whose
// helpers are the counterparts of a harness.Trial's. A case that plays another library, such as the owner of a wrapped
// stream, reaches past the host through h.backend.
//
// Package harness explains how a case is written, and package cases how to add one.
package hostapi

import "github.com/backplane/backplane/conformance/internal/sample"

// small is the size of most buffers, under a name that keeps the cases short.
const small = sample.Small
