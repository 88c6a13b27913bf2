package release_test

import (
	"debug/dwarf"
	"debug/elf"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"testing"

	. "github.com/backplane/backplane/internal/testenv"
)

const (
	pluginHeader = "sdk/include/backplane_plugin.h"
	clientHeader = "bindings/c/backplane.h"
	hostHeader   = "sdk/include/backplane_host.h"
	cpuHeader    = "plugins/cpu/include/backplane_cpu.h"
)

var (
	ourName  = regexp.MustCompile(`(?i)^(bp|backplane)_`)
	ourMacro = regexp.MustCompile(`(?m)^#define (BP|BACKPLANE)_.*`)
	// factName finds the name that a fact is about. A prototype's name is the word before its parameters.
	factName  = regexp.MustCompile(`^(?:extern|static) .*?(\w+) \(|^(?:#define )?([\w.]+)`)
	prototype = regexp.MustCompile(`(extern|static) .*\b(bp|backplane)_\w+ \([^;]*`)
)

// declarations returns what a C compiler understands of the public headers in tree, as one fact for each macro,
// function, type, constant and field. It leaves out BP_ABI_MINOR, which is meant to rise.
func declarations(t *testing.T, tree string) (facts []string) {
	source := fmt.Sprintf("#include <%s>\n#include <%s>\n#include <%s>\n#include <%s>\n", pluginHeader, clientHeader, hostHeader, cpuHeader)
	functions := t.TempDir() + "/functions"
	flags := []string{"-c", "-I", tree, "-g", "-fno-eliminate-unused-debug-types", "-aux-info", functions}
	object := Must(elf.Open(Compile(t, "all.c", source, "all.o", flags...)))
	defer object.Close()
	macros := read(Compile(t, "all.c", source, "macros", "-E", "-dM", "-I", tree))
	facts = append(ourMacro.FindAllString(macros, -1), prototype.FindAllString(read(functions), -1)...)

	debug := Must(object.DWARF())
	for entries := debug.Reader(); ; {
		entry := Must(entries.Next())
		if entry == nil {
			return slices.DeleteFunc(facts, func(fact string) bool { return strings.HasPrefix(fact, "#define BP_ABI_MINOR ") })
		}
		name, _ := entry.Val(dwarf.AttrName).(string)
		switch {
		case !ourName.MatchString(name):
		case entry.Tag == dwarf.TagEnumerator:
			facts = append(facts, fmt.Sprint(name, " = ", entry.Val(dwarf.AttrConstValue)))
		case entry.Tag == dwarf.TagTypedef:
			facts = append(facts, fmt.Sprint(name, " is ", Must(debug.Type(entry.Offset)).(*dwarf.TypedefType).Type))
		case entry.Tag == dwarf.TagStructType:
			facts = append(facts, layout(Must(debug.Type(entry.Offset)).(*dwarf.StructType))...)
		}
	}
}

// layout returns the facts about a struct: where each field lies, and the size if that must stay.
func layout(s *dwarf.StructType) (facts []string) {
	for _, f := range s.Field {
		facts = append(facts, fmt.Sprintf("%s.%s at %d is %v", s.StructName, f.Name, f.ByteOffset, f.Type))
	}
	// Only a struct that tells its own size may grow.
	if len(s.Field) > 0 && s.Field[0].Name != "struct_size" {
		facts = append(facts, fmt.Sprintf("%s has %d bytes", s.StructName, s.ByteSize))
	}
	return facts
}

func TestCHeaders(t *testing.T) {
	diff := func(t *testing.T, before, after string) (found []breakage) {
		kept := declarations(t, after)
		for _, fact := range declarations(t, before) {
			if !slices.Contains(kept, fact) {
				match := factName.FindStringSubmatch(fact)
				found = append(found, breakage{match[1] + match[2], fact})
			}
		}
		return found
	}
	found := check(t, diff,
		change{pluginHeader, "int64_t total_memory;", "int64_t first;\nint64_t total_memory;", "bp_device_info.total_memory at 40"},
		change{pluginHeader, "uint32_t pattern, int32_t width", "uint32_t pattern, int64_t width", "bp_plugin.fill"},
		change{pluginHeader, "uint64_t bits;", "uint64_t bits, more;", "bp_arg has 32 bytes"},
		change{pluginHeader, "BP_ABI_MAJOR 1", "BP_ABI_MAJOR 2", "BP_ABI_MAJOR 1"},
		change{clientHeader, "BACKPLANE_CLOSED,", "BACKPLANE_NEW, BACKPLANE_CLOSED,", "BACKPLANE_CLOSED = 4"},
		change{clientHeader, "int32_t priority", "int64_t priority", "backplane_stream_new"},
		change{hostHeader, "int32_t arg_count;", "int64_t arg_count;", "bp_host_call.arg_count"},
		change{cpuHeader, "first, end;", "end, first;", "bp_cpu_work.first"})
	checkNames(t, found, "backplane_stream_new", "BP_ABI_MAJOR", "BACKPLANE_CLOSED", "bp_arg", "bp_plugin.fill")
}
