package faulty

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/backplane/backplane/internal/base/plain"
	"github.com/backplane/backplane/sdk"
)

// stridedBugs are in the plan of a strided copy. A copy's last dimension is its columns, and the one before is its rows.
var stridedBugs = []Bug{
	blind("strided-rows-merged-by-source", "The last two dimensions are merged if the source allows it, whatever the destination's rows.",
		"backend.strided.layouts", editPlan(func(p *plan) {
			if p.Src.Step[p.row] == p.Shape[p.column]*p.Src.Step[p.column] && p.Dst.Step[p.column] == p.Width {
				p.mergeRows()
			}
		})),
	blind("strided-packed-rows-merged-by-source", "Packed rows of the source are merged, though the destination's rows have gaps.",
		"backend.strided.layouts", editPlanIfValid(func(p *plan) {
			if p.packedColumns() && p.Src.Step[p.row] == p.rowBytes() {
				p.mergeRows()
			}
		})),
	blind("strided-outer-merged-by-source", "The outer two of three or more dimensions are merged if they are contiguous in the source.",
		"backend.strided.layouts", editPlan(func(p *plan) {
			if p.Shape[1] > 1 {
				mergeOuter(p)
			}
		})),
	blind("strided-outer-merged-if-it-fits", "The outer two dimensions are merged by the source's steps, even if the second is of size one.",
		"backend.strided.layouts", editPlanIfValid(mergeOuter)),

	blind("strided-zero-pitch-follows-columns", "A source row step of zero is taken for a row's extent, and not for a repeated row.",
		"backend.strided.layouts", editPlan(func(p *plan) { p.defaultPitch(p.Shape[p.column] * p.Src.Step[p.column]) })),
	blind("strided-zero-pitch-is-packed", "A source row step of zero is taken for tightly packed rows, if those fit.",
		"backend.strided.layouts", editPlanIfValid(func(p *plan) { p.defaultPitch(p.rowBytes()) })),
	blind("strided-zero-pitch-of-packed-rows", "Where both sides have packed columns, a source row step of zero means packed rows.",
		"backend.strided.layouts", editPlan(func(p *plan) {
			if p.packedColumns() {
				p.defaultPitch(p.rowBytes())
			}
		})),
	blind("strided-zero-pitch-in-2d", "A two-dimensional copy of packed columns takes a source row step of zero for packed rows that fit.",
		"backend.strided.layouts", editPlanIfValid(func(p *plan) {
			if p.Dims == 2 && p.packedColumns() {
				p.defaultPitch(p.rowBytes())
			}
		})),

	blind("strided-rows-rounded-to-words", "Rows with a word-aligned step are copied in whole words, which overwrites the bytes after each.",
		"backend.strided.layouts", editPlanIfValid(func(p *plan) {
			if p.packedColumns() && (p.Src.Step[p.row]|p.Dst.Step[p.row])%4 == 0 {
				p.Shape[p.column] = ((p.rowBytes() + 3) &^ 3) / p.Width
			}
		})),
	blind("strided-plan-keeps-start", "A copy with the operands, shape and steps of the previous one reuses its first elements too.",
		"backend.strided.layouts", func(f *hooks, d device) {
			var mu sync.Mutex // It guards lastKey and last.
			var lastKey, last plan
			editStrided(func(p *plan) {
				key := *p
				key.Dst.First, key.Src.First = 0, 0
				mu.Lock()
				defer mu.Unlock()
				if key != lastKey {
					lastKey, last = key, *p
				}
				*p = last
			})(f, d)
		}),
	blind("strided-check-gives-bare-error", "A strided copy that is refused loses its error code in the wrapping.",
		"backend.strided.malformed", onCall(sdk.ExtCopy, func(_ device, call *sdk.Call, run func() error) error {
			if p, ok := planOf(call); ok && p.check() != nil {
				return errors.New("strided copy: " + p.check().Error())
			}
			return run()
		})),
	blind("rows-merged-by-source-alone", "A strided copy merges rows that are dense in the source, and ignores the destination's padding.",
		"backend.strided.layouts", onValidCopy(func(_ device, _ *sdk.Call, c *sdk.StridedCopy, run func() error) error {
			if i := c.Dims - 1; i > 0 && c.Src.Step[i] == c.Width && c.Dst.Step[i] == c.Width {
				if row := c.Shape[i] * c.Width; c.Src.Step[i-1] == row && c.Dst.Step[i-1] > row {
					c.Dst.Step[i-1] = row
				}
			}
			return run()
		})),
	blind("tiled-transpose-skips-the-edge", "A transpose of at least a whole tile of 32 by 32 skips the rows of the last partial tile.",
		"backend.strided.tiles", onValidCopy(func(_ device, _ *sdk.Call, c *sdk.StridedCopy, run func() error) error {
			if c.Dims == 2 && min(c.Shape[0], c.Shape[1]) >= 32 && c.Src.Step[0] == c.Width && c.Dst.Step[1] == c.Width {
				c.Shape[0] &^= 31
			}
			return run()
		})),
	blind("broadcast-element-read-at-the-call", "A strided copy of one repeated element becomes a fill, whose value is read at the call.",
		"backend.strided.programs", onValidCopy(func(d device, call *sdk.Call, c *sdk.StridedCopy, run func() error) error {
			if c.Dims != 1 || c.Width > 4 || c.Src.Step[0] != 0 || c.Dst.Step[0] != c.Width {
				return run()
			}
			var value [4]byte
			copy(value[:], must(view(d, call.Regions[1].Slice(c.Src.First, c.Width))))
			dst := call.Regions[0].Slice(c.Dst.First, c.Shape[0]*c.Width)
			return d.Fill(call.Stream, dst, binary.LittleEndian.Uint32(value[:]), int(c.Width))
		})),
	blind("copy-plan-forgets-width",
		"A strided copy reuses its stream's last plan if all else agrees, and so that plan's narrower elements.",
		"backend.strided.layouts", func(f *hooks, d device) {
			plans := tableUntil[sdk.StridedCopy](&f.destroyStream)
			onCall(sdk.OpCopyStrided.Extension, func(_ device, call *sdk.Call, run func() error) error {
				c, _ := plain.Decode[sdk.StridedCopy](call.Payload)
				if c.Check(call.Regions[0], call.Regions[1]) == nil {
					last := plans.at(call.Stream)
					if last.Dims == c.Dims && last.Shape == c.Shape && last.Src == c.Src && last.Dst == c.Dst {
						c.Width = min(c.Width, last.Width)
					}
					plans.put(call.Stream, c)
					call.Payload = plain.Bytes(&c)
				}
				return run()
			})(f, d)
		}),
	blind("outer-copy-dimension-is-a-short-grid",
		"A strided copy of three or more dimensions puts the outermost on a grid's z, which ends at 65,535.",
		"backend.strided.long-dimension", changeValidCopy(func(c *sdk.StridedCopy, _, _ sdk.Region) {
			if c.Dims >= 3 {
				c.Shape[0] = min(c.Shape[0], 65535)
			}
		})),
	blind("sliding-window-refused", "A copy of dense rows goes to the driver's pitched copy, which refuses source rows that overlap.",
		"backend.strided.regular",
		func(f *hooks, d device) {
			onOperation(sdk.OpCopyStrided.Operation, func(_ device, c *sdk.Call, l *sdk.StridedCopy, run func() error) error {
				if l.Check(c.Regions[0], c.Regions[1]) == nil && l.Dims == 2 && l.Shape[0] > 1 &&
					l.Src.Step[1] == l.Width && l.Dst.Step[1] == l.Width && l.Dst.Step[0] > 0 && l.Src.Step[0] > 0 && l.Src.Step[0] < l.Shape[1]*l.Width {
					return sdk.Errorf(sdk.ErrInvalidArgument, "invalid pitch")
				}
				return run()
			})(f, d)
		}),
	aimed("scatter-stores-its-gaps",
		"A strided copy loads its whole destination and stores it back, over what another stream wrote meanwhile.",
		"backend.strided.interleaved", onCall(sdk.ExtCopy, func(d device, call *sdk.Call, run func() error) error {
			p, ok := planOf(call)
			if !ok || p.check() != nil {
				return run()
			}
			return later(d, call.Stream, func(side sdk.Stream) error {
				tile := pinned(d, slices.Clone(must(view(d, p.dst))))
				time.Sleep(time.Millisecond)
				scatter := sdk.Call{Op: call.Op, Stream: side, Regions: []sdk.Region{tile, p.src}, Payload: plain.Bytes(&p.StridedCopy)}
				ctx := context.Background()
				return errors.Join(d.Invoke(ctx, &scatter), d.Copy(side, p.dst, tile), d.SyncStream(ctx, side), d.Free(tile.Memory))
			})
		})),
}

// plan is a strided copy with its operands.
type plan struct {
	sdk.StridedCopy
	dst, src sdk.Region
	// row and column are the indexes of the last two dimensions.
	row, column int64
}

// planOf returns the plan of call, and reports whether call is a strided copy.
func planOf(call *sdk.Call) (plan, bool) {
	c, ok := plain.Decode[sdk.StridedCopy](call.Payload)
	if !ok || call.Op.Name != sdk.OpCopyStrided.Name {
		return plan{}, false
	}
	return plan{c, call.Regions[0], call.Regions[1], c.Dims - 2, c.Dims - 1}, true
}

func (p *plan) check() error    { return p.Check(p.dst, p.src) }
func (p *plan) rowBytes() int64 { return p.Shape[p.column] * p.Width }

// packedColumns reports whether the elements of a row lie side by side, in the source and in the destination.
func (p *plan) packedColumns() bool {
	return p.Src.Step[p.column] == p.Width && p.Dst.Step[p.column] == p.Width
}

// mergeRows makes the last two dimensions one, with the steps of the columns.
func (p *plan) mergeRows() {
	p.Shape[p.row] *= p.Shape[p.column]
	p.Src.Step[p.row], p.Dst.Step[p.row] = p.Src.Step[p.column], p.Dst.Step[p.column]
	p.Dims--
}

// defaultPitch puts pitch in place of a source row step of zero.
func (p *plan) defaultPitch(pitch int64) { p.Src.Step[p.row] = cmp.Or(p.Src.Step[p.row], pitch) }

// mergeOuter makes the outer two of three or more dimensions one, if the source's steps allow that.
func mergeOuter(p *plan) {
	if p.Dims >= 3 && p.Src.Step[0] == p.Shape[1]*p.Src.Step[1] {
		p.Shape[0], p.Shape[1] = 1, p.Shape[0]*p.Shape[1]
	}
}

// editStrided changes each valid strided copy before it runs.
func editStrided(edit func(*plan)) plant {
	return onCall(sdk.ExtCopy, func(_ device, call *sdk.Call, run func() error) error {
		if p, ok := planOf(call); ok && p.check() == nil {
			edit(&p)
			call.Payload = plain.Bytes(&p.StridedCopy)
		}
		return run()
	})
}

// editPlan is editStrided for the copies that have rows, which are those of two or more dimensions.
func editPlan(edit func(*plan)) plant {
	return editStrided(func(p *plan) {
		if p.Dims >= 2 {
			edit(p)
		}
	})
}

// editPlanIfValid is editPlan, but leaves a copy alone if the device would refuse the changed one. Such a bug never gives an error.
func editPlanIfValid(edit func(*plan)) plant {
	return editPlan(func(p *plan) {
		changed := *p
		edit(&changed)
		if changed.check() == nil {
			*p = changed
		}
	})
}

// onValidCopy replaces each strided copy that is well formed.
func onValidCopy(replace func(d device, call *sdk.Call, c *sdk.StridedCopy, run func() error) error) plant {
	return onOperation(sdk.OpCopyStrided.Operation, func(d device, call *sdk.Call, c *sdk.StridedCopy, run func() error) error {
		if c.Check(call.Regions[0], call.Regions[1]) != nil {
			return run()
		}
		return replace(d, call, c, run)
	})
}

// changeValidCopy changes each strided copy that passes its check.
func changeValidCopy(change func(c *sdk.StridedCopy, dst, src sdk.Region)) plant {
	return onCall(sdk.ExtCopy, func(_ device, call *sdk.Call, run func() error) error {
		if c, ok := plain.Decode[sdk.StridedCopy](call.Payload); ok && c.Check(call.Regions[0], call.Regions[1]) == nil {
			change(&c, call.Regions[0], call.Regions[1])
			call.Payload = plain.Bytes(&c)
		}
		return run()
	})
}
