"""Writing an export's files, all of them or none."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Mapping
from importlib import resources
from pathlib import Path

from tilewright.ir.errors import ArgumentError


class OverwriteError(ArgumentError, FileExistsError):
    """An export would replace files, and was not asked to."""


def shipped(name: str) -> str:
    """A file that is the same in every export."""
    return resources.files(__package__).joinpath("shipped", name).read_text(encoding="utf-8")


def write(folder: Path, files: Mapping[str, str | bytes], overwrite: bool) -> Path:
    try:
        _write(
            folder, {name: x.encode() if isinstance(x, str) else x for name, x in files.items()}, overwrite
        )
    except OverwriteError:
        raise
    except OSError as error:
        raise ArgumentError(f"cannot export to {folder}: {error}") from error
    return folder


def _write(folder: Path, files: Mapping[str, bytes], overwrite: bool) -> None:
    """Nothing in the folder changes until every file has been written beside it."""
    changed = {name: data for name, data in files.items() if not _holds(folder / name, data)}
    existing = [name for name in changed if os.path.lexists(folder / name)]
    if existing and not overwrite:
        raise OverwriteError(
            f"{folder} already has {', '.join(existing)}, with other contents. "
            "Export to another folder, or pass overwrite=True."
        )
    for name in changed:
        if (folder / name).is_dir():
            raise IsADirectoryError(f"{name} is a folder")
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".export-", dir=folder) as staging:
        staged = {name: Path(staging, str(number)) for number, name in enumerate(changed)}
        for name, path in staged.items():
            path.write_bytes(changed[name])
        for name, path in staged.items():
            path.replace(folder / name)


def _holds(path: Path, data: bytes) -> bool:
    return path.is_file() and path.stat().st_size == len(data) and path.read_bytes() == data
