"""The three optimisations of a fused kernel, as far as they are independent of hardware.

Each pass finds its opportunity in the kernel's structure and strides, and then asks the target, which may
object. Where one declines, the plain path stays and the others still run.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

from tilewright.ir import verify
from tilewright.ir.choice import Ineligible
from tilewright.ir.mapreduce import Instruction, Level, MapReduce, sweeps_before
from tilewright.ir.ops import ACCESSES, ELEMENTWISE, Op
from tilewright.ir.sizes import sample


class Outcome(NamedTuple):
    """What became of one optimisation."""

    name: str
    was_applied: bool
    detail: str

    def __str__(self) -> str:
        return f"{self.name}: {'applied' if self.was_applied else 'declined'} ({self.detail})"


@dataclass(frozen=True)
class Optimised:
    """A kernel, and what the passes have settled about its values."""

    work: MapReduce
    cached: tuple[int, ...] = ()  # ELEMENT values produced at refresh points only, and otherwise reused
    chains: tuple[tuple[int, ...], ...] = ()  # ROW values that are computed together, in registers
    outcomes: tuple[Outcome, ...] = ()
    dumps: tuple[tuple[str, Callable[[], str]], ...] = ()
    in_chunks: bool = False  # whether the target takes each row in several chunks
    cached_per_row: tuple[int, ...] = ()  # broadcasts of a row's inputs, made for its first chunk only

    def listing(self) -> str:
        caches = [("cached", self.cached), ("cached per row", self.cached_per_row)]
        groups = [group for group in caches if group[1]] + [("chain", chain) for chain in self.chains]
        return "\n".join([self.work.listing(), *(f"  {kind} {_names(values)}" for kind, values in groups)])


class Limits(Protocol):
    """A target's say in each pass. To object, a method raises `Ineligible` with the reason."""

    def check_merge(self, work: MapReduce, survivor: int, duplicate: int) -> None: ...

    def check_cache(self, work: MapReduce, values: tuple[int, ...]) -> None: ...

    def check_chain(self, work: MapReduce, values: tuple[int, ...]) -> None: ...


def broadcast_cse(kernel: Optimised, limits: Limits) -> tuple[Optimised, str]:
    """Of the broadcasts of one value that comes from a reduction, scaled or not, keep the earliest.

    A kernel has one iteration space, so they agree in dtype, axes and view, and the earliest precedes
    every consumer. Consumers that become equal are merged as well.
    """
    work = kernel.work
    body: list[Instruction] = []
    renamed: list[int] = []
    earliest: dict[Instruction, int] = {}
    removed, reason = 0, "no result of a reduction is broadcast twice"
    for value, instruction in enumerate(work.body):
        instruction = instruction._replace(args=tuple(renamed[arg] for arg in instruction.args))
        survivor = earliest.setdefault(instruction, value)
        if survivor != value and instruction.op is Op.BROADCAST:
            try:
                limits.check_merge(work, survivor, value)
                removed += 1
            except Ineligible as objection:
                survivor, reason = value, str(objection)
        renamed.append(len(body) if survivor == value else renamed[survivor])
        body += [instruction] * (survivor == value)
    if not removed:
        raise Ineligible(reason)
    work = replace(work, body=tuple(body), stores=tuple(renamed[value] for value in work.stores))
    return replace(kernel, work=work), f"{removed} repeated broadcast{'s' * (removed > 1)} removed"


def input_cache(kernel: Optimised, limits: Limits) -> tuple[Optimised, str]:
    """Cache the ends of the chains that stay the same from each row to the next, such as a norm's weight.

    If rows are taken in chunks, the chains that stay the same from chunk to chunk are cached as well.
    """
    work, outcomes = kernel.work, []
    per_row = _broadcast_inputs(work) if kernel.in_chunks else ()
    try:
        kernel = replace(kernel, cached=_shared_by_rows(work, limits))
        outcomes.append(f"{_names(kernel.cached)} reused from row to row")
    except Ineligible:
        if not per_row:
            raise
    if per_row:
        limits.check_cache(work, per_row)
        outcomes.append(f"{_names(per_row)} reused from chunk to chunk")
    return replace(kernel, cached_per_row=per_row), "; ".join(outcomes)


def _broadcast_inputs(work: MapReduce) -> tuple[int, ...]:
    """The broadcasts of ROW values that need no reduction."""
    body, depths = work.body, sweeps_before(work.body)
    broadcasts = (value for value, x in enumerate(body) if x.op is Op.BROADCAST and not depths[value])
    return tuple(value for value in broadcasts if body[body[value].args[0]].level is Level.ROW)


def _shared_by_rows(work: MapReduce, limits: Limits) -> tuple[int, ...]:
    if not work.kept:
        raise Ineligible("there is only one row")
    invariant = invariant_values(work)
    wanted = {*work.stores, *(arg for v, x in enumerate(work.body) if v not in invariant for arg in x.args)}
    cached = tuple(sorted(value for value in invariant & wanted if work.body[value].level is Level.ELEMENT))
    if not cached:
        raise Ineligible("every input changes from row to row")
    limits.check_cache(work, cached)
    return cached


def invariant_values(work: MapReduce) -> set[int]:
    """The values that do not change along the innermost kept axis, and need no per-row value."""
    invariant: set[int] = set()
    for value, (op, _, level, args, slot) in enumerate(work.body):
        moves = op in ACCESSES and work.kept[-1].strides[slot] != 0
        if level is not Level.ROW and not moves and invariant.issuperset(args):
            invariant.add(value)
    return invariant


def vf_fusion(kernel: Optimised, limits: Limits) -> tuple[Optimised, str]:
    """Join the elementwise operations that follow a sweep's reductions, such as divide, add, rsqrt.

    Each chain is a run of such values in the body's order, as long as the target allows.
    """
    work = kernel.work
    depths = sweeps_before(work.body)
    runs: dict[int, list[tuple[int, ...]]] = {}
    reason = "no two elementwise operations follow a reduction"
    for value, instruction in enumerate(work.body):
        if depths[value] and instruction.level is Level.ROW and instruction.op in ELEMENTWISE:
            chains = runs.setdefault(depths[value], [()])
            try:
                limits.check_chain(work, (*chains[-1], value))
                chains[-1] += (value,)
            except Ineligible as objection:
                reason = str(objection)
                chains.append((value,) if _allows_chain(limits, work, value) else ())
    fused = tuple(chain for depth in sorted(runs) for chain in runs[depth] if len(chain) > 1)
    if not fused:
        raise Ineligible(reason)
    described = ("-".join(work.body[value].op for value in chain) for chain in fused)
    return replace(kernel, chains=fused), f"{'; '.join(described)} in registers"


def _allows_chain(limits: Limits, work: MapReduce, value: int) -> bool:
    try:
        limits.check_chain(work, (value,))
    except Ineligible:
        return False
    return True


KERNEL_PASSES = (
    broadcast_cse,  # first: it renumbers the values that the others name
    input_cache,
    vf_fusion,
)


def optimise(
    work: MapReduce, limits: Limits, disable: frozenset[str], *, in_chunks: bool = False
) -> Optimised:
    """Run the passes that are not disabled, with a note on what became of each."""
    kernel = Optimised(work, dumps=(("partition", work.listing),), in_chunks=in_chunks)
    for run in KERNEL_PASSES:
        name = run.__name__
        try:
            if name in disable:
                raise Ineligible("disabled")
            kernel, detail = run(kernel, limits)
            outcome = Outcome(name, True, detail)
        except Ineligible as reason:
            outcome = Outcome(name, False, str(reason))
        if verify.IS_ON:
            verify.verify_body(sample(kernel.work))
        dump = name, kernel.listing
        kernel = replace(kernel, outcomes=(*kernel.outcomes, outcome), dumps=(*kernel.dumps, dump))
    return kernel


def _names(values: tuple[int, ...]) -> str:
    return ", ".join(f"%{value}" for value in values)
