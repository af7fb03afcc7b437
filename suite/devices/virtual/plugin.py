"""Compiles the plug-in against this interpreter's Paddle, once for each build."""

from __future__ import annotations

import fcntl
import hashlib
import importlib.util
import os
import platform
import re
import shlex
import shutil
import subprocess
from pathlib import Path

from suite import cache
from suite.errors import UsageError

SOURCES = Path(__file__).with_name("src")
FLAGS = "-std=c++17 -O1 -pipe -shared -fPIC -pthread -DPADDLE_WITH_CUSTOM_DEVICE -Wl,-z,nodelete,-z,defs"
REMEDY = "Name an interpreter that has the CPU build of Paddle 3.3 with python=, or use device=cpu."
CARDS = {
    "VIRTUAL_MEMORY_MIB": (r"(?=.*[1-9])\d+(\.\d+)?", "a number of mebibytes above 0"),
    "VIRTUAL_COMPUTE_MODE": ("DEFAULT|EXCLUSIVE_PROCESS", "DEFAULT or EXCLUSIVE_PROCESS"),
}


def environment() -> dict[str, str]:
    """The variables with which importing Paddle loads the device."""
    for name, (pattern, meaning) in CARDS.items():
        if not re.fullmatch(f"({pattern})?", value := os.environ.get(name, "")):
            raise UsageError(f"{name}={value} is not {meaning}.")
    # With no fallback, a kernel that the device lacks is an error, and not a silently different result.
    return {"CUSTOM_DEVICE_ROOT": str(_built(_paddle())), "FLAGS_enable_api_kernel_fallback": "0"}


def _paddle() -> Path:
    spec = importlib.util.find_spec("paddle")
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError("No module named 'paddle'")
    paddle = Path(spec.origin).resolve().parent
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        raise UsageError("device=virtual needs Linux on x86-64. Use device=cpu.")
    # A build for an accelerator sends tensors there, whatever device is chosen.
    version: dict[str, object] = {}
    exec((paddle / "version" / "__init__.py").read_text(), version)
    accelerated = any(version.get(f"{name}_version") not in (None, "False") for name in ("cuda", "hip", "xpu_xre"))
    if accelerated or not (paddle / "libs" / "libphi_core.so").exists():
        kind = "build for an accelerator" if accelerated else "release"
        raise UsageError(f"device=virtual cannot serve this {kind}, Paddle {version['full_version']}. {REMEDY}")
    return paddle


def _built(paddle: Path) -> Path:
    library = (paddle / "libs" / "libphi_core.so").stat()
    key = hashlib.sha256(f"{paddle} {library.st_size} {library.st_mtime_ns} {FLAGS}".encode())
    for source in _sources("*.h") + _sources("*.cc"):
        key.update(source.read_bytes())
    folder = cache.folder("virtual") / key.hexdigest()[:16]
    plugin = folder / "libvirtual.so"
    if plugin.exists():
        return folder
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / "lock").open("w")
    except OSError as error:
        remedy = "Set XDG_CACHE_HOME to a folder that can be written."
        raise UsageError(f"device=virtual cannot be built in {folder}: {error.strerror}. {remedy}") from None
    with lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not plugin.exists():
            _compile(paddle, folder / "partial")
            (folder / "partial").rename(plugin)
    return folder


def _sources(pattern: str) -> list[Path]:
    return sorted(SOURCES.glob(pattern))


def _compile(paddle: Path, output: Path) -> None:
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    if not shutil.which(compiler[0]):
        raise UsageError(
            f"device=virtual is compiled on first use, and there is no {compiler[0]}. "
            "Install one with: sudo apt-get install g++. Or name a C++17 compiler in CXX, or use device=cpu."
        )
    include, libraries = paddle / "include", paddle / "libs"
    command = [*compiler, *FLAGS.split(), f"-I{SOURCES}", f"-I{include}", f"-I{include / 'third_party'}"]
    command += ["-xc++", "-", "-o", str(output), f"-L{libraries}", "-lphi_core", "-lcommon"]
    # As one unit, since most of the time goes into reading Paddle's headers.
    unit = "".join(f'#include "{source.name}"\n' for source in _sources("*.cc"))
    done = subprocess.run(
        command,
        input=unit,
        env=os.environ | {"TMPDIR": str(output.parent)},
        capture_output=True,
        text=True,
        errors="replace",
    )
    if done.returncode:
        log = output.with_name("compiler.log")
        log.write_text(done.stderr)
        raise UsageError(f"device=virtual does not compile against the Paddle in {paddle}: see {log}. {REMEDY}")
