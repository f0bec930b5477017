"""Hazards in GM: between cores, between the pipes of one core, and through the scalar unit's cache.

A shadow of every GM byte would outweigh the data, so accesses are logged as runs of addresses and judged
after the launch. One sort finds the few that overlap at all, and only those are replayed.
"""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewright.ascend.chips import CACHE_LINE_BYTES, Pipe
from tilewright.ascend.ir.errors import CoreConflictError, RaceError, SyncError
from tilewright.ascend.ir.instruction import Access
from tilewright.ascend.ir.tensors import Storage
from tilewright.ascend.model.simulator.order import Event, race


class _Entry(NamedTuple):
    event: Event
    access: Access


def _run_starts(access: Access) -> NDArray[np.int64]:
    starts = np.array([access.ref.address], np.int64)
    for count, pitch in access.dims:
        if count > 1:
            starts = np.add.outer(starts, np.arange(count) * pitch).ravel()
    return starts


class AccessLog:
    """Every access of a launch to its outputs."""

    def __init__(self) -> None:
        self._entries: dict[Storage, list[_Entry]] = defaultdict(list)

    def add(self, access: Access, event: Event) -> None:
        self._entries[access.ref.storage].append(_Entry(event, access))

    def check(self) -> None:
        for entries in self._entries.values():
            _replay(_overlapping(entries))


def _overlapping(entries: list[_Entry]) -> list[_Entry]:
    runs = [_run_starts(entry.access) for entry in entries]
    owners = np.repeat(np.arange(len(entries)), [run.size for run in runs])
    starts = np.concatenate(runs)
    by_address = np.argsort(starts, kind="stable")
    starts, owners = starts[by_address], owners[by_address]
    ends = starts + np.array([entry.access.run_bytes for entry in entries])[owners]
    meets_earlier = starts[1:] < np.maximum.accumulate(ends)[:-1]
    involved = np.union1d(owners[1:][meets_earlier], owners[:-1][meets_earlier])
    return [entries[index] for index in involved]


def _replay(entries: list[_Entry]) -> None:
    """Check accesses in order against the last write, and the reads since, of each piece that they cover."""
    if not any(entry.access.is_write for entry in entries):
        return
    runs = [_run_starts(entry.access) for entry in entries]
    ends = [run + entry.access.run_bytes for run, entry in zip(runs, entries, strict=True)]
    cuts = np.unique(np.concatenate(runs + ends))
    # Reads need no order among themselves, nor do atomic stores of one kind. Of each kind, a piece keeps each
    # lane's last access, and the very first: parties run in turn, so if another has come, that is one of its.
    last_write = np.full(cuts.size, -1)
    shared: dict[tuple[str, int | None], NDArray[np.int64]] = defaultdict(lambda: np.full(cuts.size, -1))
    for index, entry in enumerate(entries):
        kind = entry.access.atomic if entry.access.is_write else "read"
        first, stop = np.searchsorted(cuts, runs[index]), np.searchsorted(cuts, ends[index])
        lengths = stop - first
        pieces = np.repeat(stop - lengths.cumsum(), lengths) + np.arange(lengths.sum())
        for history in (last_write, *(each for (other, _), each in shared.items() if other != kind)):
            for other in np.unique(history[pieces]):
                if other >= 0 and not entry.event.follows(entries[other].event):
                    piece = pieces[history[pieces] == other][0]
                    raise _conflict(entries[other], entry, cuts[piece], cuts[piece + 1])
        if kind:
            shared[kind, entry.event.lane][pieces] = index
            earliest = shared[kind, None]
            earliest[pieces[earliest[pieces] < 0]] = index
        else:
            last_write[pieces] = index


def _conflict(earlier: _Entry, later: _Entry, start: int, end: int) -> RaceError:
    what = f"GM bytes [{start}, {end}) of {later.access.ref.storage.name}"
    error = race(what, earlier.event, earlier.access.is_write, later.event, later.access.is_write)
    is_scalar = any(e.access.is_write and e.event.site.pipe is Pipe.S for e in (earlier, later))
    if is_scalar and isinstance(error, CoreConflictError):
        lines = f"A scalar store writes back its whole {CACHE_LINE_BYTES} B cache line: split on lines."
        error.args = (f"{error.args[0]} {lines}",)
    return error


class ScalarCache:
    """One core's write-back cache of the outputs. It is coherent with nothing, DMA included."""

    def __init__(self, log: AccessLog) -> None:
        self._log = log
        self._lines: dict[Storage, set[int]] = defaultdict(set)
        self._dirty: dict[tuple[Storage, int], _Entry] = {}
        self._stale: dict[tuple[Storage, int], Event] = {}

    def scalar_access(self, access: Access, event: Event) -> None:
        storage, line = key = (access.ref.storage, access.ref.address // CACHE_LINE_BYTES)
        if key in self._stale:
            raise RaceError(
                f"the scalar cache holds a line of {storage.name} from before the store at "
                f"{self._stale[key].site.source}; call flush_scalar_cache in between"
            )
        self._lines[storage].add(line)
        if not access.is_write:
            self._log.add(access, event)
        elif key not in self._dirty:
            whole_line = Access(access.ref._replace(address=line * CACHE_LINE_BYTES), True, CACHE_LINE_BYTES)
            self._dirty[key] = _Entry(event, whole_line)
            self._log.add(whole_line, event)

    def dma_access(self, access: Access, event: Event) -> None:
        self._log.add(access, event)
        storage = access.ref.storage
        if not self._lines.get(storage):
            return
        starts = _run_starts(access)
        low, high = access.bounds()
        spanned = range(low // CACHE_LINE_BYTES, (high - 1) // CACHE_LINE_BYTES + 1)
        for line in self._lines[storage].intersection(spanned):
            start = line * CACHE_LINE_BYTES
            if not np.any((starts < start + CACHE_LINE_BYTES) & (start < starts + access.run_bytes)):
                continue
            if dirty := self._dirty.get((storage, line)):
                raise RaceError(
                    f"{event.site.instruction.name} touches a line of {storage.name} that the store at "
                    f"{dirty.event.site.source} has left in the cache; call flush_scalar_cache in between"
                )
            if access.is_write:
                self._stale[storage, line] = event

    def flush(self, event: Event) -> None:
        for store in self._dirty.values():
            self._log.add(store.access, event._replace(site=store.event.site))
        for table in (self._lines, self._dirty, self._stale):
            table.clear()

    def finish(self) -> None:
        for (storage, _), store in self._dirty.items():
            error = SyncError(
                f"a scalar store to {storage.name} is never written back; call flush_scalar_cache"
            )
            error.locate(store.event.site.source)
            raise error
