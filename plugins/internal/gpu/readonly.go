package gpu

// CUDA refuses a copy or a fill into read-only memory, even in a graph that will run only once the memory
// is writable. A spare captures just such graphs. The driver cannot tell what a kernel writes, so kernels do it.

import "github.com/backplane/backplane/sdk"

func (d *device) readOnly(m sdk.Memory) bool {
	if m&kindMask != growingMemory {
		return false
	}
	g, ok := d.growing.Get(base(m))
	return ok && g.readOnly.Load()
}

// widest returns the largest power of two, up to limit, that divides every address or size in bits.
func widest(bits uintptr, limit int64) int64 {
	all := int64(bits) | limit
	return all & -all
}

func (d *device) CopyByKernel(s sdk.Stream, dst, src sdk.Region) error {
	c := sdk.StridedCopy{Width: widest(address(dst)|address(src)|uintptr(dst.Size), 16), Dims: 1}
	c.Shape[0], c.Dst.Step[0], c.Src.Step[0] = dst.Size/c.Width, c.Width, c.Width
	return d.launchCopy(s, dst, src, &c)
}

func (d *device) FillByKernel(s sdk.Stream, dst sdk.Region, pattern uint32, width int) error {
	if err := d.LoadBuiltins(); err != nil {
		return err
	}
	for ; width < 4; width *= 2 {
		pattern &= 1<<(8*width) - 1
		pattern |= pattern << (8 * width)
	}
	element := widest(address(dst)|uintptr(dst.Size), 4)
	count := dst.Size / element
	args := []sdk.Arg{{Region: dst}, {Bits: uint64(count)}, {Bits: uint64(element)}, {Bits: uint64(pattern)}}
	return d.launchOver(s, d.builtins.fill, count, args)
}
