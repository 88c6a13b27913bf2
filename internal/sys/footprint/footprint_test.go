package footprint_test

import (
	"os"
	"runtime"
	"testing"

	"github.com/backplane/backplane/internal/sys/ffi"
	"github.com/backplane/backplane/internal/sys/footprint"
	"github.com/backplane/backplane/internal/sys/shm"
	. "github.com/backplane/backplane/internal/testenv"
)

func TestBothHeapsCount(t *testing.T) {
	libc := Must(ffi.Open("libc.so.6"))
	before := footprint.Self()
	inC, inGo := libc.Lookup("malloc").Call(8<<20), make([]byte, 4<<20)
	after := footprint.Self()
	libc.Lookup("free").Call(inC)
	runtime.KeepAlive(inGo)
	if c, heap := (after.Malloc-before.Malloc+1<<19)>>20, (after.Heap-before.Heap+1<<19)>>20; c != 8 || heap != 4 {
		t.Errorf("8 MiB were taken in C and 4 in Go, and the heaps grew by %d and %d", c, heap)
	}
}

func TestAMappedFileShowsFromOutside(t *testing.T) {
	before := Must(footprint.Of(os.Getpid()))
	pages := Must(shm.New(1 << 30))
	defer pages.Close()
	after := Must(footprint.Of(os.Getpid()))
	if after.Mapped-before.Mapped < 1<<30 || after.Descriptors != before.Descriptors+1 || after.Threads < 1 || after.Resident < 1<<20 {
		t.Errorf("from %+v to %+v", before, after)
	}
}
