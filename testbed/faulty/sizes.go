package faulty

import (
	"errors"
	"sync"

	"github.com/backplane/backplane/sdk"
)

// sizeBugs show only at some sizes, or when memory runs out.
var sizeBugs = []Bug{
	blind("out-of-memory-is-remembered",
		"A size that once failed is refused until one block at least as large is freed, however many smaller ones are.",
		"backend.size.room-returns", func(f *hooks, d device) {
			var mu sync.Mutex
			var hopeless int64
			sizes := map[sdk.Memory]int64{}
			f.alloc = func(size int64, opts sdk.AllocOptions) (sdk.Memory, error) {
				if opts.Growing {
					return d.Alloc(size, opts)
				}
				mu.Lock()
				refused := hopeless != 0 && size >= hopeless
				mu.Unlock()
				if refused {
					return 0, sdk.Errorf(sdk.ErrOutOfMemory, "no block of %d bytes is free", size)
				}
				m, err := d.Alloc(size, opts)
				mu.Lock()
				defer mu.Unlock()
				if err == nil {
					sizes[m] = size
				} else if errors.Is(err, sdk.ErrOutOfMemory) {
					hopeless = size
				}
				return m, err
			}
			before(&f.free, func(m sdk.Memory) {
				mu.Lock()
				defer mu.Unlock()
				if sizes[m] >= hopeless {
					hopeless = 0
				}
				delete(sizes, m)
			})
		}).on(theSimulator),
}
