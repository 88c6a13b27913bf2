package order

import (
	"sync/atomic"

	"github.com/backplane/backplane/host/internal/damage"
	"github.com/backplane/backplane/internal/base/lock"
	"github.com/backplane/backplane/sdk"
)

// variables lets the journal trace damaged data through a module's variables.
//
// No signature says which variables a kernel uses. So every kernel counts as reading all that was copied into them, and
// as writing all that can be copied out. A kernel does not count as reading what other kernels have written, or one
// failure would stop the module's kernels until the program had uploaded its constant tables again.
type variables struct {
	// copiedIn and written each have a range of bytes for each variable.
	copiedIn, written damage.Record
	// ofKernels is a kernel's uses of the variables. It is nil until the program knows of one.
	ofKernels atomic.Pointer[[]damage.Use]
	// mu guards starts, which has the first byte of each variable in the records.
	mu     lock.Mutex[lock.Leaf]
	starts map[string]int64
}

// AddVariable tells the module of a variable that the program has found.
func (m *Module) AddVariable(name string) { m.variables.start(name) }

func (v *variables) start(name string) int64 {
	const room = 1 << 40 // No variable is larger.
	v.mu.Lock()
	defer v.mu.Unlock()
	if _, known := v.starts[name]; !known {
		if v.starts == nil {
			v.starts = map[string]int64{}
		}
		v.starts[name] = int64(len(v.starts)) * room
		end := int64(len(v.starts)) * room
		v.ofKernels.Store(&[]damage.Use{{Record: &v.copiedIn, To: end, Mode: damage.Reads}, {Record: &v.written, To: end, Mode: damage.Writes}})
	}
	return v.starts[name]
}

func (v *variables) usesOfKernel() []damage.Use {
	if uses := v.ofKernels.Load(); uses != nil {
		return *uses
	}
	return nil
}

// variablesOf returns an extension's uses of the variables of the module among its accesses.
func variablesOf(c *sdk.Call, accesses []Access) []damage.Use {
	for _, a := range accesses {
		m, ok := a.Owner.(*Module)
		if !ok {
			continue
		}
		v, mode := &m.variables, damage.Reads
		if c.Op.Name == sdk.OpWriteGlobal.Name {
			mode = damage.Overwrites
		}
		if c.Op.Extension != sdk.ExtCompiler || (mode == damage.Reads && c.Op.Name != sdk.OpReadGlobal.Name) {
			return v.usesOfKernel()
		}
		from := v.start(string(c.Payload))
		to := from + c.Regions[0].Size
		return []damage.Use{{Record: &v.copiedIn, From: from, To: to, Mode: mode}, {Record: &v.written, From: from, To: to, Mode: mode}}
	}
	return nil
}
