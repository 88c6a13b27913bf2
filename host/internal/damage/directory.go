package damage

import (
	"cmp"
	"maps"
	"slices"

	"github.com/tidwall/btree"

	"github.com/backplane/backplane/dlpack"
	"github.com/backplane/backplane/internal/base/lock"
)

// Address is where other libraries see some memory.
type Address struct {
	// Device is the same for all memory that shares one range of addresses.
	Device dlpack.Device
	// Handle is zero, except on a device whose tensors have a handle in place of an address. Offset then counts from it.
	Handle, Offset uintptr
}

// listing is a range of addresses in the directory. The directory's mutex guards all fields but record and journal.
type listing struct {
	// end is the address after the last byte, and start the offset of the first byte.
	end   Address
	start uintptr
	// zero is the offset that is byte zero of the record.
	zero   uintptr
	record *Record
	// journal belongs to the device that made the listing, and never changes. others counts the imports on each other device.
	journal *Journal
	others  map[*Journal]int
	// borrowers counts the imports that use a listing of foreign memory. It is zero for memory of our own.
	borrowers int
}

// directory has the listings of the whole process, since an import may come from any runtime. They never overlap.
var directory = struct {
	// The mutex guards the tree, its listings and key.
	lock.Mutex[lock.Directory]
	*btree.BTreeG[*listing]
	// key is what a search gives to the tree. A local variable would be allocated for each search.
	key listing
}{BTreeG: btree.NewBTreeGOptions(endsBefore, btree.Options{NoLocks: true})}

func endsBefore(a, b *listing) bool {
	x, y := &a.end, &b.end
	if x.Device == y.Device && x.Handle == y.Handle {
		return x.Offset < y.Offset
	}
	return cmp.Or(cmp.Compare(x.Device.Type, y.Device.Type), cmp.Compare(x.Device.ID, y.Device.ID), cmp.Compare(x.Handle, y.Handle)) < 0
}

// firstOverlapLocked returns the first listing that has any of the bytes from start up to the offset end, or nil.
func firstOverlapLocked(start Address, end uintptr) (found *listing) {
	start.Offset++
	directory.key.end = start
	directory.Ascend(&directory.key, func(l *listing) bool {
		if l.end.Device == start.Device && l.end.Handle == start.Handle && l.start < end {
			found = l
		}
		return false
	})
	return found
}

func addListingLocked(start Address, end uintptr, r *Record, j *Journal) *listing {
	l := &listing{end: Address{start.Device, start.Handle, end}, start: start.Offset, zero: start.Offset, record: r, journal: j}
	directory.Set(l)
	return l
}

// countLocked adds n to the imports that the device of the journal j has of the listing's memory.
func (l *listing) countLocked(j *Journal, n int) {
	if j == l.journal {
		return
	}
	if l.others == nil {
		l.others = map[*Journal]int{}
		raise(&l.record.onSeveralDevices)
	}
	l.others[j] += n
	if l.others[j] == 0 {
		delete(l.others, j)
	}
}

// pollDevices calls Poll on the journal of every device that has the listing's memory.
func (l *listing) pollDevices() {
	l.journal.Poll()
	if !l.record.onSeveralDevices.Load() {
		return
	}
	directory.Lock()
	others := slices.Collect(maps.Keys(l.others))
	directory.Unlock()
	for _, j := range others {
		j.Poll()
	}
}

// appendListings appends the listings that have any of the size bytes from start.
func appendListings(found []*listing, start Address, size int64) []*listing {
	directory.Lock()
	defer directory.Unlock()
	for end := start.Offset + uintptr(size); start.Offset < end; {
		l := firstOverlapLocked(start, end)
		if l == nil {
			break
		}
		found, start.Offset = append(found, l), l.end.Offset
	}
	return found
}

// CheckAt returns an error if any of the size bytes from start is damaged. It is for memory that another library has
// handed over, and that may be our own or have been imported before. It may call a backend.
func CheckAt(start Address, size int64) error {
	var room [2]*listing
	for _, l := range appendListings(room[:0], start, size) {
		l.pollDevices()
		from := int64(start.Offset - l.zero)
		if err := l.record.Check(from, from+size); err != nil {
			return err
		}
	}
	return nil
}

// Unlist takes our own memory in the size bytes from start out of the directory, since that memory is being freed.
func Unlist(start Address, size int64) {
	found := appendListings(nil, start, size)
	directory.Lock()
	defer directory.Unlock()
	for _, l := range found {
		if l.borrowers == 0 {
			l.removeLocked()
		}
	}
}

// removeLocked takes l out of the directory, unless it is gone already and another listing has its address.
func (l *listing) removeLocked() {
	if listed, _ := directory.Get(l); listed == l {
		directory.Delete(l)
	}
}

// Borrowing is one import's share in the directory.
type Borrowing struct {
	// parts cover the borrowed bytes, in their order. They do not change after Begin.
	parts []part
	// room holds parts if there is only one, as there usually is.
	room    [1]part
	journal *Journal
}

// part says that the storage's bytes between from and to are those of a listing's record, shift bytes further on.
type part struct {
	listing         *listing
	from, to, shift int64
}

// Begin says that a storage's bytes between from and to are another library's memory at start. j is the journal of
// the storage's device. The caller calls End before that library gets its memory back, and does not copy b.
func (b *Borrowing) Begin(start Address, from, to int64, j *Journal) {
	b.parts, b.journal = b.room[:0], j
	directory.Lock()
	defer directory.Unlock()
	base := start.Offset - uintptr(from)
	end := base + uintptr(to)
	for next := start; next.Offset < end; {
		found := b.listingAtLocked(next, end, j)
		partEnd := min(found.end.Offset, end)
		if n := len(b.parts); n > 0 && b.parts[n-1].listing == found {
			b.parts[n-1].to = int64(partEnd - base)
		} else {
			found.countLocked(j, 1)
			b.parts = append(b.parts, part{found, int64(next.Offset - base), int64(partEnd - base), int64(base - found.zero)})
		}
		next.Offset = partEnd
	}
}

// listingAtLocked returns a listing that has the byte at next, and counts b among its borrowers. It widens a
// neighbouring listing of foreign memory rather than add one, so that ever longer views of a tensor keep one record.
func (b *Borrowing) listingAtLocked(next Address, end uintptr, j *Journal) *listing {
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
	if n := len(b.parts); n > 0 && b.parts[n-1].listing.borrowers > 0 {
		previous := b.parts[n-1].listing
		previous.end.Offset = end // It overlaps no other listing, so the tree stays in order.
		return previous
	}
	found = addListingLocked(next, end, new(Record), j)
	found.record.Share()
	found.borrowers = 1
	return found
}

// End gives up the share. The damage of foreign memory is forgotten with its last
// import, because the host cannot see what the owner writes there afterwards.
func (b *Borrowing) End() {
	directory.Lock()
	defer directory.Unlock()
	for _, p := range b.parts {
		p.listing.countLocked(b.journal, -1)
		if p.listing.borrowers == 1 {
			directory.Delete(p.listing)
			p.listing.record.Renew()
		}
		p.listing.borrowers = max(p.listing.borrowers-1, 0)
	}
}
