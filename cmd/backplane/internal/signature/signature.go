// Package signature signs and checks a report's bytes in OpenSSH's format, that of "ssh-keygen -Y".
package signature

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"

	"github.com/hiddeco/sshsig"
	"golang.org/x/crypto/ssh"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

const (
	// Namespace keeps a signature that was made for another purpose from passing for a report's.
	Namespace = "backplane-report"
	// Suffix is added to the report's path, as ssh-keygen does.
	Suffix = ".sig"
)

// mostBytes bounds a signature or a file of keys. It has room for thousands of keys.
const mostBytes = 4 << 20

// readText returns a text file as UTF-8 with plain line ends, however it was saved.
func readText(path string) ([]byte, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	data, err := io.ReadAll(io.LimitReader(transform.NewReader(f, unicode.BOMOverride(transform.Nop)), mostBytes+1))
	if len(data) > mostBytes {
		return nil, fmt.Errorf("%s is over the limit of %d MiB for a signature or a file of keys", path, mostBytes>>20)
	}
	return bytes.ReplaceAll(data, []byte("\r\n"), []byte("\n")), err
}

// Signer is a private key.
type Signer struct{ key ssh.Signer }

// ReadSigner reads a private key that has no passphrase.
func ReadSigner(path string) (*Signer, error) {
	text, err := readText(path)
	if err != nil {
		return nil, err
	}
	key, err := ssh.ParsePrivateKey(text)
	if _, locked := errors.AsType[*ssh.PassphraseMissingError](err); locked {
		return nil, fmt.Errorf("%s has a passphrase; sign the report afterwards with: ssh-keygen -Y sign -n %s -f KEY REPORT.json",
			path, Namespace)
	} else if err != nil {
		return nil, fmt.Errorf("%s is not a private SSH key: %w", path, err)
	}
	return &Signer{key}, nil
}

// Sign returns the contents of a signature file for report.
func (s *Signer) Sign(report []byte) ([]byte, error) {
	signed, err := sshsig.Sign(bytes.NewReader(report), s.key, sshsig.HashSHA512, Namespace)
	if err != nil {
		return nil, err
	}
	return sshsig.Armor(signed), nil
}

// Key is a public key, as it is shown to people.
type Key struct {
	Fingerprint string `json:"fingerprint"`
	// Comment is from the file of trusted keys, so the signer cannot choose it.
	Comment string `json:"comment"`
	Trusted bool   `json:"trusted"`
}

// fingerprint names a key as ssh-keygen does. A certificate has the name of the key that it is for, since that key signs.
func fingerprint(key ssh.PublicKey) string {
	if certificate, is := key.(*ssh.Certificate); is {
		key = certificate.Key
	}
	return ssh.FingerprintSHA256(key)
}

// ReadTrusted reads public keys, one a line, as in a .pub file.
func ReadTrusted(path string) (keys []Key, err error) {
	text, err := readText(path)
	if err != nil {
		return nil, err
	}
	for i, line := range bytes.Split(text, []byte("\n")) {
		line = bytes.TrimSpace(line)
		if len(line) == 0 || line[0] == '#' {
			continue
		}
		key, comment, options, _, err := ssh.ParseAuthorizedKey(line)
		if err != nil || len(options) > 0 { // Options may restrict the key, and would not be honoured.
			return nil, fmt.Errorf("line %d of %s is not a public key alone, as in a .pub file", i+1, path)
		}
		keys = append(keys, Key{fingerprint(key), comment, true})
	}
	if len(keys) == 0 {
		return nil, fmt.Errorf("%s has no key", path)
	}
	return keys, nil
}

// Check returns who signed report, the bytes of the file at path, or nil if nobody did. If any
// keys are trusted, the signer must be one of them.
func Check(path string, report []byte, trusted []Key) (*Key, error) {
	path += Suffix
	text, err := readText(path)
	switch {
	case errors.Is(err, os.ErrNotExist) && len(trusted) == 0:
		return nil, nil
	case errors.Is(err, os.ErrNotExist):
		return nil, fmt.Errorf("it is not signed: there is no %s", path)
	case err != nil:
		return nil, err
	}
	signed, err := sshsig.Unarmor(text)
	if err != nil {
		return nil, fmt.Errorf("%s is not an SSH signature: %w", path, err)
	}
	if signed.Namespace != Namespace {
		return nil, fmt.Errorf("its signature was made for %.100q, and not for %q", signed.Namespace, Namespace)
	}
	if err := sshsig.Verify(bytes.NewReader(report), signed, signed.PublicKey, signed.HashAlgorithm, Namespace); err != nil {
		return nil, fmt.Errorf("it was edited or saved in another form after it was signed, or %s is another file's: %w", path, err)
	}
	signer := Key{Fingerprint: fingerprint(signed.PublicKey)}
	if i := slices.IndexFunc(trusted, func(k Key) bool { return k.Fingerprint == signer.Fingerprint }); i >= 0 {
		return &trusted[i], nil
	}
	if len(trusted) > 0 {
		return &signer, fmt.Errorf("it is signed by the unknown key %s", signer.Fingerprint)
	}
	return &signer, nil
}
