"""StableHLO from the real JAX. Each module gives JAX's own answer, or is refused at load with the reason."""

import contextlib
import io
import math
import os
import re

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax.experimental.layout import Format, Layout
from jax.extend.mlir import serialize_portable_artifact
from jax.sharding import Mesh, NamedSharding, SingleDeviceSharding
from jax.sharding import PartitionSpec as P
from jaxlib.mlir.dialects import stablehlo

import backplane as bp
from backplane._scalar import _FLOATS, scalar_bits

jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_enable_x64", True)
jax.config.update("jax_default_matmul_precision", "highest")

X = np.arange(6, dtype="float32").reshape(2, 3)
CUBE = np.arange(24, dtype="float32").reshape(2, 3, 4)
HERE = SingleDeviceSharding(jax.devices()[0])
ONE, TWO = Mesh(jax.devices()[:1], "a"), Mesh(jax.devices("cpu"), "a")
COLUMNS = Format(Layout((1, 0)), HERE)


def ramp(x):
    """Each element changes by its place, so a permutation shows."""
    return x * 2 + jnp.arange(x.size, dtype=x.dtype).reshape(x.shape) ** 2


def loop(x):
    return jax.lax.fori_loop(0, 3, lambda i, y: jax.lax.cond(i % 2 == 0, ramp, jnp.sort, y), x)


def printing(ordered):
    return lambda x: (jax.debug.print("{}", x, ordered=ordered), x)[1]


RUN = {
    "plain": (jax.jit(ramp), X),
    "column-major input": (jax.jit(ramp, in_shardings=COLUMNS), X),
    "column-major output": (jax.jit(ramp, out_shardings=COLUMNS), X),
    "three dimensions in any order": (jax.jit(ramp, out_shardings=Format(Layout((1, 2, 0)), HERE)), CUBE),
    "automatic layout": (jax.jit(lambda x: ramp(x).T, out_shardings=Format(Layout.AUTO)), X),
    "donated and aliased": (jax.jit(ramp, donate_argnums=0), X),
    "donated": (jax.jit(lambda x: ramp(x).T, donate_argnums=0), X),
    "one device": (jax.jit(ramp, in_shardings=HERE, out_shardings=HERE), X),
    "device memory": (jax.jit(ramp, out_shardings=HERE.with_memory_kind("device")), X),
    "a mesh of one": (jax.jit(ramp, in_shardings=NamedSharding(ONE, P("a"))), X),
    "a constraint": (jax.jit(lambda x: jax.lax.with_sharding_constraint(ramp(x), NamedSharding(ONE, P("a")))), X),
    "unused argument kept": (jax.jit(lambda x, y: ramp(y), keep_unused=True), X, CUBE),
    "inlined": (jax.jit(lambda x: jax.jit(ramp, inline=True)(x) + jax.jit(loop)(x)), X),
    "a loop that ends by its data": (jax.jit(lambda x: jax.lax.while_loop(lambda y: y.sum() < 1000, ramp, x)), X),
    "sorting": (jax.jit(lambda x: (jnp.argsort(-x), jnp.cumsum(x), x.at[1, jnp.array([2, 2])].add(1))), X),
    "compiler options": (jax.jit(ramp, compiler_options={"xla_embed_ir_in_executable": True}), X),
    "a tree, with an input returned": (jax.jit(lambda x: {"b": x, "a": (ramp(x), x.sum(), x > 2)}), X),
    "a large constant": (jax.jit(lambda x: x.sum() + np.linspace(0, 1, 5000, dtype="float32")), X),
    "an empty array": (jax.jit(lambda x, e: (x[:0], jnp.concatenate([e, x]))), X, X[:0]),
    "no input": (jax.jit(lambda: jnp.arange(5)),),
    "a gradient": (jax.jit(jax.grad(lambda x: jnp.tanh(x @ x.T / 50).sum())), X),
    "random numbers": (jax.jit(lambda seed: jax.random.bits(jax.random.key(seed), (4,))), np.array(7)),
} | {
    name: (jax.jit(lambda x: x[::-1]), X.astype(name))
    for name in (
        *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64", "float16", "float64"),
        *("bfloat16", "float8_e4m3fn", "float8_e5m2", "complex64", "complex128"),
        *("float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e4m3b11fnuz", "float8_e4m3", "float8_e3m4", "float8_e8m0fnu"),
    )
}

REFUSED = {
    "two devices": ("several devices", jax.jit(ramp, in_shardings=NamedSharding(TWO, P("a"))), X),
    "a shard map": ("several devices", jax.jit(jax.shard_map(ramp, mesh=TWO, in_specs=P("a"), out_specs=P("a"))), X),
    "a callback": ("calls back into the Python", jax.jit(printing(ordered=False)), X),
    "an ordered callback": ("calls back into the Python", jax.jit(printing(ordered=True)), X),
    "a token": (
        "only tensors",
        jax.jit(lambda: jax.lax.create_token()),
    ),
}

if jax.default_backend() != "cpu":
    REFUSED |= {
        "input on the host": ("pinned_host", jax.jit(ramp, in_shardings=HERE.with_memory_kind("pinned_host")), X),
        "output on the host": ("pinned_host", jax.jit(ramp, out_shardings=HERE.with_memory_kind("pinned_host")), X),
    }


def portable(lowered, version=None):
    return serialize_portable_artifact(lowered.as_text(debug_info=True), version or stablehlo.get_current_version(), True)


def before_shardy(f, *args):
    jax.config.update("jax_use_shardy_partitioner", False)
    try:
        return f.lower(*args)
    finally:
        jax.config.update("jax_use_shardy_partitioner", True)


FORMS = {
    "text": lambda f, *args: f.lower(*args).as_text(),
    "text with locations": lambda f, *args: f.lower(*args).as_text(debug_info=True),
    "bytecode": lambda f, *args: portable(f.lower(*args)),
    "older text": lambda f, *args: before_shardy(f, *args).as_text(),
    "older bytecode": lambda f, *args: portable(before_shardy(f, *args), "1.8.0"),
}

# The CPU plugin of the tests is much older than JAX. It refuses Shardy's bytecode and
# operations, and newer versions of others, and says so. The older forms run on it.
TOO_NEW = "Failed to parse using StableHLO v1.9|'sdy.sharding_constraint' op unsupported"


@contextlib.contextmanager
def unless_too_new(form):
    try:
        yield
    except bp.Error as error:
        if form.startswith("older") or "load module" not in str(error) or not re.search(TOO_NEW, str(error)):
            raise
        assert jax.default_backend() == "cpu"


@pytest.fixture(autouse=True, params=["linked", "isolated"])
def device(request):
    with bp.Device("xla", isolated=request.param == "isolated") as device:
        yield device


def check(code, args, want, name="main"):
    want = [np.asarray(leaf) for leaf in jax.tree.leaves(want)]
    kernel = bp.Module(code, "stablehlo").kernel(name, *(bp.In(a.dtype) for a in args), *(bp.Out(w.dtype) for w in want))
    inputs, outputs = [bp.empty(a.shape, a.dtype) for a in args], [bp.empty(w.shape, w.dtype) for w in want]
    for tensor, a in zip(inputs, args, strict=True):
        tensor.write(a.tobytes())
    for _ in range(2):  # The second run would see an input that the first had used up.
        kernel.launch(*inputs, *outputs)
    for tensor, w in zip(outputs, want, strict=True):
        got = np.frombuffer(tensor.tobytes(), w.dtype).reshape(w.shape)
        if w.dtype == "float32":
            np.testing.assert_allclose(got, w, rtol=1e-4)
        else:
            assert got.tobytes() == w.tobytes()
    assert [tensor.tobytes() for tensor in inputs] == [a.tobytes() for a in args]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("case", RUN)
def test_gives_jaxs_answer(case, form):
    f, *args = RUN[case]
    try:
        code = FORMS[form](f, *args)
    except jax.errors.JaxRuntimeError:
        if form != "older bytecode" or jax.default_backend() == "cpu":
            raise
        pytest.skip("on a GPU, JAX uses an operation that it cannot write in the older version")
    with unless_too_new(form):
        check(code, args, f(*args))


@pytest.mark.parametrize("form", ["text", "older bytecode"])
@pytest.mark.parametrize("case", REFUSED)
def test_is_refused_with_the_reason(case, form):
    reason, f, *args = REFUSED[case]
    with pytest.raises(bp.Error, match=reason):
        bp.Module(FORMS[form](f, *args), "stablehlo")


@pytest.mark.parametrize("case", ["plain", "donated", "inlined", "a large constant"])
def test_what_export_writes(case):
    f, *args = RUN[case]
    check(jax.export.export(f)(*args).mlir_module_serialized, args, f(*args))


@pytest.mark.parametrize("form", ["text", "older bytecode"])
@pytest.mark.parametrize("name", ["int4", "uint4", "float4_e2m1fn"])
def test_four_bits_are_packed_and_updated_in_place(name, form):
    def packed(a):
        nibbles = np.append(np.asarray(a).view("uint8") & 15, np.uint8(0))
        return (nibbles[::2] | nibbles[1::2] << 4).tobytes()

    f, x = (
        jax.jit(lambda x: (x[::-1], x.astype("float32").sum()), donate_argnums=0),
        np.array([[1, 2, 3], [4, 0, 6], [2, 2, 1]], name),
    )
    tensor, total = bp.empty(x.shape, name), bp.empty((), "float32")
    tensor.write(packed(x))
    bp.Module(FORMS[form](f, x), "stablehlo").kernel("main", bp.InOut(name), bp.Out("float32")).launch(tensor, total)
    assert (tensor.tobytes(), total.tobytes()) == (packed(x[::-1]), np.float32(21).tobytes())


def test_an_export_for_several_platforms_explains_its_first_argument():
    code = jax.export.export(jax.jit(ramp), platforms=["tpu", "cpu"])(X).mlir_module_serialized
    with pytest.raises(bp.Error, match="several platforms"):
        check(code, [X], ramp(X))
    check(code, [np.asarray(jnp.asarray(1)), X], ramp(X))  # The index has the default type of integer.


def test_a_call_of_jaxlibs_own_libraries(device):
    f = jax.jit(lambda x: jnp.linalg.svd(x @ x.T, compute_uv=False))
    # On a GPU, JAX has registered them with the very library that this process uses.
    if jax.default_backend() == "gpu" and device.info()["mode"] == "linked":
        check(f.lower(X).as_text(), [X], f(X))
        return
    with pytest.raises(bp.Error, match=r"(?i)lapack|solver"):
        bp.Module(f.lower(X).as_text(), "stablehlo")


# Each of these has another version of MLIR's bytecode.
@pytest.mark.parametrize("version", ["0.9.0", "0.10.0", "0.12.0", "0.14.0", "0.15.0", "1.0.0"])
def test_every_function_of_every_version(version):
    text = """
func.func @main(%x: T) -> T { %0 = call @twice(%x) : (T) -> T return %0 : T }
func.func private @twice(%x: T) -> T { %0 = stablehlo.add %x, %x : T return %0 : T }
func.func @square(%x: T) -> T { %0 = stablehlo.multiply %x, %x : T return %0 : T }
""".replace("T", "tensor<2xi32>")
    x, code = np.array([3, 5], "int32"), stablehlo.serialize_portable_artifact_str(text, version)
    check(code, [x], 2 * x)
    check(code, [x], x * x, "square")
    check(stablehlo.serialize_portable_artifact_str(text.replace("main", "entry"), version), [x], 2 * x, "entry")
    with pytest.raises(bp.Error, match="no public function"):
        bp.Module(code, "stablehlo").kernel("twice", bp.InOut("int32"))


def test_other_ways_to_save_a_module_are_named():
    f, unportable = jax.jit(lambda x: x.sum() + np.linspace(0, 1, 5000, dtype="float32")), io.BytesIO()
    module = f.lower(X).compiler_ir().operation
    module.write_bytecode(unportable)
    any_rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 3"), "float32")
    for code, reason in (
        (module.get_asm(print_generic_op_form=True), "generic form"),
        (module.get_asm(large_elements_limit=10), "constants left out"),
        (unportable.getvalue(), "not portable"),
        (jax.export.export(f)(any_rows).mlir_module_serialized, "static shape"),
        (jax.export.export(f)(any_rows).mlir_module(), "static shape"),
        (b"\x10\0\0\0" + portable(f.lower(X)), "mlir_module_serialized"),
    ):
        with pytest.raises(bp.Error, match=reason):
            bp.Module(code, "stablehlo")


def test_bytecode_that_is_cut_short_anywhere_is_refused():
    code = portable(jax.jit(ramp).lower(X))
    for size in range(4, len(code)):
        with pytest.raises(bp.Error, match="cut short"):
            bp.Module(code[:size], "stablehlo")


@pytest.mark.parametrize("name", _FLOATS)
def test_small_floats_round_as_ml_dtypes_does(name):
    dtype = np.dtype(getattr(ml_dtypes, name))
    bits = f"uint{8 * dtype.itemsize}"
    exact = np.arange(1 << ml_dtypes.finfo(dtype).bits).astype(bits).view(dtype)
    with np.errstate(invalid="ignore"):
        finite = np.sort([v for v in exact.astype("float64") if math.isfinite(v)])
    halves = ((finite[1:] + finite[:-1]) / 2).astype("float32")
    values = np.concatenate([exact.astype("float32"), halves, np.nextafter(halves, 0), np.nextafter(halves, np.inf)])
    values = values[~np.isnan(values)]
    if name == "float8_e8m0fnu":  # Among float32's subnormal numbers, ml_dtypes does not round to the nearest.
        values = values[values >= np.finfo("float32").smallest_normal]
    assert [scalar_bits(v, name) for v in values] == values.astype(dtype).view(bits).tolist()
    assert scalar_bits(2 * finite[-1], name) is None
