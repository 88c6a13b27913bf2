package conformance

import (
	"slices"

	"github.com/backplane/backplane/sdk"
)

func (t *trial) load(src sdk.Source) sdk.Module {
	m := get(t.LoadModule(t.ctx, src))
	t.atEnd(release, func() { ok(t.UnloadModule(m)) })
	return m
}

func (t *trial) module() sdk.Module {
	src := get(t.Probes())
	expect(slices.Contains(t.info.Formats, src.Format), "the probes come as %q, and the device takes %v", src.Format, t.info.Formats)
	return t.load(src)
}

func (t *trial) kernel(name string) sdk.Kernel { return t.kernelOf(t.module(), name) }

func (t *trial) kernelOf(m sdk.Module, name string) sdk.Kernel {
	return get(t.Kernel(m, name, signatures[name]))
}

// aligned rounds an offset up to one at which the device takes a buffer argument.
func (t *trial) aligned(offset int64) int64 {
	alignment, _ := t.info.Properties.Int(sdk.PropArgumentAlignment)
	alignment = max(alignment, 4)
	return (offset + alignment - 1) / alignment * alignment
}
