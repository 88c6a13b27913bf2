package agreement

import (
	"testing"

	"github.com/backplane/backplane/dlpack"
	"github.com/backplane/backplane/internal/base/plain"
	. "github.com/backplane/backplane/internal/testenv"
)

func TestANoteWithAnyBitChangedConfirmsNothingAndNamesNoDifference(t *testing.T) {
	own := Call{Bytes: 64, DType: dlpack.Float32, Kind: 1}
	theirs := own
	theirs.Rank = 1
	OK(t, NewNote(theirs).Confirm(1, own))
	for bit := range 8 * NoteSize {
		n := NewNote(theirs)
		plain.Bytes(&n)[bit/8] ^= 1 << (bit % 8)
		if n.Confirm(1, own) == nil || n.Difference(own) != nil {
			t.Errorf("with bit %d changed: %v, and %v", bit, n.Confirm(1, own), n.Difference(own))
		}
	}
	if (Note{}).Confirm(0, Call{}) == nil || NewNote(theirs).Confirm(2, own) == nil {
		t.Error("a note that never came, or that came from another rank, was confirmed")
	}
}

func TestAWithdrawnNoteStillNamesADifference(t *testing.T) {
	n := NewNote(Call{Bytes: 8, Kind: Transfer, Rank: 1})
	n.Withdraw()
	Contains(t, n.Confirm(1, Call{Bytes: 8, Kind: Transfer}).Error(), "rank 1 has given it up")
	Contains(t, n.Confirm(1, Call{Bytes: 4, Kind: Transfer}).Error(), "size in a transfer: rank 0 has 4 bytes, and rank 1 has 8 bytes")
}
