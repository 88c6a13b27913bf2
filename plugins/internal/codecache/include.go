package codecache

import (
	"slices"
	"strings"
	"unicode"

	"github.com/backplane/backplane/plugins/internal/image"
)

var (
	// lineJoiner joins the lines that end in a backslash, or in the trigraph for one. That is the only way in which C
	// lets a word be split. Blanks at the end of a line must have been dropped first.
	lineJoiner = strings.NewReplacer("\\\n", "", "??/\n", "")
	// directives are the words that make the preprocessor read a file, if they come after one of directiveMarks.
	directives = []string{"include", "include_next", "import", "embed"}
	// directiveMarks are the spellings of "#", and the end of a comment, which may stand between the "#" and the
	// directive.
	directiveMarks = []string{"#", "%:", "??=", "*/"}
	// openWords make the compiler's output depend on other files or on the clock, wherever in the source they stand.
	openWords = []string{"__has_", "__has_include", "__has_include_next", "__has_embed", "incbin", "__DATE__", "__TIME__", "__TIMESTAMP__"}
)

// includedNames returns the headers that C source names in its includes, and reports whether the source is plain. A
// source is plain if it can read other files only through "#include" with a literal name, and does not depend on the
// clock.
//
// includedNames does not parse C. It looks at every word, even in comments and strings. So it may call a harmless
// source not plain, which only leaves that source out of the cache.
func includedNames(source []byte) (names []string, plain bool) {
	var trimmed strings.Builder
	for line := range strings.FieldsFuncSeq(string(image.Text(source)), func(r rune) bool { return r == '\n' || r == '\r' }) {
		trimmed.WriteString(strings.TrimRightFunc(line, unicode.IsSpace) + "\n")
	}
	text := lineJoiner.Replace(trimmed.String())
	for end := 0; ; {
		gap := strings.IndexFunc(text[end:], inWord)
		if gap < 0 {
			return names, true
		}
		before, rest := text[end:end+gap], text[end+gap:]
		after := strings.TrimLeftFunc(rest, inWord)
		word := rest[:len(rest)-len(after)]
		end += gap + len(word)

		before = strings.TrimRightFunc(before, func(r rune) bool { return r <= ' ' || r > '~' })
		switch {
		case slices.Contains(openWords, word):
			return nil, false
		case slices.Contains(directives, word) && endsWithMark(before):
			name, ok := headerName(after)
			if !ok || word != "include" {
				return nil, false
			}
			names = append(names, name)
		}
	}
}

func endsWithMark(text string) bool {
	return slices.ContainsFunc(directiveMarks, func(mark string) bool { return strings.HasSuffix(text, mark) })
}

// inWord reports whether r can be part of an identifier.
func inWord(r rune) bool {
	return r == '_' || (r <= unicode.MaxASCII && (unicode.IsLetter(r) || unicode.IsDigit(r)))
}

// headerName returns the name, in quotes or angle brackets, with which text starts.
func headerName(text string) (name string, ok bool) {
	line, _, _ := strings.Cut(strings.TrimLeft(text, " \t"), "\n")
	for _, marks := range []string{`""`, "<>"} {
		if rest, opened := strings.CutPrefix(line, marks[:1]); opened {
			name, _, ok = strings.Cut(rest, marks[1:])
		}
	}
	return name, ok
}
