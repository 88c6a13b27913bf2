package serve

import (
	"cmp"
	"context"
	"errors"
	"os"

	"github.com/backplane/backplane/internal/sys/shm"
	"github.com/backplane/backplane/internal/transport/wire"
	"github.com/backplane/backplane/sdk"
	"github.com/backplane/backplane/sdk/proto"
)

func (s *server) receive(id uint64) (*os.File, error) {
	if s.files == nil {
		return nil, sdk.Errorf(sdk.ErrUnsupported, "the plugin has no socket for files")
	}
	return s.files.Receive(id)
}

func (s *server) mapFile(id uint64, size int64) (*shm.Mapping, error) {
	f, err := s.receive(id)
	if err != nil {
		return nil, err
	}
	return shm.Adopt(f, size)
}

func (d *device) memoryObject(m sdk.Memory, size int64) *object {
	return &object{kind: memoryKind, device: d, handle: uint64(m), size: size, destroy: func() error { return d.Free(m) }}
}

func (s *server) Alloc(_ context.Context, req *proto.AllocRequest) (*proto.Empty, error) {
	return empty, s.create(req.GetDevice(), req.GetMemory(), func(d *device) (*object, error) {
		if req.GetSize() <= 0 {
			return nil, sdk.Errorf(sdk.ErrInvalidArgument, "the size %d is not positive", req.GetSize())
		}
		m, err := d.Alloc(req.GetSize(), sdk.AllocOptions{
			DType: wire.DTypeOf(req.GetDtype()), Shape: req.GetShape(),
			Shareable: req.GetShareable(), Growing: req.GetGrowing(), Address: req.GetAddress(),
		})
		return d.memoryObject(m, req.GetSize()), err
	})
}

func (s *server) Free(_ context.Context, req *proto.Handle) (*proto.Empty, error) {
	return empty, s.remove(req.GetHandle(), memoryKind)
}

func (s *server) MemoryInfo(_ context.Context, req *proto.DeviceRequest) (*proto.MemoryInfoResponse, error) {
	d, err := s.device(req.GetDevice())
	if err != nil {
		return nil, err
	}
	free, total, err := d.MemoryInfo()
	return &proto.MemoryInfoResponse{Free: free, Total: total}, err
}

func (s *server) Write(ctx context.Context, req *proto.WriteRequest) (*proto.Empty, error) {
	ctx, end := s.interruptible(ctx, req.GetCall())
	defer end()
	return empty, s.transfer(ctx, req.GetStream(), req.GetDst(), req.GetFile(), func(stream *object, r sdk.Region, window []byte) error {
		if window == nil {
			window = req.GetData()
		}
		if int64(len(window)) != r.Size {
			return sdk.Errorf(sdk.ErrOutOfRange, "%d bytes for a region of %d", len(window), r.Size)
		}
		return stream.device.Write(ctx, stream.stream(), r, window)
	})
}

func (s *server) Read(ctx context.Context, req *proto.ReadRequest) (*proto.ReadResponse, error) {
	limit, end := s.interruptible(ctx, req.GetCall())
	defer end()
	resp := new(proto.ReadResponse)
	return resp, s.transfer(limit, req.GetStream(), req.GetSrc(), req.GetFile(), func(stream *object, r sdk.Region, window []byte) error {
		if window == nil {
			if r.Size > wire.MaxInline {
				return sdk.Errorf(sdk.ErrOutOfRange, "%d bytes do not fit a message", r.Size)
			}
			resp.Data = make([]byte, r.Size)
			window = resp.Data
		}
		defer stream.reads.begin(limit)()
		if err := limit.Err(); err != nil {
			return err
		}
		err := stream.outcome(limit, stream.device.Read(limit, stream.stream(), window, r))
		if ctx.Err() != nil {
			stream.unheard(err)
		}
		return err
	})
}

// transfer keeps the stream, the memory and the window, if any, while move runs.
func (s *server) transfer(
	ctx context.Context, streamID uint64, region *proto.Region, file uint64, move func(*object, sdk.Region, []byte) error,
) error {
	var window []byte
	if file != 0 {
		pages, err := s.mapFile(file, region.GetSize())
		if err != nil {
			return err
		}
		defer pages.Close()
		window = pages.Bytes
	}
	stream, err := s.retain(streamID, streamKind)
	if err != nil {
		return err
	}
	defer s.drop(stream)
	memory, err := s.retain(region.GetMemory(), memoryKind)
	if err != nil {
		return err
	}
	defer s.drop(memory)
	r, err := s.regionOn(stream.device, wire.RegionOf(region))
	if err = cmp.Or(err, s.err(), ctx.Err()); err != nil {
		return err
	}
	return move(stream, r, window)
}

func (s *server) Pin(_ context.Context, req *proto.OpenMemoryRequest) (*proto.Empty, error) {
	size := req.GetShared().GetSize()
	pages, err := s.mapFile(req.GetShared().GetFile(), size)
	if err != nil {
		return nil, err
	}
	d, err := s.device(req.GetDevice())
	var m sdk.Memory
	if err == nil {
		m, err = d.Pin(pages.Bytes)
	}
	if err != nil {
		return nil, errors.Join(err, pages.Close())
	}
	pages.CloseFile()
	pinned := d.memoryObject(m, size)
	pinned.destroy = func() error { return cmp.Or(d.Free(m), pages.Close()) }
	return empty, s.add(req.GetMemory(), pinned)
}

func (s *server) ShareMemory(_ context.Context, req *proto.Handle) (*proto.SharedMemory, error) {
	o, err := s.get(req.GetHandle(), memoryKind)
	if err != nil {
		return nil, err
	}
	shared, err := o.device.ShareMemory(sdk.Memory(o.handle))
	if err != nil {
		return nil, err
	}
	resp := &proto.SharedMemory{Token: shared.Token, Size: shared.Size}
	if shared.File != nil {
		defer shared.File.Close()
		if s.files == nil {
			return nil, sdk.Errorf(sdk.ErrUnsupported, "the plugin has no socket for files")
		}
		resp.File, err = s.files.Send(shared.File)
	}
	return resp, err
}

func (s *server) OpenMemory(_ context.Context, req *proto.OpenMemoryRequest) (_ *proto.Empty, err error) {
	shared := sdk.SharedMemory{Token: req.GetShared().GetToken(), Size: req.GetShared().GetSize()}
	if id := req.GetShared().GetFile(); id != 0 {
		if shared.File, err = s.receive(id); err != nil {
			return nil, err
		}
		defer shared.File.Close()
	}
	return empty, s.create(req.GetDevice(), req.GetMemory(), func(d *device) (*object, error) {
		m, err := d.OpenMemory(shared)
		return d.memoryObject(m, shared.Size), err
	})
}
