package project_test

import (
	"flag"
	"fmt"
	"go/importer"
	"go/token"
	"go/types"
	"io"
	"os"
	"slices"
	"strings"
	"testing"

	"google.golang.org/protobuf/reflect/protoreflect"

	. "github.com/backplane/backplane/internal/testenv"
	"github.com/backplane/backplane/sdk/proto"
)

var update = flag.Bool("update", false, "add what is new to the baselines")

// checkBaseline fails for a line that is gone, which breaks users, and for one
// that is new and not yet promised.
func checkBaseline(t *testing.T, path string, lines []string) {
	slices.Sort(lines)
	promised := slices.Collect(strings.Lines(string(Must(os.ReadFile(path)))))
	for _, line := range promised {
		if !slices.Contains(lines, line) {
			t.Errorf("this was removed or changed: %s", line)
		}
	}
	switch {
	case t.Failed():
	case *update:
		OK(t, os.WriteFile(path, []byte(strings.Join(lines, "")), 0o666))
	case len(lines) != len(promised):
		t.Errorf(`the API has grown; run "make generate" to add to %s`, path)
	}
}

func TestGoAPIKeepsItsBaseline(t *testing.T) {
	slow(t)
	public := strings.Fields("dlpack sdk sdk/include sdk/plugin sdk/soft host conformance plugins/cpu plugins/cuda plugins/hip plugins/xla")
	compiled := importer.ForCompiler(token.NewFileSet(), "gc", func(path string) (io.ReadCloser, error) {
		return os.Open(strings.TrimSpace(Run(t, "go", "list", "-export", "-f", "{{.Export}}", path)))
	})
	var lines []string
	for _, path := range public {
		scope := Must(compiled.Import(module + path)).Scope()
		for _, name := range scope.Names() {
			if token.IsExported(name) {
				for _, line := range describe(scope.Lookup(name)) {
					lines = append(lines, path+"."+name+line+"\n")
				}
			}
		}
	}
	checkBaseline(t, "testdata/go-api.txt", lines)
}

func unnamed(list *types.Tuple) *types.Tuple {
	var all []*types.Var
	for v := range list.Variables() {
		all = append(all, types.NewParam(token.NoPos, nil, "", v.Type()))
	}
	return types.NewTuple(all...)
}

func describe(object types.Object) []string {
	text := func(t types.Type) string {
		// Callers cannot tell when a parameter or a result is renamed.
		if f, ok := t.(*types.Signature); ok && f.TypeParams().Len() == 0 {
			t = types.NewSignatureType(nil, nil, nil, unnamed(f.Params()), unnamed(f.Results()), f.Variadic())
		}
		return types.TypeString(t, (*types.Package).Name)
	}
	switch object := object.(type) {
	case *types.Const:
		if strings.HasSuffix(object.Name(), "Version") || object.Name() == "ReportFormat" {
			return []string{" const " + text(object.Type())} // These are meant to rise.
		}
		return []string{" const " + text(object.Type()) + " = " + object.Val().ExactString()}
	case *types.TypeName:
	default:
		return []string{" " + text(object.Type())}
	}
	// An interface is one line, since a new method breaks those who implement it.
	lines := []string{" type " + text(object.Type().Underlying())}
	if s, ok := object.Type().Underlying().(*types.Struct); ok {
		lines = []string{" struct"}
		for field := range s.Fields() {
			if field.Exported() {
				lines = append(lines, "."+field.Name()+" "+text(field.Type()))
			}
		}
	}
	for method := range types.NewMethodSet(types.NewPointer(object.Type())).Methods() {
		if method.Obj().Exported() {
			lines = append(lines, "."+method.Obj().Name()+" "+text(method.Type()))
		}
	}
	return lines
}

func TestContractKeepsItsBaseline(t *testing.T) {
	var lines []string
	file := proto.File_backplane_proto
	for i, methods := 0, file.Services().Get(0).Methods(); i < methods.Len(); i++ {
		m := methods.Get(i)
		lines = append(lines, fmt.Sprintln(m.FullName(), m.Input().Name(), m.IsStreamingClient(), m.Output().Name(), m.IsStreamingServer()))
	}
	for i := range file.Messages().Len() {
		for j, fields := 0, file.Messages().Get(i).Fields(); j < fields.Len(); j++ {
			f := fields.Get(j)
			kind := f.Kind().String()
			if f.Kind() == protoreflect.MessageKind {
				kind = string(f.Message().Name())
			}
			lines = append(lines, fmt.Sprintln(f.FullName(), f.Number(), f.Cardinality(), kind))
		}
	}
	for i := range file.Enums().Len() {
		for j, values := 0, file.Enums().Get(i).Values(); j < values.Len(); j++ {
			lines = append(lines, fmt.Sprintln(values.Get(j).FullName(), values.Get(j).Number()))
		}
	}
	checkBaseline(t, "testdata/contract.txt", lines)
}
