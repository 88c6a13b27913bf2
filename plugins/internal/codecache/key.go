package codecache

import (
	"crypto/sha256"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/backplane/backplane/sdk"
)

// Toolkit is what a compiler's output depends on, besides the source.
type Toolkit struct {
	// Library is the compiler's file, and Includes are the folders of its own headers.
	Library  string
	Includes []string
	Target   string
}

// mostToolkitFiles is how many files the toolkit's folders may have. Looking at more would cost what a hit saves.
const mostToolkitFiles = 30_000

// closedOptions are the starts of the options that make a compiler read nothing. An option that is not here may.
var closedOptions = strings.Fields(`D U O W w G g std arch gpu-architecture offload-arch define-macro undefine-macro
	use_fast_math ffast-math ffp-contract ftz fmad prec- dopt lineinfo generate-line-info device-debug default-device
	device-as-default device-int128 maxrregcount restrict rdc relocatable-device-code extra-device-vectorization diag-
	disable-warnings munsafe-fp-atomics`)

// KeyOf returns the key of compiling src. It returns false unless all that the compiler will read is known.
//
// No compiler here says which files it has read, and only a compiler can follow C's includes. So the key never
// follows them. It covers the source, its headers in memory, and, if they name a header of the toolkit, the state
// of every file in the toolkit's folders. A source that may read anything else has no key.
func KeyOf(t Toolkit, src sdk.Source) (key Key, known bool) {
	h := sha256.New()
	settings := slices.DeleteFunc(os.Environ(), func(v string) bool { return !hasAnyPrefix(v, "NVRTC_", "HIPRTC_", "AMD_COMGR_") })
	fmt.Fprintf(h, "%q %q %q %q\n%d %s", t.Target, src.Options, src.Names, slices.Sorted(slices.Values(settings)), len(src.Code), src.Code)
	texts := [][]byte{src.Code, []byte(strings.Join(src.Options, "\n"))}
	for _, name := range slices.Sorted(maps.Keys(src.Headers)) {
		fmt.Fprintf(h, "%q %d %s", name, len(src.Headers[name]), src.Headers[name])
		texts = append(texts, src.Headers[name])
	}

	searchesElsewhere, known := readOptions(src.Options)
	files := []string{t.Library}
	for _, text := range texts {
		names, plain := includedNames(text)
		known = known && plain
		for _, name := range names {
			_, inMemory := src.Headers[name]
			// A file of that name in the working folder, or in one of the program's, may be taken first.
			known = known && filepath.IsLocal(name) && !exists(name) && !searchesElsewhere
			if !inMemory {
				known = known && slices.ContainsFunc(t.Includes, func(folder string) bool { return exists(filepath.Join(folder, name)) })
				files = append(files[:1], t.Includes...)
			}
		}
	}
	known = known && addStates(h, files)
	return Key(h.Sum(nil)), known
}

// readOptions reports whether the compiler is given more folders to search, and whether it reads nothing else for them.
func readOptions(options []string) (searchesElsewhere, known bool) {
	searchesElsewhere = os.Getenv("CPATH")+os.Getenv("CPLUS_INCLUDE_PATH") != ""
	for _, option := range strings.Fields(strings.Join(options, " ")) {
		switch name := strings.TrimLeft(option, "-"); {
		case name == option && !strings.HasPrefix(option, "@"): // It is the value of the option before it.
		case hasAnyPrefix(name, "I", "include-path"):
			searchesElsewhere = true
		case !hasAnyPrefix(name, closedOptions...) || strings.HasPrefix(name, "Wp,"):
			return false, false
		}
	}
	return searchesElsewhere, true
}

func hasAnyPrefix(text string, prefixes ...string) bool {
	return slices.ContainsFunc(prefixes, func(prefix string) bool { return strings.HasPrefix(text, prefix) })
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

// addStates writes the state of files, and of all that is under those which are folders. It reports false if there
// are too many. The time of the last change is one that no program can set back.
func addStates(w io.Writer, files []string) bool {
	for i := 0; i < len(files); i++ {
		var state syscall.Stat_t
		err := syscall.Stat(files[i], &state)
		if err != nil && i == 0 {
			return false
		}
		fmt.Fprintln(w, files[i], err, state.Ino, state.Size, state.Mtim, state.Ctim)
		if state.Mode&syscall.S_IFMT == syscall.S_IFDIR {
			entries, err := os.ReadDir(files[i])
			if err != nil || len(files)+len(entries) > mostToolkitFiles {
				return false
			}
			for _, entry := range entries {
				files = append(files, files[i]+"/"+entry.Name())
			}
		}
	}
	return true
}
