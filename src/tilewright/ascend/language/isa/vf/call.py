"""A finished VF, and the instruction that calls it."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewright.ascend.chips import BLOCK_BYTES, Chip, Memory, Pipe
from tilewright.ascend.ir.errors import AlignmentError, RaceError
from tilewright.ascend.ir.expr import Expr, Var, evaluate
from tilewright.ascend.ir.instruction import Access, Cost, Instruction, Machine, Operands, Ref
from tilewright.ascend.ir.spelling import INDENT, Speller
from tilewright.ascend.ir.tensors import Tensor
from tilewright.ascend.language.isa.vf import timing
from tilewright.ascend.language.isa.vf.statements import (
    ALL,
    Barrier,
    Body,
    Frame,
    Load,
    Loop,
    Register,
    Statement,
    Store,
    Transfer,
    walk,
)

MAX_TRIPS = 2**16 - 1


class _Move(NamedTuple):
    """A load or a store in one call of a VF."""

    statement: Transfer
    loops: tuple[Loop, ...]
    barriers: int
    """How many precede it in the text."""
    access: Access


@dataclass(frozen=True, eq=False)
class Function:
    name: str
    pointers: tuple[str, ...]
    """The inputs, then the outputs."""
    parameters: tuple[Var, ...]
    body: Body

    def bind(self, scalars: Sequence[Any]) -> dict[str, Any]:
        return {parameter.name: value for parameter, value in zip(self.parameters, scalars, strict=True)}

    @functools.cached_property
    def depth(self) -> int:
        return max((len(loops) for _, loops in walk(self.body)), default=0)

    @functools.cached_property
    def awaited(self) -> dict[Statement, set[Statement]]:
        """For each store, the loads from whose registers its own is computed."""
        loads: dict[Register, set[Statement]] = {}
        awaited: dict[Statement, set[Statement]] = {}
        for statement, _ in walk(self.body):
            sources = {load for register in statement.reads for load in loads[register]}
            if isinstance(statement, Store):
                awaited[statement] = sources
            elif statement.written is not None:
                loads[statement.written] = {statement} if isinstance(statement, Load) else sources
        return awaited


@dataclass(frozen=True, eq=False)
class VectorFunctionCall(Instruction):
    function: Function
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    """An output may be read too."""
    scalars: tuple[Expr, ...]

    reads = ("inputs",)
    writes = ("outputs",)

    @property
    def name(self) -> str:
        return "asc_vf_call"

    @property
    def pipe(self) -> Pipe:
        return Pipe.V

    def validate(self, chip: Chip) -> None:
        self.require_memory(Memory.UB, "inputs", "outputs")

    def check(self, a: Operands, chip: Chip) -> None:
        self._moves(a)

    def _moves(self, a: Operands) -> list[_Move]:
        integers = tuple(
            0 if p.is_float else v for p, v in zip(self.function.parameters, a.scalars, strict=True)
        )
        return _checked_moves(self, (*a.inputs, *a.outputs), integers)

    def accesses(self, a: Operands) -> Sequence[Access]:
        return [move.access for move in self._moves(a)]

    def execute(self, a: Operands, accesses: Sequence[Access], machine: Machine) -> None:
        by_statement: Any = {move.statement: move.access for move in self._moves(a)}
        frame = Frame(machine, self.function.bind(a.scalars), by_statement, self.function.depth)
        for statement in self.function.body:
            statement.run(frame)

    def cost(self, a: Operands, chip: Chip) -> Cost:
        cycles = _cycles(self.function, a.scalars, chip)
        # The latency of the last store is within the estimate, so there is nothing left to drain.
        return Cost(chip.timing.vector_start_cycles + cycles)

    def definitions(self, c: Speller) -> Iterator[str]:
        function = self.function
        yield from filter(None, (statement.definition for statement, _ in walk(function.body)))
        pointers = zip(function.pointers, (*self.inputs, *self.outputs), strict=True)
        parameters = [f"__ubuf__ {c.type(tensor.dtype)}* {c.name(name)}" for name, tensor in pointers]
        parameters += [f"{'float' if p.is_float else 'uint32_t'} {c(p)}" for p in function.parameters]
        lines = [f"Reg::MaskReg {ALL} = Reg::CreateMask<uint8_t, Reg::MaskPattern::ALL>();"]
        lines += [line for statement in function.body for line in statement.spell(c)]
        head = f"__simd_vf__ inline void {self._identifier(c)}({', '.join(parameters)})"
        yield "\n".join([head, "{", *(INDENT + line for line in lines), "}"])

    def spell(self, c: Speller) -> str:
        arguments = [
            f"reinterpret_cast<__ubuf__ {c.type(tensor.dtype)}*>({c(tensor)}.GetPhyAddr())"
            for tensor in (*self.inputs, *self.outputs)
        ]
        arguments += [c(value) if value.is_float else c.cast("uint32_t", value) for value in self.scalars]
        return (
            f"asc_vf_call<{self._identifier(c)}>(" + ",".join(f"\n{INDENT}{each}" for each in arguments) + ")"
        )

    def _identifier(self, c: Speller) -> str:
        return c.function_name(self.function.name)


@functools.lru_cache(maxsize=1024)
def _cycles(function: Function, scalars: tuple[Any, ...], chip: Chip) -> float:
    return timing.cycles(function.body, function.bind(scalars), chip.timing)


@functools.lru_cache(maxsize=1024)
def _checked_moves(call: VectorFunctionCall, refs: tuple[Ref, ...], values: tuple[int, ...]) -> list[_Move]:
    """The moves of the loops that run at all. Tiles repeat their arguments, so this is worked out once."""
    function = call.function
    scalars, pointers = function.bind(values), dict(zip(function.pointers, refs, strict=True))
    for name, value in scalars.items():
        call.require_range(f"{name} of {function.name}", value, 0, 2**32 - 1)
    moves, barriers = [], 0
    for statement, loops in walk(function.body):
        barriers += isinstance(statement, Barrier)
        trips = [evaluate(loop.trips, scalars) for loop in loops]
        for count in trips:
            call.require_range(f"a loop's trip count in {function.name}", count, 0, MAX_TRIPS)
        if isinstance(statement, Transfer) and all(trips):
            access = _access(statement, pointers[statement.pointer], loops, trips, scalars)
            moves.append(_Move(statement, loops, barriers, access))
    for earlier, later in itertools.combinations_with_replacement(moves, 2):
        if earlier.access.is_write or later.access.is_write:
            _check_order(earlier, later, function)
    return moves


def _access(
    statement: Transfer, ref: Ref, loops: Sequence[Loop], trips: Sequence[int], scalars: dict[str, Any]
) -> Access:
    item_bytes, is_store = ref.dtype.itemsize, isinstance(statement, Store)
    origin = scalars | {loop.index.name: 0 for loop in loops}
    start = evaluate(statement.offset, origin)
    dims = []
    for loop, count in zip(loops, trips, strict=True):
        pitch_bytes = (evaluate(statement.offset, origin | {loop.index.name: 1}) - start) * item_bytes
        dims.append((count if pitch_bytes or is_store else 1, pitch_bytes))
    ref = ref.shifted(start * item_bytes)
    steps = [ref.address, *(pitch for count, pitch in dims if count > 1)]
    if not statement.is_single and any(step % BLOCK_BYTES for step in steps):
        error = AlignmentError(
            f"a register moves at UB byte {ref.address} of {ref.storage.name}, in steps of {steps[1:]} B; "
            f"all must be multiples of {BLOCK_BYTES}"
        )
        error.locate(statement.source)
        raise error
    return Access(ref, is_store, statement.lanes(scalars) * item_bytes, tuple(dims), None)


def _check_order(earlier: _Move, later: _Move, function: Function) -> None:
    """Two moves may share bytes only within one trip of their common loops, and then need a barrier.

    The exception is in-place work: a store that waits for the load's register anyway (LocalMemBar.md).
    """
    (low, high), (other_low, other_high) = earlier.access.bounds(), later.access.bounds()
    if high <= other_low or other_high <= low or not (earlier.access.size_bytes and later.access.size_bytes):
        return
    if earlier is later:
        starts = np.sort(_runs(earlier, 0)[0])
        is_safe = bool(np.all(np.diff(starts) >= earlier.access.run_bytes))
    else:
        common = sum(a is b for a, b in zip(earlier.loops, later.loops, strict=False))
        in_place = (
            earlier.statement in function.awaited.get(later.statement, ()) and earlier.loops == later.loops
        )
        is_ordered = in_place or later.barriers > earlier.barriers
        if is_ordered and not common:
            return
        store, other = (earlier, later) if earlier.access.is_write else (later, earlier)
        owners = np.full(max(high, other_high), -1)
        starts, trips = _runs(store, common)
        owners[starts[:, np.newaxis] + np.arange(store.access.run_bytes)] = trips[:, np.newaxis]
        starts, trips = _runs(other, common)
        met = owners[starts[:, np.newaxis] + np.arange(other.access.run_bytes)]
        is_safe = bool(np.all((met < 0) | (is_ordered & (met == trips[:, np.newaxis]))))
    if not is_safe:
        lines = [
            f"  {type(move.statement).__name__.lower():5}  {move.statement.source}"
            for move in (earlier, later)
        ]
        advice = "A VF does not order its loads and stores, nor its trips. Put barrier() between them."
        error = RaceError("\n".join([f"race on {later.access.ref.storage.name} within a VF", *lines, advice]))
        error.locate(later.statement.source)
        raise error


def _runs(move: _Move, common: int) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """The address of each run of a move, and a number for its trip through the first `common` loops."""
    counts = [count for count, _ in move.access.dims]
    indices = np.indices(counts).reshape(len(counts), -1) if counts else np.zeros((0, 1), np.intp)
    pitches = np.array([pitch for _, pitch in move.access.dims], np.intp)
    trips = (MAX_TRIPS + 1) ** np.arange(common) @ indices[:common]
    return move.access.ref.address + pitches @ indices, trips
