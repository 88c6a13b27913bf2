package project_test

import (
	"go/ast"
	"go/parser"
	"go/token"
	"slices"
	"strings"
	"testing"

	. "github.com/backplane/backplane/internal/testenv"
)

// changesState reports whether the initializer of an if or a switch is a step of its own. It is not if it declares
// variables, or if it keeps the results of one call, as in "if x, err = f(); err != nil".
func changesState(initializer ast.Stmt) bool {
	assignment, ok := initializer.(*ast.AssignStmt)
	switch {
	case !ok:
		return initializer != nil
	case assignment.Tok == token.DEFINE:
		return false
	}
	_, isCall := assignment.Rhs[0].(*ast.CallExpr)
	keepsOutcome := slices.ContainsFunc(assignment.Lhs, func(e ast.Expr) bool {
		name, isName := e.(*ast.Ident)
		return isName && (name.Name == "ok" || strings.HasSuffix(strings.ToLower(name.Name), "err"))
	})
	return assignment.Tok != token.ASSIGN || !isCall || !keepsOutcome
}

func TestEachLineOfTheSourceHasOneStep(t *testing.T) {
	files := token.NewFileSet()
	for path := range strings.FieldsSeq(Stdout(t, Tool(t, "git"), "-C", Root(), "ls-files", "*.go", ":!*_test.go", ":!*.pb.go")) {
		ast.Inspect(Must(parser.ParseFile(files, Root()+"/"+path, nil, 0)), func(n ast.Node) bool {
			var initializer ast.Stmt
			switch n := n.(type) {
			case *ast.IfStmt:
				initializer = n.Init
			case *ast.SwitchStmt:
				initializer = n.Init
			}
			if changesState(initializer) {
				t.Errorf("%v: put the initializer on a line of its own", files.Position(initializer.Pos()))
			}
			return true
		})
	}
}
