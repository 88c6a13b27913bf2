package meeting

import (
	"crypto/ed25519"
	"crypto/pbkdf2"
	"crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"errors"
	"fmt"
	"strconv"
)

// Job says who may come to a meeting: the ranks that have the same two values.
type Job struct {
	// ID is public, and tells jobs apart that were given one port by accident.
	ID string
	// Secret may be empty for a meeting on loopback, or in torchrun's store.
	Secret string
}

const (
	// protocol names this version of the meeting to TLS.
	protocol = "backplane-join/2"
	// keyRounds slows down somebody who has seen the public key, and tries to guess a weak secret.
	keyRounds = 100_000
)

// errStranger is the cause of a handshake's failure if the other side speaks the protocol, and is not of the job.
var errStranger = errors.New("it is not of this job")

// credentials returns the settings of TLS for both sides of a meeting. All ranks derive one key from the job, and each
// side proves that it has that key. So neither the secret nor the group's id crosses the network in the clear.
func (j Job) credentials() (*tls.Config, error) {
	seed, err := pbkdf2.Key(sha256.New, j.Secret, []byte(protocol+" "+j.ID), keyRounds, ed25519.SeedSize)
	if err != nil {
		return nil, err
	}
	key, name := ed25519.NewKeyFromSeed(seed), strconv.QuoteToASCII(j.ID)
	template := &x509.Certificate{Subject: pkix.Name{CommonName: name}}
	certificate, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	if err != nil {
		return nil, err
	}
	verify := func(state tls.ConnectionState) error {
		switch peer := state.PeerCertificates[0]; {
		case state.NegotiatedProtocol != protocol:
			return errors.New("it speaks another protocol")
		case peer.Subject.CommonName != name:
			return fmt.Errorf("%w: its job's id is %.100s, and this rank's is %s", errStranger, peer.Subject.CommonName, name)
		case !key.Public().(ed25519.PublicKey).Equal(peer.PublicKey):
			return fmt.Errorf("%w: it has another BACKPLANE_JOB_SECRET than this rank", errStranger)
		}
		return nil
	}
	return &tls.Config{
		MinVersion: tls.VersionTLS13, NextProtos: []string{protocol}, SessionTicketsDisabled: true,
		Certificates: []tls.Certificate{{Certificate: [][]byte{certificate}, PrivateKey: key}},
		// No authority has signed the certificates. The key itself is what verify checks.
		ClientAuth: tls.RequireAnyClientCert, InsecureSkipVerify: true, VerifyConnection: verify,
	}, nil
}
