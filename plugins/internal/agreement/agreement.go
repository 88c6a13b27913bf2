// Package agreement has the notes by which the ranks of a group check each other.
//
// NCCL does not compare what the ranks ask of it, and a rank that is aborted lets its peers finish with garbage.
// So a rank sends a note that describes its call before each operation, and sends it again afterwards. The first
// note lets a peer name a difference even if the operation then hangs. The second shows that the sender had not
// failed by the end, since a rank withdraws its notes before it aborts.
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

// Call is what the ranks must agree on. A field that the operation does not use is zero.
type Call struct {
	// Bytes is the size of one rank's part.
	Bytes     int64
	DType     dlpack.DType
	Root      int32
	Kind      uint16 // It is an [sdk.CollectiveKind], or Transfer.
	Reduction uint16
	// Rank is the rank that makes the call.
	Rank int32
}

// Transfer is the kind of a send and of its receive.
const Transfer = 0x100

// Note is a call as it travels between the ranks. It lies in memory that a device reads and writes at any time.
type Note struct {
	call Call
	// checksum tells a whole note from garbage, and from one that has arrived in part.
	checksum uint32
	// standing is stands until the sender withdraws the note.
	standing uint32
}

// NoteSize is the size of a note in bytes.
const NoteSize = int(unsafe.Sizeof(Note{}))

// StandingOffset is the offset of the word that withdrawing a note clears. A kernel can clear that word too.
const StandingOffset = unsafe.Offsetof(Note{}.standing)

const stands = 0x5AFEC0DE

// NewNote returns the note for a call.
func NewNote(c Call) Note { return Note{c, crc32.ChecksumIEEE(plain.Bytes(&c)), stands} }

// Withdraw marks a note that may not have been sent yet, so that its receiver fails.
func (n *Note) Withdraw() { atomic.StoreUint32(&n.standing, 0) }

func (n Note) isWhole() bool { return n.checksum == NewNote(n.call).checksum }

// Difference returns an error if the note has arrived and describes another call than own, which is this rank's.
// The note may still be on its way.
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

// Confirm returns an error unless the note shows that sender made the call own, and had not failed. The note is no
// longer on its way.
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
