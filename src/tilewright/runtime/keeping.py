"""What a stage of planning has worked out, in the disk cache, for any later process with the same code.

Entries are pickles. They are trusted as far as the machine code beside them is, and checked in the same way.
"""

import io
import pickle
from collections.abc import Callable, Sequence
from typing import TypeVar, cast

from tilewright.ir.sizes import MAX_REGIONS, Region, assume, holds, learnt
from tilewright.runtime import disk_cache

T = TypeVar("T")

# A shorter program is planned in about the time that its entry would take to read.
MIN_KEPT_STEPS = 16


def kept(name: object, compute: Callable[[], T], outsiders: Sequence[object] = ()) -> T:
    """`compute()`, or what it gave in another process, if that holds at the sizes of this one's trial.

    The `repr` of `name` must say all that the result depends on. It may refer to the `outsiders`, which are
    not stored: it then refers to those that are given when it is read.
    """
    key = disk_cache.key_of(disk_cache.source_digest(*disk_cache.HOST_LAYERS), name, learnt())
    entry = disk_cache.read(key)
    results: list[tuple[Region, bytes]] = [] if entry is None else pickle.loads(entry)
    for region, pickled in results:
        if holds(region):
            assume(region)
            return cast(T, _Reader(pickled, outsiders).load())
    result = compute()
    file = io.BytesIO()
    (_Writer(file, outsiders) if outsiders else pickle.Pickler(file)).dump(result)
    disk_cache.write(key, pickle.dumps([(learnt(), file.getvalue()), *results[:MAX_REGIONS]]))
    return result


class _Writer(pickle.Pickler):
    def __init__(self, file: io.BytesIO, outsiders: Sequence[object]) -> None:
        super().__init__(file)
        self._positions = {id(outsider): position for position, outsider in enumerate(outsiders)}

    def persistent_id(self, value: object) -> int | None:
        return self._positions.get(id(value))


class _Reader(pickle.Unpickler):
    def __init__(self, pickled: bytes, outsiders: Sequence[object]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._outsiders = outsiders

    def persistent_load(self, position: int) -> object:
        return self._outsiders[position]
