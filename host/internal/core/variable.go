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
	// named is set once the program knows of a variable. Until then the module's kernels are not taken to read any.
	named atomic.Bool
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
		v.named.Store(true)
	}
	return v.starts[name]
}

// readByKernel returns a kernel's use of the variables. Its Record is nil if there is none.
func (v *variables) readByKernel() damage.Use {
	if !v.named.Load() {
		return damage.Use{}
	}
	return damage.Use{Record: &v.record, To: math.MaxInt64, Mode: damage.Reads}
}

// variablesOf returns an extension's use of the variables of the module among its accesses, as readByKernel does.
func variablesOf(c *sdk.Call, accesses []Access) damage.Use {
	for _, a := range accesses {
		m, ok := a.owner.(*Module)
		if !ok {
			continue
		}
		writes := c.Op.Name == sdk.OpWriteGlobal.Name
		if c.Op.Extension != sdk.ExtCompiler || (!writes && c.Op.Name != sdk.OpReadGlobal.Name) {
			return m.variables.readByKernel()
		}
		from := m.variables.start(string(c.Payload))
		use := damage.Use{Record: &m.variables.record, From: from, To: from + c.Regions[0].Size, Mode: damage.Reads}
		if writes {
			use.Mode = damage.Overwrites
		}
		return use
	}
	return damage.Use{}
}
