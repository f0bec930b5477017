"""The method: check each result, then time all contenders in turn and keep each one's best round."""

import ctypes
import math
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass

OURS = "Tilewright"
PEERS = ("NumPy", "PyTorch", "Inductor", "XLA")

Run = Callable[[], object]

ROUNDS = 15
ROUND_SECONDS = 0.01
# Long enough for OpenMP's and XLA's threads to stop spinning. OpenBLAS's go on for about 0.1 s.
PAUSE_SECONDS = 0.02
BLAS_PAUSE_SECONDS = 0.15


@dataclass(frozen=True)
class Limit:
    """The least time that the machine needs for the same bytes or arithmetic: the quickest of `runs`."""

    name: str
    runs: tuple[Run, ...]
    scale: float = 1.0  # from the time of a run to the time for the row's amount of work


@dataclass(frozen=True)
class Workload:
    """`contenders` maps a name to a function that prepares its timed call, so that unused peers cost nothing.

    The timed call returns its result, and `check` raises if that is wrong.
    """

    contenders: Mapping[str, Callable[[], Run]]
    check: Callable[[str, object], None]
    limit: Limit | None = None
    uses_blas: bool = False


@dataclass(frozen=True)
class Row:
    name: str
    make: Callable[[], Workload]


@dataclass(frozen=True)
class Result:
    row: str
    seconds: dict[str, float]
    limit_name: str | None
    limit_seconds: float | None

    @property
    def speedup(self) -> float | None:
        """Our speed over the fastest peer's."""
        peers = [seconds for name, seconds in self.seconds.items() if name != OURS]
        return min(peers) / self.seconds[OURS] if peers else None

    @property
    def share_of_limit(self) -> float | None:
        return None if self.limit_seconds is None else self.limit_seconds / self.seconds[OURS]


def keep_freed_memory() -> None:
    """Have glibc serve everything from one heap that never shrinks, so that nobody pays for page faults."""
    m_trim_threshold, m_mmap_max, m_arena_max = -1, -4, -8
    with suppress(AttributeError):
        for option, value in ((m_trim_threshold, -1), (m_mmap_max, 0), (m_arena_max, 1)):
            ctypes.CDLL(None).mallopt(option, value)


def measure(row: Row, peers: tuple[str, ...], rounds: int = ROUNDS) -> Result:
    workload = row.make()
    names = [name for name in (OURS, *peers) if name in workload.contenders]
    runs = [workload.contenders[name]() for name in names]
    for name, run in zip(names, runs, strict=True):
        workload.check(name, run())
    limit = workload.limit
    runs += limit.runs if limit else ()
    best = [_time(run, 1) for run in runs]
    for round_number in range(rounds):
        for index, run in enumerate(runs):
            if round_number and best[index] > max(ROUND_SECONDS, 5 * min(best[: len(names)])):
                continue  # slow, and too far behind for noise to matter
            best[index] = min(best[index], _time(run, math.ceil(ROUND_SECONDS / best[index])))
            after_blas = workload.uses_blas and names[index : index + 1] == ["NumPy"]
            time.sleep(BLAS_PAUSE_SECONDS if after_blas else PAUSE_SECONDS)
    seconds = dict(zip(names, best, strict=False))
    if limit is None:
        return Result(row.name, seconds, None, None)
    return Result(row.name, seconds, limit.name, min(best[len(names) :]) * limit.scale)


def _time(run: Run, calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        run()
    return (time.perf_counter() - start) / calls
