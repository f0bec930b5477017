"""From a tile program to a function that launches it, by way of CANN's compiler and the disk cache."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from tilewright.ascend.export.kernels import lone_kernel
from tilewright.ascend.ir.errors import DeviceError
from tilewright.ascend.ir.program import Program
from tilewright.runtime import disk_cache

_FOLDERS = ("{}-linux/ccec_compiler/bin", "{}-linux/bin", "bin", "compiler/bin", "tools/bisheng_compiler/bin")
"""Where CANN's releases keep it."""

_libraries: dict[str, ctypes.CDLL] = {}
"""None is ever unloaded: a kernel of it may still be queued."""


class Compiler(NamedTuple):
    path: str
    home: str
    """CANN's folder with its links resolved, which names the release of the headers; or nothing."""
    version: str


def find_compiler() -> Compiler:
    home, chosen = os.environ.get("ASCEND_HOME_PATH", ""), os.environ.get("TILEWRIGHT_BISHENG")
    folders = [os.path.join(home, folder.format(platform.machine())) for folder in _FOLDERS if home]
    search = os.pathsep.join([*folders, *os.get_exec_path()])
    path = shutil.which(os.path.expanduser(chosen or "bisheng"), path=search)
    if path is None and chosen:
        raise DeviceError(f"TILEWRIGHT_BISHENG is {chosen!r}, which is not a program")
    if path is None:
        where = f"is neither under ASCEND_HOME_PATH ({home}) nor" if home else "is not"
        raise DeviceError(
            f"kernels for an NPU are built by CANN's compiler, bisheng, which {where} on the PATH. Install "
            "the CANN toolkit and source its set_env.sh, or set TILEWRIGHT_BISHENG to the compiler. To "
            "simulate the chip instead, move the tensors with .cpu() and name it as the target."
        )
    return Compiler(path, home and os.path.realpath(home), _version(path, os.stat(path).st_mtime_ns))


@functools.cache
def _version(path: str, written_ns: int) -> str:
    return _run([path, "--version"]).strip()


def load(programs: Sequence[Program]) -> list[Callable[..., None]]:
    """Each function takes a block count, a stream, the GM tensors and a pointer to any tiling data.

    The chip that they will run on must be current, as a library registers its kernels when it is loaded.
    """
    compiler = find_compiler()
    recipes = {program: _Recipe.of(program, compiler) for program in programs}
    missing = {recipe.key: recipe for recipe in recipes.values() if recipe.key not in _libraries}
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for key, image in zip(missing, pool.map(_Recipe.image, missing.values()), strict=True):
            _libraries[key] = _open(image)
    return [_libraries[recipes[program].key][recipes[program].symbol] for program in programs]


class _Recipe(NamedTuple):
    key: str
    command: list[str]
    source: str
    symbol: str

    @classmethod
    def of(cls, program: Program, compiler: Compiler) -> _Recipe:
        command = [compiler.path, "-x", "asc", f"--npu-arch=dav-{program.chip.architecture}", "-O3", "-fPIC"]
        command += ["-shared", "--cce-auto-sync=off"]  # the program has every barrier that it needs
        command += [f"-I{compiler.home}/include"] if compiler.home else []
        text = repr((compiler.version, command, lone_kernel(program, "kernel")))
        key = hashlib.sha256(text.encode()).hexdigest()
        # The runtime and its profiler know kernels by name, so no two may share one.
        return cls(key, command, *lone_kernel(program, f"tw{key[:10]}"))

    def image(self) -> bytes:
        if (cached := disk_cache.read(self.key)) is not None:
            return cached
        folder = Path(tempfile.mkdtemp(prefix="tilewright-"))  # it stays if the compiler fails
        source, library = folder / "kernel.asc", folder / "kernel.so"
        source.write_text(self.source, encoding="utf-8")
        _run([*self.command, str(source), "-o", str(library)])
        image = library.read_bytes()
        shutil.rmtree(folder)
        disk_cache.write(self.key, image)
        return image


def _run(command: list[str]) -> str:
    try:
        result = subprocess.run(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
        )
    except OSError as error:
        raise DeviceError(f"cannot run {command[0]}: {error}") from error
    if result.returncode:
        raise DeviceError(f"{shlex.join(command)}\nexited with {result.returncode}:\n{result.stdout}")
    return result.stdout


def _open(image: bytes) -> ctypes.CDLL:
    with tempfile.TemporaryDirectory(prefix="tilewright-") as folder:
        path = Path(folder, "kernel.so")
        path.write_bytes(image)
        try:
            return ctypes.CDLL(str(path))
        except OSError as error:
            raise DeviceError(f"cannot load a kernel ({error}). Is CANN's set_env.sh sourced?") from error
