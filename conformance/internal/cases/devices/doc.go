// Package devices has the cases that concern a device as a whole: its description and limits, its peers, calls that
// fail, long use, many threads, leaks, and the backend's other devices.
//
// Many of these cases first disturb the device in some way, and then use a harness.Kit to check that every common call
// still works.
//
// Package harness explains how a case is written, and package cases how to add one.
package devices

import "github.com/backplane/backplane/conformance/internal/sample"

// small is the size of most buffers, under a name that keeps the cases short.
const small = sample.Small
