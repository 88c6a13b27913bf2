// Package abi has a C++ compiler check Go's idea of a C interface against the real header.
package abi

import (
	"fmt"
	"reflect"
	"strings"
	"testing"

	"github.com/backplane/backplane/internal/testenv"
)

const prelude = `
#include <cstddef>
#include <string_view>
#include <type_traits>
template <class T> constexpr char letter() {
  if (std::is_class_v<T>) return 's';
  if (std::is_floating_point_v<T>) return 'f';
  return sizeof(T) == 8 ? 'p' : 'i';
}
template <class R, class... A> constexpr bool takes(R (*)(A...), std::string_view want) {
  const char got[] = {letter<A>()..., 0};
  return want == got;
}
`

// Checks is a list of assertions.
type Checks struct {
	lines strings.Builder
}

// Equal asserts that a C expression has a value.
func (c *Checks) Equal(expression string, value any) {
	fmt.Fprintf(&c.lines, "if ((long long)(%s) != %d) failures += printf(\"%%s is %%lld, not %[2]d\\n\", %[1]q, (long long)(%[1]s));\n",
		expression, value)
}

// Takes asserts the classes of a function's parameters: p, i, f or s for each.
func (c *Checks) Takes(function, signature string) {
	fmt.Fprintf(&c.lines, "static_assert(takes(%s, %q), %[1]q);\n", function, signature)
}

// Struct asserts that the Go struct v has the size of a C type, unless a field is
// called "later", and that each pair "goField=cField" has one offset and size.
func (c *Checks) Struct(cType string, v any, pairs string) {
	t := reflect.TypeOf(v)
	if _, open := t.FieldByName("later"); !open {
		c.Equal("sizeof("+cType+")", t.Size())
	}
	for pair := range strings.FieldsSeq(pairs) {
		goName, cName, _ := strings.Cut(pair, "=")
		field, ok := t.FieldByName(goName)
		if !ok {
			panic(t.Name() + " has no field " + goName)
		}
		c.Equal(fmt.Sprintf("offsetof(%s, %s)", cType, cName), field.Offset)
		c.Equal(fmt.Sprintf("sizeof(((%s *)0)->%s)", cType, cName), field.Type.Size())
	}
}

// Run compiles the assertions after the lines of head, and runs them.
func (c *Checks) Run(t *testing.T, head string, flags ...string) {
	t.Helper()
	source := head + "\n#include <cstdio>\n" + prelude + "int main() {\nint failures = 0;\n" + c.lines.String() + "return failures != 0;\n}\n"
	testenv.Run(t, testenv.Compile(t, "check.cc", source, "check", append(flags, "-std=c++17", "-Wno-deprecated-declarations")...))
}
