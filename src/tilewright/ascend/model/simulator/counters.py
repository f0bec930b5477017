"""The cross-core flags of a party: which set ends which wait, and whether a counter can overflow."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import TypeAlias

from tilewright.ascend.chips import Core
from tilewright.ascend.ir.cores import MAX_COUNT, SECOND_SUB_BLOCK_IDS, CoreId, Mode, senders
from tilewright.ascend.ir.errors import SyncError
from tilewright.ascend.model.sequencer import describe
from tilewright.ascend.model.simulator.order import Event, leak

_Key: TypeAlias = tuple[int, ...]
_SHARE_COUNTERS = (Mode.KIND, Mode.VECTORS, Mode.BLOCK)


class Counters:
    def __init__(self, party: Sequence[CoreId], *, checks: bool) -> None:
        self._party, self._checks = party, checks
        self._senders = functools.cache(lambda waiter, key: senders(waiter, key, party))
        self._sets: defaultdict[tuple[CoreId, _Key], list[Event]] = defaultdict(list)
        self._waits: defaultdict[tuple[CoreId, _Key], list[Event]] = defaultdict(list)
        self._first_waits: dict[tuple[CoreId, int], tuple[_Key, Event]] = {}

    def set(self, key: _Key, event: Event) -> None:
        self._sets[event.core, key].append(event)

    def is_signalled(self, waiter: CoreId, key: _Key) -> bool:
        taken = len(self._waits[waiter, key])
        return all(len(self._sets[sender]) > taken for sender in self._senders(waiter, key))

    def wait(self, key: _Key, event: Event) -> list[Event]:
        """The sets that have ended it."""
        waits = self._waits[event.core, key]
        sets = [self._sets[sender][len(waits)] for sender in self._senders(event.core, key)]
        if self._checks:
            self._require_one_mode(key, event)
            for each in sets if len(waits) >= MAX_COUNT else ():
                if not each.follows(waits[-MAX_COUNT]):
                    raise _overflow(key, each, f"the wait at {waits[-MAX_COUNT].site.source}")
        waits.append(event)
        return sets

    def finish(self) -> None:
        """Every set has been taken by every core that it reaches."""
        if not self._checks:
            return
        keys = {key for (_, key), sets in self._sets.items() if sets}
        keys |= {own for key in keys for own in _as_received(key)}
        for waiter in self._party:
            for key in sorted(keys):
                if key[0] == Mode.VECTORS and waiter.kind is Core.CUBE:
                    continue
                taken = len(self._waits[waiter, key])
                for sender in self._senders(waiter, key):
                    if len(left := self._sets[sender][taken:]) > MAX_COUNT:
                        raise _overflow(sender[1], left[MAX_COUNT], f"any wait on {waiter}")
                    if left:
                        raise leak(sender[1], left[0])

    def _require_one_mode(self, key: _Key, event: Event) -> None:
        if key[0] in _SHARE_COUNTERS:
            first, wait = self._first_waits.setdefault((event.core, key[1]), (key, event))
            if first != key:
                raise SyncError(
                    f"{describe(key)} has the same counter as in mode {first[0]}, for which "
                    f"{wait.site.source} waits: use another id"
                )


def _as_received(key: _Key) -> list[_Key]:
    """In mode 4, the two ends may know a flag by different ids."""
    mode, flag = key[0], key[1] % SECOND_SUB_BLOCK_IDS
    return [(mode, flag), (mode, flag + SECOND_SUB_BLOCK_IDS)] if mode == Mode.PAIR else []


def _overflow(key: _Key, event: Event, wait: str) -> SyncError:
    error = SyncError(
        f"the counter of {describe(key)} can overflow: it counts to {MAX_COUNT}, and nothing keeps this set "
        f"from running further ahead of {wait}. Make the sender wait for a flag that comes back."
    )
    error.locate(event.site.source, event.core.block)
    return error
