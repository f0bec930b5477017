"""What must hold of every program and body. The tests check it after each pass."""

import os
from collections.abc import Sized

from tilewright.ir.chain import Chain
from tilewright.ir.copy import Copy, MetadataCopy
from tilewright.ir.dtypes import BOOL, FLOATS, INT32, INT64
from tilewright.ir.errors import InternalError
from tilewright.ir.indexed import Scan, Scatter
from tilewright.ir.layout import Layout
from tilewright.ir.mapreduce import Instruction, Level, MapReduce
from tilewright.ir.matmul import B, Matmul
from tilewright.ir.ops import ACCESSES, Kind, Op
from tilewright.ir.overlap import may_overlap_itself
from tilewright.ir.packing import WORD
from tilewright.ir.products import OUT, Map
from tilewright.ir.program import Program, Role, Step

IS_ON = bool(os.environ.get("TILEWRIGHT_VERIFY"))


class Malformed(InternalError):
    """A program breaks a rule of the grammar."""


def _require(condition: object, rule: str) -> None:
    if not condition:
        raise Malformed(rule)


def verify_program(program: Program, when: str) -> None:
    place = "the program"
    try:
        _verify_buffers(program)
        defined = set(program.with_role(Role.INPUT, Role.STATE, Role.WEIGHT, Role.IOTA))
        proved = set[object]()  # a model's layers repeat a few steps
        for number, step in enumerate(program.steps):
            place = f"step {number}"
            for buffer in step.buffers:
                _require(0 <= buffer < len(program.buffers), f"there is no buffer #{buffer}")
            buffers = (
                (program.buffers[x].layout, program.buffers[x].role, x in defined) for x in step.buffers
            )
            if (claim := (step.renamed(lambda _: 0), *buffers)) not in proved:
                _verify_views(step, program, defined)
                _verify_work(step)
                proved.add(claim)
            defined.update(view.buffer for view in step.writes)
        place = "the program"
        _require(
            all(x in defined or not program.buffers[x].layout.nbytes for x in program.results),
            "a result is never written",
        )
        if program.arena_bytes:
            _verify_arena(program)
    except Malformed as error:
        raise Malformed(f"{place} is malformed {when}: {error}") from None


def _verify_buffers(program: Program) -> None:
    given = program.with_role(Role.INPUT, Role.STATE)
    _require(given == list(range(len(given))), "the caller's buffers do not come first")
    in_call_order = [*given, *program.with_role(Role.RESULT), *program.with_role(Role.WEIGHT)]
    _require(program.parameters == in_call_order, "a weight comes before a result")
    _require(
        set(program.results) <= {*program.with_role(Role.STATE, Role.RESULT)}, "a result has another role"
    )
    _require(sorted(program.weights) == program.with_role(Role.WEIGHT), "weights and their buffers differ")
    for buffer, array in program.weights.items():
        layout = program.buffers[buffer].layout
        _require((array.shape, array.strides, array.dtype) == layout, f"weight #{buffer} is not {layout}")


def _verify_views(step: Step, program: Program, defined: set[int]) -> None:
    bodies = [step.body] if isinstance(step, MapReduce) else [x.body for x in _maps_of(step)]
    accesses = {x.slot: x.op for body in bodies for x in body if x.op in ACCESSES}
    for x in (x for body in bodies for x in body if x.op in ACCESSES):
        _require(accesses[x.slot] is x.op, f"view {x.slot} is read in two ways")
    for operand, view in enumerate(step.views):
        _require(len(view.shape) == len(view.strides) and min(view.shape, default=0) >= 0, "a bad shape")
        layout, role, _ = program.buffers[view.buffer]
        (low, high), (start, stop) = layout.byte_range, view.byte_range
        _require(start == stop or low <= start <= stop <= high, f"view {operand} leaves its buffer")
        _require(
            (role is Role.IOTA) == (accesses.get(operand) is Op.IOTA), f"view {operand} is misread as an iota"
        )
        is_indexed = accesses.get(operand) is Op.GATHER or (isinstance(step, Scatter) and not operand)
        _require(bool(view.indirect) == is_indexed, f"view {operand} has no indices, or has no use for them")
        _require(all(index.extent > 0 for index in view.indirect), f"no index into view {operand} is good")
        if operand < step.write_count:
            _require(
                role not in (Role.INPUT, Role.WEIGHT, Role.IOTA),
                f"view {operand} is written, and its role is {role}",
            )
        else:
            _require(view.buffer in defined or start == stop, f"view {operand} is read before it is written")


def _verify_work(step: Step) -> None:
    match step:
        case Copy(views):
            _require(
                len(views) == 2 and step.dst[1::2] == step.src[1::2], "dst and src differ in shape or width"
            )
            _require(min(step.dst.shape, default=2) > 1 and all(step.dst.strides), "an axis is idle")
            _require(step.overlapping or min(step.dst.strides, default=1) > 0, "dst runs backwards")
        case MetadataCopy(views):
            _require(
                len(views) == 8 and all(view.layout.is_dense for view in views), "it needs 8 dense views"
            )
            _require([x.layout.size for x in views[2:]] == [step.rank, step.rank, 1] * 2, "ranks differ")
        case Matmul() | Chain():
            _verify_products(step)
        case MapReduce():
            verify_body(step)
        case Scatter((dst, values, *indices)):
            _verify_one_shape(step)
            _require(len(indices) == len(dst.indirect) and dst.dtype == values.dtype, "its views disagree")
            _require(all(view.dtype.kind in "iu" for view in indices), "an index is no integer")
        case Scan((dst, src)):
            _verify_one_shape(step)
            _require(
                dst.shape and dst.dtype == src.dtype and step.reduction.kind is Kind.REDUCTION, "no scan"
            )
        case _:
            raise Malformed("it has the wrong number of views")


def _maps_of(step: Step) -> list[Map]:
    maps = [formula for _, formula in step.maps] if isinstance(step, Matmul | Chain) else []
    return [step.middle, *maps] if isinstance(step, Chain) else maps


def _verify_products(work: Matmul | Chain) -> None:
    views, mapped = work.views, [operand for operand, _ in work.maps]
    _require(len(views) >= work.factors.stop and all(len(x.shape) >= 2 for x in views), "it lacks a matrix")
    _require(len(set(mapped)) == len(mapped) and {*mapped} <= {OUT, *work.factors}, "a map is on no operand")
    slots = sorted(slot for formula in _maps_of(work) for slot in formula.slots)
    first = work.factors.stop + (isinstance(work, Matmul) and work.bias is not None)
    _require(slots == list(range(first, len(views))), "its other views are not one map's each")
    extents: dict[str, int] = {}
    for view, names in zip(views, work.matrix_axes, strict=True):
        matrix = tuple(map(extents.setdefault, names, view.shape[-2:]))
        _require(view.shape == work.batch + matrix, "the shapes do not multiply")
    _require(work.out.layout.size and not may_overlap_itself(work.out.layout), "out is empty or overlaps")
    for formula in _maps_of(work):
        _verify_map(work, formula)
    for operand, formula in work.maps:
        _require(all(x.level is not Level.ROW for x in formula.body), "a map is not elementwise")
        outer = formula.result_dtype if operand == OUT else formula.input_dtype
        _require(len(formula.results) == 1 and outer == views[operand].dtype, "a map misses its view")
    dtypes = [work.inner_dtype(operand) for operand in (OUT, *range(work.factors.start, first))]
    is_float = dtypes[OUT] in FLOATS
    _require(is_float or (dtypes[OUT] == INT32 and isinstance(work, Matmul)), "no product gives its dtype")
    _require(
        all(x in FLOATS if x.kind not in "iu" else x.isnative and x.itemsize <= 4 for x in dtypes)
        and (is_float or all(x.kind in "iu" for x in dtypes)),
        "an operand has a dtype that its sums cannot take",
    )
    if isinstance(work, Chain):
        weights, *others = (work.middle.body[value] for value in work.middle.results)
        _require(all(extents.values()) and weights.level is Level.ELEMENT, "it has no second product")
        for view, value in zip(work.writes[1:], others, strict=True):
            is_per_row = value.level is not Level.ELEMENT and not view.column_stride
            _require(is_per_row and view.dtype == value.dtype, "a row's result misses its view")
    elif packing := work.packing:
        _require(packing.is_valid and work.k and not work.map_on(B), "there is no such packing")
        _require(
            (work.b.shape[-2:], work.b.dtype) == (packing.shape(work.k, work.n), WORD), "b is not packed"
        )
        is_dense = work.b.strides[-2:] == Layout.dense(work.b.shape[-2:], WORD).strides
        _require(is_dense and is_float == (packing.dtype in FLOATS), "b is not packed")


def _verify_map(work: Matmul | Chain, formula: Map) -> None:
    body = formula.body
    _require(sum(x.op is Op.INPUT for x in body) == 1, "a map has no one input")
    _require(formula.results and all(0 <= x < len(body) for x in formula.results), "a map has no result")
    for value, instruction in enumerate(body):
        op, dtype, level, args, slot = instruction
        _require(all(0 <= arg < value for arg in args), f"%{value} of a map uses a later value")
        if op is Op.INPUT:
            _require(level is Level.ELEMENT and not args, "a map's input is no element")
        elif op in ACCESSES:
            moves = level is Level.ELEMENT or (level is Level.ROW and not work.views[slot].column_stride)
            _require(op is not Op.GATHER and not args and moves, f"%{value} of a map is no plain access")
            _require(work.views[slot].dtype == dtype, f"view {slot} is not of {dtype}")
        else:
            _verify_operation(instruction, [body[arg] for arg in args], formula.constants, work.scalars)


def _verify_one_shape(step: Step) -> None:
    shapes = {view.shape for view in step.views}
    _require(len(shapes) == 1 and all(*shapes), "the views are empty, or differ in shape")


def verify_body(work: MapReduce) -> None:
    _verify_one_shape(work)
    _require(0 <= work.swept_rank <= len(work.axes), "more axes are swept than there are")
    for value, instruction in enumerate(work.body):
        try:
            _require(all(0 <= arg < value for arg in instruction.args), "uses a later value")
            _verify_instruction(work, instruction, [work.body[arg] for arg in instruction.args])
        except Malformed as error:
            raise Malformed(f"%{value} ({instruction.op}) {error}") from None
    _require(0 < len(work.stores) <= len(work.views), "it stores nothing, or has too few views")
    for operand, value in enumerate(work.stores):
        _require(0 <= value < len(work.body), f"there is no %{value} to store")
        _verify_access(work, operand, work.body[value])


def _verify_instruction(work: MapReduce, instruction: Instruction, args: list[Instruction]) -> None:
    op, _, level, _, slot = instruction
    if op not in ACCESSES:
        _verify_operation(instruction, args, work.constants, work.scalars)
        return
    levels = {x.level for x in args}
    _require(len(work.stores) <= slot < len(work.views), "names no view that is read")
    _require(
        [x.dtype for x in args] == [INT64] * len(work.views[slot].indirect), "lacks an int64 for each index"
    )
    _require(levels <= {Level.UNIFORM, level}, "mixes levels")
    _verify_access(work, slot, instruction, by_index=Level.ELEMENT in levels)


def _verify_operation(
    instruction: Instruction, args: list[Instruction], constants: Sized, scalars: Sized
) -> None:
    op, dtype, level, _, slot = instruction
    _require(op.arity in (len(args), None), f"has {len(args)} arguments")
    levels, dtypes = {x.level for x in args}, [x.dtype for x in args]
    if op in (Op.CONSTANT, Op.SCALAR):
        _require(0 <= slot < len(constants if op is Op.CONSTANT else scalars), "has no value")
        _require(level is Level.UNIFORM, "is not uniform")
    elif op is Op.BROADCAST:
        _require(args[0].level < level is Level.ELEMENT and dtypes == [dtype], "does not repeat along a row")
    elif op.kind is Kind.REDUCTION:
        _require((levels, level, dtypes) == ({Level.ELEMENT}, Level.ROW, [dtype]), "does not reduce a row")
    else:
        _require(op.kind in (Kind.ELEMENTWISE, Kind.COMPARISON), "is for graphs only")
        _require(levels - {Level.UNIFORM} == {level} - {Level.UNIFORM}, "mixes levels")
        if op is Op.WHERE:
            _require(dtypes == [BOOL, dtype, dtype], "mixes dtypes")
        elif op.kind is Kind.COMPARISON:
            _require(dtypes[0] == dtypes[1] and dtype == BOOL, "mixes dtypes")
        elif op is Op.BITCAST:
            _require(dtypes[0].itemsize == dtype.itemsize, "changes the width")
        elif op is not Op.CAST:
            _require(set(dtypes) == {dtype}, "mixes dtypes")


def _verify_access(work: MapReduce, operand: int, value: Instruction, *, by_index: bool = False) -> None:
    _require(work.views[operand].dtype == value.dtype, f"view {operand} is not of {value.dtype}")
    moves = by_index or any(axis.strides[operand] for axis in work.swept)
    _require(moves == (value.level is Level.ELEMENT) or not work.swept, f"view {operand} has another level")


def _verify_arena(program: Program) -> None:
    lives: dict[int, list[int]] = {}
    for number, step in enumerate(program.steps):
        for buffer in step.buffers:
            if program.buffers[buffer].role is Role.TEMPORARY:
                lives.setdefault(buffer, [number, number])[1] = number
    spans = {
        x: [program.buffers[x].offset_bytes + end for end in program.buffers[x].layout.byte_range]
        for x in lives
    }
    live: list[int] = []
    for buffer, (first, _) in lives.items():
        start, stop = spans[buffer]
        _require(0 <= start <= stop <= program.arena_bytes, f"#{buffer} leaves the arena")
        live = [other for other in live if lives[other][1] >= first]
        for other in live:
            if max(start, spans[other][0]) < min(stop, spans[other][1]):
                is_handed_on = lives[other][1] == first and spans[other] == spans[buffer]
                is_safe = is_handed_on and program.steps[first].may_overwrite(other, buffer)
                _require(is_safe, f"#{other} and #{buffer} share memory while both are live")
        live.append(buffer)
