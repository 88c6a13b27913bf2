package damage

import (
	"cmp"
	"sync/atomic"

	"github.com/tidwall/btree"

	"github.com/backplane/backplane/dlpack"
	"github.com/backplane/backplane/internal/base/lock"
)

// Ledger says which records know the damage of one storage. Usually that is the storage's own record.
//
// DLPack can give the same bytes a second storage: a program may import a tensor twice, or import what another
// library has made of one of our exports. A failure must show through both. So every storage whose address other code
// knows is listed in one directory, and an import uses the records that the directory already has for its bytes.
type Ledger struct {
	// Record is the storage's own record. It is not used while the storage is borrowed.
	Record *Record
	// parts is empty unless the storage is borrowed. It covers the borrowed bytes, in their order.
	parts []part
	// published is the storage's own listing, if its address was handed out.
	published atomic.Pointer[listing]
}

// part says that the storage's bytes between from and to are those of a listing's record, shift bytes further on.
type part struct {
	listing         *listing
	from, to, shift int64
}

// Address is where other libraries see some memory.
type Address struct {
	// Device is the same for all memory that shares one range of addresses.
	Device dlpack.Device
	// Handle is zero, except on a device whose tensors have a handle in place of an address. Offset then counts from it.
	Handle, Offset uintptr
}

// listing is a range of addresses in the directory. The directory's mutex guards all fields but record.
type listing struct {
	// end is the address after the last byte, and start the offset of the first byte.
	end   Address
	start uintptr
	// origin is the offset that is byte zero of the record.
	origin uintptr
	record *Record
	// journal belongs to the device that made the listing.
	journal *Journal
	// borrowers counts the imports that use a listing of foreign memory. It is zero for memory of our own.
	borrowers int
}

// directory has the listings of the whole process, since an import may come from any runtime. They never overlap.
var directory = struct {
	// The mutex guards the tree and its listings.
	lock.Mutex[lock.Directory]
	*btree.BTreeG[*listing]
}{BTreeG: btree.NewBTreeGOptions(endsBefore, btree.Options{NoLocks: true})}

func endsBefore(a, b *listing) bool {
	x, y := &a.end, &b.end
	return cmp.Or(cmp.Compare(x.Device.Type, y.Device.Type), cmp.Compare(x.Device.ID, y.Device.ID),
		cmp.Compare(x.Handle, y.Handle), cmp.Compare(x.Offset, y.Offset)) < 0
}

// firstOverlapLocked returns the first listing that has any of the bytes from start up to the offset end, or nil.
func firstOverlapLocked(start Address, end uintptr) (found *listing) {
	start.Offset++
	directory.Ascend(&listing{end: start}, func(l *listing) bool {
		if l.end.Device == start.Device && l.end.Handle == start.Handle && l.start < end {
			found = l
		}
		return false
	})
	return found
}

func addListingLocked(start Address, end uintptr, r *Record, j *Journal) *listing {
	l := &listing{end: Address{start.Device, start.Handle, end}, start: start.Offset, origin: start.Offset, record: r, journal: j}
	directory.Set(l)
	return l
}

// Published reports whether imports of the storage's address would find its records.
func (l *Ledger) Published() bool { return l.published.Load() != nil || len(l.parts) > 0 }

// Publish says that other code knows the size bytes of the storage by that address, until [Ledger.Withdraw].
// j is the journal of the storage's device.
func (l *Ledger) Publish(start Address, size int64, j *Journal) {
	directory.Lock()
	defer directory.Unlock()
	if end := start.Offset + uintptr(size); firstOverlapLocked(start, end) == nil {
		l.published.Store(addListingLocked(start, end, l.Record, j))
	}
}

// Borrow says that the storage's bytes between from and to are another library's memory at start, until
// [Ledger.Withdraw]. Nobody else has the storage yet. j is the journal of its device.
func (l *Ledger) Borrow(start Address, from, to int64, j *Journal) {
	directory.Lock()
	defer directory.Unlock()
	base := start.Offset - uintptr(from)
	end := base + uintptr(to)
	for next := start; next.Offset < end; {
		found := l.listingAtLocked(next, end, j)
		if found.journal != j {
			raise(&found.record.onSeveralDevices)
		}
		partEnd := min(found.end.Offset, end)
		if n := len(l.parts); n > 0 && l.parts[n-1].listing == found {
			l.parts[n-1].to = int64(partEnd - base)
		} else {
			l.parts = append(l.parts, part{found, int64(next.Offset - base), int64(partEnd - base), int64(base - found.origin)})
		}
		next.Offset = partEnd
	}
}

// listingAtLocked returns a listing that has the byte at next, and counts the ledger among its borrowers. It widens a
// neighbouring listing of foreign memory rather than add one, so that ever longer views of a tensor keep one record.
func (l *Ledger) listingAtLocked(next Address, end uintptr, j *Journal) *listing {
	found := firstOverlapLocked(next, end)
	switch {
	case found == nil:
	case found.borrowers > 0:
		found.start = min(found.start, next.Offset)
		found.borrowers++
		return found
	case found.start <= next.Offset:
		return found
	default:
		end = found.start
	}
	if n := len(l.parts); n > 0 && l.parts[n-1].listing.borrowers > 0 {
		previous := l.parts[n-1].listing
		previous.end.Offset = end // It overlaps no other listing, so the tree stays in order.
		return previous
	}
	found = addListingLocked(next, end, new(Record), j)
	found.record.Share()
	found.borrowers = 1
	return found
}

// Withdraw undoes Publish and Borrow, once the storage has no holder. The damage of foreign memory is forgotten with
// its last import, because the host cannot see what the owner writes there afterwards.
func (l *Ledger) Withdraw() {
	if l.Published() {
		l.withdraw()
	}
}

func (l *Ledger) withdraw() {
	directory.Lock()
	defer directory.Unlock()
	if own := l.published.Swap(nil); own != nil {
		directory.Delete(own)
	}
	for _, p := range l.parts {
		if p.listing.borrowers == 1 {
			directory.Delete(p.listing)
			p.listing.record.Renew()
		}
		p.listing.borrowers = max(p.listing.borrowers-1, 0)
	}
	clear(l.parts)
	l.parts = l.parts[:0]
}

// AppendUses appends the uses that stand for the storage's bytes between from and to.
func (l *Ledger) AppendUses(uses []Use, from, to int64, mode Mode) []Use {
	if len(l.parts) == 0 {
		return append(uses, Use{Record: l.Record, From: from, To: to, Mode: mode})
	}
	for _, p := range l.parts {
		if first, end := max(from, p.from), min(to, p.to); first < end {
			uses = append(uses, Use{Record: p.listing.record, From: first + p.shift, To: end + p.shift, Mode: mode})
		}
	}
	return uses
}

// Check returns an error if any of the storage's bytes between from and to is damaged.
func (l *Ledger) Check(from, to int64) error {
	if len(l.parts) == 0 {
		return l.Record.Check(from, to)
	}
	var room [2]Use
	return CheckReads(l.AppendUses(room[:0], from, to, Reads))
}
