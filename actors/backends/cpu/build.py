"""Compiles the kernels for this processor, once, and keeps the result in the user's cache folder."""

import ctypes
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

_FOLDER = Path(__file__).parent
_FLAGS = ("-std=gnu11", "-O2", "-ffp-contract=off", "-fno-math-errno", "-fPIC", "-shared", "-pthread")
_TIMEOUT_S = 120

NATIVE = ("-march=native" if platform.machine() == "x86_64" else "-mcpu=native",)


class BuildError(RuntimeError):
    """The kernels cannot be had on this machine."""


def load_library(target: Sequence[str] = NATIVE) -> ctypes.CDLL:
    """The kernels, built with the `target` flags. A cached build needs no compiler."""
    cached = _cache_folder() / f"kernels-{_identity(target)}.so"
    try:
        return ctypes.CDLL(str(cached))
    except OSError:
        pass  # Not built yet, or damaged.
    try:
        with _workplace(cached.parent) as folder:
            built = Path(folder, cached.name)
            _compile(built, target)
            library = ctypes.CDLL(str(built))
            if built.parent.parent == cached.parent:
                built.replace(cached)  # Atomic, so replicas that start together may all build.
            return library
    except (OSError, subprocess.TimeoutExpired) as error:
        raise BuildError(str(error)) from error


def _cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "saltern").absolute()


def _workplace(cache: Path) -> tempfile.TemporaryDirectory[str]:
    try:
        cache.mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryDirectory(dir=cache)
    except OSError:  # With a read-only home, every start builds.
        return tempfile.TemporaryDirectory()


def _compile(output: Path, target: Sequence[str]) -> None:
    compiler = shlex.split(os.environ.get("CC", "")) or [
        next(filter(shutil.which, ("cc", "gcc", "clang")), "")
    ]
    if not shutil.which(compiler[0]):
        raise BuildError("no C compiler was found; install gcc or clang, or set CC")
    sources = [str(file) for file in sorted(_FOLDER.glob("*.c"))]
    command = [*compiler, *_FLAGS, *target, *sources, "-o", str(output), "-lm"]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_TIMEOUT_S)
    if result.returncode:
        errors = [line for line in result.stderr.splitlines() if "error" in line]
        raise BuildError(f"{compiler[0]} failed: {errors[0] if errors else f'status {result.returncode}'}")


def _identity(target: Sequence[str]) -> str:
    """Hosts with different processors may share a home folder."""
    facts = [*_FLAGS, *target, platform.machine(), *platform.libc_ver(), _processor_features()]
    sources = [file.read_bytes() for file in sorted(_FOLDER.glob("*.[ch]"))]
    return hashlib.sha256(b"\0".join([*map(str.encode, facts), *sources])).hexdigest()[:20]


def _processor_features() -> str:
    try:
        with open("/proc/cpuinfo") as lines:
            return next(line for line in lines if line.startswith(("flags", "Features")))
    except (OSError, StopIteration):
        return platform.node()
