"""Files that are never half written, and safetensors files whose arrays are mapped, not read."""

import json
import mmap
import os
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors

from tilewright.ir.dtypes import UINT8, UINT64
from tilewright.ir.integers import round_up
from tilewright.runtime.arrays import ALIGNMENT_BYTES, NDArray

_LENGTH_BYTES = 8  # the header's length comes before it
_SAFETENSORS_NAMES = {"b": "BOOL", "i": "I{}", "u": "U{}", "f": "F{}"}


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A draft that becomes `path` if the block succeeds, with the permissions of the file it replaces."""
    if path.exists() and not path.is_file():
        yield path  # a pipe or a device must not be replaced
        return
    final = path.resolve()
    draft = final.with_name(f".tilewright-{secrets.token_hex(8)}")
    try:
        draft.touch(exist_ok=False)
        mode = (final if final.exists() else draft).stat().st_mode
        yield draft
        with draft.open("rb") as file:
            os.fsync(file.fileno())
        draft.chmod(mode)
        draft.replace(final)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from None
    finally:
        draft.unlink(missing_ok=True)


class Mapped(NamedTuple):
    """A safetensors file: each tensor's entry in the header, its bytes, and the metadata."""

    entries: dict[str, Any]
    tensors: dict[str, NDArray]
    metadata: dict[str, str]


def map_safetensors(path: Path) -> Mapped:
    """The bytes are copy-on-write. A file that the library does not accept raises its `SafetensorError`."""
    with path.open("rb") as file, safetensors.safe_open(path, "numpy"):
        length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        entries = json.loads(file.read(length))
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    with suppress(AttributeError, OSError):  # where there are huge pages, weights stream faster through them
        mapping.madvise(mmap.MADV_HUGEPAGE)
    data = np.frombuffer(mapping, UINT8)[_LENGTH_BYTES + length :]
    metadata = entries.pop("__metadata__", None) or {}
    return Mapped(entries, {name: data[slice(*x["data_offsets"])] for name, x in entries.items()}, metadata)


def write_aligned_safetensors(
    path: Path, tensors: Mapping[str, NDArray], metadata: Mapping[str, str]
) -> None:
    """Each dense array starts on a cache line, which the library's own writer does not see to.

    The format allows no gaps, so small tensors of zeros lie between them.
    """
    padded: dict[str, NDArray] = {}
    for name, array in tensors.items():
        padded[name] = array
        if gap_bytes := -array.nbytes % ALIGNMENT_BYTES:
            padded[f"{name}.padding"] = np.zeros(gap_bytes, UINT8)
    header: dict[str, Any] = {"__metadata__": metadata}
    start = 0
    for name, array in padded.items():
        dtype, shape = _safetensors_type(array)
        header[name] = {
            "dtype": dtype,
            "shape": shape,
            "data_offsets": [start, start := start + array.nbytes],
        }
    text = json.dumps(header, separators=(",", ":")).encode()
    text = text.ljust(round_up(_LENGTH_BYTES + len(text), ALIGNMENT_BYTES) - _LENGTH_BYTES)
    with replacing(path) as draft, draft.open("wb") as file:
        file.write(len(text).to_bytes(_LENGTH_BYTES, "little") + text)
        for array in padded.values():
            file.write(bytes_of(array).data)


def _safetensors_type(array: NDArray) -> tuple[str, tuple[int, ...]]:
    """What the format has no name for goes as bytes."""
    dtype = array.dtype
    if dtype.name == "bfloat16":
        return "BF16", array.shape
    if (
        dtype.kind in _SAFETENSORS_NAMES
        and dtype.type.__module__ == "numpy"
        and dtype.isnative
        and dtype.itemsize <= 8
    ):
        return _SAFETENSORS_NAMES[dtype.kind].format(8 * dtype.itemsize), array.shape
    return "U8", (array.nbytes,)


def bytes_of(array: NDArray) -> NDArray:
    return array.reshape(-1).view(UINT8)


def checksum(array: NDArray) -> int:
    """The sum of a dense array's 64-bit words. It notices any one that changes, at the speed of memory."""
    data = bytes_of(array)
    words, rest = np.split(data, [data.size // 8 * 8])
    return (int(words.view(UINT64).sum(dtype=UINT64)) + int.from_bytes(rest.tobytes(), "little")) % 2**64
