package core

import (
	"math"
	"sync/atomic"

	"github.com/backplane/backplane/host/internal/damage"
	"github.com/backplane/backplane/internal/base/lock"
	"github.com/backplane/backplane/sdk"
)

// variables lets the journal follow damaged data that is copied into a module's variables, and from there into the
// results of its kernels. What a kernel itself writes to a variable is out of the host's sight.
type variables struct {
	// record has a range of bytes for each variable.
	record damage.Record
	// readByKernels is a kernel's use of the variables. It is nil until the program knows of one.
	readByKernels atomic.Pointer[damage.Use]
	// mu guards starts, which has the first byte of each variable in the record.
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
		v.readByKernels.Store(&damage.Use{Record: &v.record, To: math.MaxInt64, Mode: damage.Reads})
	}
	return v.starts[name]
}

// variablesOf returns an extension's use of the variables of the module among its accesses, or nil.
func variablesOf(c *sdk.Call, accesses []Access) *damage.Use {
	for _, a := range accesses {
		m, ok := a.owner.(*Module)
		if !ok {
			continue
		}
		writes := c.Op.Name == sdk.OpWriteGlobal.Name
		if c.Op.Extension != sdk.ExtCompiler || (!writes && c.Op.Name != sdk.OpReadGlobal.Name) {
			return m.variables.readByKernels.Load()
		}
		from := m.variables.start(string(c.Payload))
		use := &damage.Use{Record: &m.variables.record, From: from, To: from + c.Regions[0].Size, Mode: damage.Reads}
		if writes {
			use.Mode = damage.Overwrites
		}
		return use
	}
	return nil
}
