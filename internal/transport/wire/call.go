package wire

import (
	"encoding/binary"
	"fmt"

	"github.com/backplane/backplane/sdk"
	"github.com/backplane/backplane/sdk/proto"
)

// Call is an sdk.Call on its way. The operation is its index among the device's, and the
// handles are the host's.
type Call struct {
	Operation uint32
	Regions   []sdk.Region
	Handles   []uint64
	Payload   []byte
	Ticket    sdk.Ticket
}

// Proto returns c as a message that shares nothing with it.
func (c *Call) Proto() *proto.Call {
	m := &proto.Call{
		Operation: c.Operation, Ticket: uint32(c.Ticket), Handles: append([]uint64{}, c.Handles...),
		Payload: append([]byte{}, c.Payload...),
	}
	for _, r := range c.Regions {
		m.Regions = append(m.Regions, &proto.Region{Memory: uint64(r.Memory), Offset: r.Offset, Size: r.Size})
	}
	return m
}

// CallOf is the inverse of [Call.Proto].
func CallOf(m *proto.Call) *Call {
	c := &Call{Operation: m.GetOperation(), Handles: m.GetHandles(), Payload: m.GetPayload(), Ticket: sdk.Ticket(m.GetTicket())}
	for _, r := range m.GetRegions() {
		c.Regions = append(c.Regions, RegionOf(r))
	}
	return c
}

// In the ring a call is a word of counts, the regions, the handles, and the payload, padded
// with zeros to whole words.
//
//	counts: regions (16 bits) | handles (16) | payload bytes (32)
const maxCallWords = 1 + sdk.MaxRepeated*regionWords + sdk.MaxPayload/8

func (c *Call) appendWords(w []uint64) []uint64 {
	w = append(w, uint64(len(c.Regions))|uint64(len(c.Handles))<<16|uint64(len(c.Payload))<<32)
	for _, r := range c.Regions {
		w = appendRegion(w, r)
	}
	w = append(w, c.Handles...)
	for rest := c.Payload; len(rest) > 0; {
		var word [8]byte
		rest = rest[copy(word[:], rest):]
		w = append(w, binary.LittleEndian.Uint64(word[:]))
	}
	return w
}

// setWords decodes w, which is not empty and may be anything. It reuses c's slices.
func (c *Call) setWords(w []uint64) error {
	regions, handles, bytes := int(uint16(w[0])), int(uint16(w[0]>>16)), int(w[0]>>32)
	w = w[1:]
	if len(w) != regions*regionWords+handles+(bytes+7)/8 {
		return fmt.Errorf("a call of %d regions, %d handles and %d bytes in %d words", regions, handles, bytes, len(w))
	}
	c.Regions, c.Payload = c.Regions[:0], c.Payload[:0]
	for range regions {
		c.Regions, w = append(c.Regions, regionAt(w)), w[regionWords:]
	}
	c.Handles = append(c.Handles[:0], w[:handles]...)
	for _, word := range w[handles:] {
		c.Payload = binary.LittleEndian.AppendUint64(c.Payload, word)
	}
	c.Payload = c.Payload[:bytes]
	return nil
}

func operationProto(op sdk.Operation) *proto.Operation {
	m := &proto.Operation{
		Extension: text(op.Extension.Name), Version: uint32(op.Extension.Version), Name: text(op.Name), Mode: proto.Mode(op.Mode),
		PayloadSize: int32(op.PayloadSize), ResultSize: int32(op.ResultSize),
	}
	for _, o := range op.Operands {
		m.Operands = append(m.Operands, proto.Operand(o))
	}
	return m
}

func operationOf(m *proto.Operation) sdk.Operation {
	op := sdk.Operation{
		Extension: sdk.Extension{Name: m.GetExtension(), Version: int(m.GetVersion())}, Name: m.GetName(), Mode: sdk.OpMode(m.GetMode()),
		PayloadSize: int(m.GetPayloadSize()), ResultSize: int(m.GetResultSize()),
	}
	for _, o := range m.GetOperands() {
		op.Operands = append(op.Operands, sdk.Operand(o))
	}
	return op
}
