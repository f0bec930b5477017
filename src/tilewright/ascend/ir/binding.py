"""A program with the values of one launch: its block count, its tiling and each buffer's place."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from tilewright.ascend.chips import Core
from tilewright.ascend.ir.errors import AlignmentError, BufferOverflowError, ParameterError
from tilewright.ascend.ir.expr import Var, evaluate
from tilewright.ascend.ir.program import Program
from tilewright.ascend.ir.tensors import Buffer, Storage
from tilewright.ir.errors import ArgumentError, ArgumentTypeError

MAX_BLOCKS = 65535


class Place(NamedTuple):
    address: int
    pitch_bytes: int
    """From one slot to the next."""
    size_bytes: int
    """Of one slot. That of a buffer includes the padding to its memory's alignment."""


@dataclass(frozen=True, eq=False)
class Binding:
    program: Program
    blocks: int
    tiling: Mapping[str, Any]
    places: Mapping[Storage, Place]

    def part(self, core: Core) -> Binding:
        return self if core is self.program.core else replace(self, program=self.program.parts[core])

    def end(self, buffer: Buffer) -> int:
        place = self.places[buffer]
        return place.address + buffer.slots * place.pitch_bytes


def bind(program: Program, blocks: int, tiling: Mapping[str, Any]) -> Binding:
    if not isinstance(program, Program):
        raise ArgumentTypeError(
            f"a launch takes the Program that build() returns, not a {type(program).__name__}"
        )
    if not isinstance(blocks, int | np.integer) or not 1 <= blocks <= MAX_BLOCKS:
        raise ArgumentError(f"a launch has 1 to {MAX_BLOCKS} blocks, not {blocks!r}")
    if program.joins_blocks and blocks > (cores := program.chip.cores(program.core)):
        raise ArgumentError(
            f"the blocks of {program.name} wait for one another, so all must run at once, "
            f"and {program.chip} runs {cores} of them, not {blocks}"
        )
    names = [param.name for param in program.params]
    if set(names) != set(tiling):
        raise ArgumentError(f"{program.name} takes the tiling parameters {names}, not {list(tiling)}")
    values = {param.name: _convert(param, tiling[param.name]) for param in program.params}
    places: dict[Storage, Place] = {}
    for storage in (*program.tensors, *program.buffers):
        count = evaluate(storage.count, values)
        if count < 0:
            raise ParameterError(f"{storage.name} would have {count} elements")
        if isinstance(storage, Buffer):
            pitch_bytes = evaluate(storage.pitch, values) * storage.dtype.itemsize
            places[storage] = Place(evaluate(program.addresses[storage], values), pitch_bytes, pitch_bytes)
        else:
            places[storage] = Place(0, 0, count * storage.dtype.itemsize)
    binding = Binding(program, int(blocks), values, places)
    _check_buffers(binding)
    return binding


def _convert(param: Var, value: Any) -> Any:
    def one(item: Any) -> Any:
        if param.is_float:
            return np.float32(float(item))
        if not -(2**63) <= operator.index(item) < 2**63:
            raise ArgumentError(f"the tiling parameter {param.name} is {item}, which does not fit in int64")
        return operator.index(item)

    try:
        if param.length is None:
            return one(value)
        items = tuple(map(one, value))
    except TypeError as error:
        kind = f"{param.length or 'one'} {'float' if param.is_float else 'int'}"
        raise ArgumentTypeError(f"the tiling parameter {param.name} takes {kind}, not {value!r}") from error
    if len(items) != param.length:
        raise ArgumentError(
            f"the tiling parameter {param.name} takes {param.length} values, not {len(items)}"
        )
    return items


def _check_buffers(binding: Binding) -> None:
    program = binding.program
    for memory in program.core.memories:
        buffers = [buffer for buffer in program.buffers if buffer.memory is memory]
        for buffer in buffers:
            address = binding.places[buffer].address
            if address < 0 or address % memory.alignment_bytes:
                raise AlignmentError(
                    f"{buffer.name} is placed at byte {address}, but a buffer in {memory} starts at a "
                    f"multiple of {memory.alignment_bytes}"
                )
        needed, available = max(map(binding.end, buffers), default=0), program.chip.capacity_bytes(memory)
        if needed > available:
            sizes = ", ".join(f"{b.name} {b.slots} x {binding.places[b].pitch_bytes} B" for b in buffers)
            raise BufferOverflowError(
                f"{program.name} needs {needed} B of {memory} ({sizes}), and {program.chip} has "
                f"{available} B. Use smaller tiles or fewer slots."
            )
