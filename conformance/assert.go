package conformance

import (
	"bytes"
	"errors"
	"fmt"
	"runtime/debug"
	"strings"
)

// violation is the panic with which a case stops at the first broken rule.
type violation string

func failf(format string, args ...any) { panic(violation(fmt.Sprintf(format, args...))) }

// catch runs fn and returns what it saw go wrong, or "".
func catch(fn func()) (seen string) {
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

func ok(err error) {
	if err != nil {
		failf("unexpected error: %v", err)
	}
}

func get[T any](v T, err error) T {
	ok(err)
	return v
}

func errOf[T any](_ T, err error) error { return err }

func expect(holds bool, format string, args ...any) {
	if !holds {
		failf(format, args...)
	}
}

// refused checks that what failed with want, in words that include each of mentions.
func refused(what string, err, want error, mentions ...string) {
	expect(errors.Is(err, want), "%s gave %v, not the error %q", what, err, want)
	for _, word := range mentions {
		expect(strings.Contains(err.Error(), word), "the error for %s does not mention %q: %v", what, word, err)
	}
}

func same(what string, got, want []byte) {
	expect(len(got) == len(want), "%s has %d bytes, not %d", what, len(got), len(want))
	if bytes.Equal(got, want) {
		return
	}
	for i := range got {
		expect(got[i] == want[i], "%s has %#02x at byte %d of %d, not %#02x", what, got[i], i, len(got), want[i])
	}
}

// during runs fn, and puts what it was doing before any violation.
func during(what string, fn func()) {
	seen := catch(fn)
	expect(seen == "", "%s: %s", what, seen)
}
