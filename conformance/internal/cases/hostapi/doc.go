package hostapi

import "github.com/backplane/backplane/conformance/internal/sample"

// small is the size of most buffers, under a name that keeps the cases short.
const small = sample.Small
