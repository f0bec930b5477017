"""Give every buffer an address."""

from __future__ import annotations

import dataclasses

from tilewright.ascend.chips import Memory
from tilewright.ascend.ir.expr import Expr, align_up, constant, labelled, maximum
from tilewright.ascend.ir.program import Program
from tilewright.ascend.ir.tensors import Buffer


def assign_buffers(program: Program) -> Program:
    """Lay the buffers end to end, above any placed by hand.

    Sizes may depend on the tiling, and then so do the addresses: whether they fit is checked at each launch.
    """
    addresses = dict(program.addresses)
    free: dict[Memory, Expr] = {}
    for buffer, address in program.addresses.items():
        end = align_up(address + buffer.size_bytes, buffer.memory.alignment_bytes)
        free[buffer.memory] = maximum(free[buffer.memory], end) if buffer.memory in free else end
    for buffer in program.buffers:
        if buffer not in addresses:
            addresses[buffer] = labelled(f"{buffer.name}_address", free.get(buffer.memory, 0))
            free[buffer.memory] = addresses[buffer] + buffer.size_bytes
    return dataclasses.replace(program, addresses=addresses, placed_by_hand=frozenset(program.addresses))


def may_overlap(program: Program, a: Buffer, b: Buffer) -> bool:
    """Whether two different buffers can share bytes, which only placing both by hand can bring about."""
    if a.memory is not b.memory or not {a, b} <= program.placed_by_hand:
        return False
    for first, second in ((a, b), (b, a)):
        if constant(program.addresses[first] + first.size_bytes <= program.addresses[second]):
            return False
    return not (_follows(program, a, b) or _follows(program, b, a))


def _follows(program: Program, first: Buffer, second: Buffer) -> bool:
    """Whether buffers lie end to end from one to the other, which shows even if their sizes are not known."""
    end = program.addresses[first] + first.size_bytes
    for buffer in program.buffers[program.buffers.index(first) + 1 :]:
        if buffer in program.placed_by_hand and program.addresses[buffer].key == end.key:
            if buffer is second:
                return True
            end += buffer.size_bytes
    return False
