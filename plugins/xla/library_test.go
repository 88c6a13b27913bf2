package xla

import (
	"os"
	"path/filepath"
	"testing"

	. "github.com/backplane/backplane/internal/testenv"
	"github.com/backplane/backplane/sdk"
)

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

// XLA's CPU plugin ignores options, so this one fails with a list of those it got. Like a GPU's client, it calls
// the option none-such an invalid argument.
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
static PJRT_Error *code(PJRT_Error_GetCode_Args *a) {
  a->code = strstr(text, "none") ? PJRT_Error_Code_INVALID_ARGUMENT : PJRT_Error_Code_FAILED_PRECONDITION;
  return NULL;
}
static void *nothing(void) { return NULL; }
extern "C" const PJRT_Api *GetPjrtApi() {
  static PJRT_Api api = {sizeof api, NULL, {0, NULL, 0, 67}, (PJRT_Error_Destroy *)nothing, message, code,
                         (PJRT_Plugin_Initialize *)nothing};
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
	Fails(t, refusal(WithClientOption("none-such", true)), sdk.ErrInvalidArgument, "none=true")
	t.Setenv(envOptions, "nonsense")
	Fails(t, refusal(), sdk.ErrUnavailable, envOptions, "nonsense")
}
