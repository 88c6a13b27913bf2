package damage

import "sync/atomic"

// Ledger says which records know the damage of one storage. Usually that is the storage's own record.
//
// DLPack can give the same bytes a second storage: a program may import a tensor twice, or import what another
// library has made of one of our exports. A failure must show through both. So every storage whose address other code
// knows is listed in one directory, and an import uses the records that the directory already has for its bytes.
type Ledger struct {
	// Record is the storage's own record. It is not used while the storage is borrowed.
	Record *Record
	// Borrowed is nil unless the storage is another library's memory.
	Borrowed *Borrowing
	// published is the storage's own listing, if its address was handed out.
	published atomic.Pointer[listing]
}

// Published reports whether imports of the storage's address would find its records.
func (l *Ledger) Published() bool { return l.published.Load() != nil || l.Borrowed != nil }

// Publish says that other code knows the size bytes of the storage by that address, until [Ledger.Withdraw].
// j is the journal of the storage's device.
func (l *Ledger) Publish(start Address, size int64, j *Journal) {
	directory.Lock()
	defer directory.Unlock()
	if end := start.Offset + uintptr(size); firstOverlapLocked(start, end) == nil {
		l.published.Store(addListingLocked(start, end, l.Record, j))
	}
}

// Withdraw undoes Publish, once the storage has no holder. A borrowed storage keeps its share in the directory until its
// work has finished, because a later import of the same bytes must still see a failure of that work.
func (l *Ledger) Withdraw() {
	if l.Published() {
		l.withdraw()
	}
}

func (l *Ledger) withdraw() {
	l.Borrowed = nil
	if own := l.published.Swap(nil); own != nil {
		directory.Lock()
		defer directory.Unlock()
		own.removeLocked()
	}
}

// PollDevices calls [Journal.Poll] for every device on which the storage's bytes may have a second storage.
func (l *Ledger) PollDevices() {
	if own := l.published.Load(); own != nil {
		own.pollDevices()
	} else if l.Borrowed != nil {
		for _, p := range l.Borrowed.parts {
			p.listing.pollDevices()
		}
	}
}

// AppendUses appends the uses that stand for the storage's bytes between from and to.
func (l *Ledger) AppendUses(uses []Use, from, to int64, mode Mode) []Use {
	if l.Borrowed == nil {
		return append(uses, Use{Record: l.Record, From: from, To: to, Mode: mode})
	}
	for _, p := range l.Borrowed.parts {
		if first, end := max(from, p.from), min(to, p.to); first < end {
			uses = append(uses, Use{Record: p.listing.record, From: first + p.shift, To: end + p.shift, Mode: mode})
		}
	}
	return uses
}

// Check returns an error if any of the storage's bytes between from and to is damaged.
func (l *Ledger) Check(from, to int64) error {
	if l.Borrowed == nil {
		return l.Record.Check(from, to)
	}
	var room [2]Use
	return CheckReads(l.AppendUses(room[:0], from, to, Reads))
}
