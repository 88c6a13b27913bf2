// Package codecache keeps compiled code on disk.
//
// An entry is a file that starts with a checksum, and is renamed into place. So a crash or a second
// writer leaves either a whole entry or one that is ignored, and no lock is needed. The cache only
// saves time: where it cannot be read or written, or another user could write it, it has nothing.
package codecache

import (
	"bytes"
	"cmp"
	"crypto/rand"
	"crypto/sha256"
	"encoding/hex"
	"os"
	"path/filepath"
	"strconv"
	"syscall"
	"time"

	"github.com/backplane/backplane/sdk"
)

const (
	envFolder  = "BACKPLANE_CACHE"
	envLimit   = "BACKPLANE_CACHE_MIB"
	off        = "off"
	defaultMiB = "256"
)

// Cache is a folder of entries. A nil Cache keeps nothing.
type Cache struct {
	folder string
	limit  int64
}

// Key names an entry.
type Key [sha256.Size]byte

// Open returns the cache in folder, which holds at most mib. An empty one of those is taken from the
// environment, or else has its default. Open touches no file.
func Open(folder, mib string) (*Cache, error) {
	mib = cmp.Or(mib, os.Getenv(envLimit), defaultMiB)
	limit, err := strconv.ParseUint(mib, 10, 32)
	if err != nil {
		return nil, sdk.Errorf(sdk.ErrInvalidArgument,
			`%q is no size for the cache of compiled code; the option "cache-mib" and %s take a number`, mib, envLimit)
	}
	folder = cmp.Or(folder, os.Getenv(envFolder))
	if folder == "" {
		if user, err := os.UserCacheDir(); err == nil {
			folder = filepath.Join(user, "backplane")
		}
	}
	if folder == "" || folder == off || limit == 0 {
		return nil, nil
	}
	return &Cache{folder, int64(limit) << 20}, nil
}

func (k Key) fileName() string { return hex.EncodeToString(k[:]) + ".code" }

// open returns the cache's folder, which the caller closes. It returns nil if another user could put code there.
func (c *Cache) open() *os.Root {
	if c == nil {
		return nil
	}
	folder, err := os.OpenRoot(c.folder)
	if err != nil {
		return nil
	}
	if info, err := folder.Stat("."); err == nil && info.Mode().Perm()&0o022 == 0 && int(info.Sys().(*syscall.Stat_t).Uid) == os.Geteuid() {
		return folder
	}
	_ = folder.Close() // Nothing was written.
	return nil
}

// checksum covers the key too, so that an entry under another's name is ignored.
func checksum(key Key, data []byte) []byte {
	h := sha256.New()
	h.Write(key[:])
	h.Write(data)
	return h.Sum(nil)
}

// Get returns what was put under key, or nil.
func (c *Cache) Get(key Key) []byte {
	folder := c.open()
	if folder == nil {
		return nil
	}
	defer folder.Close()
	file, err := folder.ReadFile(key.fileName())
	if err != nil || len(file) < sha256.Size || !bytes.Equal(file[:sha256.Size], checksum(key, file[sha256.Size:])) {
		return nil
	}
	_ = folder.Chtimes(key.fileName(), time.Time{}, time.Now()) // Without this it is only dropped sooner.
	return file[sha256.Size:]
}

// Put stores data. If the cache is then over its limit, Put drops the entries that were used longest ago.
func (c *Cache) Put(key Key, data []byte) {
	if c == nil || int64(sha256.Size+len(data)) > c.limit || os.MkdirAll(c.folder, 0o700) != nil {
		return
	}
	folder := c.open()
	if folder == nil {
		return
	}
	defer folder.Close()
	unfinished := key.fileName() + "." + rand.Text()
	if folder.WriteFile(unfinished, append(checksum(key, data), data...), 0o600) != nil || folder.Rename(unfinished, key.fileName()) != nil {
		_ = folder.Remove(unfinished) // One that stays is trimmed in its turn.
	}
	c.count(folder, int64(sha256.Size+len(data)))
}
