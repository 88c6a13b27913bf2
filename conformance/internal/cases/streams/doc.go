// Package streams has the cases for the order of work: streams, events, gates, callbacks, failed work, timing, captures
// and graphs.
//
// Most cases hold a stream with a gate and queue work behind it. They then check, often from a second stream, that the
// work has not run and that nothing claims it has. Finally they open the gate and check the result. [Basics], [Events]
// and [Captures] do so once for each rule. The other lists do so for every kind of operation, every way of waiting, and
// large numbers of handles.
//
// Package harness explains how a case is written, and package cases how to add one.
package streams

import "github.com/backplane/backplane/conformance/internal/sample"

// small is the size of most buffers, under a name that keeps the cases short.
const small = sample.Small
