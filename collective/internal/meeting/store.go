package meeting

import (
	"cmp"
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"syscall"

	"github.com/backplane/backplane/sdk"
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

// noticeKey has rank 0's notice in JSON.
const noticeKey = "/backplane/meeting"

// notice is what rank 0 puts in the store. It is zero while rank 0 is not listening.
type notice struct {
	Address string
	// Secret is empty if the job has one of its own, which must not reach the store.
	Secret string
}

func (p Place) findInStore(ctx context.Context) (address string, job Job, err error) {
	text, err := p.askStore(ctx, nil)
	if err != nil {
		return "", job, err
	}
	var n notice
	if err := json.Unmarshal(text, &n); err != nil || n.Address == "" {
		return "", job, errors.New("it has put no address in torchrun's store")
	}
	if (n.Secret == "") == (p.Job.Secret == "") {
		return "", job, sdk.Errorf(sdk.ErrInvalidArgument, "BACKPLANE_JOB_SECRET is set for only one of rank 0 and this rank")
	}
	return n.Address, Job{ID: p.Job.ID, Secret: p.Job.Secret + n.Secret}, nil
}

func (p Place) publish(ctx context.Context, n notice) error {
	text, _ := json.Marshal(n) // It has only strings.
	_, err := p.askStore(ctx, appendString(appendString([]byte{querySet}, noticeKey), string(text)))
	return err
}

// addressTowardStore returns the address by which this machine reaches the store, since the other ranks are on that
// network too. If the store is on this machine, its name may mean loopback here and something else to them.
func (p Place) addressTowardStore(ctx context.Context) (string, error) {
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", p.Address)
	if err != nil {
		return "", fmt.Errorf("reaching torchrun's store: %w", err)
	}
	defer conn.Close()
	host := hostOf(conn.LocalAddr())
	if p.SeveralMachines && isLoopback(host) && !isLoopbackByName(p.Address) {
		return cmp.Or(outwardAddress(), host), nil
	}
	return host, nil
}

func appendString(b []byte, s string) []byte {
	return append(binary.NativeEndian.AppendUint64(b, uint64(len(s))), s...)
}

// askStore sends queries that have no answer, and then returns the notice, once its key exists.
func (p Place) askStore(ctx context.Context, queries []byte) (text []byte, err error) {
	defer func() {
		if ctx.Err() == nil && (errors.Is(err, io.EOF) || errors.Is(err, syscall.ECONNRESET)) {
			err = errors.New("the store has hung up, as one from before PyTorch 2.2 does. Use a later torchrun, or start the ranks by other means")
		}
		if err != nil {
			err = fmt.Errorf("waiting for rank 0's address in torchrun's store: %w", cmp.Or(ctx.Err(), err))
		}
	}()
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", p.Address)
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()

	request := append(binary.NativeEndian.AppendUint32([]byte{queryValidate}, storeMagic), queries...)
	request = appendString(binary.NativeEndian.AppendUint64(append(request, queryWait), 1), noticeKey)
	if err := exchange(conn, request, new(uint8)); err != nil {
		return nil, err
	}
	var length uint64
	if err := exchange(conn, appendString([]byte{queryGet}, noticeKey), &length); err != nil {
		return nil, err
	}
	text = make([]byte, min(length, messageLimit))
	_, err = io.ReadFull(conn, text)
	return text, err
}

func exchange(conn net.Conn, request []byte, answer any) error {
	if _, err := conn.Write(request); err != nil {
		return err
	}
	return binary.Read(conn, binary.NativeEndian, answer)
}
