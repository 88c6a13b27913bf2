package remote

import (
	"context"
	"os"

	"github.com/backplane/backplane/internal/base/handle"
	"github.com/backplane/backplane/internal/sys/scarce"
	"github.com/backplane/backplane/internal/sys/shm"
	"github.com/backplane/backplane/internal/transport/wire"
	"github.com/backplane/backplane/sdk"
	"github.com/backplane/backplane/sdk/proto"
)

// maxWindow bounds the shared memory that one large Write or Read goes through.
const maxWindow = 64 << 20

func (d *device) Alloc(size int64, opts sdk.AllocOptions) (sdk.Memory, error) {
	req := &proto.AllocRequest{
		Device: d.ordinal, Memory: handle.Next(), Size: size, Shape: opts.Shape,
		Shareable: opts.Shareable, Growing: opts.Growing, Address: opts.Address,
	}
	if opts.DType.Lanes != 0 {
		req.Dtype = wire.DTypeProto(opts.DType)
	}
	_, err := call(d.Client, d.rpc.Alloc, req)
	return made[sdk.Memory](req.GetMemory(), err)
}

func (d *device) Free(m sdk.Memory) error { return release(d, d.rpc.Free, m) }

func (d *device) MemoryInfo() (free, total int64, err error) {
	resp, err := call(d.Client, d.rpc.MemoryInfo, d.request())
	return resp.GetFree(), resp.GetTotal(), err
}

func (d *device) Copy(s sdk.Stream, dst, src sdk.Region) error {
	return d.lane.submit(wire.Command{Op: wire.OpCopy, Stream: uint64(s), Dst: dst, Src: src})
}

// CopyPeer needs no ordinal, since handles are unique in the plugin.
func (d *device) CopyPeer(s sdk.Stream, dst sdk.Region, _ int, src sdk.Region) error {
	return d.Copy(s, dst, src)
}

func (d *device) Fill(s sdk.Stream, dst sdk.Region, pattern uint32, width int) error {
	return d.lane.submit(wire.Command{Op: wire.OpFill, Stream: uint64(s), Dst: dst, Pattern: pattern, Width: uint8(width)})
}

func (d *device) Write(ctx context.Context, s sdk.Stream, dst sdk.Region, src []byte) error {
	// A write cannot be canceled, so this wait is what lets a caller leave a plugin that is stopped or has no Interrupt.
	if err := d.SyncStream(ctx, s); err != nil {
		return err
	}
	return d.inPieces(ctx, dst, src, func(region sdk.Region, piece []byte, window *shm.Mapping) (err error) {
		req := &proto.WriteRequest{Stream: uint64(s), Dst: wire.RegionProto(region), Data: piece, Call: d.callID(ctx)}
		if window != nil {
			copy(window.Bytes, piece)
			req.Data = nil
			if req.File, err = d.sendFile(window.File); err != nil {
				return err
			}
		}
		lasting, end := d.interruptible(ctx, req.GetCall(), neverCancel)
		defer end()
		_, err = d.rpc.Write(lasting, req)
		return err
	})
}

func (d *device) Read(ctx context.Context, s sdk.Stream, dst []byte, src sdk.Region) error {
	// The read of a plugin that has no Interrupt is canceled, which drops its answer. The ring's wait hands a failure of
	// earlier work back to the stream, so it comes first.
	if ctx.Done() != nil {
		if err := d.SyncStream(ctx, s); err != nil {
			return err
		}
	}
	return d.inPieces(ctx, src, dst, func(region sdk.Region, piece []byte, window *shm.Mapping) (err error) {
		req := &proto.ReadRequest{Stream: uint64(s), Src: wire.RegionProto(region), Call: d.callID(ctx)}
		if window != nil {
			if req.File, err = d.sendFile(window.File); err != nil {
				return err
			}
		}
		lasting, end := d.interruptible(ctx, req.GetCall(), mayCancel)
		defer end()
		resp, err := d.rpc.Read(lasting, req)
		switch {
		case err != nil:
			if window != nil && ctx.Err() != nil {
				d.dropFile(req.GetFile())
			}
			return err
		case window != nil:
			copy(piece, window.Bytes)
		case len(resp.GetData()) != len(piece):
			return sdk.Errorf(sdk.ErrInternal, "the plugin sent %d bytes for a read of %d", len(resp.GetData()), len(piece))
		default:
			copy(piece, resp.GetData())
		}
		return nil
	})
}

// dropFile has the plugin close a file whose call was given up, perhaps before it arrived. A write takes its file before it
// looks at anything else, so one that names no stream does that and then fails.
func (d *device) dropFile(id uint64) {
	_, _ = call(d.Client, d.rpc.Write, &proto.WriteRequest{File: id})
}

// inPieces cuts a transfer into messages, or into turns through a shared window.
func (d *device) inPieces(ctx context.Context, r sdk.Region, data []byte, move func(sdk.Region, []byte, *shm.Mapping) error) error {
	// The transfer comes after the commands that were submitted before it.
	if err := d.lane.flush(ctx); err != nil {
		return err
	}
	step := int64(wire.MaxInline)
	var window *shm.Mapping
	if d.passesFiles && r.Size > step {
		var err error
		step = min(r.Size, maxWindow)
		if window, err = shm.New(step); err != nil {
			return scarce.Error(err)
		}
		defer window.Close()
	}
	for at := int64(0); at < r.Size; at += step {
		if err := ctx.Err(); err != nil {
			return err
		}
		n := min(r.Size-at, step)
		if err := move(r.Slice(at, n), data[at:at+n], window); err != nil {
			return err
		}
	}
	return nil
}

func (d *device) sendFile(f *os.File) (uint64, error) {
	id, err := d.process.files.Send(f)
	if err != nil && (d.Err() != nil || d.exitsWithin(exitPatience)) {
		return 0, d.broken(err)
	}
	return id, err
}

func (d *device) Pin(pages []byte) (sdk.Memory, error) {
	m, ok := shm.Find(pages)
	if !ok {
		return 0, sdk.Errorf(sdk.ErrInvalidArgument, "a plugin process can pin only a shared mapping")
	}
	return d.open(d.rpc.Pin, sdk.SharedMemory{File: m.File, Size: int64(len(pages))})
}

func (d *device) OpenMemory(shared sdk.SharedMemory) (sdk.Memory, error) {
	return d.open(d.rpc.OpenMemory, shared)
}

func (d *device) open(method rpc[proto.OpenMemoryRequest, proto.Empty], shared sdk.SharedMemory) (_ sdk.Memory, err error) {
	req := &proto.OpenMemoryRequest{
		Device: d.ordinal, Memory: handle.Next(), Shared: &proto.SharedMemory{Token: shared.Token, Size: shared.Size},
	}
	if shared.File != nil {
		if req.Shared.File, err = d.sendFile(shared.File); err != nil {
			return 0, err
		}
	}
	_, err = call(d.Client, method, req)
	return made[sdk.Memory](req.GetMemory(), err)
}

func (d *device) ShareMemory(m sdk.Memory) (sdk.SharedMemory, error) {
	resp, err := call(d.Client, d.rpc.ShareMemory, &proto.Handle{Handle: uint64(m)})
	shared := sdk.SharedMemory{Token: resp.GetToken(), Size: resp.GetSize()}
	if err == nil && resp.GetFile() != 0 {
		shared.File, err = d.process.files.Receive(resp.GetFile())
		if err != nil && d.Err() != nil {
			err = d.Err()
		}
	}
	return shared, err
}
