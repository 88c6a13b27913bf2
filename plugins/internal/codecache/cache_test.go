package codecache

import (
	"bytes"
	"os"
	"path/filepath"
	"sync"
	"testing"
	"time"

	. "github.com/backplane/backplane/internal/testenv"
	"github.com/backplane/backplane/sdk"
)

// private returns a folder that only its user can write, whatever the umask is.
func private(t *testing.T) string {
	folder := t.TempDir()
	OK(t, os.Chmod(folder, 0o700))
	return folder
}

func (c *Cache) path(key Key) string { return filepath.Join(c.folder, key.fileName()) }

func TestAFolderThatOthersCanWriteIsNotUsed(t *testing.T) {
	c := Must(Open(private(t), "1"))
	c.Put(Key{1}, []byte("code"))
	for mode, used := range map[os.FileMode]bool{0o755: true, 0o775: false, 0o757: false} {
		OK(t, os.Chmod(c.folder, mode))
		if (c.Get(Key{1}) != nil) != used {
			t.Errorf("with the mode %o, the folder is used: %v", mode, !used)
		}
	}
}

func TestAWriterReadsALargeFolderOnlyWhenItHasAddedMuch(t *testing.T) {
	c := Must(Open(private(t), "1"))
	for i := range 2 * fewEntries {
		OK(t, os.WriteFile(c.path(Key{byte(i), byte(i >> 8), 1}), []byte("x"), 0o600))
	}
	entries := func() int { return len(Must(filepath.Glob(c.folder + "/*.code"))) }
	c.Put(Key{1}, nil)
	if entries() != 2*fewEntries+1 {
		t.Errorf("after one small entry, %d are left", entries())
	}
	c.Put(Key{2}, make([]byte, 100<<10))
	if entries() >= 1<<20/tallyUnit {
		t.Errorf("after a large one, %d are left", entries())
	}
}

func TestTheLeastRecentlyUsedGoFirst(t *testing.T) {
	c, data := Must(Open(private(t), "1")), make([]byte, 300<<10)
	bystander, leftover := filepath.Join(c.folder, "notes.code"), c.path(Key{9})+".123" // A writer that crashed left the second.
	OK(t, os.WriteFile(bystander, make([]byte, 2<<20), 0o666), os.WriteFile(leftover, data, 0o666),
		os.Chtimes(leftover, time.Time{}, time.Unix(1, 0)))
	for i := range byte(3) {
		c.Put(Key{i}, data)
		OK(t, os.Chtimes(c.path(Key{i}), time.Time{}, time.Unix(10+int64(i), 0)))
	}
	c.Get(Key{0})
	c.Put(Key{3}, data)
	c.Put(Key{4}, make([]byte, 1<<20))
	for i, want := range []bool{true, false, true, true, false} {
		if kept := c.Get(Key{byte(i)}) != nil; kept != want {
			t.Errorf("entry %d is kept: %v", i, kept)
		}
	}
	OK(t, ErrOf(os.Stat(bystander)))
	Fails(t, ErrOf(os.Stat(leftover)), os.ErrNotExist)
}

func TestAReaderSeesOneWritersWholeEntry(t *testing.T) {
	folder := private(t)
	var writers sync.WaitGroup
	for writer := range byte(4) {
		writers.Go(func() {
			c := Must(Open(folder, "8"))
			for range 20 {
				c.Put(Key{}, bytes.Repeat([]byte{writer}, 1<<16))
				if got := c.Get(Key{}); len(got) != 1<<16 || bytes.Count(got, got[:1]) != len(got) {
					t.Errorf("the entry is mixed, or has %d bytes", len(got))
				}
			}
		})
	}
	writers.Wait()
}

func TestAnEntryUnderAnothersNameIsIgnored(t *testing.T) {
	c := Must(Open(private(t), "1"))
	c.Put(Key{1}, []byte("code"))
	OK(t, os.Rename(c.path(Key{1}), c.path(Key{2})))
	if c.Get(Key{2}) != nil {
		t.Error("it was taken")
	}
}

func TestSettings(t *testing.T) {
	Fails(t, ErrOf(Open("", "1G")), sdk.ErrInvalidArgument, envLimit)
	if Must(Open(off, "")) != nil || Must(Open(private(t), "0")) != nil {
		t.Error("a cache that is turned off keeps things")
	}
}

func TestAKeyCoversAllThatTheOutputDependsOn(t *testing.T) {
	folder := t.TempDir()
	write := func(name, text string) { OK(t, os.WriteFile(filepath.Join(folder, name), []byte(text), 0o666)) }
	OK(t, os.Mkdir(folder+"/deep", 0o777))
	write("outer.h", "#include INNER")
	kit := Toolkit{Library: Write(t, "compiler", "1"), Includes: []string{folder}}
	src := sdk.Source{Code: []byte("# include <outer.h> // We include it.\nvoid embed();")}
	seen, own := map[Key]bool{}, Write(t, "a.h", "")
	for i, change := range []func(){
		func() {}, func() { write("deep/inner.h", "1") }, func() { write("deep/inner.h", "22") }, func() { kit.Target = "sm_90" },
		func() { OK(t, os.WriteFile(kit.Library, []byte("22"), 0o666)) }, func() {
			src.Code = append(src.Code, "\n#include \"a.h\""...)
			src.Headers = map[string][]byte{"a.h": {'1'}}
		},
		func() { src.Options = append(src.Options, "-DA", "--std", "c++17") }, func() { src.Names = []string{"f<1>"} },
		func() { src.Headers["a.h"][0]++ }, func() { t.Setenv("NVRTC_FLAGS", "-G") },
		func() { src.Options = append(src.Options, "-I", filepath.Dir(own)) },
		func() { OK(t, os.WriteFile(own, []byte("#include \"a.h\""), 0o666)) },
		func() { src.Code = []byte(`#include "a.h"`) }, func() { OK(t, os.WriteFile(own, nil, 0o666)) },
	} {
		change()
		key, known := KeyOf(kit, src)
		if again, _ := KeyOf(kit, src); !known || seen[key] || again != key {
			t.Errorf("change %d: known %v, seen before %v, stable %v", i, known, seen[key], again == key)
		}
		seen[key] = true
	}
}

func TestASourceThatMayReadAnythingElseHasNoKey(t *testing.T) {
	header := Write(t, "kit.h", "")
	kit := Toolkit{Library: header, Includes: []string{filepath.Dir(header)}}
	sources := []sdk.Source{
		{Options: []string{"--pre-include=a.h"}}, {Options: []string{"-DA -include a.h"}},
		{Options: []string{"@options"}}, {Options: []string{"-DNOW=__TIME__"}},
		{Code: []byte("#include <open.h>"), Options: []string{"-I", filepath.Dir(Write(t, "open.h", "#include NAME"))}},
		{Code: []byte(`#include "a.h"`), Headers: map[string][]byte{"a.h": []byte("#include NAME")}},
	}
	for _, code := range []string{
		"#include NAME", "/* a */ #include H(v.h)", `#include/**/"kit.h"`, "#/*\n*/include NAME", "#inc\\ \r\nlude NAME",
		"%:include NAME", "??=include NAME",
		`#include "absent.h"`, "#include <../" + filepath.Base(kit.Includes[0]) + "/kit.h>",
		`#import "kit.h"`, `#embed "kit.h"`, "#if __has_include(<kit.h>)", "__TI\\\nME__",
	} {
		sources = append(sources, sdk.Source{Code: []byte(code)})
	}
	for _, src := range sources {
		if _, known := KeyOf(kit, src); known {
			t.Errorf("%q with %q would be cached", src.Code, src.Options)
		}
	}
}
