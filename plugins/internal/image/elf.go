package image

import (
	"debug/elf"
	"encoding/binary"
)

const elfMagic = elf.ELFMAG

// wholeELF reports whether a 64-bit ELF file has all the segments and sections that its headers describe.
//
// It reads the headers itself, because elf.NewFile refuses some files that drivers accept. For example, CUDA 12 and
// Triton put the toolkit's version in the field for the version of ELF.
func wholeELF(code []byte) bool {
	var file elf.Header64
	if !decode(code, 0, &file) || elf.Class(file.Ident[elf.EI_CLASS]) != elf.ELFCLASS64 {
		return false
	}
	sections := uint64(file.Shnum)
	if sections == 0 && file.Shoff != 0 {
		// If a file has more sections than its header can count, the size field of the first section holds their
		// number.
		var first elf.Section64
		if !decode(code, file.Shoff, &first) {
			return false
		}
		sections = first.Size
	}
	return wholeTable(code, file.Phoff, uint64(file.Phnum), file.Phentsize, func(p *elf.Prog64) (offset, size uint64) {
		return p.Off, p.Filesz
	}) && wholeTable(code, file.Shoff, sections, file.Shentsize, func(s *elf.Section64) (offset, size uint64) {
		// Some sections take no room in the file. Vendors have their own types for such sections, as for shared memory.
		if kind := elf.SectionType(s.Type); kind == elf.SHT_NULL || kind == elf.SHT_NOBITS || kind >= elf.SHT_LOPROC {
			return 0, 0
		}
		return s.Off, s.Size
	})
}

// wholeTable reports whether code has a whole table of count headers of the type H, which begins at start, and also the
// bytes that each header describes. extent returns where those bytes lie.
func wholeTable[H any](code []byte, start, count uint64, stride uint16, extent func(*H) (offset, size uint64)) bool {
	var header H
	if count > 0 && int(stride) < binary.Size(header) {
		return false
	}
	for i := range count {
		if !decode(code, start+i*uint64(stride), &header) {
			return false
		}
		offset, size := extent(&header)
		if _, stored := part(code, offset, size); size > 0 && !stored {
			return false
		}
	}
	return true
}
