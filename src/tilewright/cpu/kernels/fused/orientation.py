"""Which axes a kernel's vectors can run along, given how its operands lie in memory."""

from dataclasses import replace

from tilewright.cpu.kernels.fused.recipe import MAX_UNROLL, Access, Recipe
from tilewright.cpu.kernels.fused.tiling import inner_axes
from tilewright.ir.axes import Axis, merge_axes
from tilewright.ir.dtypes import FLOATS, DType
from tilewright.ir.mapreduce import Instruction, Level, MapReduce
from tilewright.ir.ops import ACCESSES, REDUCTIONS, Op
from tilewright.ir.sizes import at_most, same, typical

# Shorter sides leave a transposed tile so empty that moving each lane by itself is as quick.
_MIN_TRANSPOSED_ELEMS = 6
# Longer groups fill vectors by themselves, and adding up their columns one by one would lose accuracy.
_MAX_GROUP_ELEMS = 64
# Longer rows gain nothing from going several at a time.
_MAX_SHORT_ELEMS = 512


def _bare(work: MapReduce) -> Recipe:
    return Recipe(work.body, work.stores, ())


def _per_element(work: MapReduce) -> dict[int, int]:
    """The itemsize of each operand that is moved once per element."""
    return {i: x.dtype.itemsize for i, x in enumerate(_bare(work).operands) if x.level is Level.ELEMENT}


def _plainly_moved(work: MapReduce) -> dict[int, int]:
    """Those of them that are neither gathered nor computed."""
    others = {x.slot for x in work.body if x.op in (Op.GATHER, Op.IOTA)}
    return {operand: itemsize for operand, itemsize in _per_element(work).items() if operand not in others}


def _same_in_every_lane(work: MapReduce, accesses: list[Access], along_rows: bool) -> tuple[int, ...]:
    """Of integers and booleans only: it is indices that gain, whose gathers become plain loads."""
    alike: set[int] = set()
    for value, (op, dtype, level, args, slot) in enumerate(work.body):
        moves = op in REDUCTIONS or (op in ACCESSES and accesses[slot] is not Access.SAME)
        is_given = level is Level.UNIFORM or (op is Op.BROADCAST and along_rows)
        if dtype not in FLOATS and (is_given or (not moves and alike.issuperset(args))):
            alike.add(value)
    return tuple(sorted(alike))


def recipe_for(work: MapReduce, along_rows: bool, group: Axis | None = None) -> Recipe:
    kept, swept = inner_axes(work)
    itemsizes = _plainly_moved(work)
    accesses = []
    for operand, (_, dtype, level, _, _) in enumerate(_bare(work).operands):
        axis = kept if level is not Level.ELEMENT else swept if along_rows else group or kept
        stride = axis.strides[operand] if axis.extent > 1 else dtype.itemsize
        accesses.append({dtype.itemsize: Access.DENSE, 0: Access.SAME}.get(stride, Access.STRIDED))
    is_torn = not along_rows and any(accesses[operand] is Access.DENSE for operand in itemsizes)
    if is_torn and typical(swept.extent) >= _MIN_TRANSPOSED_ELEMS:
        for operand, itemsize in itemsizes.items():
            if accesses[operand] is Access.STRIDED and swept.strides[operand] == itemsize:
                accesses[operand] = Access.TRANSPOSED
    is_short = along_rows and len(work.swept) == 1 and at_most(swept.extent, _MAX_SHORT_ELEMS)
    is_short = is_short and typical(kept.extent) >= MAX_UNROLL and any(x.op in REDUCTIONS for x in work.body)
    return Recipe(
        work.body, work.stores, tuple(accesses), _same_in_every_lane(work, accesses, along_rows), is_short
    )


def group_of(work: MapReduce) -> Axis | None:
    """The innermost of several swept axes, if every operand goes straight on from its end to the next row."""
    kept, group = inner_axes(work)
    if len(work.swept) < 2 or not at_most(group.extent, _MAX_GROUP_ELEMS):
        return None
    adjoin = all(same(kept.strides[x], group.extent * group.strides[x]) for x in _per_element(work))
    return group if adjoin else None


def for_transposing(work: MapReduce) -> MapReduce:
    """Elementwise work with its rows along the first result, and side by side where an input is dense.

    Memory is then read in long streams and written in whole lines. Other work is returned as it is.
    """
    recipe, itemsizes = _bare(work), _plainly_moved(work)
    if recipe.depth or recipe.stores_at(Level.ROW):
        return work
    axes = [*work.kept, *work.swept]
    long_axes = [axis for axis in axes if typical(axis.extent) >= _MIN_TRANSPOSED_ELEMS]
    along = next((axis for axis in long_axes if axis.strides[0] == itemsizes[0]), None)
    if along is None:
        return work
    torn = [
        operand for operand, itemsize in itemsizes.items() if abs(typical(along.strides[operand])) > itemsize
    ]
    across = next((axis for x in torn for axis in long_axes if axis.strides[x] == itemsizes[x]), None)
    if across is None:
        return work
    outer = merge_axes(axis for axis in axes if axis is not along and axis is not across)
    return _with_levels_anew(work.with_axes((*outer, across), (along,)))


def _with_levels_anew(work: MapReduce) -> MapReduce:
    """Elementwise work whose rows have changed, and with them what stays the same along a row."""
    body: dict[Instruction, int] = {}  # with each one's position
    levels: list[Level] = []
    renamed: list[int] = []

    def add(instruction: Instruction) -> int:
        levels.extend([instruction.level] * (instruction not in body))
        return body.setdefault(instruction, len(body))

    def along_row(value: int, dtype: DType) -> int:
        return (
            value
            if levels[value] is Level.ELEMENT
            else add(Instruction(Op.BROADCAST, dtype, Level.ELEMENT, (value,)))
        )

    for x in work.body:
        args = [renamed[arg] for arg in x.args]
        if x.op is Op.BROADCAST:
            renamed.append(args[0])
            continue
        level = max((levels[arg] for arg in args), default=Level.UNIFORM)
        if x.op in ACCESSES:
            level = max(level, Level.ELEMENT if work.swept[-1].strides[x.slot] else Level.ROW)
        if level is Level.ELEMENT:
            pairs = zip(args, x.args, strict=True)
            args = [
                along_row(new, work.body[old].dtype) if levels[new] is Level.ROW else new
                for new, old in pairs
            ]
        renamed.append(add(x._replace(args=tuple(args), level=level)))
    stores = tuple(along_row(renamed[value], work.body[value].dtype) for value in work.stores)
    return replace(work, body=tuple(body), stores=stores)
