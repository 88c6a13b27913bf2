package driverapi

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/backplane/backplane/internal/sys/ffi"
)

// MaxArgs is the most arguments that a driver call has.
const MaxArgs = 11

// Fn is one driver call.
type Fn struct {
	Addr  ffi.Func
	Name  string
	Arity int
	// Via, if set, is called in place of the symbol.
	Via func(args [MaxArgs]uintptr) int32
}

// Symbol binds an Fn to a function of the library.
type Symbol struct {
	Fn   *Fn
	Name string
	// Signature has a letter for each parameter: p for a pointer or a 64-bit
	// integer, i for a smaller integer or an enum, and s for a struct by value.
	// Calls are checked against it, and tests check it against the vendor's header.
	Signature string
	Required  bool
}

// Required returns a symbol without which the backend is unavailable.
func Required(f *Fn, name, signature string) Symbol { return Symbol{f, name, signature, true} }

// Optional returns a symbol whose absence costs one capability at most.
func Optional(f *Fn, name, signature string) Symbol { return Symbol{f, name, signature, false} }

// resolve binds symbols, and returns the names of the required ones that are missing.
func Resolve(lib *ffi.Library, symbols []Symbol) (missing []string) {
	for _, s := range symbols {
		s.Fn.Addr, s.Fn.Name, s.Fn.Arity = lib.Lookup(s.Name), s.Name, len(s.Signature)
		if s.Required && s.Fn.Addr == 0 {
			missing = append(missing, s.Name)
		}
	}
	return missing
}

func Have(fns ...*Fn) bool {
	for _, f := range fns {
		if f.Addr == 0 {
			return false
		}
	}
	return true
}

// fast calls f. Any Go memory that args point to is on the heap and kept alive.
func (f *Fn) Fast(args ...uintptr) int32 {
	switch {
	case f.Addr == 0:
		return CodeNotSupported
	case len(args) != f.Arity:
		panic(fmt.Sprintf("%s takes %d arguments and was given %d", f.Name, f.Arity, len(args)))
	case f.Via != nil:
		var all [MaxArgs]uintptr
		copy(all[:], args)
		return f.Via(all)
	}
	return f.Addr.FastInt(args...)
}

// Call calls f. Pointers converted in the argument list are kept alive.
//
//go:uintptrescapes
func (f *Fn) Call(args ...uintptr) int32 { return f.Fast(args...) }

// Text calls a function that returns a C string.
func (f *Fn) Text(args ...uintptr) string { return ffi.String(f.Addr.Fast(args...)) }

// failures collects why each candidate for a library was passed over. One that is there
// and does not work says more than the many that are absent.
type Failures struct {
	firstAbsent string
	broken      []string
}

func (f *Failures) Add(err error) {
	if errors.Is(err, ffi.ErrAbsent) {
		f.firstAbsent = cmp.Or(f.firstAbsent, err.Error())
	} else if !slices.Contains(f.broken, err.Error()) {
		f.broken = append(f.broken, err.Error())
	}
}

func (f *Failures) String() string { return cmp.Or(strings.Join(f.broken, "; "), f.firstAbsent) }
