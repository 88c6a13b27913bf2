package faulty

import (
	"cmp"
	"context"
	"encoding/binary"
	"fmt"
	"maps"
	"path"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/backplane/backplane/sdk"
)

// moduleBugs are in loading modules, and in finding their kernels.
var moduleBugs = []Bug{
	blind("module-cache-not-counted", "Loading the same code twice gives one uncounted module, so the first unload ends both.",
		"backend.kernel.modules-apart", func(f *hooks, d device) {
			var loaded table[string, sdk.Module]
			before(&f.unloadModule, func(m sdk.Module) { forgetValue(&loaded, m) })
			f.loadModule = func(ctx context.Context, src sdk.Source) (sdk.Module, error) {
				if src.Format == sdk.FormatGo {
					return d.LoadModule(ctx, src)
				}
				return loaded.cached(sourceKey(src), func() (sdk.Module, error) { return d.LoadModule(ctx, src) })
			}
		}),
	blind("canceled-build-cached", "A load whose context had ended is remembered as a failed build, so that source never loads again.",
		"backend.error.context-has-ended", func(f *hooks, d device) {
			var failures table[string, error]
			f.loadModule = func(ctx context.Context, src sdk.Source) (m sdk.Module, err error) {
				err = cmp.Or(failures.at(sourceKey(src)), ctx.Err())
				if err == nil {
					m, err = d.LoadModule(ctx, src)
				}
				if err != nil && src.Format != sdk.FormatGo {
					failures.put(sourceKey(src), err)
				}
				return m, err
			}
		}),
	blind("failed-build-cached-without-log", "Loading bad code a second time gives an internal error, without the compiler's log.",
		"backend.error.leaves-nothing", func(f *hooks, d device) {
			var failed table[[2]string, bool]
			f.loadModule = func(ctx context.Context, src sdk.Source) (sdk.Module, error) {
				key := [2]string{string(src.Format), string(src.Code)}
				if failed.at(key) {
					return 0, sdk.Errorf(sdk.ErrInternal, "the cached program has no binary")
				}
				m, err := d.LoadModule(ctx, src)
				if err != nil && sdk.AsError(err).Code == sdk.ErrCompile {
					failed.put(key, true)
				}
				return m, err
			}
		}),
	blind("failed-load-leaks-log", "A LoadModule that fails leaves the compiler's log file open.",
		"backend.kernel.bad-code", func(f *hooks, d device) {
			f.loadModule = func(ctx context.Context, src sdk.Source) (sdk.Module, error) {
				log, err := unix.MemfdCreate("compiler-log", unix.MFD_CLOEXEC)
				if err != nil {
					return 0, sdk.Errorf(sdk.ErrOutOfMemory, "create the compiler's log: %w", err)
				}
				m, err := d.LoadModule(ctx, src)
				if err == nil {
					_ = unix.Close(log)
				}
				return m, err
			}
		}),
	blind("failed-load-keeps-lock", "A module that fails to load leaves the compiler locked, so the next load blocks.",
		"backend.kernel.bad-code", func(f *hooks, d device) {
			compiler := make(chan struct{}, 1)
			f.loadModule = func(ctx context.Context, src sdk.Source) (sdk.Module, error) {
				select {
				case compiler <- struct{}{}:
				case <-ctx.Done():
					return 0, ctx.Err()
				}
				m, err := d.LoadModule(ctx, src)
				if err == nil {
					<-compiler
				}
				return m, err
			}
		}).hangs(),

	aimed("unknown-kernel-is-null", "Asking for a kernel that the module lacks gives the handle zero, and no error.",
		"backend.kernel.unknown", func(f *hooks, d device) {
			f.kernel = func(m sdk.Module, name string, params []sdk.Param) (sdk.Kernel, error) {
				k, _ := d.Kernel(m, name, params)
				return k, nil
			}
		}),
	blind("kernel-cache-ignores-module", "Kernels are cached by name until any module is unloaded, so a second module gets the first one's.",
		"backend.module.lifetimes", func(f *hooks, d device) {
			var byName table[string, sdk.Kernel]
			before(&f.unloadModule, func(sdk.Module) { byName.takeIf(func(string, sdk.Kernel) bool { return true }) })
			f.kernel = func(m sdk.Module, name string, params []sdk.Param) (sdk.Kernel, error) {
				return byName.cached(name, func() (sdk.Kernel, error) { return d.Kernel(m, name, params) })
			}
		}),
	blind("code-cache-ignores-header-text", "The cache of compiled code knows headers by name only, so a changed header gives stale code.",
		"backend.compiler.templates", func(f *hooks, d device) {
			var cache table[string, map[string][]byte]
			f.loadModule = func(ctx context.Context, src sdk.Source) (sdk.Module, error) {
				key := fmt.Sprintf("%q %q %q %q", src.Code, src.Options, src.Names, slices.Sorted(maps.Keys(src.Headers)))
				if old, ok := cache.get(key); ok {
					src.Headers = old
				}
				m, err := d.LoadModule(ctx, src)
				if err == nil && len(src.Headers) > 0 {
					kept := map[string][]byte{}
					for name, text := range src.Headers {
						kept[name] = slices.Clone(text)
					}
					cache.put(key, kept)
				}
				return m, err
			}
		}).on(theSimulator),
	blind("variables-are-known-by-name-alone", "A variable is described from the first loaded module that had a variable of its name.",
		"backend.compiler.globals", func(f *hooks, d device) {
			var owners table[string, uint64]
			before(&f.unloadModule, func(m sdk.Module) { forgetValue(&owners, uint64(m)) })
			onCall(sdk.ExtCompiler, func(_ device, call *sdk.Call, run func() error) error {
				if err := run(); err != nil || call.Op.Name != sdk.OpFindGlobal.Name {
					return err
				}
				call.Handles = []uint64{owners.first(string(call.Payload), call.Handles[0])}
				return run()
			})(f, d)
		}).on(theSimulator),
	blind("signature-squeezes-unit-dimensions", "The shapes of a function's parameters lack their dimensions of size one.",
		"backend.signature.pages", onCall(sdk.ExtSignature, func(_ device, call *sdk.Call, run func() error) error {
			if err := run(); err != nil {
				return err
			}
			var page []byte
			for rest := call.Result; len(rest) > 0; {
				end := 40 + 8*binary.LittleEndian.Uint64(rest[32:])
				var shape []byte
				for size := range slices.Chunk(rest[40:end], 8) {
					if binary.LittleEndian.Uint64(size) != 1 {
						shape = append(shape, size...)
					}
				}
				page = append(binary.LittleEndian.AppendUint64(append(page, rest[:32]...), uint64(len(shape)/8)), shape...)
				rest = rest[end:]
			}
			call.Result = page
			return nil
		})).on(theXLA),
	blind("kernel-cache-skips-the-signature",
		"A kernel that has been found once is found again under any signature with as many parameters.",
		"backend.module.signatures", func(f *hooks, d device) {
			type key struct {
				module sdk.Module
				name   string
				params int
			}
			var found table[key, sdk.Kernel]
			before(&f.unloadModule, func(m sdk.Module) { found.takeIf(func(k key, _ sdk.Kernel) bool { return k.module == m }) })
			f.kernel = func(m sdk.Module, name string, params []sdk.Param) (sdk.Kernel, error) {
				return found.cached(key{m, name, len(params)}, func() (sdk.Kernel, error) { return d.Kernel(m, name, params) })
			}
		}).on(theSimulator),
	blind("signature-cache-omits-the-module",
		"Parameters are cached by the function's name, so a function gets those of its namesake in another loaded module.",
		"backend.signature.pages", func(f *hooks, d device) {
			var known table[string, []byte]
			before(&f.unloadModule, func(sdk.Module) { known.takeIf(func(string, []byte) bool { return true }) })
			onCall(sdk.ExtSignature, func(_ device, call *sdk.Call, run func() error) error {
				return answerFrom(&known, string(call.Payload), call, run)
			})(f, d)
		}).on(theXLA),
	blind("unloaded-library-is-revived",
		"A module of library calls is parked when it is unloaded, and the next load of its name gets it back with its old state.",
		"backend.library.modules", func(f *hooks, d device) {
			type lookup struct {
				module    sdk.Module
				signature string
			}
			var names table[sdk.Module, string]
			var parked table[string, sdk.Module]
			var found table[lookup, sdk.Kernel]
			f.loadModule = func(ctx context.Context, src sdk.Source) (m sdk.Module, err error) {
				if src.Format != sdk.FormatHostBuiltin {
					return d.LoadModule(ctx, src)
				}
				m, ok := parked.take(string(src.Code))
				if !ok {
					if m, err = d.LoadModule(ctx, src); err != nil {
						return 0, err
					}
				}
				names.put(m, string(src.Code))
				return m, nil
			}
			f.kernel = func(m sdk.Module, name string, params []sdk.Param) (sdk.Kernel, error) {
				find := func() (sdk.Kernel, error) { return d.Kernel(m, name, params) }
				if _, library := names.get(m); !library {
					return find()
				}
				return found.cached(lookup{m, fmt.Sprintf("%q %#v", name, params)}, find)
			}
			f.unloadModule = func(m sdk.Module) error {
				if name, library := names.take(m); library && parked.first(name, m) == m {
					return nil
				}
				found.takeIf(func(l lookup, _ sdk.Kernel) bool { return l.module == m })
				return d.UnloadModule(m)
			}
			f.close = func() error {
				for _, m := range parked.values() {
					_ = d.UnloadModule(m)
				}
				return d.Close()
			}
		}),
	blind("log-of-latest-compilation", "The log of a compiled module is that of the device's latest compilation.",
		"backend.compiler.parts", func(f *hooks, d device) {
			var mu sync.Mutex // It guards latest, and keeps that module loaded while it is read.
			var latest sdk.Module
			compiled := tableUntil[bool](&f.unloadModule)
			f.loadModule = func(ctx context.Context, src sdk.Source) (sdk.Module, error) {
				m, err := d.LoadModule(ctx, src)
				if err == nil && src.Format == sdk.FormatCUDA {
					compiled.put(m, true)
					mu.Lock()
					defer mu.Unlock()
					latest = m
				}
				return m, err
			}
			before(&f.unloadModule, func(m sdk.Module) {
				mu.Lock()
				defer mu.Unlock()
				if latest == m {
					latest = 0
				}
			})
			onOperation(sdk.OpReadModule.Operation, func(_ device, call *sdk.Call, page *sdk.ModulePage, run func() error) error {
				return holding(&mu, func() error {
					if page.Part == sdk.PartLog && latest != 0 && compiled.at(sdk.Module(call.Handles[0])) {
						call.Handles = []uint64{uint64(latest)}
					}
					return run()
				})
			})(f, d)
		}).on(theSimulator),
	blind("headers-keyed-by-base-name", "Headers are stored under their base names, so two in different folders get one text.",
		"backend.compiler.templates", func(f *hooks, d device) {
			f.loadModule = func(ctx context.Context, src sdk.Source) (sdk.Module, error) {
				texts, names := map[string][]byte{}, slices.Sorted(maps.Keys(src.Headers))
				for _, name := range names {
					texts[path.Base(name)] = src.Headers[name]
				}
				src.Headers = maps.Clone(src.Headers)
				for _, name := range names {
					src.Headers[name] = texts[path.Base(name)]
				}
				return d.LoadModule(ctx, src)
			}
		}).on(theSimulator),
}

// sourceKey is the key of src in a cache of builds.
func sourceKey(src sdk.Source) string {
	return fmt.Sprintf("%q %q %q", src.Format, src.Options, src.Code)
}

// answerFrom gives a blocking call the result that is known under k, and runs the call only if there is none.
func answerFrom[K comparable](known *table[K, []byte], k K, call *sdk.Call, run func() error) error {
	result, err := known.cached(k, func() ([]byte, error) {
		err := run()
		return call.Result, err
	})
	call.Result = slices.Clone(result)
	return err
}
