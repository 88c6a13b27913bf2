package codecache

import (
	"slices"
	"strings"
	"unicode"

	"github.com/backplane/backplane/plugins/internal/image"
)

var (
	// lineJoiner undoes the one way in which C lets a word be split. Blanks before a line's end are dropped first.
	lineJoiner = strings.NewReplacer("\\\n", "", "??/\n", "")
	// directives can read a file if they follow a directive's mark, or a comment that may follow one.
	directives     = []string{"include", "include_next", "import", "embed"}
	directiveMarks = []string{"#", "%:", "??=", "*/"}
	// openWords make the output depend on files or on the clock wherever they stand.
	openWords = []string{"__has_", "__has_include", "__has_include_next", "__has_embed", "incbin", "__DATE__", "__TIME__", "__TIMESTAMP__"}
)

// includedNames returns the headers that C source names in plain includes. It reports false if the source has a word
// by which it could read anything in another way. It looks at every word, also in comments and strings, so a source
// that it does not understand is only left out of the cache.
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

func inWord(r rune) bool {
	return r == '_' || (r <= unicode.MaxASCII && (unicode.IsLetter(r) || unicode.IsDigit(r)))
}

// headerName returns the name in quotes or angle brackets that text starts with.
func headerName(text string) (name string, ok bool) {
	line, _, _ := strings.Cut(strings.TrimLeft(text, " \t"), "\n")
	for _, marks := range []string{`""`, "<>"} {
		if rest, opened := strings.CutPrefix(line, marks[:1]); opened {
			name, _, ok = strings.Cut(rest, marks[1:])
		}
	}
	return name, ok
}
