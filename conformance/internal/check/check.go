package check

import (
	"bytes"
	"errors"
	"fmt"
	"runtime/debug"
	"strings"
)

// violation is the panic with which a case stops at the first broken rule.
type violation string

func Failf(format string, args ...any) { panic(violation(fmt.Sprintf(format, args...))) }

// Catch runs fn and returns what it saw go wrong, or "".
func Catch(fn func()) (seen string) {
	defer func() {
		switch p := recover().(type) {
		case nil:
		case violation:
			seen = string(p)
		default:
			seen = fmt.Sprintf("panic: %v\n%s", p, debug.Stack())
		}
	}()
	fn()
	return ""
}

func OK(err error) {
	if err != nil {
		Failf("unexpected error: %v", err)
	}
}

func Get[T any](v T, err error) T {
	OK(err)
	return v
}

func ErrOf[T any](_ T, err error) error { return err }

func That(holds bool, format string, args ...any) {
	if !holds {
		Failf(format, args...)
	}
}

// Refused checks that what failed with want, in words that include each of mentions.
func Refused(what string, err, want error, mentions ...string) {
	That(errors.Is(err, want), "%s gave %v, not the error %q", what, err, want)
	for _, word := range mentions {
		That(strings.Contains(err.Error(), word), "the error for %s does not mention %q: %v", what, word, err)
	}
}

func Same(what string, got, want []byte) {
	That(len(got) == len(want), "%s has %d bytes, not %d", what, len(got), len(want))
	if bytes.Equal(got, want) {
		return
	}
	for i := range got {
		That(got[i] == want[i], "%s has %#02x at byte %d of %d, not %#02x", what, got[i], i, len(got), want[i])
	}
}

// During runs fn, and puts what it was doing before any violation.
func During(what string, fn func()) {
	seen := Catch(fn)
	That(seen == "", "%s: %s", what, seen)
}
