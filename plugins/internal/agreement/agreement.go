// Package agreement defines the notes by which the ranks of a group check each other.
//
// NCCL does not compare the calls that the ranks make, and a rank that is aborted lets its peers finish with garbage.
// So before each operation a rank sends its peers a note that describes its call, and afterwards it sends the note
// again.
//
// The first note lets a peer name a difference between the calls, even if the operation then hangs. The second note
// shows that the sender had not failed by the end of the operation, because a rank that fails withdraws its notes
// before it aborts.
package agreement

import (
	"fmt"
	"hash/crc32"
	"sync/atomic"
	"unsafe"

	"github.com/backplane/backplane/dlpack"
	"github.com/backplane/backplane/internal/base/plain"
	"github.com/backplane/backplane/sdk"
)

// Call has the facts of one operation on which the ranks must agree. A field that the operation does not use is zero.
type Call struct {
	// Bytes is the size of one rank's part of the data.
	Bytes     int64
	DType     dlpack.DType
	Root      int32
	Kind      uint16 // Kind is an [sdk.CollectiveKind], or Transfer.
	Reduction uint16
	// Rank is the rank that makes the call. It is the one field in which the ranks differ.
	Rank int32
}

// Transfer is the Kind of a send, and of the receive that matches it.
const Transfer = 0x100

// Note is a [Call] in the form in which it travels between ranks. A note lies in host memory that a device may read or
// write at any time.
type Note struct {
	call Call
	// checksum covers call. It tells a whole note from garbage, and from a note that has only partly arrived.
	checksum uint32
	// standing has the value stands until the sender withdraws the note, and is zero afterwards.
	standing uint32
}

// NoteSize is the size of a note in bytes.
const NoteSize = int(unsafe.Sizeof(Note{}))

// StandingOffset is the offset in a note of the word that [Note.Withdraw] clears. A kernel withdraws a note by clearing
// that word.
const StandingOffset = unsafe.Offsetof(Note{}.standing)

// stands marks a note that has not been withdrawn. It is a value that zeroed memory or garbage is unlikely to have.
const stands = 0x5AFEC0DE

// NewNote returns the note for a call.
func NewNote(c Call) Note { return Note{c, crc32.ChecksumIEEE(plain.Bytes(&c)), stands} }

// Withdraw marks the note as no longer true. Any rank that receives the note from then on fails.
func (n *Note) Withdraw() { atomic.StoreUint32(&n.standing, 0) }

// isWhole reports whether all of the note's call has arrived.
func (n Note) isWhole() bool { return n.checksum == NewNote(n.call).checksum }

// Difference compares a peer's note with own, which is this rank's call. It returns an error that names the difference
// if the note is whole and describes another call. It returns nil for a note that has not arrived, so it may be used
// while the operation runs.
func (n Note) Difference(own Call) error {
	theirs := n.call
	theirs.Rank = own.Rank
	if theirs == own || !n.isWhole() {
		return nil
	}
	differ := func(what string, mine, other any) error {
		return fmt.Errorf("the ranks disagree on the %s: rank %d has %v, and rank %d has %v", what, own.Rank, mine, n.call.Rank, other)
	}
	switch kind := kindName(own.Kind); {
	case theirs.Kind != own.Kind:
		return differ("operation", kind, kindName(theirs.Kind))
	case theirs.DType != own.DType:
		return differ("type in "+kind, own.DType, theirs.DType)
	case theirs.Bytes != own.Bytes:
		return differ("size in "+kind, fmt.Sprint(own.Bytes, " bytes"), fmt.Sprint(theirs.Bytes, " bytes"))
	case theirs.Reduction != own.Reduction:
		return differ("reduction in "+kind, sdk.Reduction(own.Reduction), sdk.Reduction(theirs.Reduction))
	default:
		return differ("root in "+kind, own.Root, theirs.Root)
	}
}

// Confirm checks a peer's note after the operation has ended. It returns nil only if the note shows that the rank
// sender made a call that matches own, and had not failed.
func (n Note) Confirm(sender int32, own Call) error {
	switch err := n.Difference(own); {
	case err != nil:
		return err
	case !n.isWhole() || n.call.Rank != sender:
		return fmt.Errorf("rank %d has given it up, or a rank that passes on its data has", sender)
	case n.standing != stands:
		return fmt.Errorf("rank %d has given it up", sender)
	}
	return nil
}

func kindName(kind uint16) string {
	if kind == Transfer {
		return "a transfer"
	}
	return sdk.CollectiveKind(kind).String()
}
