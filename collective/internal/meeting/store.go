package meeting

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
)

// These are from the protocol of PyTorch's TCPStore, in which a number has the machine's own byte order,
// and a string is its length in 64 bits and then its bytes. No Go library speaks it.
const (
	queryValidate = 0
	querySet      = 1
	queryGet      = 3
	queryWait     = 6
	storeMagic    = 0x3C85F7CE
)

// portKey has the port of rank 0 while that is listening, and is empty otherwise.
const portKey = "/backplane/port"

// find returns the address of rank 0.
func (p Place) find(ctx context.Context) (string, error) {
	if !p.Store {
		return p.Address, nil
	}
	port, err := p.askStore(ctx, nil)
	if err == nil && port == "" {
		err = errors.New("it has put no port in torchrun's store")
	}
	host, _, _ := net.SplitHostPort(p.Address) // Attend has checked it.
	return net.JoinHostPort(host, port), err
}

func (p Place) publish(ctx context.Context, port string) error {
	_, err := p.askStore(ctx, appendString(appendString([]byte{querySet}, portKey), port))
	return err
}

func appendString(b []byte, s string) []byte {
	return append(binary.NativeEndian.AppendUint64(b, uint64(len(s))), s...)
}

// askStore sends queries that have no answer, and then returns the port, once its key exists.
func (p Place) askStore(ctx context.Context, queries []byte) (port string, err error) {
	defer func() {
		if err != nil {
			err = fmt.Errorf("waiting for rank 0's port in torchrun's store: %w", cmp.Or(ctx.Err(), err))
		}
	}()
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", p.Address)
	if err != nil {
		return "", err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()

	request := append(binary.NativeEndian.AppendUint32([]byte{queryValidate}, storeMagic), queries...)
	request = appendString(binary.NativeEndian.AppendUint64(append(request, queryWait), 1), portKey)
	if err := exchange(conn, request, new(uint8)); err != nil {
		return "", err
	}
	var length uint64
	if err := exchange(conn, appendString([]byte{queryGet}, portKey), &length); err != nil {
		return "", err
	}
	text := make([]byte, min(length, uint64(len("65535"))))
	_, err = io.ReadFull(conn, text)
	return string(text), err
}

func exchange(conn net.Conn, request []byte, answer any) error {
	if _, err := conn.Write(request); err != nil {
		return err
	}
	return binary.Read(conn, binary.NativeEndian, answer)
}
