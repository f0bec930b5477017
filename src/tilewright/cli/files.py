"""Arrays in .npy, .npz and .safetensors files. Nothing is ever unpickled, or left half written."""

import os
import re
import zipfile
import zlib
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from tokenize import TokenError
from typing import Any, TypeAlias

import numpy as np
import safetensors
import safetensors.numpy
from numpy.lib import format as npy
from numpy.typing import NDArray

from tilewright.cli import spelling
from tilewright.ir.dtypes import DType
from tilewright.ir.errors import ArgumentError
from tilewright.runtime.files import map_safetensors, replacing

Array: TypeAlias = NDArray[Any]

SUFFIXES = (".npy", ".npz", ".safetensors")

_REFERENCE = re.compile(r"(.*?\.(?:npy|npz|safetensors))(?::(.*))?", re.IGNORECASE | re.DOTALL)
_DAMAGE = (ValueError, EOFError, SyntaxError, TokenError, RuntimeError, zipfile.BadZipFile, zlib.error)
_NAMES_SHOWN = 12
_SAVED_AS_BYTES: dict[DType, str] = {np.dtype("V2"): "bf16", np.dtype("V1"): "float8_e4m3fn"}
# The names in a .safetensors header that are not read as F16 and U8 are.
_SAFETENSORS_DTYPES = {
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}


def is_reference(text: str) -> bool:
    return _REFERENCE.fullmatch(text) is not None


def exists(text: str) -> bool:
    """Whether it refers to a file that is there."""
    match = _REFERENCE.fullmatch(text)
    return match is not None and os.path.exists(os.path.expanduser(match[1]))


def read(reference: str) -> Array:
    """The array `FILE[:NAME][:DTYPE][:VIEW]`, in native byte order and the file's own memory order."""
    match = _REFERENCE.fullmatch(reference)
    assert match is not None
    path, fields = Path(match[1]).expanduser(), match[2].split(":") if match[2] else []
    try:
        array, fields = _read(path, fields)
    except ArgumentError:
        raise
    except (*_DAMAGE, safetensors.SafetensorError) as error:
        if re.search("Python objects|allow_pickle=False", str(error)):
            raise ArgumentError(f"{path} holds pickled Python objects, which are never loaded") from None
        raise ArgumentError(f"{path} is damaged, or is not a {path.suffix} file: {error}") from None
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    dtype, views = spelling.dtype_and_views(fields)
    array = _as_dtype(array, dtype, reference)
    for view in views:
        array = array.transpose(spelling.permutation(view, array.ndim))
    return array


def _read(path: Path, fields: list[str]) -> tuple[Array, list[str]]:
    """The array, and the fields that were not its name. NumPy's formats are told apart by their contents."""
    with path.open("rb") as file:
        start = file.read(len(npy.MAGIC_PREFIX))
    if start == npy.MAGIC_PREFIX:
        # Mapped, so that a header that claims too much is refused before anything is allocated, and
        # copy-on-write, so that an operator that writes in place leaves the file alone.
        return np.asarray(npy.open_memmap(path, "c")), fields
    if path.suffix.lower() == ".safetensors":
        entries, tensors, _ = map_safetensors(path)
        name, fields = _choose(path, entries, fields)
        kind = entries[name]["dtype"]
        try:
            dtype = spelling.dtype(_SAFETENSORS_DTYPES.get(kind, kind))
        except ArgumentError:
            raise ArgumentError(f"{path}:{name} is {kind}, which NumPy cannot hold") from None
        return tensors[name].view(dtype).reshape(entries[name]["shape"]), fields
    if not start.startswith(b"PK"):
        raise ValueError(f"it starts with {start!r}" if start else "it is empty")
    with zipfile.ZipFile(path) as archive:
        members = {name.removesuffix(".npy"): name for name in archive.namelist() if name.endswith(".npy")}
        name, fields = _choose(path, members, fields)
        with archive.open(members[name]) as member:
            return npy.read_array(member, allow_pickle=False), fields


def _choose(path: Path, names: Collection[str], fields: list[str]) -> tuple[str, list[str]]:
    """Which of a file's arrays the leading fields name. A name may itself hold colons."""
    for count in range(len(fields), 0, -1):
        if (name := ":".join(fields[:count])) in names:
            return name, fields[count:]
    if not names:
        raise ArgumentError(f"{path} holds no arrays")
    if len(names) == 1 and _are_modifiers(fields):
        return next(iter(names)), fields
    problem = f"has no array {fields[0]!r}" if fields else "holds several arrays"
    shown = sorted(names)[:_NAMES_SHOWN]
    more = f" and {len(names) - len(shown)} more" if len(names) > len(shown) else ""
    raise ArgumentError(f"{path} {problem}: write {path}:NAME, with one of {', '.join(shown)}{more}")


def _are_modifiers(fields: list[str]) -> bool:
    try:
        spelling.dtype_and_views(fields)
    except ArgumentError:
        return False
    return True


def _as_dtype(array: Array, dtype: DType | None, reference: str) -> Array:
    if likely := _SAVED_AS_BYTES.get(array.dtype):
        if dtype is None or dtype.itemsize != array.itemsize:
            raise ArgumentError(
                f"{reference} holds raw bytes, as NumPy saves {likely} and its like: add :{likely}"
            )
        return array.view(dtype)
    if dtype is None:
        return array
    if array.dtype.kind != "c" or dtype.kind == "c":
        with suppress(TypeError, ValueError):
            return array.astype(dtype, copy=False)
    raise ArgumentError(f"{reference}: an array of {array.dtype} cannot be converted to {dtype}")


def check_writable(path: Path, suffixes: Collection[str] = ()) -> None:
    """Refuse, before the work is done, a path that its result could not be written to."""
    if suffixes and path.suffix.lower() not in suffixes:
        raise ArgumentError(f"{path} must end in one of {', '.join(suffixes)}")
    if path.is_dir():
        raise ArgumentError(f"{path} is a folder: name a file in it")
    if not path.parent.is_dir():
        raise ArgumentError(f"cannot write {path}: there is no folder {path.parent}")


def write(path: Path, arrays: Mapping[str, Array]) -> None:
    suffix = path.suffix.lower()
    if suffix == ".npy" and len(arrays) != 1:
        raise ArgumentError(f"a .npy file holds one array, not {len(arrays)}: write .npz or .safetensors")
    for name, array in arrays.items():
        if not _keeps_name(suffix, name, arrays):
            raise ArgumentError(f"a {suffix} file cannot hold a result named {name!r}: give it another key")
        if array.dtype.hasobject:
            raise ArgumentError(f"the result {name} is a Python object, which only a pickle could hold")
        if suffix != ".safetensors" and array.dtype.type.__module__ == "ml_dtypes":
            raise ArgumentError(f"a {suffix} file cannot record the dtype {array.dtype}: write .safetensors")
    with replacing(path) as draft:
        if suffix == ".safetensors":
            _write_safetensors(draft, arrays, path)
        elif suffix == ".npy":
            (array,) = arrays.values()
            with draft.open("wb") as file:
                npy.write_array(file, array, allow_pickle=False)
        else:
            with zipfile.ZipFile(draft, "w") as archive:  # np.savez takes names as keywords, among its own
                for name, array in arrays.items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        npy.write_array(member, array, allow_pickle=False)


def _keeps_name(suffix: str, name: str, names: Collection[str]) -> bool:
    """Whether the format's usual reader would find the array under this name."""
    if re.search("[\ud800-\udfff]", name):  # no UTF-8 spells these
        return suffix == ".npy"
    if suffix == ".npz":  # a zip archive ends a name at NUL, and np.load tries one both with and without .npy
        return "\0" not in name and not (name.endswith(".npy") and name.removesuffix(".npy") in names)
    return suffix == ".npy" or name != "__metadata__"


def _write_safetensors(draft: Path, arrays: Mapping[str, Array], path: Path) -> None:
    # The library takes every array's memory to be row-major.
    dense = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    try:
        safetensors.numpy.save_file(dense, draft)
    except safetensors.SafetensorError as error:
        raise ArgumentError(f"cannot write {path}: {error}") from None
