package collectives

import (
	"cmp"
	"fmt"
	"math"
	"os"
	"strings"
	"unsafe"

	"github.com/ebitengine/purego"

	"github.com/backplane/backplane/dlpack"
	"github.com/backplane/backplane/internal/sys/ffi"
	"github.com/backplane/backplane/plugins/internal/gpu/driverapi"
	"github.com/backplane/backplane/sdk"
)

// Collectives describes a vendor's library that has NCCL's calls.
type Vendor struct {
	Name string
	// EnvLibrary and Libraries are as for a [Compiler].
	EnvLibrary string
	Libraries  func(folder string) []string
	// Advice says how to get the library.
	Advice string
	// HasFloat8 reports whether a version of the library reduces DLPack's two common types of 8 bits on devices
	// of an architecture. It is nil if no version does.
	HasFloat8 func(version int32, architecture string) bool
}

// API holds the library's calls.
type API struct {
	Version, UniqueID, Init, Destroy, Abort, AsyncError, ErrorString, LastError      driverapi.Fn
	AllReduce, AllGather, ReduceScatter, Broadcast, Send, Recv, GroupStart, GroupEnd driverapi.Fn
}

// Symbols is one table for both vendors, since RCCL keeps NCCL's names.
func (api *API) Symbols() []driverapi.Symbol {
	return []driverapi.Symbol{
		driverapi.Required(&api.Version, "ncclGetVersion", "p"),
		driverapi.Required(&api.UniqueID, "ncclGetUniqueId", "p"),
		driverapi.Required(&api.Init, "ncclCommInitRankConfig", "pisip"),
		driverapi.Required(&api.Destroy, "ncclCommDestroy", "p"),
		driverapi.Required(&api.Abort, "ncclCommAbort", "p"),
		driverapi.Required(&api.AsyncError, "ncclCommGetAsyncError", "pp"),
		driverapi.Required(&api.ErrorString, "ncclGetErrorString", "i"),
		driverapi.Required(&api.LastError, "ncclGetLastError", "p"),
		driverapi.Required(&api.AllReduce, "ncclAllReduce", "pppiipp"),
		driverapi.Required(&api.AllGather, "ncclAllGather", "pppipp"),
		driverapi.Required(&api.ReduceScatter, "ncclReduceScatter", "pppiipp"),
		driverapi.Required(&api.Broadcast, "ncclBroadcast", "pppiipp"),
		driverapi.Required(&api.Send, "ncclSend", "ppiipp"),
		driverapi.Required(&api.Recv, "ncclRecv", "ppiipp"),
		driverapi.Required(&api.GroupStart, "ncclGroupStart", ""),
		driverapi.Required(&api.GroupEnd, "ncclGroupEnd", ""),
	}
}

// NCCL's numbers, which tests check by [Constants].
const (
	ncclInProgress = 7
	ncclBytes      = 1
	ncclMagic      = 0xCAFEBEEF
	ncclUnset      = math.MinInt32
	// ncclOldest is 2.14, the first version whose calls need not block.
	ncclOldest = 21400
)

// ncclTypes is indexed by NCCL's number for each type. The last two are those of 8 bits.
var ncclTypes = []dlpack.DType{
	dlpack.Int8, dlpack.Uint8, dlpack.Int32, dlpack.Uint32, dlpack.Int64, dlpack.Uint64,
	dlpack.Float16, dlpack.Float32, dlpack.Float64, dlpack.Bfloat16, dlpack.Float8E4M3FN, dlpack.Float8E5M2,
}

// Constants lists every number that is taken from NCCL's header, by an expression for it.
func Constants() map[string]int64 {
	constants := map[string]int64{
		"ncclInProgress": ncclInProgress, "ncclUint8": ncclBytes, "ncclConfig_t(NCCL_CONFIG_INITIALIZER).magic": ncclMagic,
		"NCCL_CONFIG_UNDEF_INT": ncclUnset, "NCCL_VERSION(2, 14, 0)": ncclOldest, "sizeof(ncclUniqueId)": int64(len(sdk.GroupID{})),
		"ncclSum": int64(sdk.ReduceSum), "ncclProd": int64(sdk.ReduceProduct), "ncclMax": int64(sdk.ReduceMax),
		"ncclMin": int64(sdk.ReduceMin), "ncclAvg": int64(sdk.ReduceAverage),
	}
	spelling := strings.NewReplacer("_", "", "fn", "")
	for number, t := range ncclTypes {
		name := spelling.Replace(t.String())
		constants["nccl"+strings.ToUpper(name[:1])+name[1:]] = int64(number)
	}
	return constants
}

// Config is the start of an ncclConfig_t. The library reads as much as Size and Version say.
type Config struct {
	Size                  uintptr
	Magic, Version        uint32
	Blocking, ClusterSize int32
}

// ncclID is an ncclUniqueId as purego passes it by value.
type ncclID struct {
	Words [len(sdk.GroupID{}) / 8]uint64
}

// nccl is a library that has been loaded.
type nccl struct {
	API
	name    string
	version int32
	init    func(comm *uintptr, size int32, id ncclID, rank int32, config *Config) int32
}

// findNCCL looks in the driver's own library first, as for the compiler.
func (b *Backend) findNCCL(d *driverapi.Driver) (*nccl, error) {
	v := b.Vendor
	if os.Getenv("NCCL_COMM_BLOCKING") == "1" {
		return nil, sdk.Errorf(sdk.ErrUnavailable, "NCCL_COMM_BLOCKING=1 makes %s's calls block, and no timeout could end them. Unset it", v.Name)
	}
	// NCCL 2.23 to 2.27 registers only the first piece of a captured buffer, so a peer faults on memory that has grown.
	if os.Getenv("NCCL_GRAPH_REGISTER") == "" {
		_ = os.Setenv("NCCL_GRAPH_REGISTER", "0") // The name is valid.
	}
	if path := cmp.Or(b.Path, os.Getenv(v.EnvLibrary)); path != "" {
		lib, err := openNCCL(v, path)
		if err != nil {
			return nil, sdk.Errorf(sdk.ErrUnavailable, `the %s that %s or the option "collectives" names does not work: %w`,
				v.Name, v.EnvLibrary, err)
		}
		return lib, nil
	}
	if lib, err := openNCCL(v, d.Library.Path()); err == nil {
		return lib, nil
	}
	var failures driverapi.Failures
	for _, path := range v.Libraries(d.Folder()) {
		lib, err := openNCCL(v, path)
		if err == nil {
			return lib, nil
		}
		failures.Add(err)
	}
	return nil, sdk.Errorf(sdk.ErrUnavailable, "collectives need %s: %s. %s, or set %s", v.Name, &failures, v.Advice, v.EnvLibrary)
}

func openNCCL(v *Vendor, path string) (*nccl, error) {
	lib, err := ffi.Open(path)
	if err != nil {
		return nil, err
	}
	n := new(nccl)
	if missing := driverapi.Resolve(lib, n.Symbols()); len(missing) > 0 {
		return nil, fmt.Errorf("%s lacks %s; it is older than 2.14, or another library", lib.Path(), missing[0])
	}
	n.Version.Call(uintptr(unsafe.Pointer(&n.version)))
	n.name = fmt.Sprintf("%s %d.%d.%d", v.Name, n.version/10000, n.version/100%100, n.version%100)
	purego.RegisterFunc(&n.init, uintptr(n.Init.Addr))
	return n, nil
}

// fail returns nil for a call that has succeeded, or is on its way.
func (n *nccl) fail(result int32) error {
	if result == 0 || result == ncclInProgress {
		return nil
	}
	err := fmt.Errorf("%s says: %s", n.name, n.ErrorString.Text(uintptr(result)))
	if details := strings.TrimSpace(n.LastError.Text(0)); details != "" {
		err = fmt.Errorf("%w. Its last warning was: %s", err, details)
	}
	return &sdk.Error{Code: sdk.ErrWorkFailed, VendorCode: int64(result), Err: err}
}

//go:uintptrescapes
func (n *nccl) call(f *driverapi.Fn, args ...uintptr) error { return n.fail(f.Fast(args...)) }
