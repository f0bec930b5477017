"""Conflicts between the operands of a vector call, on a chip whose UB banks have one port.

Consecutive 32 B blocks go round the bank groups, and each 64 KiB of UB has one bank of every group. A group
gives one block in a cycle, and a bank is not read while it is written. A repeat is written during the next.
"""

from __future__ import annotations

import functools
from collections import Counter
from typing import NamedTuple

from tilewright.ascend.chips import BLOCK_BYTES, KIB, REPEAT_BYTES, Memory
from tilewright.ascend.ir.instruction import COSTED_ADDRESS_BITS

_BANK_SET_BYTES = 64 * KIB
_SAMPLED_REPEATS = 16
_REPEAT_BLOCKS = REPEAT_BYTES // BLOCK_BYTES


class Stream(NamedTuple):
    """An operand's way through UB. The stride counts blocks."""

    address: int
    repeat_stride: int = _REPEAT_BLOCKS
    blocks: int = _REPEAT_BLOCKS
    """How many distinct ones a repeat takes."""


def repeat_cycles(period_bytes: int, times: int, written: Stream, *read: Stream) -> float:
    """The mean time of a repeat: 1 without conflicts."""
    if not (period_bytes and times):
        return 1
    bits = COSTED_ADDRESS_BITS[Memory.UB]
    written, *sources = (stream._replace(address=stream.address & bits) for stream in (written, *read))
    return _repeat_cycles(period_bytes // BLOCK_BYTES, times, written, frozenset(sources))


@functools.lru_cache(maxsize=4096)
def _repeat_cycles(groups: int, times: int, written: Stream, read: frozenset[Stream]) -> float:
    def banks(stream: Stream, repeat: int) -> list[tuple[int, int]]:
        first = stream.address // BLOCK_BYTES + repeat * stream.repeat_stride
        bank_set = first * BLOCK_BYTES // _BANK_SET_BYTES
        return [(block % groups, bank_set) for block in range(first, first + stream.blocks)]

    # An odd step, so that the sample takes every turn of a short pattern.
    repeats = range(0, times, times // _SAMPLED_REPEATS | 1)
    cycles = 0
    for repeat in repeats:
        reading = [bank for stream in read for bank in banks(stream, repeat)]
        meets_write = repeat > 0 and not set(reading).isdisjoint(banks(written, repeat - 1))
        cycles += max(1 + meets_write, *Counter(group for group, _ in reading).values())
    return cycles / len(repeats)
