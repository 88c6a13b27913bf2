package stablehlo

import (
	"fmt"
	"strings"
)

// text writes the entry as a function named main, which calls the symbol callee. The function has no line break, so
// that the compiler's messages keep the numbers of the module's own lines.
func (e *entry) text(callee string) string {
	var w strings.Builder
	arguments := make([]string, e.arguments)
	for i, result := range e.receivers() {
		arguments[i] = fmt.Sprintf("%%v%d: %v", i, e.values[i])
		if result != None {
			arguments[i] += fmt.Sprintf(" {%s = %d : i32}", aliasing, result)
		}
	}
	returned, returnedTypes := e.spell(e.returned)
	fmt.Fprintf(&w, "func.func @main(%s) -> (%s) { ", strings.Join(arguments, ", "), returnedTypes)
	for _, op := range e.operations {
		name, attributes := "stablehlo."+op.name, []string{}
		operands, operandTypes := e.spell(op.operands)
		results, resultTypes := e.spell(op.results)
		switch op.name {
		case callOp:
			name, attributes = "func.call", append(attributes, "callee = "+callee)
		case constantOp:
			attributes = append(attributes, "value = dense<0.0> : "+resultTypes)
		case padOp:
			for _, p := range op.paddings() {
				attributes = append(attributes, fmt.Sprintf("%s = array<i64: %d>", p.name, p.elements))
			}
		}
		if results != "" {
			results += " = "
		}
		fmt.Fprintf(&w, "%s%q(%s) {%s} : (%s) -> (%s) ", results, name, operands, strings.Join(attributes, ", "), operandTypes, resultTypes)
	}
	fmt.Fprintf(&w, `"func.return"(%s) : (%s) -> () } `, returned, returnedTypes)
	return w.String()
}

// spell returns the names of values and their types, each as a list with commas.
func (e *entry) spell(values []value) (names, types string) {
	var allNames, allTypes []string
	for _, v := range values {
		allNames, allTypes = append(allNames, fmt.Sprintf("%%v%d", v)), append(allTypes, e.values[v].String())
	}
	return strings.Join(allNames, ", "), strings.Join(allTypes, ", ")
}
