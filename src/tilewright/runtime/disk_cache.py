"""Compiled code and programs on disk. The cache is disposable: whatever goes wrong with it is only a miss."""

import hashlib
import os
import stat
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib.resources import files
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import NamedTuple

import platformdirs

MAX_BYTES = 256 << 20

_MAGIC = b"tilewright kernel, format 1\n"
_SUFFIX = ".kernel"


def folder() -> Path:
    chosen = os.environ.get("TILEWRIGHT_CACHE_DIR")
    return Path(os.path.expanduser(chosen)) if chosen else platformdirs.user_cache_path("tilewright")


def key_of(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _layer_digest(layer: str) -> bytes | None:
    """A hash of a subpackage's files, in a folder or an archive. None if they cannot be read."""

    def contents(entry: Traversable) -> Iterator[bytes]:
        if entry.name.endswith((".py", ".pyc")):
            yield entry.read_bytes()
        elif entry.name != "__pycache__" and entry.is_dir():
            for child in sorted(entry.iterdir(), key=lambda child: child.name):
                yield from contents(child)

    try:
        source = b"".join(contents(files("tilewright") / layer))
    except OSError:
        return None
    return hashlib.sha256(source).digest() if source else None


# All that has a say in a program for the CPU.
HOST_LAYERS = ("ir", "runtime", "graph", "passes", "frontends", "library", "cpu", "compiler", "torch_backend")
_digests_at_import = {layer: _layer_digest(layer) for layer in HOST_LAYERS}


@cache
def source_digest(*layers: str) -> str:
    """Names the code that is running, which was imported between this module and the first call of this.

    If the files changed in that time, no other process is known to run the same, so none shares its entries.
    """
    digests = [_digests_at_import[layer] for layer in layers]
    is_known = all(digests) and digests == [*map(_layer_digest, layers)]
    return key_of(digests if is_known else os.urandom(32))


def _header(key: str, payload: bytes) -> bytes:
    """A damaged object file would load and then crash, so each entry is checksummed, with its key."""
    return _MAGIC + hashlib.sha256(key.encode() + payload).digest()


def read(key: str) -> bytes | None:
    try:
        with (folder() / (key + _SUFFIX)).open("rb") as file:
            status = os.fstat(file.fileno())
            # An entry is executed, so one that somebody else could have written is ignored.
            if status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
                return None
            header, payload = file.read(len(_header(key, b""))), file.read()
    except OSError:
        return None
    return payload if header == _header(key, payload) else None


def write(key: str, payload: bytes) -> None:
    """Publish an entry by renaming it into place, so that readers and rival writers see all or nothing."""
    with suppress(OSError):
        home = folder()
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor, draft = tempfile.mkstemp(_SUFFIX, "draft-", home)
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(_header(key, payload) + payload)
            os.replace(draft, home / (key + _SUFFIX))
        finally:
            Path(draft).unlink(missing_ok=True)
        if key.startswith("0"):  # listing the folder is slow, so one write in sixteen does it
            trim(MAX_BYTES)


class Entry(NamedTuple):
    written_ns: int
    size_bytes: int
    path: Path


def entries() -> list[Entry]:
    """What the folder holds of ours, newest first."""
    found = []
    for path in folder().glob("*" + _SUFFIX):
        with suppress(OSError):
            status = path.stat()
            found.append(Entry(status.st_mtime_ns, status.st_size, path))
    return sorted(found, reverse=True)


def trim(max_bytes: int) -> None:
    """Delete the oldest entries until the rest fit."""
    kept_bytes = 0
    for _, size_bytes, path in entries():
        kept_bytes += size_bytes
        if kept_bytes > max_bytes:
            path.unlink(missing_ok=True)
