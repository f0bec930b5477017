"""Machine code by name: from memory, else from disk, else compiled."""

import gc
import json
import os
import threading
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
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
        key = disk_cache.key_of(disk_cache.source_digest("ir", "cpu"), llvm.VERSION, isa, name)
        entry = disk_cache.read(key)
        _counts["compilations" if entry is None else "disk_hits"] += 1
        if entry is None:
            with _collector_paused():
                entry = _entry_of(*build())
            disk_cache.write(key, entry)
        names, image = entry.split(b"\n", 1)
        code = _loaded[name, isa] = Code(_loader.load(image, symbols), json.loads(names))
        if len(_loaded) > MAX_LOADED:
            _loaded.popitem(last=False)
        return code


def _entry_of(module: Module, param_names: Sequence[str]) -> bytes:
    return json.dumps(param_names).encode() + b"\n" + llvm.object_file(module)


@contextmanager
def _collector_paused() -> Iterator[None]:
    """So that a module's many objects die young.

    Those that outlive two collections bring on a full one, which takes half a second beside PyTorch.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def cache_info() -> CacheInfo:
    """How many kernels this process has compiled, read from disk and found in memory."""
    counts = (_counts[name] for name in ("compilations", "disk_hits", "memory_hits"))
    return CacheInfo._make([*counts, len(_loaded), disk_cache.folder()])
