"""Runs a launch on data, a party at a time: the cores of a block or, if blocks wait for each other, of all.

The cores of a party take turns, each running until it must wait for another.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright._progress import counted
from tilewright.ascend.chips import Core, Memory, Pipe
from tilewright.ascend.ir.binding import Binding
from tilewright.ascend.ir.cores import CoreId, cores_of
from tilewright.ascend.ir.errors import BufferOverflowError, KernelError, OutOfBoundsError
from tilewright.ascend.ir.instruction import Access, Operands, Signal, SignalKind, UnitFlag
from tilewright.ascend.ir.tensors import Global, Storage
from tilewright.ascend.model.budget import Budget
from tilewright.ascend.model.interpreter import Site, start_block
from tilewright.ascend.model.sequencer import Sequencer, deadlock
from tilewright.ascend.model.simulator.counters import Counters
from tilewright.ascend.model.simulator.gm import AccessLog, ScalarCache
from tilewright.ascend.model.simulator.local import LocalMemory
from tilewright.ascend.model.simulator.order import Event, Order
from tilewright.ascend.model.simulator.units import UnitFlags


def simulate(
    binding: Binding, gm: Mapping[Storage, NDArray[np.uint8]], budget: Budget, *, checks: bool
) -> None:
    log, program, blocks = AccessLog(), binding.program, range(binding.blocks)
    with np.errstate(all="ignore"):
        for first in [0] if program.joins_blocks else counted(blocks, f"Blocks of {program.name}"):
            members = blocks if program.joins_blocks else [first]
            ids = [core for block in members for core in cores_of(program.core, block)]
            _Party(binding, ids, gm, log, budget, checks).run()
    log.check()


class _Party:
    def __init__(
        self,
        binding: Binding,
        ids: Sequence[CoreId],
        gm: Mapping[Storage, NDArray[np.uint8]],
        log: AccessLog,
        budget: Budget,
        checks: bool,
    ) -> None:
        self.binding, self.ids, self.gm, self.log = binding, ids, gm, log
        self.budget, self.checks = budget, checks
        self.events: list[Event] = []
        self.counters = Counters(ids, checks=checks)
        sizes: dict[Memory, int] = {}
        for buffer in binding.program.buffers:
            sizes[buffer.memory] = max(sizes.get(buffer.memory, 0), binding.end(buffer))
        self.memories = {
            core: {
                memory: LocalMemory(size) for memory, size in sizes.items() if memory in core.kind.memories
            }
            for core in ids
        }

    def run(self) -> None:
        cores = [_Core(self, core) for core in self.ids]
        while sum(core.advance() for core in cores):
            pass
        if stuck := [core for core in cores if core.sequencer.waits]:
            error = deadlock([(core.label if len(cores) > 1 else "", core.sequencer.waits) for core in stuck])
            error.locate(block=stuck[0].id.block)
            raise error
        for core in cores:
            core.finish()
        self.counters.finish()


class _Core:
    """The consumer of the scalar unit's instructions, and the `Machine` on which they execute."""

    def __init__(self, party: _Party, core: CoreId) -> None:
        self.id, self.chip = core, party.binding.program.chip
        self.label = f"block {core.block}" + f", {core}" * (party.binding.program.core is Core.MIXED)
        self.sequencer = Sequencer(self._execute, functools.partial(party.counters.is_signalled, core))
        self._party, self._binding = party, party.binding.part(core.kind)
        self._budget, self._checks = party.budget, party.checks
        self._memories = party.memories[core]
        self._order = Order(core, party.ids, party.events)
        self._unit_flags = UnitFlags()
        self._cache = ScalarCache(party.log)
        self._script = start_block(self._binding, core.block, self, core.sub_block)

    def advance(self) -> bool:
        """Run as far as the other cores allow, and say whether that was any further."""
        with self._located():
            has_run = self.sequencer.resume()
        while self.sequencer.can_issue and next(self._script, False) is None:
            has_run = True
        return has_run

    @contextlib.contextmanager
    def _located(self) -> Iterator[None]:
        try:
            yield
        except KernelError as error:
            error.locate(block=self.id.block)
            raise

    def issue(self, site: Site, scalars: tuple[Any, ...], addresses: tuple[int, ...]) -> Any:
        self._budget.spend()
        operands = site.operands(self._binding, scalars, addresses)
        site.instruction.check(operands, self.chip)
        if (signal := site.instruction.signal(operands)) is None:
            return self.sequencer.issue(site, None, (site, operands, None))
        for part in signal.parts:
            self.sequencer.issue(site, part, (site, operands, part))
        return None

    def compute(self, operations: int) -> None:
        self._budget.spend()

    def iterate(self, indices: range) -> Iterable[int]:
        return indices

    def finish(self) -> None:
        with self._located():
            self.sequencer.finish()
            self._order.finish()
            self._unit_flags.finish()
            self._cache.finish()

    def _memory(self, access: Access) -> LocalMemory:
        memory = access.ref.storage.memory
        if memory in self._memories:
            return self._memories[memory]
        owner = CoreId(self.id.block, Core.VECTOR if memory is Memory.UB else Core.CUBE, access.sub_block)
        return self._party.memories[owner][memory]

    def values(self, access: Access) -> NDArray[Any]:
        storage = access.ref.storage
        plane = self._party.gm[storage] if storage.memory is Memory.GM else self._memory(access).data
        return access.of(plane, access.ref.dtype)

    def states(self, access: Access) -> NDArray[np.uint8]:
        states = access.of(self._memory(access).states, np.uint8)
        return states.reshape(*states.shape[:-1], -1, access.ref.dtype.itemsize)

    def flush_scalar_cache(self) -> None:
        if self._checks:
            self._cache.flush(self._order.events[-1])

    def _execute(self, work: tuple[Site, Operands, Signal | None]) -> Any:
        site, operands, signal = work
        if signal is not None:
            self._synchronise(site, signal)
            return None
        instruction = site.instruction
        accesses = instruction.accesses(operands)
        touched = [access for access in accesses if access.size_bytes]
        if accesses and not touched:
            return None
        for access in touched:
            _check_bounds(instruction.name, access)
        if self._checks and not site.is_probe:
            event = self._order.step(site, follows_its_pipe=instruction.follows_its_pipe(operands))
            if instruction.uses_unit_flags and (flag := UnitFlag(operands.unit_flag)):
                in_l0c = [access for access in touched if access.ref.storage.memory is Memory.L0C]
                self._check(in_l0c, self._unit_flags.pass_through(in_l0c, event, flag))
                self._check([access for access in touched if access not in in_l0c], event)
            else:
                self._check(touched, event)
        result = instruction.execute(operands, accesses, self)
        for access in touched:
            memory = access.ref.storage.memory
            if access.is_write and access.state is not None and memory is not Memory.GM:
                access.of(self._memory(access).states, np.uint8)[...] = access.state
        return result

    def _synchronise(self, site: Site, signal: Signal) -> None:
        if signal.kind is SignalKind.CROSS_SET:
            self._party.counters.set(signal.key, self._order.step(site))
        elif signal.kind is SignalKind.CROSS_WAIT:
            sets = self._party.counters.wait(signal.key, event := self._order.step(site))
            own = [event] if site.pipe is Pipe.S else []  # all that is issued later comes after it
            self._order.learn(site.pipe, *(x.finished for x in (*sets, *own)))
        elif self._checks:
            self._order.synchronise(site, signal)

    def _check(self, accesses: Sequence[Access], event: Event) -> None:
        local = []
        for access in accesses:
            storage = access.ref.storage
            if not isinstance(storage, Global):
                local.append((self._memory(access), access))
            elif storage.role == "output":
                note = self._cache.scalar_access if event.site.pipe is Pipe.S else self._cache.dma_access
                note(access, event)
        for memory, access in local:
            memory.check_order(access, event, self._order)
        for memory, access in local:
            if not access.is_write:
                memory.check_initialised(access, event)
            memory.record(access, event)


def _check_bounds(name: str, access: Access) -> None:
    ref = access.ref
    low, high = access.bounds()
    if low < ref.start or high > ref.end:
        error = OutOfBoundsError if ref.storage.memory is Memory.GM else BufferOverflowError
        raise error(
            f"{name} {'writes' if access.is_write else 'reads'} bytes "
            f"[{low - ref.start}, {high - ref.start}) of {ref.storage.name} in {ref.storage.memory}, "
            f"which has {ref.end - ref.start}"
        )
