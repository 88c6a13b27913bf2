//go:build !linux

package shm

import (
	"errors"
	"os"

	"github.com/backplane/backplane/internal/sys/platform"
)

var errNoSharing = platform.NeedsLinux("memory that two processes share")

// ForPinning maps size bytes that a backend can pin. Every backend is in this process here.
func ForPinning(size int64) (*Mapping, error) { return Private(size) }

// New fails on this system.
func New(int64) (*Mapping, error) { return nil, errNoSharing }

// Adopt closes f, and fails on this system.
func Adopt(f *os.File, _ int64) (*Mapping, error) { return nil, errors.Join(errNoSharing, f.Close()) }

// Dup fails on this system.
func Dup(*os.File) (*os.File, error) { return nil, errNoSharing }

// SparseAt fails on this system.
func SparseAt(uintptr, int64) (*Mapping, error) { return nil, errNoSharing }

// Replace fails on this system.
func Replace([]byte, *os.File, bool) error { return errNoSharing }

// AddFile fails, and closes the mapping.
func (m *Mapping) AddFile() error { return errors.Join(errNoSharing, m.Close()) }
