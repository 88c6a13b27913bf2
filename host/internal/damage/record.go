package damage

import (
	"errors"
	"slices"
	"sync/atomic"

	"github.com/backplane/backplane/internal/base/lock"
	"github.com/backplane/backplane/sdk"
)

// Mode says what an operation does with some bytes.
type Mode uint8

const (
	// Reads is set if the result of the operation depends on the bytes.
	Reads Mode = 1 << iota
	// Writes is set if the operation may change any of the bytes.
	Writes
	// replaces is set if the operation leaves none of the old bytes.
	replaces
	// external is set by this package if code that the host cannot see may have written the bytes.
	external
	// elsewhere is set by this package if another device's work may have written the bytes.
	elsewhere

	// Overwrites is the mode of an operation that writes all of the bytes, which repairs any damage.
	Overwrites = Writes | replaces
)

// Use is one operation's use of some bytes of a record's memory, from the offset From up to but not including To.
type Use struct {
	Record   *Record
	From, To int64
	Mode     Mode
	// life is the life that the record had when the operation was submitted.
	life uint32
}

// Record knows which bytes of some memory are damaged. The zero Record has no damage. A Record points at no memory, so
// a journal that refers to it does not keep the garbage collector from a buffer that the program forgot.
type Record struct {
	// Refusal, if it is set, is what an error says of damaged bytes in place of their offsets. It never changes.
	Refusal string
	// life counts the users that the memory has had. A use from an earlier life damages nothing, because its buffer is
	// gone.
	life atomic.Uint32
	// used is set once a journal or a script may know of this life. damaged is set while flaws may have an entry. Both
	// let the usual case do without the mutex.
	used, damaged atomic.Bool
	// shared is set once code that the host cannot see is able to write the memory.
	shared atomic.Bool
	// onSeveralDevices is set once a second device has imported the memory.
	onSeveralDevices atomic.Bool

	// mu guards the fields below, and each change of life.
	mu    lock.Mutex[lock.Leaf]
	flaws flaws
	// size is how many bytes are usable, if the memory is growing. Only those bytes can be damaged, because only those
	// can be repaired.
	size    int64
	growing bool
	// torn is set if a lost device was writing the memory.
	torn bool
	// immune is set if no failure damages the memory: nothing can write it any more, or its user ignores damage.
	immune bool
	// scripts has the scripts that use the memory, so that a move of the memory can find them.
	scripts map[*Script]struct{}
}

// Renew forgets all damage and all uses so far. It is for memory that goes to a new user.
func (r *Record) Renew() {
	if r.used.Load() {
		r.renew()
	}
}

func (r *Record) renew() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.life.Add(1)
	lower(&r.used)
	lower(&r.damaged)
	lower(&r.shared)
	lower(&r.onSeveralDevices)
	r.flaws, r.scripts, r.growing, r.torn, r.immune = nil, nil, false, false, false
}

// raise sets a flag. Like lower, it looks first, because an atomic store is slow and is seldom needed.
func raise(flag *atomic.Bool) {
	if !flag.Load() {
		flag.Store(true)
	}
}

func lower(flag *atomic.Bool) {
	if flag.Load() {
		flag.Store(false)
	}
}

// Share says that code which the host cannot see is able to write the memory, such as a callback that has its address.
func (r *Record) Share() {
	raise(&r.used)
	raise(&r.shared)
}

// Grow says that the memory grows in place, and that at least size bytes of it are usable.
func (r *Record) Grow(size int64) {
	raise(&r.used)
	r.mu.Lock()
	defer r.mu.Unlock()
	if !r.growing || size > r.size {
		r.size, r.growing = size, true
	}
}

// Seal says that nothing can write the memory any more, so that no failure can damage it.
func (r *Record) Seal() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.immune, r.torn = true, false
}

// stamp ties u to the present life of its record, and adds to its mode who else can write the memory.
func (u *Use) stamp() {
	r := u.Record
	raise(&r.used)
	u.life = r.life.Load()
	if r.shared.Load() {
		u.Mode |= external
		if r.onSeveralDevices.Load() {
			u.Mode |= elsewhere
		}
	}
}

// Check returns an error if any of the bytes between from and to is damaged.
func (r *Record) Check(from, to int64) error {
	if !r.damaged.Load() {
		return nil
	}
	return r.check(from, to)
}

func (r *Record) check(from, to int64) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if f, found := r.flaws.find(from, to); found {
		return r.refuse(f)
	}
	return nil
}

// errTorn is the cause of the damage that a loss does. It is no [sdk.ErrDeviceLost], because the device that
// refuses to read the bytes is a later one, and is alive.
var errTorn = errors.New("torn")

// refuse returns the error for a call that would read the bytes of f.
func (r *Record) refuse(f flaw) error {
	if r.Refusal != "" {
		return sdk.Errorf(sdk.ErrWorkFailed, "%s: %w", r.Refusal, f.cause)
	}
	if errors.Is(f.cause, errTorn) {
		return sdk.Errorf(sdk.ErrWorkFailed, "bytes %d to %d of the memory are torn, because a device was lost while it wrote them. "+
			"Overwrite them, or call ClearTorn to take them as they are", f.from, f.to)
	}
	return sdk.Errorf(sdk.ErrWorkFailed,
		"bytes %d to %d of the memory come from work that failed, and cannot be read until they are overwritten: %w", f.from, f.to, f.cause)
}

var ever atomic.Bool

// Ever reports whether any memory of the process has ever been damaged.
func Ever() bool { return ever.Load() }

// usable returns the offset to, or the end of the usable bytes if that comes first.
func (r *Record) usable(to int64) int64 {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.growing {
		return min(to, r.size)
	}
	return to
}

// spoil marks the bytes of f as damaged, unless the memory has had a new user since the given life.
func (r *Record) spoil(life uint32, f flaw) {
	f.to = r.usable(f.to)
	r.mu.Lock()
	defer r.mu.Unlock()
	if life != r.life.Load() || r.immune || f.from >= f.to {
		return
	}
	raise(&ever)
	r.flaws = r.flaws.with(f)
	r.torn = r.torn || errors.Is(f.cause, errTorn)
	raise(&r.damaged)
}

// repair makes the bytes between from and to whole. It returns the cause of any damage that they had.
func (r *Record) repair(from, to int64) (cause error) {
	if !r.damaged.Load() {
		return nil
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	f, _ := r.flaws.find(from, to)
	r.flaws = r.flaws.without(from, to)
	r.damaged.Store(len(r.flaws) > 0)
	return f.cause
}

// Torn reports whether a device was lost while it was writing the memory. Overwriting the bytes does not change the
// answer.
func (r *Record) Torn() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.torn
}

// ClearTorn takes the torn bytes for whole. Bytes that come from failed work stay damaged.
func (r *Record) ClearTorn() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.torn = false
	r.flaws = slices.DeleteFunc(r.flaws, func(f flaw) bool { return errors.Is(f.cause, errTorn) })
	r.damaged.Store(len(r.flaws) > 0)
}

// Ignore takes all the bytes for whole, for the rest of this life.
func (r *Record) Ignore() {
	raise(&r.used)
	r.mu.Lock()
	defer r.mu.Unlock()
	r.immune, r.torn, r.flaws = true, false, nil
	r.damaged.Store(false)
}
