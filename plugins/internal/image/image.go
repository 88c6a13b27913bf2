// Package image checks binary code before a loader sees it. Loaders are given no
// length, or trust the headers, so a truncated file would crash the process.
package image

import (
	"bytes"
	"debug/elf"
	"encoding/binary"

	"github.com/backplane/backplane/sdk"
)

// CheckELF reports code that is not a whole ELF file.
func CheckELF(code []byte) error {
	f, err := elf.NewFile(bytes.NewReader(code))
	if err != nil {
		return sdk.Errorf(sdk.ErrCompile, "the code is not a whole ELF file: %w", err)
	}
	size := uint64(len(code))
	whole := true
	for _, p := range f.Progs {
		whole = whole && p.Off <= size && p.Filesz <= size-p.Off
	}
	for _, s := range f.Sections {
		// Vendors have types of their own for sections that take no room.
		stored := s.Type != elf.SHT_NOBITS && s.Type < elf.SHT_LOPROC
		whole = whole && (!stored || (s.Offset <= size && s.FileSize <= size-s.Offset))
	}
	if !whole {
		return sdk.Errorf(sdk.ErrCompile, "the ELF file is cut short at %d bytes", size)
	}
	return nil
}

// CheckGPU is CheckELF that also accepts NVIDIA's and AMD's containers.
func CheckGPU(code []byte) error {
	const fatbinMagic, fatbinHeader = 0xBA55ED50, 16
	switch {
	case len(code) >= fatbinHeader && binary.LittleEndian.Uint32(code) == fatbinMagic:
		if binary.LittleEndian.Uint64(code[8:]) > uint64(len(code)-fatbinHeader) {
			return sdk.Errorf(sdk.ErrCompile, "the fat binary is cut short at %d bytes", len(code))
		}
		return nil
	case bytes.HasPrefix(code, []byte("__CLANG_OFFLOAD_BUNDLE__")), bytes.HasPrefix(code, []byte("CCOB")):
		return nil
	}
	return CheckELF(code)
}
