// Package scratch finds a folder for a Unix socket.
package scratch

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
)

// SocketParent returns a folder in which the caller can make a private one for a socket. A hardened container may have no
// /tmp that can be written.
func SocketParent() (string, error) {
	folders := []string{os.TempDir(), "/tmp", os.Getenv("XDG_RUNTIME_DIR"), "/dev/shm", "/var/tmp"}
	for _, dir := range folders {
		// A socket's whole path has about 100 bytes at most, and a plugin's handshake ends it with a bar.
		if !filepath.IsAbs(dir) || len(dir) >= 60 || strings.ContainsAny(dir, "|\n") {
			continue
		}
		// Permissions do not show a full disk, or a security policy.
		if trial, err := os.MkdirTemp(dir, "backplane"); err == nil {
			return dir, os.Remove(trial)
		}
	}
	return "", fmt.Errorf("its socket needs a folder that can be written, and none of %q is; set TMPDIR to one with a short path", folders)
}
