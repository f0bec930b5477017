"""The queues of a core: puts issued instructions into an order in which the hardware could run them.

That is program order, except that a pipe whose wait is issued before the matching set falls behind.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

from tilewright.ascend.chips import Pipe
from tilewright.ascend.ir.cores import Mode
from tilewright.ascend.ir.errors import DeadlockError, KernelError, SyncError
from tilewright.ascend.ir.instruction import Signal, SignalKind
from tilewright.ascend.model.interpreter import Site

Work = TypeVar("Work")
Result = TypeVar("Result")


def describe(key: tuple[int, ...]) -> str:
    """The name of a flag or a mutex, from its key."""
    if len(key) == 2:
        return "SyncAll" if key[0] == Mode.LAUNCH else f"cross-core flag {key[1]} in mode {key[0]}"
    if len(key) == 1:
        return f"mutex {key[0]}"
    return f"flag {Pipe(key[0]).name}_{Pipe(key[1]).name} {key[2]}"


class _Queued(NamedTuple, Generic[Work]):
    site: Site
    signal: Signal | None
    ticket: int
    """For a wait or a lock: how many sets or unlocks of its key must have run."""
    work: Work


class Sequencer(Generic[Work, Result]):
    """`is_signalled` says whether other cores have ended a wait for a cross-core flag, given its key."""

    def __init__(
        self,
        execute: Callable[[Work], Result],
        is_signalled: Callable[[tuple[int, ...]], bool] = lambda _: True,
    ) -> None:
        self._execute = execute
        self._is_signalled = is_signalled
        self._stalled: dict[Pipe, deque[_Queued[Work]]] = {}
        self._tickets: dict[tuple[int, ...], int] = defaultdict(int)
        self._released: dict[tuple[int, ...], int] = defaultdict(int)
        self._holders: dict[tuple[int, ...], Site] = {}

    def issue(self, site: Site, signal: Signal | None, work: Work) -> Result | None:
        """Run the work now, and return its result, or queue it behind its stalled pipe."""
        if signal is None and site.pipe not in self._stalled:
            return self._execute(work)
        queued = _Queued(site, signal, 0 if signal is None else self._take_ticket(site, signal), work)
        if site.pipe not in self._stalled and self._is_ready(queued):
            self._run(queued)
            self.resume()
        else:
            self._stalled.setdefault(site.pipe, deque()).append(queued)
            if site.pipe is Pipe.S and all(x.kind is not SignalKind.CROSS_WAIT for _, x in self.waits):
                raise deadlock([("", self.waits)])
        return None

    @property
    def can_issue(self) -> bool:
        return Pipe.S not in self._stalled

    @property
    def waits(self) -> list[tuple[Site, Signal]]:
        """What each stalled pipe is stalled at."""
        heads = (queue[0] for queue in self._stalled.values())
        return [(head.site, head.signal) for head in heads if head.signal is not None]

    def finish(self) -> None:
        if self._stalled:
            raise deadlock([("", self.waits)])
        for key, site in self._holders.items():
            error = SyncError(f"{describe(key)} is still locked at exit")
            error.locate(site.source)
            raise error

    def _take_ticket(self, site: Site, signal: Signal) -> int:
        kind, key = signal
        if kind is SignalKind.WAIT:
            self._tickets[key] += 1
        elif kind is SignalKind.LOCK:
            if holder := self._holders.get(key):
                raise SyncError(f"{describe(key)} is locked again, with no unlock since {holder.source}")
            self._holders[key] = site
        elif kind is SignalKind.UNLOCK:
            holder = self._holders.pop(key, None)
            if holder is None or holder.pipe is not site.pipe:
                raise SyncError(f"pipe {site.pipe.name} unlocks {describe(key)}, which it has not locked")
            self._tickets[key] += 1
        return self._tickets[key]

    def _is_ready(self, queued: _Queued[Work]) -> bool:
        if queued.signal is None:
            return True
        kind, key = queued.signal
        if kind is SignalKind.WAIT or kind is SignalKind.LOCK:
            return self._released[key] >= queued.ticket
        if kind is SignalKind.CROSS_WAIT:
            return self._is_signalled(key)
        return kind is not SignalKind.BARRIER_ALL or self._stalled.keys() <= {Pipe.S}

    def _run(self, queued: _Queued[Work]) -> None:
        try:
            self._execute(queued.work)
        except KernelError as error:
            error.locate(queued.site.source)
            raise
        if queued.signal is not None and queued.signal.kind in (SignalKind.SET, SignalKind.UNLOCK):
            self._released[queued.signal.key] += 1

    def resume(self) -> bool:
        """Run what no longer has to wait, and say whether there was any."""
        has_run = False
        while self._stalled and (
            ready := [p for p, queue in self._stalled.items() if self._is_ready(queue[0])]
        ):
            queue, has_run = self._stalled[ready[0]], True
            while queue and self._is_ready(queue[0]):
                self._run(queue.popleft())
            if not queue:
                del self._stalled[ready[0]]
        return has_run


def deadlock(cores: Sequence[tuple[str, Sequence[tuple[Site, Signal]]]]) -> DeadlockError:
    """From the name and the `waits` of each core. Like waits are listed once."""
    lines: dict[tuple[Site, Signal], str] = {}
    for name, waits in cores:
        for site, signal in waits:
            if signal.key:
                line = f"  {site.pipe.name:4} waits for {describe(signal.key)}  {site.source}  {name}"
                lines.setdefault((site, signal), line.rstrip())
    advice = "Nothing that can still run ends these waits. A flag that a loop waits for first needs priming."
    error = DeadlockError("\n".join(["deadlock", *lines.values(), advice]))
    error.locate(next(iter(lines))[0].source)
    return error
