"""Which values each part of a fused kernel computes, and which wait in memory in between. No sizes.

A kernel takes a block of rows through alternating steps: a *row step* computes ROW values, with a lane for
each row; a *sweep* runs along the rows, and either feeds the next row step's reductions or, if it is the
last, stores the elements.
"""

from dataclasses import dataclass, replace
from enum import StrEnum, auto
from functools import cached_property

from tilewright.cpu.isa import Isa
from tilewright.cpu.kernels.fused.arithmetic import cost
from tilewright.cpu.machine import CACHE_LINE_BYTES
from tilewright.ir.dtypes import FLOATS
from tilewright.ir.mapreduce import Body, Instruction, Level, ancestry, sweeps_before
from tilewright.ir.ops import ACCESSES, REDUCTIONS, Op

# A value that costs more than this to compute again is stashed by the first sweep that has it.
_MAX_REPEATED_COST = 8
# How far a vector goes along the rows before its totals return to memory, in the `columns` template. Each
# step is a stream of its own to the hardware prefetcher, which follows only a dozen or so.
TILE_ELEMS = 8
MAX_UNROLL = 4


class Access(StrEnum):
    """How an operand moves from one lane to the next."""

    DENSE = auto()
    SAME = auto()
    STRIDED = auto()
    TRANSPOSED = auto()  # strided, but dense from one vector to the next, so a tile is transposed at once


# Of a vector's load or store, in simple vector instructions. A strided one is a move for each lane.
_ACCESS_COSTS = {Access.STRIDED: 24, Access.TRANSPOSED: 7}
_INDEX_COST = 6  # checking a vector of indices, and scaling it


@dataclass(frozen=True)
class Recipe:
    body: Body
    stores: tuple[int, ...]
    accesses: tuple[Access, ...]  # of each operand
    same: tuple[int, ...] = ()  # integers and booleans that are alike in every lane, and are computed once
    is_short: bool = False  # whether rows are so short that a sweep takes several at once: see `rows`
    is_staged: bool = False  # whether a block's elements are stored to scratch, and streamed out as one run
    cached: tuple[int, ...] = ()  # the same for many rows, and read from a buffer that is refreshed on change
    chains: tuple[tuple[int, ...], ...] = ()
    stashed: tuple[int, ...] = ()  # written to a buffer by one sweep, and read by the later ones

    @cached_property
    def operands(self) -> list[Instruction]:
        """The value that each operand receives or gives."""
        loads = sorted((x for x in self.body if x.op in ACCESSES), key=lambda load: load.slot)
        return [*(self.body[value] for value in self.stores), *loads]

    @cached_property
    def itemsize(self) -> int:
        """Of the widest value, which has room in any array or buffer."""
        varying = [x for x in self.body if x.level is not Level.UNIFORM]
        return max(4, *(instruction.dtype.itemsize for instruction in varying + self.operands))

    def lanes(self, isa: Isa) -> int:
        """As many as a register holds of the widest vector that a sweep computes."""
        return isa.vector_bytes // self._lane_bytes

    @cached_property
    def _lane_bytes(self) -> int:
        swept = (x for v, x in enumerate(self.body) if x.level is Level.ELEMENT and v not in self.same)
        reduced = (x for x in self.body if x.op in REDUCTIONS)
        return max([4, *(x.dtype.itemsize for x in (*swept, *reduced))])

    def is_scattered(self, value: int) -> bool:
        """Whether it is a gather whose lanes have indices of their own."""
        op, _, _, args, _ = self.body[value]
        return op is Op.GATHER and not set(args).issubset(self.same)

    @cached_property
    def transposed(self) -> list[int]:
        return [operand for operand, access in enumerate(self.accesses) if access is Access.TRANSPOSED]

    @cached_property
    def tile_elems(self) -> int:
        """A transposed tile has whole cache lines on its far side: two, or one of single bytes."""
        itemsizes = (max(2, self.operands[operand].dtype.itemsize) for operand in self.transposed)
        return max((2 * CACHE_LINE_BYTES // itemsize for itemsize in itemsizes), default=TILE_ELEMS)

    @cached_property
    def _depths(self) -> list[int]:
        return sweeps_before(self.body)

    @cached_property
    def depth(self) -> int:
        """How many sweeps reduce. One more may follow, to store elements."""
        return max(self._depths)

    @property
    def steps(self) -> range:
        """Row steps have the even numbers, and sweeps the odd ones."""
        return range(2 * self.depth + 1 + bool(self.stores_at(Level.ELEMENT)))

    def reductions(self, sweep: int) -> list[int]:
        return [v for v, x in enumerate(self.body) if x.op in REDUCTIONS and self._depths[v] == sweep + 1]

    def squared(self, reduction: int) -> int | None:
        """The value whose squares it adds up, if nothing else uses those, so that they need no rounding."""
        op, dtype, _, (term,), _ = self.body[reduction]
        product, _, _, factors, _ = self.body[term]
        is_sum = op.combiner is Op.ADD and dtype in FLOATS and term not in self.cached
        is_sum = is_sum and term not in self.stores and sum(term in x.args for x in self.body) == 1
        return factors[0] if is_sum and product is Op.MULTIPLY and factors[0] == factors[1] else None

    def stores_at(self, level: Level) -> dict[int, int]:
        """The value of each operand that is stored per element or, otherwise, per row."""
        per_element = level is Level.ELEMENT
        stores = enumerate(self.stores)
        return {i: value for i, value in stores if (self.body[value].level is Level.ELEMENT) == per_element}

    def _roots(self, sweep: int) -> list[int]:
        if sweep == self.depth:
            return list(self.stores_at(Level.ELEMENT).values())
        return [self.body[reduction].args[0] for reduction in self.reductions(sweep)]

    def element_ancestry(self, roots: list[int], at_hand: set[int]) -> list[int]:
        """The ELEMENT values that give `roots`, in order, down to those `at_hand`."""
        values = ancestry(self.body, roots, lambda v: v in at_hand or self.body[v].op is Op.BROADCAST)
        return [value for value in values if self.body[value].level is Level.ELEMENT]

    @cached_property
    def sweeps(self) -> list[tuple[list[int], set[int]]]:
        """For each sweep, the values that it needs, and those that it finds in buffers."""
        result, buffered = [], set(self.cached)
        for sweep in range(self.depth + 1):
            values = self.element_ancestry(self._roots(sweep), buffered)
            result.append((values, buffered))
            buffered = buffered | set(values).intersection(self.stashed)
        return result

    def cost_of(self, value: int) -> int:
        op, dtype, _, args, slot = self.body[value]
        if self.is_scattered(value):
            return _ACCESS_COSTS[Access.STRIDED] * 4 // self._lane_bytes + _INDEX_COST * len(args)
        return _ACCESS_COSTS.get(self.accesses[slot], 1) if op in (Op.LOAD, Op.GATHER) else cost(op, dtype)

    def sweep_cost(self, sweep: int) -> int:
        """Per vector."""
        values, buffered = self.sweeps[sweep]
        total = sum(1 if value in buffered else self.cost_of(value) for value in values)
        if sweep < self.depth:
            return total + sum(map(self.cost_of, self.reductions(sweep)))
        accesses = (self.accesses[operand] for operand in self.stores_at(Level.ELEMENT))
        return total + sum(_ACCESS_COSTS.get(access, 2) for access in accesses)

    def unroll(self, sweep: int) -> int:
        """How many registers wide a sweep's vectors are.

        LLVM cuts a wide vector's every operation into one per register, which interleaves independent
        chains. Unrolled one after another, they would fill the processor's scheduler before they overlapped.
        """
        # Stashing depends on the number of threads, so it must not bear on the order of a sum.
        cost = replace(self, stashed=()).sweep_cost(sweep)
        return MAX_UNROLL if cost <= 48 else 2 if cost <= 120 else 1

    def with_stash(self) -> "Recipe":
        """The same, with the values stashed that a later sweep would find costly to compute again."""
        computed, buffered = set[int](), set(self.cached)
        for sweep in range(self.depth + 1):
            for value in self.element_ancestry(self._roots(sweep), computed | buffered):
                chain = self.element_ancestry([value], buffered) if value in computed - buffered else []
                if sum(map(self.cost_of, set(chain) - buffered)) > _MAX_REPEATED_COST:
                    buffered.add(value)
            computed.update(self.element_ancestry(self._roots(sweep), buffered))
        return replace(self, stashed=tuple(sorted(buffered.difference(self.cached))))

    def row_loops(self, step: int) -> list[list[int]]:
        """A row step's values, as the loops over the block that compute them."""
        values = [v for v, x in enumerate(self.body) if x.level is Level.ROW and self._depths[v] == step]
        if step == 0:
            return [values + [v for v in self.stores if self.body[v].level is Level.UNIFORM]]
        reductions = self.reductions(step - 1)
        rest = [value for value in values if value not in reductions]
        is_chained = len(rest) <= 1 or tuple(rest) in self.chains
        return [reductions + rest] if is_chained else [reductions, *([value] for value in rest)]

    @cached_property
    def slots(self) -> dict[int, int]:
        """The ROW values that outlive their loop, each with its place among the block's arrays."""
        loops = (loop for step in range(self.depth + 1) for loop in self.row_loops(step))
        loop_of = {value: number for number, loop in enumerate(loops) for value in loop}
        outliving = {
            arg
            for value, instruction in enumerate(self.body)
            for arg in instruction.args
            if self.body[arg].level is Level.ROW and loop_of[arg] != loop_of.get(value)
        }
        return {value: slot for slot, value in enumerate(sorted(outliving))}

    @cached_property
    def partials_per_segment(self) -> int:
        return max((len(self.reductions(sweep)) for sweep in range(self.depth)), default=0)

    @cached_property
    def cache_sources(self) -> list[int]:
        """The operands that the cached values are computed from."""
        values = self.element_ancestry(list(self.cached), set())
        return [self.body[value].slot for value in values if self.body[value].op in ACCESSES]
