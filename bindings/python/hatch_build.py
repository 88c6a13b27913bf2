"""Builds the wheel. It needs Go and a C compiler, and no Python package."""

import base64
import hashlib
import os
import platform
import subprocess
import sys
import tarfile
import tempfile
import tomllib
import zipfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
STEM = f"{PROJECT['name']}-{PROJECT['version']}"
METADATA = (
    f"Metadata-Version: 2.4\nName: {PROJECT['name']}\nVersion: {PROJECT['version']}\n"
    f"Summary: {PROJECT['description']}\nLicense-Expression: {PROJECT['license']}\n"
    f"Requires-Python: {PROJECT['requires-python']}\n"
)


def _go_build(package: str, *flags: str, cgo: bool) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder) / "output"
        command = ["go", "build", "-ldflags=-s -w", *flags, "-o", str(output), package]
        subprocess.run(command, cwd=ROOT, env=os.environ | {"CGO_ENABLED": str(int(cgo))}, check=True)
        return output.read_bytes()


def build_wheel(wheel_directory: str, config_settings: object = None, metadata_directory: object = None) -> str:
    tag, info = f"py3-none-linux_{platform.machine()}", f"{STEM}.dist-info"
    files = {f"backplane/{path.name}": path.read_bytes() for path in sorted((HERE / "backplane").glob("*py*")) if path.is_file()}
    files |= {
        "backplane/libbackplane.so": _go_build("./bindings/c", "-buildmode=c-shared", cgo=True),
        "backplane/backplane": _go_build("./cmd/backplane", cgo=False),
        "backplane/backplane.h": (ROOT / "bindings/c/backplane.h").read_bytes(),
        f"{info}/licenses/LICENSE": (ROOT / "LICENSE").read_bytes(),
        f"{info}/METADATA": METADATA.encode(),
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nGenerator: backplane\nRoot-Is-Purelib: false\nTag: {tag}\n".encode(),
    }
    record = "".join(
        f"{name},sha256={base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip('=')},{len(data)}\n"
        for name, data in files.items()
    )
    files[f"{info}/RECORD"] = f"{record}{info}/RECORD,,\n".encode()
    wheel = f"{STEM}-{tag}.whl"
    with zipfile.ZipFile(Path(wheel_directory) / wheel, "w") as archive:
        for name, data in files.items():
            entry = zipfile.ZipInfo(name)
            entry.external_attr = (0o100755 if data.startswith(b"\x7fELF") else 0o100644) << 16
            archive.writestr(entry, data, zipfile.ZIP_DEFLATED)
    return wheel


def build_sdist(sdist_directory: str, config_settings: object = None) -> str:
    tracked = subprocess.run(["git", "ls-files"], cwd=ROOT, check=True, capture_output=True, text=True).stdout
    with tarfile.open(Path(sdist_directory) / f"{STEM}.tar.gz", "w:gz") as archive, tempfile.TemporaryDirectory() as folder:
        for name in tracked.splitlines():
            archive.add(ROOT / name, f"{STEM}/{name}")
        (Path(folder) / "PKG-INFO").write_text(METADATA)
        archive.add(Path(folder) / "PKG-INFO", f"{STEM}/PKG-INFO")
    return f"{STEM}.tar.gz"


if __name__ == "__main__":
    print(build_wheel(sys.argv[1]))
