package gpu

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"os"
	"sync/atomic"

	"github.com/backplane/backplane/internal/sys/ffi"
	"github.com/backplane/backplane/internal/sys/shm"
	"github.com/backplane/backplane/sdk"
)

// alarm is a word that a group's ranks on one machine share, and that the first to fail sets.
//
// An aborted kernel of NCCL's stops waiting for its peers, but goes on sending. Where they share memory,
// as over NVLink, they then finish with its garbage and no error. So a rank raises the alarm before it
// aborts, and work has succeeded only if it was seen to end before that.
type alarm struct {
	path  string
	pages *shm.Mapping
}

// openAlarm uses the folder that NCCL needs such ranks to have in common.
func openAlarm(id sdk.GroupID) (*alarm, error) {
	const size = 4
	a := &alarm{path: fmt.Sprintf("/dev/shm/backplane-group-%x", sha256.Sum256(id[:]))}
	f, err := os.OpenFile(a.path, os.O_RDWR|os.O_CREATE, 0o600)
	if err == nil {
		truncated := f.Truncate(size)
		a.pages, err = shm.Adopt(f, size)
		err = cmp.Or(truncated, err)
	}
	if err != nil {
		return nil, sdk.Errorf(sdk.ErrUnavailable, "the ranks of a machine need to share a file: %w", err)
	}
	a.pages.CloseFile()
	return a, nil
}

// unlink comes once all ranks have the alarm, or never will. Whichever is first removes it.
func (a *alarm) unlink() { _ = os.Remove(a.path) }

func (a *alarm) word() *atomic.Int32 { return ffi.Pointer[atomic.Int32](ffi.Address(a.pages.Bytes)) }

// raise reports whether rank is the first to do so.
func (a *alarm) raise(rank int32) bool { return a.word().CompareAndSwap(0, rank+1) }

// cause returns nil unless a rank has raised the alarm.
func (a *alarm) cause() error {
	if raised := a.word().Load(); raised != 0 {
		return fmt.Errorf("rank %d has given it up", raised-1)
	}
	return nil
}

func (a *alarm) close() { _ = a.pages.Close() } // Unmapping a whole mapping cannot fail.
