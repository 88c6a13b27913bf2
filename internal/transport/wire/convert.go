package wire

import (
	"strings"

	"github.com/backplane/backplane/dlpack"
	"github.com/backplane/backplane/sdk"
	"github.com/backplane/backplane/sdk/proto"
)

// RegionProto returns r as a message, or nil if it is zero.
func RegionProto(r sdk.Region) *proto.Region {
	if r == (sdk.Region{}) {
		return nil
	}
	return &proto.Region{Memory: uint64(r.Memory), Offset: r.Offset, Size: r.Size}
}

// RegionOf is the inverse of [RegionProto].
func RegionOf(m *proto.Region) sdk.Region {
	return sdk.Region{Memory: sdk.Memory(m.GetMemory()), Offset: m.GetOffset(), Size: m.GetSize()}
}

func dimProto(d sdk.Dim) *proto.Dim { return &proto.Dim{X: d.X, Y: d.Y, Z: d.Z} }

func dimOf(m *proto.Dim) sdk.Dim { return sdk.Dim{X: m.GetX(), Y: m.GetY(), Z: m.GetZ()} }

// DTypeProto returns t as a message.
func DTypeProto(t dlpack.DType) *proto.DType {
	return &proto.DType{Code: uint32(t.Code), Bits: uint32(t.Bits), Lanes: uint32(t.Lanes)}
}

// DTypeOf is the inverse of [DTypeProto].
func DTypeOf(m *proto.DType) dlpack.DType {
	return dlpack.DType{Code: dlpack.TypeCode(m.GetCode()), Bits: uint8(m.GetBits()), Lanes: uint16(m.GetLanes())}
}

// SourceProto returns s as a message.
func SourceProto(s sdk.Source) *proto.Source {
	return &proto.Source{Format: string(s.Format), Code: s.Code, Options: s.Options, Headers: s.Headers, Names: s.Names}
}

// SourceOf is the inverse of [SourceProto].
func SourceOf(m *proto.Source) sdk.Source {
	return sdk.Source{
		Format: sdk.Format(m.GetFormat()), Code: m.GetCode(), Options: m.GetOptions(), Headers: m.GetHeaders(),
		Names: m.GetNames(),
	}
}

// text keeps a vendor's stray bytes from making a whole message invalid.
func text(s string) string { return strings.ToValidUTF8(s, "\uFFFD") }

// InfoProto returns info as a message.
func InfoProto(info sdk.Info) *proto.Info {
	m := &proto.Info{Library: text(info.Library), Driver: text(info.Driver), Emulation: text(info.Emulation)}
	for _, d := range info.Devices {
		device := &proto.DeviceInfo{
			Type: text(d.Type), Model: text(d.Model), Uuid: text(d.UUID), Accelerator: d.Accelerator,
			TotalMemory: d.TotalMemory, Capabilities: uint64(d.Capabilities), MaxBlockThreads: int32(d.MaxBlockThreads),
			DlpackDeviceType: int32(d.DLPack.Type), DlpackDeviceId: d.DLPack.ID,
			IntProperties: map[string]int64{}, TextProperties: map[string]string{},
		}
		for key := range d.Properties {
			if n, ok := d.Properties.Int(key); ok {
				device.IntProperties[text(key)] = n
			} else if s, ok := d.Properties.Text(key); ok {
				device.TextProperties[text(key)] = text(s)
			}
		}
		for _, op := range d.Operations {
			device.Operations = append(device.Operations, operationProto(op))
		}
		for _, f := range d.Formats {
			device.Formats = append(device.Formats, text(string(f)))
		}
		m.Devices = append(m.Devices, device)
	}
	return m
}

// InfoOf is the inverse of [InfoProto], less what cannot cross a process boundary.
func InfoOf(m *proto.Info) sdk.Info {
	lost := sdk.CapNative | sdk.CapForeignCapture | sdk.CapDLPack
	if !m.GetFiles() {
		lost |= sdk.CapPinnedMemory | sdk.CapSharedMemory | sdk.CapDurableMemory
	}
	info := sdk.Info{Library: m.GetLibrary(), Driver: m.GetDriver(), Emulation: m.GetEmulation()}
	for _, d := range m.GetDevices() {
		device := sdk.DeviceInfo{
			Type: d.GetType(), Model: d.GetModel(), UUID: d.GetUuid(), Accelerator: d.GetAccelerator(),
			TotalMemory: d.GetTotalMemory(), Capabilities: sdk.Capabilities(d.GetCapabilities()) &^ lost,
			MaxBlockThreads: int(d.GetMaxBlockThreads()), Properties: sdk.Properties{},
			DLPack: dlpack.Device{Type: dlpack.DeviceType(d.GetDlpackDeviceType()), ID: d.GetDlpackDeviceId()},
		}
		for key, n := range d.GetIntProperties() {
			device.Properties[key] = n
		}
		for key, s := range d.GetTextProperties() {
			device.Properties[key] = s
		}
		for _, op := range d.GetOperations() {
			device.Operations = append(device.Operations, operationOf(op))
		}
		for _, f := range d.GetFormats() {
			if sdk.Format(f) != sdk.FormatGo {
				device.Formats = append(device.Formats, sdk.Format(f))
			}
		}
		info.Devices = append(info.Devices, device)
	}
	return info
}
