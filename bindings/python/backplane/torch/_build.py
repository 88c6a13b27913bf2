"""Compiles the C++ against the installed PyTorch, and keeps the result in the cache."""

import functools
import hashlib
import importlib.util
import os
import shlex
import shutil
import subprocess
import sysconfig
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch

from .._native import HERE

_NAME = "_backplane_torch"
_T = TypeVar("_T")
_SOURCES = Path(__file__).with_name("csrc")


def _extension_flags() -> list[str]:
    # The process has loaded PyTorch's libraries by then, and finds them by their names.
    return [f"-isystem{sysconfig.get_path('include')}", f"-L{HERE}", f"-Wl,-rpath,{HERE}", "-ltorch_python", "-lbackplane"]


def _cuda_headers() -> Path:
    """Finds those of a toolkit, or else those that come with Triton, which PyTorch's wheels for CUDA depend on."""
    from torch.utils.cpp_extension import CUDA_HOME

    triton = importlib.util.find_spec("triton")
    folders = [Path(CUDA_HOME, "include")] if CUDA_HOME else []
    folders += [Path(triton.origin).parent / "backends/nvidia/include"] if triton and triton.origin else []
    for folder in folders:
        if (folder / "cuda_runtime.h").exists():
            return folder
    raise ImportError("backplane.torch needs CUDA's headers to run PyTorch's kernels on a GPU; install Triton, or set CUDA_HOME")


def _runner_flags(for_cuda: bool) -> list[str]:
    libtorch = Path(torch.__file__).with_name("lib") / "libtorch_cpu.so"
    # The older kind of search path comes before LD_LIBRARY_PATH, where a plugin might find another PyTorch. The library
    # is never unloaded, because PyTorch keeps its allocator.
    flags = [f'-DBP_LIBTORCH="{libtorch}"', f"-Wl,-rpath,{libtorch.resolve().parent},--disable-new-dtags,-z,nodelete"]
    return flags + (["-DBP_CUDA", f"-isystem{_cuda_headers()}", "-lc10_cuda", "-ltorch_cuda"] if for_cuda else [])


def _compile(sources: list[Path], flags: list[str], output: Path) -> None:
    from torch.utils import cpp_extension  # It is slow to import, and needed only for a build.

    compiler = shlex.split(os.environ.get("CXX") or "c++")
    if not shutil.which(compiler[0]):
        raise ImportError(
            f"backplane.torch is built at first use, and the C++ compiler {compiler[0]!r} was not found; install one, or set CXX"
        )
    command = [
        *(*compiler, "-std=c++20", "-O1", "-Wall", "-shared", "-fPIC", "-fvisibility=hidden", "-s", f"-I{HERE}"),
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        *(f"-isystem{path}" for path in cpp_extension.include_paths()),
        *(f"-L{path}" for path in cpp_extension.library_paths()),
        *("-xc++", "-", "-Wl,--no-as-needed", "-lc10", "-ltorch_cpu", *flags, "-o", str(output)),
    ]
    # PyTorch's headers take most of the time, so all the files are compiled as one.
    text = "".join(f'#include "{path}"\n' for path in sources)
    result = subprocess.run(command, input=text, text=True, errors="replace", capture_output=True)
    if result.returncode:
        raise ImportError(f"backplane.torch does not build against PyTorch {torch.__version__}:\n{result.stderr[:4000]}")


def _import(path: Path) -> Any:
    spec = importlib.util.spec_from_file_location(_NAME, path)
    assert spec
    assert spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _private_cache() -> Path | None:
    """Makes the cache's folder if need be, and returns it unless it is off or another user could put code in it."""
    setting = os.environ.get("BACKPLANE_CACHE")
    if setting == "off":
        return None
    try:
        cache = Path(setting or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "backplane"), "torch")
        for folder in (cache.parent, cache):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            status = folder.stat()
            if status.st_uid != os.geteuid() or status.st_mode & 0o022:
                raise PermissionError(f"another user can write {folder}")
    except (OSError, RuntimeError) as error:  # The latter is for a user with no home folder.
        warnings.warn(f"{error}, so the device is built anew. Set BACKPLANE_CACHE to a folder of your own", stacklevel=2)
        return None
    return cache


def _build(what: str, sources: list[Path], flags: Callable[[], list[str]], use: Callable[[Path], _T]) -> _T:
    """Calls use with the library, which may be gone afterwards."""
    key = hashlib.sha256(
        repr(
            (what, HERE, torch.__version__, torch.__file__, torch.version.git_version, sysconfig.get_config_var("SOABI"))
        ).encode()
    )
    for path in (*sorted(HERE.glob("*.h")), *sorted(_SOURCES.rglob("*.h")), *sources, Path(__file__)):
        key.update(path.read_bytes())
    cache, name = _private_cache(), f"{key.hexdigest()[:32]}.so"
    if cache and (cache / name).exists():
        return use(cache / name)
    if cache and not os.access(cache, os.W_OK):
        cache = None
    with tempfile.TemporaryDirectory(dir=cache) as folder:
        built = Path(folder, name)
        _compile(sources, flags(), built)
        # Another process may be building it too, so it appears whole or not at all.
        return use(built.replace(cache / name) if cache else built)


@functools.cache
def load() -> Any:
    """Returns the module. Loading it registers the device's operators with PyTorch."""
    return _build("extension", sorted([*_SOURCES.glob("*.cc"), *_SOURCES.glob("served/*.cc")]), _extension_flags, _import)


def runner(for_cuda: bool) -> bytes:
    """Returns the library that runs PyTorch's kernels for CUDA, or for the CPU, where a backend runs."""
    flags = functools.partial(_runner_flags, for_cuda)
    return _build(f"runner {for_cuda}", [_SOURCES / "runner/runner.cc"], flags, Path.read_bytes)
