"""Machine code by name: from memory, else from disk, else compiled."""

import hashlib
import json
import os
import threading
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from importlib.resources import files
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import NamedTuple

from tilewright.cpu.builder import Module
from tilewright.cpu.isa import Isa
from tilewright.cpu.jit import llvm
from tilewright.runtime import disk_cache

MAX_LOADED = 512


class CacheInfo(NamedTuple):
    """How this process has come by its machine code."""

    compilations: int
    disk_hits: int
    memory_hits: int
    loaded: int
    folder: Path


class Code(NamedTuple):
    library: llvm.Library
    param_names: Sequence[str]  # in the order of the parameter block


_lock = threading.RLock()
_loaded: OrderedDict[tuple[str, Isa], Code] = OrderedDict()
_counts: Counter[str] = Counter()
_loader = llvm.Loader()

# A child forked in the middle of another thread's compilation would find LLVM locked for ever.
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def get(
    name: str, isa: Isa, symbols: Sequence[str], build: Callable[[], tuple[Module, Sequence[str]]]
) -> Code:
    """The code that `build` describes. `name` must say everything that it depends on, besides `isa`."""
    with _lock:
        code = _loaded.get((name, isa))
        if code is not None:
            _counts["memory_hits"] += 1
            _loaded.move_to_end((name, isa))
            return code
        key = hashlib.sha256(repr((_compiler_digest(), llvm.VERSION, isa, name)).encode()).hexdigest()
        entry = disk_cache.read(key)
        _counts["compilations" if entry is None else "disk_hits"] += 1
        if entry is None:
            module, param_names = build()
            entry = json.dumps(param_names).encode() + b"\n" + llvm.object_file(module)
            disk_cache.write(key, entry)
        names, image = entry.split(b"\n", 1)
        code = _loaded[name, isa] = Code(_loader.load(image, symbols), json.loads(names))
        if len(_loaded) > MAX_LOADED:
            _loaded.popitem(last=False)
        return code


def cache_info() -> CacheInfo:
    """How many kernels this process has compiled, read from disk and found in memory."""
    counts = (_counts[name] for name in ("compilations", "disk_hits", "memory_hits"))
    return CacheInfo._make([*counts, len(_loaded), disk_cache.folder()])


def _source_digest() -> bytes | None:
    """A hash of the files that generate code, in a folder or an archive. None if they cannot be read."""

    def contents(entry: Traversable) -> Iterator[bytes]:
        if entry.is_dir() and entry.name != "__pycache__":
            for child in sorted(entry.iterdir(), key=lambda child: child.name):
                yield from contents(child)
        elif entry.name.endswith((".py", ".pyc")):
            yield entry.read_bytes()

    try:
        source = b"".join(text for layer in ("ir", "cpu") for text in contents(files("tilewright") / layer))
    except OSError:
        return None
    return hashlib.sha256(source).digest() if source else None


_source_at_import = _source_digest()


@cache
def _compiler_digest() -> bytes:
    """Names the code that is running, which was imported between this module and the first kernel.

    If the files changed in that time, no other process is known to run the same, so none shares its entries.
    """
    return (
        _source_at_import if _source_at_import and _source_at_import == _source_digest() else os.urandom(32)
    )
