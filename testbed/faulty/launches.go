package faulty

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"github.com/backplane/backplane/sdk"
)

// launchBugs are at the limits of launches, and in extended launches and library calls.
var launchBugs = []Bug{
	aimed("struct-copied-in-words", "A launch's second struct loses the bytes after its first word.",
		"backend.launch.structs", editExtendedLaunch(func(l *sdk.ExtendedLaunch) { clear(l.Structs[1][8:]) })),
	aimed("launch-ignores-attributes", "A launch's attributes are dropped.",
		"backend.launch.attributes", editExtendedLaunch(func(l *sdk.ExtendedLaunch) { l.LaunchAttributes = sdk.LaunchAttributes{} })),
	blind("flat-grid-forgets-depth", "A grid whose height is one is taken for one-dimensional, and loses its depth.",
		"backend.launch.geometries", func(f *hooks, d device) {
			f.launch = func(s sdk.Stream, l *sdk.Launch) error {
				own := *l
				if own.Grid.Y == 1 {
					own.Grid.Z = 1
				}
				return d.Launch(s, &own)
			}
		}),
	blind("struct-copied-in-whole-words", "A struct is copied in words of four bytes, so the bytes after the last word arrive as zero.",
		"backend.launch.go-structs", onCall(sdk.ExtLaunch, func(_ device, call *sdk.Call, run func() error) error {
			if l, err := sdk.DecodeLaunch(call); err == nil {
				for _, value := range l.Structs {
					clear(value[len(value)&^3:])
				}
				call.Payload = l.Encode().Payload
			}
			return run()
		})),
	blind("cooperative-grid-falls-back", "A cooperative grid that is too large to be resident runs as a plain launch, and is not refused.",
		"backend.launch.occupancy", onCall(sdk.ExtLaunch, func(_ device, call *sdk.Call, run func() error) error {
			err := run()
			if call.Op.Name != sdk.OpLaunch.Name || !errors.Is(err, sdk.ErrInvalidArgument) {
				return err
			}
			if l, malformed := sdk.DecodeLaunch(call); malformed == nil && l.Cooperative {
				l.Cooperative = false
				call.Payload = l.Encode().Payload
				return run()
			}
			return err
		})).on(theSimulator),
	blind("occupancy-cache-ignores-shared-bytes", "Occupancy is cached by kernel and threads, so it ignores a later query's shared memory.",
		"backend.launch.occupancy", func(f *hooks, d device) {
			var answers table[[2]uint64, []byte]
			before(&f.unloadModule, func(sdk.Module) { answers.takeIf(func([2]uint64, []byte) bool { return true }) })
			onOperation(sdk.OpDescribeKernel.Operation, func(_ device, call *sdk.Call, shape *sdk.BlockShape, run func() error) error {
				err := run()
				if err == nil {
					call.Result = slices.Clone(answers.first([2]uint64{call.Handles[0], uint64(shape.Threads)}, slices.Clone(call.Result)))
				}
				return err
			})(f, d)
		}).on(theSimulator),
	blind("replayed-library-call-loses-error", "A library call that fails during a replay does not mark its stream.",
		"backend.library.failure", func(f *hooks, d device) {
			libraries := tableUntil[bool](&f.unloadModule)
			var calls table[sdk.Kernel, bool]
			f.loadModule = func(ctx context.Context, src sdk.Source) (sdk.Module, error) {
				m, err := d.LoadModule(ctx, src)
				libraries.put(m, src.Format == sdk.FormatHostBuiltin || src.Format == sdk.FormatHostLibrary)
				return m, err
			}
			f.kernel = func(m sdk.Module, name string, params []sdk.Param) (sdk.Kernel, error) {
				k, err := d.Kernel(m, name, params)
				calls.put(k, libraries.at(m))
				return k, err
			}
			f.launch = func(s sdk.Stream, l *sdk.Launch) error {
				if !calls.at(l.Kernel) || !capturing(d, s) {
					return d.Launch(s, l)
				}
				own := *l
				own.Args = slices.Clone(l.Args)
				return later(d, s, func(side sdk.Stream) error {
					err := d.Launch(side, &own)
					_ = d.SyncStream(context.Background(), side)
					return err
				})
			}
		}),
	blind("small-struct-keeps-one-byte",
		"A scalar is masked to the bits of one lane, so a struct of up to eight bytes keeps only its first.",
		"backend.launch.go-structs", func(f *hooks, d device) {
			signatures := new(table[sdk.Kernel, []sdk.Param])
			afterLookup(f, func(_ sdk.Module, k sdk.Kernel, params []sdk.Param) { signatures.put(k, slices.Clone(params)) })
			f.launch = func(s sdk.Stream, l *sdk.Launch) error {
				own := *l
				own.Args = slices.Clone(l.Args)
				for i, p := range signatures.at(l.Kernel) {
					own.Args[i].Bits &= 1<<p.DType.Bits - 1
				}
				return d.Launch(s, &own)
			}
		}),
	blind("cooperative-is-lost-beside-other-attributes",
		"A launch that also has a cluster or is dependent takes a path that leaves out the cooperative attribute.",
		"backend.launch.occupancy", onCall(sdk.ExtLaunch, func(_ device, call *sdk.Call, run func() error) error {
			if call.Op.Name != sdk.OpLaunch.Name {
				return run()
			}
			if l, err := sdk.DecodeLaunch(call); err == nil && (l.Dependent || l.Cluster != sdk.Dim{}) {
				l.Cooperative = false
				call.Payload = l.Encode().Payload
			}
			return run()
		})).on(theSimulator),
	blind("library-call-is-held-to-the-block-limit",
		"A launch's block is checked against the device's limit before the backend sees that it is a library call.",
		"backend.library.modules", func(f *hooks, d device) {
			limit := must(f.backend.Backend.Describe(context.Background())).Devices[f.ordinal].MaxBlockThreads
			f.launch = func(s sdk.Stream, l *sdk.Launch) error {
				if l.Block.Count() > limit {
					return sdk.Errorf(sdk.ErrInvalidArgument, "the block %v has more than %d threads", l.Block, limit)
				}
				return d.Launch(s, l)
			}
		}).on(theSimulator),
	blind("library-call-with-an-empty-buffer-is-skipped",
		"A library call is dropped as having no work if any of its buffers is empty or null.",
		"backend.library.failure", func(f *hooks, d device) {
			signatures := libraryCalls(f, d)
			f.launch = func(s sdk.Stream, l *sdk.Launch) error {
				for i, p := range signatures.at(l.Kernel) {
					if p.IsBuffer() && l.Args[i].Region.Size == 0 {
						return nil
					}
				}
				return d.Launch(s, l)
			}
		}),
	blind("library-call-runs-for-each-block",
		"A library call goes through the loop over blocks that kernels use, so it runs once for each block of a grid that it should ignore.",
		"backend.library.modules", func(f *hooks, d device) {
			calls := libraryCalls(f, d)
			f.launch = func(s sdk.Stream, l *sdk.Launch) error {
				if _, isCall := calls.get(l.Kernel); isCall {
					// The bound only keeps a huge grid from using up the machine.
					for range min(l.Grid.Count(), 1024) - 1 {
						if err := d.Launch(s, l); err != nil {
							return err
						}
					}
				}
				return d.Launch(s, l)
			}
		}),
	blind("dependent-launch-overtakes-all", "A dependent launch also starts ahead of its stream's copies, fills, waits and gates.",
		"backend.extended.in-order", onCall(sdk.ExtLaunch, func(d device, call *sdk.Call, run func() error) error {
			if call.Op.Name != sdk.OpLaunch.Name {
				return run()
			}
			l, err := sdk.DecodeLaunch(call)
			if err != nil || !l.Dependent {
				return run()
			}
			l.Dependent = false
			call.Payload = l.Encode().Payload
			s := call.Stream
			if !busy(d, s) {
				return run()
			}
			side, ended := must(d.NewStream(sdk.StreamOptions{})), must(d.NewEvent(sdk.EventOptions{}))
			defer func() { _, _ = d.DestroyStream(side), d.DestroyEvent(ended) }()
			call.Stream = side
			if err := run(); err != nil {
				return err
			}
			if err := d.RecordEvent(ended, side); err != nil {
				return err
			}
			return d.WaitEvent(s, ended)
		})).describing(func(_ *backend, _ int, info *sdk.DeviceInfo) { info.Properties[sdk.PropDependentLaunch] = int64(1) }),
	blind("empty-library-argument-is-stale", "An empty buffer leaves a library call's argument as the previous call set it.",
		"backend.library.modules", func(f *hooks, d device) {
			signatures, last := libraryCalls(f, d), new(table[sdk.Kernel, sdk.Region])
			before(&f.free, func(m sdk.Memory) { last.takeIf(func(_ sdk.Kernel, r sdk.Region) bool { return r.Memory == m }) })
			f.launch = func(s sdk.Stream, l *sdk.Launch) error {
				own := *l
				own.Args = slices.Clone(l.Args)
				if len(signatures.at(l.Kernel)) > 0 {
					own.Args[0].Region = cmp.Or(own.Args[0].Region, last.at(l.Kernel))
					last.put(l.Kernel, own.Args[0].Region)
				}
				return d.Launch(s, &own)
			}
		}),
	blind("more-shared-memory-waits",
		"A launch that asks for more shared memory than its kernel has had waits for its stream, to reconfigure the kernel.",
		"backend.launch.declared-shared", func(f *hooks, d device) {
			var configured table[sdk.Kernel, uint32]
			before(&f.unloadModule, func(sdk.Module) { configured.takeIf(func(sdk.Kernel, uint32) bool { return true }) })
			f.launch = func(s sdk.Stream, l *sdk.Launch) error {
				if l.SharedBytes > configured.first(l.Kernel, l.SharedBytes) {
					if id, err := d.CaptureID(s); err == nil && id == 0 {
						drain(d, s)
					}
					configured.put(l.Kernel, l.SharedBytes)
				}
				return d.Launch(s, l)
			}
		}).on(theSimulator),
}

// afterLookup calls fn with each kernel that is found.
func afterLookup(f *hooks, fn func(m sdk.Module, k sdk.Kernel, params []sdk.Param)) {
	next := f.kernel
	f.kernel = func(m sdk.Module, name string, params []sdk.Param) (sdk.Kernel, error) {
		k, err := next(m, name, params)
		if err == nil {
			fn(m, k, params)
		}
		return k, err
	}
}

// libraryCalls returns a table that has the signature of each kernel which is a library call.
func libraryCalls(f *hooks, d device) *table[sdk.Kernel, []sdk.Param] {
	hosted, signatures := tableUntil[bool](&f.unloadModule), new(table[sdk.Kernel, []sdk.Param])
	f.loadModule = func(ctx context.Context, src sdk.Source) (sdk.Module, error) {
		m, err := d.LoadModule(ctx, src)
		if err == nil {
			hosted.put(m, src.Format == sdk.FormatHostBuiltin || src.Format == sdk.FormatHostLibrary)
		}
		return m, err
	}
	f.kernel = func(m sdk.Module, name string, params []sdk.Param) (sdk.Kernel, error) {
		k, err := d.Kernel(m, name, params)
		if err == nil && hosted.at(m) {
			signatures.put(k, slices.Clone(params))
		}
		return k, err
	}
	return signatures
}
