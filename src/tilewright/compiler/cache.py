"""The plan cache. Each operator has a table of its own, which dies with it, and all share one bound."""

import random
import threading
import weakref
from collections.abc import Hashable
from typing import Generic, TypeVar

T = TypeVar("T")

MAX_ENTRIES = 4096

# For each entry that was made, its table. An entry is evicted at random: a hit then costs no bookkeeping,
# and a cycle over a few more keys than fit still hits mostly, where any order of age would always miss.
_tables: "list[weakref.ref[CacheTable[object]]]" = []
_random = random.Random(0)
_lock = threading.RLock()


class CacheTable(dict[Hashable, T], Generic[T]):
    """Read it as a dict, and write it through `remember`."""

    def remember(self, key: Hashable, value: T) -> T:
        with _lock:
            if len(_tables) >= MAX_ENTRIES:
                slot = _random.randrange(len(_tables))
                _tables[slot], _tables[-1] = _tables[-1], _tables[slot]
                if table := _tables.pop()():
                    del table[_random.choice(list(table))]
            _tables.append(weakref.ref(self))  # type: ignore[arg-type]
            self[key] = value
        return value


def forget_all_plans() -> None:
    with _lock:
        while _tables:
            if table := _tables.pop()():
                table.clear()
