package xla

import (
	"fmt"
	"regexp"
	"strings"
)

// function is a public function of a module.
type function struct {
	name            string
	inputs, outputs []shape
	// program is the module with this function as its main, the only one that PJRT compiles.
	program string
}

var (
	comment       = regexp.MustCompile(`("(?:[^"\\\n]|\\.)*")|//.*`)
	functionStart = regexp.MustCompile(`func\.func\s+(?:public\s+)?@([\w$.]+)\s*\(`)
	tensorType    = regexp.MustCompile(`tensor<((?:[^<>]|<[^<>]*>)*)>`)
	resultsStart  = regexp.MustCompile(`^\s*->\s*`)
	symbol        = regexp.MustCompile(`@[\w$.]+`)
)

func parseModule(text string) ([]*function, error) {
	text = comment.ReplaceAllString(text, "$1")
	var functions []*function
	for _, at := range functionStart.FindAllStringSubmatchIndex(text, -1) {
		f := &function{name: text[at[2]:at[3]]}
		inputs, rest := enclosed(text[at[1]:])
		var outputs string
		if arrow := resultsStart.FindString(rest); arrow != "" {
			rest = rest[len(arrow):]
			if outputs = tensorType.FindString(rest); strings.HasPrefix(rest, "(") {
				outputs, _ = enclosed(rest[1:])
			}
		}
		var err error
		if f.inputs, err = parseShapes(inputs); err == nil {
			f.outputs, err = parseShapes(outputs)
		}
		if err != nil {
			return nil, fmt.Errorf("function %s: %w", f.name, err)
		}
		f.program = symbol.ReplaceAllStringFunc(text, func(s string) string {
			switch s {
			case "@" + f.name:
				return "@main"
			case "@main":
				return "@" + f.name
			}
			return s
		})
		functions = append(functions, f)
	}
	if len(functions) == 0 {
		return nil, fmt.Errorf("the code has no public func.func; it must be StableHLO as text, and starts with %.30q", text)
	}
	return functions, nil
}

// enclosed splits text at the parenthesis that closes one already open. What lies
// in strings or in braces, which hold attributes, is left out of inside.
func enclosed(text string) (inside, rest string) {
	var kept strings.Builder
	parens, braces, quoted := 1, 0, false
	for i := 0; i < len(text); i++ {
		switch c := text[i]; {
		case quoted && c == '\\':
			i++
		case quoted || c == '"':
			quoted = quoted != (c == '"')
		case c == '{':
			braces++
		case c == '}':
			braces--
		case c == '(':
			parens++
		case c == ')':
			if parens--; parens == 0 {
				return kept.String(), text[i+1:]
			}
		case braces == 0:
			kept.WriteByte(c)
		}
	}
	return kept.String(), ""
}

func parseShapes(list string) (shapes []shape, err error) {
	if strings.Contains(list, "tuple<") || strings.Contains(list, "!") {
		return nil, fmt.Errorf("a kernel takes and returns only tensors, not %s", strings.TrimSpace(list))
	}
	for _, match := range tensorType.FindAllStringSubmatch(list, -1) {
		s, err := parseShape(match[1])
		if err != nil {
			return nil, err
		}
		shapes = append(shapes, s)
	}
	return shapes, nil
}
