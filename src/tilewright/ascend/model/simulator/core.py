"""Runs the blocks of a launch on data, one after another, each on a fresh core."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.ascend.chips import Memory, Pipe
from tilewright.ascend.ir.binding import Binding
from tilewright.ascend.ir.errors import BufferOverflowError, KernelError, OutOfBoundsError
from tilewright.ascend.ir.instruction import Access, Operands, Signal, UnitFlag
from tilewright.ascend.ir.tensors import Global, Storage
from tilewright.ascend.model.budget import Budget
from tilewright.ascend.model.interpreter import Site, run_block
from tilewright.ascend.model.sequencer import Sequencer
from tilewright.ascend.model.simulator.gm import AccessLog, ScalarCache
from tilewright.ascend.model.simulator.local import LocalMemory
from tilewright.ascend.model.simulator.order import Event, Order
from tilewright.ascend.model.simulator.units import UnitFlags
from tilewright.runtime.progress import counted


def simulate(
    binding: Binding, gm: Mapping[Storage, NDArray[np.uint8]], budget: Budget, *, checks: bool
) -> None:
    log = AccessLog()
    for block in counted(range(binding.blocks), f"Blocks of {binding.program.name}"):
        core = _Core(binding, block, gm, log, budget, checks)
        run_block(binding, block, core)
        try:
            core.finish()
        except KernelError as error:
            error.locate(block=block)
            raise
    log.check()


class _Core:
    """The consumer of the scalar unit's instructions, and the `Machine` on which they execute."""

    def __init__(
        self,
        binding: Binding,
        block: int,
        gm: Mapping[Storage, NDArray[np.uint8]],
        log: AccessLog,
        budget: Budget,
        checks: bool,
    ) -> None:
        self.chip = binding.program.chip
        self._binding = binding
        self._gm = gm
        self._budget = budget
        self._checks = checks
        sizes: dict[Memory, int] = {}
        for buffer in binding.program.buffers:
            sizes[buffer.memory] = max(sizes.get(buffer.memory, 0), binding.end(buffer))
        self._memories = {memory: LocalMemory(size_bytes) for memory, size_bytes in sizes.items()}
        self._order = Order(block)
        self._unit_flags = UnitFlags()
        self._cache = ScalarCache(log)
        self._sequencer = Sequencer(self._execute)

    def issue(self, site: Site, scalars: tuple[Any, ...], addresses: tuple[int, ...]) -> Any:
        self._budget.spend()
        operands = site.operands(self._binding, scalars, addresses)
        site.instruction.check(operands, self.chip)
        signal = site.instruction.signal(operands)
        return self._sequencer.issue(site, signal, (site, operands, signal))

    def compute(self, operations: int) -> None:
        self._budget.spend()

    def iterate(self, indices: range) -> Iterable[int]:
        return indices

    def finish(self) -> None:
        self._sequencer.finish()
        self._order.finish()
        self._unit_flags.finish()
        self._cache.finish()

    def values(self, access: Access) -> NDArray[Any]:
        storage = access.ref.storage
        plane = self._gm[storage] if storage.memory is Memory.GM else self._memories[storage.memory].data
        return access.of(plane, access.ref.dtype)

    def states(self, access: Access) -> NDArray[np.uint8]:
        states = access.of(self._memories[access.ref.storage.memory].states, np.uint8)
        return states.reshape(*states.shape[:-1], -1, access.ref.dtype.itemsize)

    def flush_scalar_cache(self) -> None:
        if self._checks:
            self._cache.flush(self._order.events[-1])

    def _execute(self, work: tuple[Site, Operands, Signal | None]) -> Any:
        site, operands, signal = work
        if signal is not None:
            if self._checks:
                self._order.synchronise(site, signal)
            return None
        instruction = site.instruction
        accesses = instruction.accesses(operands)
        touched = [access for access in accesses if access.size_bytes]
        if accesses and not touched:
            return None
        for access in touched:
            _check_bounds(instruction.name, access)
        if self._checks:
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
                access.of(self._memories[memory].states, np.uint8)[...] = access.state
        return result

    def _check(self, accesses: Sequence[Access], event: Event) -> None:
        local = []
        for access in accesses:
            storage = access.ref.storage
            if not isinstance(storage, Global):
                local.append((self._memories[storage.memory], access))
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
