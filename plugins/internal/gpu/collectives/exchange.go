package collectives

import (
	"cmp"

	"github.com/backplane/backplane/plugins/internal/agreement"
	"github.com/backplane/backplane/sdk"
)

// transfer is one send or one receive, of size bytes at an address on the device.
type transfer struct {
	sends   bool
	peer    int32
	address uintptr
	size    int64
}

// exchange handles [sdk.OpExchange].
func (d *Device) exchange(call *sdk.Call, _ []byte) error {
	e, err := sdk.DecodeExchange(call)
	if err != nil {
		return err
	}
	g, err := d.group(e.Group)
	if err != nil {
		return err
	}
	return g.exchange(call, e.Routes, call.Regions)
}

// exchange queues receives and sends that progress together. Each route has two regions: the one to receive into, and
// then the one to send.
func (g *group) exchange(call *sdk.Call, routes []sdk.Route, regions []sdk.Region) error {
	var transfers []transfer
	for i, r := range regions {
		t := transfer{sends: i%2 == 1, peer: routes[i/2].From, address: g.address(r), size: r.Size}
		if t.sends {
			t.peer = routes[i/2].To
		}
		// An empty region normally stands for no transfer. With its peer given as ^rank, it is a transfer of no bytes,
		// for which the two ranks still compare notes.
		announced := t.size == 0 && t.peer < 0
		if announced {
			t.peer = ^t.peer
		}
		if err := checkRank(t.peer, g.member.Size); err != nil {
			return err
		}
		if announced || t.size > 0 {
			transfers = append(transfers, t)
		}
	}
	return g.submit(call, len(transfers), 2*len(transfers), func(sheet *sheet) []func() error {
		framed := g.frame(sheet, transfers)
		return []func() error{func() error { return g.transferAll(call.Stream, framed) }}
	})
}

// frame returns the transfers with the notes added. Each transfer with another rank comes between two transfers of its
// sender's note. The library keeps the order of the transfers between two ranks, so one note arrives before the data
// and one after it.
func (g *group) frame(sheet *sheet, transfers []transfer) (framed []transfer) {
	for _, t := range transfers {
		own := agreement.Call{Bytes: t.size, Kind: agreement.Transfer, Rank: g.member.Rank}
		note := func(address uintptr) transfer { return transfer{t.sends, t.peer, address, int64(agreement.NoteSize)} }
		switch {
		case t.peer == g.member.Rank:
			framed = append(framed, t)
		case t.sends:
			sent := note(sheet.tell(own))
			framed = append(framed, sent, t, sent)
		default:
			g.receives.Store(true)
			framed = append(framed, note(sheet.expect(t.peer, own)), t, note(sheet.expect(t.peer, own)))
		}
	}
	return framed
}

// transferAll gives the transfers to the library between its GroupStart and GroupEnd, so that they progress together.
func (g *group) transferAll(s sdk.Stream, transfers []transfer) error {
	lib := g.lib
	err := lib.call(&lib.GroupStart)
	for _, t := range transfers {
		f := &lib.Recv
		if t.sends {
			f = &lib.Send
		}
		if err == nil && t.size > 0 {
			err = lib.call(f, t.address, uintptr(t.size), ncclBytes, uintptr(t.peer), g.handle, g.native(s))
		}
	}
	return cmp.Or(err, lib.call(&lib.GroupEnd))
}
