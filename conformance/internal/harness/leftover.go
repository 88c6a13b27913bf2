package harness

import (
	"fmt"
	"os"
	"time"

	"github.com/backplane/backplane/sdk"
)

// leakedHandles says which are still live. A host frees some in the background, so they get a while.
func (s *Subject) leakedHandles(limit time.Duration) string {
	for start := time.Now(); s.liveHandles() != "" && time.Since(start) < limit; {
		time.Sleep(time.Millisecond)
	}
	return s.liveHandles()
}

func (s *Subject) liveHandles() string {
	for ordinal, d := range s.Devices {
		if d == nil {
			continue
		}
		if live := d.live(); live != "" {
			return fmt.Sprintf("the case left %s on device %d", live, s.realOrdinal(ordinal))
		}
	}
	return ""
}

// usage is what a backend could leak without a handle showing it.
type usage struct {
	descriptors int
	free        int64
}

// Drivers grow and shrink by a few pages of 2 MiB as they please.
const MemorySlack = 32 << 20

func (s *Subject) usage() (u usage) {
	if open, err := os.ReadDir("/proc/self/fd"); err == nil {
		u.descriptors = len(open)
	}
	if d := s.Devices[0]; d.Info.Capabilities.Has(sdk.CapMemoryInfo) {
		u.free, _, _ = d.MemoryInfo() // A case of its own judges this call.
	}
	return u
}

func (u usage) since(before usage) string {
	switch {
	case u.descriptors > before.descriptors:
		return fmt.Sprintf("each run of the case leaks %d descriptor(s)", u.descriptors-before.descriptors)
	case u.free < before.free-MemorySlack:
		return fmt.Sprintf("each run of the case leaks %d MiB of device memory", (before.free-u.free)>>20)
	}
	return ""
}
