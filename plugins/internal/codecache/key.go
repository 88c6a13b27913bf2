package codecache

import (
	"crypto/sha256"
	"fmt"
	"hash"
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

var folderOptions = []string{"-I", "--include-path"}

// closedOptions are the starts of the options that make a compiler read nothing. An option that is not here may.
var closedOptions = strings.Fields(`D U O W std arch gpu-architecture offload-arch define-macro undefine-macro
	use_fast_math ffast-math ffp-contract ftz fmad prec- dopt lineinfo generate-line-info device-debug default-device
	device-as-default device-int128 maxrregcount restrict rdc relocatable-device-code extra-device-vectorization diag-
	disable-warnings munsafe-fp-atomics`)

// KeyOf returns the key of compiling src. It returns false unless all that the compiler will read is known.
//
// No compiler here says which files it has read. So the key covers the program's own headers only if each is plain,
// as includedNames defines it. The toolkit's headers are not, so one that is named brings in the state of every file
// in every folder that the compiler searches.
func KeyOf(t Toolkit, src sdk.Source) (key Key, known bool) {
	k := keyer{hash: sha256.New(), toolkit: t.Includes, inMemory: src.Headers, seen: map[string]bool{}}
	settings := slices.DeleteFunc(os.Environ(), func(v string) bool { return !hasAnyPrefix(v, "NVRTC_", "HIPRTC_", "AMD_COMGR_") })
	fmt.Fprintf(k.hash, "%q %q %q\n", t.Target, src.Names, slices.Sorted(slices.Values(settings)))
	k.folders, known = searchedFolders(src.Options)
	known = known && k.add("options", fmt.Appendf(nil, "%q", src.Options)) && k.add("module.cu", src.Code)
	for _, name := range slices.Sorted(maps.Keys(src.Headers)) {
		known = known && k.add(name, src.Headers[name])
	}
	files := []string{t.Library}
	if k.usesToolkit {
		files = slices.Concat(files, t.Includes, k.folders)
	}
	known = known && addStates(k.hash, files)
	return Key(k.hash.Sum(nil)), known
}

// searchedFolders returns the folders that options name for headers. It reports false if they may make the compiler
// read anything else.
func searchedFolders(options []string) (folders []string, known bool) {
	for i := 0; i < len(options); i++ {
		option := strings.TrimSpace(options[i])
		if start := slices.IndexFunc(folderOptions, func(o string) bool { return strings.HasPrefix(option, o) }); start >= 0 {
			folder := strings.TrimLeft(option[len(folderOptions[start]):], "= ")
			if folder == "" && i+1 < len(options) {
				i++
				folder = options[i]
			}
			folders = append(folders, folder)
			if !exists(folder) { // The compiler may read such an option in another way.
				return nil, false
			}
			continue
		}
		for word := range strings.FieldsSeq(option) {
			name, isOption := strings.CutPrefix(word, "-") // Any other word is the value of an option.
			closed := slices.Contains([]string{"w", "g", "G"}, name) || hasAnyPrefix(strings.TrimPrefix(name, "-"), closedOptions...)
			if word[0] == '@' || strings.HasPrefix(word, "-Wp,") || (isOption && !closed) {
				return nil, false
			}
		}
	}
	return folders, os.Getenv("CPATH")+os.Getenv("CPLUS_INCLUDE_PATH")+os.Getenv("HIPRTC_COMPILE_OPTIONS_APPEND") == ""
}

type keyer struct {
	hash hash.Hash
	// folders are the program's own, and toolkit those that the backend adds.
	folders, toolkit []string
	inMemory         map[string][]byte
	seen             map[string]bool
	usesToolkit      bool
}

// add hashes a text and every file that an include of it could mean. It reports whether those are all known.
func (k *keyer) add(path string, text []byte) bool {
	fmt.Fprintf(k.hash, "%q %d\n%s", path, len(text), text)
	names, known := includedNames(text)
	for _, name := range names {
		inToolkit := slices.ContainsFunc(k.toolkit, func(folder string) bool { return exists(folder + "/" + name) })
		_, found := k.inMemory[name]
		for _, folder := range append([]string{filepath.Dir(path), "."}, k.folders...) {
			candidate := folder + "/" + name
			if filepath.IsAbs(name) {
				candidate = name
			}
			if exists(candidate) {
				found, known = true, known && k.addFile(candidate)
			}
		}
		k.usesToolkit = k.usesToolkit || inToolkit
		known = known && (found || inToolkit) && (!inToolkit || filepath.IsLocal(name))
	}
	return known
}

func (k *keyer) addFile(path string) bool {
	// Resolving links makes a header that includes itself end, however it spells its name.
	folder, err := filepath.EvalSymlinks(path[:strings.LastIndex(path, "/")+1])
	path = filepath.Join(folder, filepath.Base(path))
	if err != nil || k.seen[path] {
		return err == nil
	}
	k.seen[path] = true
	if info, err := os.Stat(path); err != nil || !info.Mode().IsRegular() {
		return err == nil && info.IsDir() // A compiler passes over a folder.
	}
	text, err := os.ReadFile(path)
	return err == nil && k.add(path, text)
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
