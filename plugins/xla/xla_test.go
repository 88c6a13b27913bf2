package xla

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/backplane/backplane/dlpack"
	"github.com/backplane/backplane/host"
	. "github.com/backplane/backplane/internal/testenv"
	"github.com/backplane/backplane/plugins/cpu"
	"github.com/backplane/backplane/sdk"
)

func open(t *testing.T) (*host.Runtime, *host.Device, *backend) {
	b := Provider(WithLibrary(XLA(t))).New()
	r := Must(host.New(host.WithLinked(cpu.Provider(), sdk.Provider{Name: "xla", New: func() sdk.Backend { return b }})))
	t.Cleanup(func() { OK(t, r.Close()) })
	return r, Must(r.Device(t.Context(), "xla:1")), b.(*backend)
}

func load(t *testing.T, d *host.Device, text string) (*host.Module, error) {
	return d.LoadModule(t.Context(), sdk.Source{Format: sdk.FormatStableHLO, Code: []byte(text)})
}

func TestDataStaysOnTheDevice(t *testing.T) {
	r, d, b := open(t)
	ctx, s := t.Context(), d.DefaultStream()
	x, y := Must(s.NewTensor(dlpack.Float32, 1<<18)), Must(s.Alloc(1<<20))
	before := b.client.Transferred.Load()
	OK(t, s.Fill(x, 1, 2), s.Copy(y, x), s.Fill(y.Span(1001, 1<<19), 3),
		s.Copy(y.Span(0, 1<<18), y.Span(1<<18, 1<<18)), s.Upload(ctx, y.Span(7, 2), []byte{8, 9}))
	layout := dlpack.Layout{DType: dlpack.Uint8, Shape: []int64{1 << 20}}
	shared := Must(Must(r.Device(ctx, "cpu")).DefaultStream().Import(ctx, Must(y.View(0, layout)), nil))
	back := Must(s.Import(ctx, shared, &host.ImportOptions{Copy: dlpack.CopyNever}))
	if moved := b.client.Transferred.Load() - before; moved > 100 {
		t.Errorf("%d bytes went through the host", moved)
	}
	got := Must(back.ToBytes(ctx))
	if !bytes.Equal(got[6:10], []byte{3, 8, 9, 3}) || !bytes.Equal(got[1<<20-2:], []byte{1, 2}) || !shared.ReadOnly() {
		t.Errorf("got %v", got[:10])
	}
	Fails(t, s.Fill(y, 0), sdk.ErrReadOnly, "sharing")
	OK(t, back.Close(), shared.Close())
	Eventually(t, 1e10, "the end of the loan", func() bool { return s.Fill(y, 0) == nil })
}

func TestEveryElementTypePassesThroughBytes(t *testing.T) {
	_, d, _ := open(t)
	s := d.DefaultStream()
	for _, e := range elements {
		m := Must(load(t, d, fmt.Sprintf(`func.func @main(%%x: %s {my.note = ")"}) -> (%[1]s) { // func.func @not(
			%%0 = stablehlo.reverse %%x, dims = [0] : %[1]s
			return %%0 : %[1]s }`, tensor(e.name, 2, 1))))
		n := e.dtype.Size()
		data := append(make([]byte, 16), append(bytes.Repeat([]byte{1}, int(n)), make([]byte, n)...)...)
		if e.part != "" {
			data[16] = 2
		}
		b := Must(s.Alloc(16 + 2*n))
		OK(t, s.Upload(t.Context(), b, data), s.Launch(Must(m.Kernel("main", sdk.InOut(e.dtype))), host.Threads(1), b.Span(16, 2*n).Arg()))
		got := make([]byte, 2*n)
		OK(t, s.Download(t.Context(), got, b.Span(16, 2*n)))
		if !bytes.Equal(got, append(make([]byte, n), data[16:16+n]...)) {
			t.Errorf("%s came back as %v", e.name, got)
		}
	}
}

func TestBadKernels(t *testing.T) {
	_, d, b := open(t)
	for text, mention := range map[string]string{
		"func.func @f() { stablehlo.nonsense }":              "function f",
		"func.func @f(%x: tensor<?xf32>) { return }":         "static shape",
		"func.func @f(%x: tuple<tensor<f32>>) { return }":    "only tensors",
		"ML\xefR bytecode":                                   "cut short",
		"func.func @f(%x: tensor<4xf32>) -> tensor<4xf32> {": "function f",
	} {
		Fails(t, ErrOf(load(t, d, text)), sdk.ErrCompile, mention)
	}
	m := Must(load(t, d, string(probeSource)))
	compiled := len(b.cache.entries)
	Must(load(t, d, string(probeSource)))
	if len(b.cache.entries) != compiled {
		t.Error("the same module was compiled again")
	}
	Fails(t, ErrOf(m.Kernel("bp_iota", sdk.Out(dlpack.Float32), sdk.Value(dlpack.Uint32))), sdk.ErrInvalidArgument, "1024xui32")
	k := Must(m.Kernel("bp_iota", sdk.Out(dlpack.Uint32), sdk.Value(dlpack.Uint32)))
	Fails(t, d.DefaultStream().Launch(k, host.Threads(1), Must(d.Alloc(8)).Arg(), host.Scalar(uint32(0))), sdk.ErrInvalidArgument, "8 bytes")
}

func TestBadLibraries(t *testing.T) {
	old := Compile(t, "old.c", "long table[] = {40, 0, 24, 0, 54L << 32}; void *GetPjrtApi(void) { return table; }", "old.so", "-shared")
	for path, mention := range map[string]string{"/nonexistent.so": "No such file", "libm.so.6": "no PJRT plugin", old: "API 0.54, and 0.67"} {
		Fails(t, ErrOf(Provider(WithLibrary(path)).New().Describe(t.Context())), sdk.ErrUnavailable, path, mention)
	}
}

func TestFindingTheLibrary(t *testing.T) {
	venv := t.TempDir()
	jax := filepath.Join(venv, "lib/python3.12/site-packages/jax_plugins/xla_cuda13/xla_cuda_plugin.so")
	OK(t, os.MkdirAll(filepath.Dir(jax), 0o777), os.WriteFile(jax, nil, 0o666))
	t.Setenv(envLibrary, "")
	t.Setenv(envEcosystem, "")
	for _, c := range [][3]string{{"VIRTUAL_ENV", venv, jax}, {envEcosystem, "a:/a.so,b:/b.so", "/a.so"}, {envLibrary, "/c.so", "/c.so"}} {
		t.Setenv(c[0], c[1])
		if Must(findLibrary()) != c[2] {
			t.Errorf("with %s the library is %s", c[0], Must(findLibrary()))
		}
	}
}

// XLA's CPU plugin ignores options, so this one fails with a list of those it got.
const echoPlugin = `#include <stdio.h>
#include <string.h>
#include <xla/pjrt/c/pjrt_c_api.h>
static char text[999];
static PJRT_Error *create(PJRT_Client_Create_Args *a) {
  text[0] = 0;
  for (const PJRT_NamedValue *v = a->create_options; v < a->create_options + a->num_options; v++) {
    char *end = text + strlen(text);
    end += sprintf(end, " %.4s=", v->name);
    if (v->type == PJRT_NamedValue_kString) sprintf(end, "'%.*s'", (int)v->value_size, v->string_value);
    if (v->type == PJRT_NamedValue_kInt64) sprintf(end, "%ld", v->int64_value);
    if (v->type == PJRT_NamedValue_kFloat) sprintf(end, "%.1f", v->float_value);
    if (v->type == PJRT_NamedValue_kBool) sprintf(end, v->bool_value ? "true" : "false");
  }
  return (PJRT_Error *)text;
}
static void message(PJRT_Error_Message_Args *a) { a->message = text, a->message_size = strlen(text); }
static void *nothing(void) { return NULL; }
extern "C" const PJRT_Api *GetPjrtApi() {
  static PJRT_Api api = {sizeof api, NULL, {0, NULL, 0, 67}, (PJRT_Error_Destroy *)nothing, message,
                         (PJRT_Error_GetCode *)nothing, (PJRT_Plugin_Initialize *)nothing};
  api.PJRT_Client_Create = create;
  return &api;
}`

func TestClientOptions(t *testing.T) {
	echo := WithLibrary(Compile(t, "echo.cc", echoPlugin, "echo.so", "-shared",
		"-isystem", Path(t, "xla", "include/tensorflow/third_party/xla")))
	refusal := func(options ...Option) error {
		return ErrOf(Provider(append(options, echo)...).New().Describe(t.Context()))
	}
	t.Setenv(envOptions, " size = 2, part=0.5,kind=bfc")
	Fails(t, refusal(), sdk.ErrUnavailable, "size=2", "part=0.5", "kind='bfc'", "prea=false")
	Fails(t, refusal(WithClientOption("size", int64(3)), WithClientOption("preallocate", true)), sdk.ErrUnavailable, "size=3", "prea=true")
	t.Setenv(envOptions, "nonsense")
	Fails(t, refusal(), sdk.ErrUnavailable, envOptions, "nonsense")
}

func TestFunctionsOfAnyNameAndSourceWithAByteOrderMark(t *testing.T) {
	_, d, _ := open(t)
	m := Must(load(t, d, "\uFEFF"+`func.func @main(%x: tensor<i8>) -> tensor<i8> { %0 = stablehlo.add %x, %x : tensor<i8> `+
		`return %0 : tensor<i8> }`+"\r\n"+
		`func.func @"two words"(%x: tensor<i8>) -> tensor<i8> { %0 = call @main(%x) : (tensor<i8>) -> tensor<i8> return %0 : tensor<i8> }`))
	s, x := d.DefaultStream(), Must(d.DefaultStream().NewTensor(dlpack.Int8))
	OK(t, s.Fill(x, 4), s.Launch(Must(m.Kernel("two words", sdk.InOut(dlpack.Int8))), host.Threads(1), x.Arg()))
	if got := Must(x.ToBytes(t.Context())); got[0] != 8 {
		t.Errorf("got %v", got)
	}
}
