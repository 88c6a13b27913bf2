"""Adds the compiled files to the wheel. It needs Go, Cython, a C compiler and Python's headers."""

import os
import platform
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class Compile(BuildHookInterface):  # type: ignore[misc]  # hatchling is not there when mypy runs.
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if sysconfig.get_config_var("Py_GIL_DISABLED"):
            raise RuntimeError(
                "Backplane does not support free-threaded Python, which lacks the stable ABI; use a Python with the GIL"
            )
        self._folder = out = Path(tempfile.mkdtemp())
        # -trimpath lets a build in another folder use Go's cache. The command needs its paths, to find its checkout.
        self._go_build("./bindings/c", out / "libbackplane.so", "-buildmode=c-shared", "-trimpath")
        self._go_build("./cmd/backplane", out / "backplane")
        subprocess.run([sys.executable, "bindings/python/native/compile.py", out / "_native.abi3.so"], cwd=self.root, check=True)
        for header in "bindings/c/backplane.h", "sdk/include/backplane_host.h", "plugins/cpu/include/backplane_cpu.h":
            shutil.copy(Path(self.root, header), out)
        built = ("libbackplane.so", "backplane", "_native.abi3.so", "backplane.h", "backplane_host.h", "backplane_cpu.h")
        build_data["force_include"] |= {str(out / name): f"backplane/{name}" for name in built}
        build_data.update(pure_python=False, tag=f"cp311-abi3-linux_{platform.machine()}")

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        shutil.rmtree(self._folder)

    def _go_build(self, package: str, output: Path, *flags: str) -> None:
        # auditwheel cannot read the table of symbol versions that Go's own linker writes.
        command = ["go", "build", "-ldflags=-s -w -linkmode=external", *flags, "-o", str(output), package]
        subprocess.run(command, cwd=self.root, env=os.environ | {"CGO_ENABLED": "1"}, check=True)
