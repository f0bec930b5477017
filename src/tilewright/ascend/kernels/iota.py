"""An iota as a table in GM, from which fused kernels load it like any operand."""

from dataclasses import replace

import numpy as np

from tilewright.ascend.chips import Chip
from tilewright.ir.dtypes import FLOAT32, FLOATS
from tilewright.ir.errors import UnsupportedError
from tilewright.ir.mapreduce import Instruction, Level, MapReduce
from tilewright.ir.ops import Op
from tilewright.ir.program import Draft
from tilewright.ir.sizes import highest

MAX_IOTA_ELEMS = 1 << 24  # as far as float32 counts


def tabulate_iotas(work: MapReduce, draft: Draft, chip: Chip) -> MapReduce:
    """The table is of float32. A clip, which changes nothing, shows how small the integers made of it are."""
    views, constants, body, renamed = list(work.views), list(work.constants), list[Instruction](), list[int]()

    def add(instruction: Instruction) -> int:
        body.append(instruction)
        return len(body) - 1

    for x in work.body:
        if x.op is not Op.IOTA:
            renamed.append(add(x._replace(args=tuple(renamed[arg] for arg in x.args))))
            continue
        view = views[x.slot]
        count = highest(view.byte_range[1] // view.dtype.itemsize)
        if count > MAX_IOTA_ELEMS:
            raise UnsupportedError(f"Tilewright counts to {MAX_IOTA_ELEMS:,} on {chip}, not to {count:,}")
        table = draft.add_weight(np.arange(count, dtype=FLOAT32))
        offset, *strides = (step // view.dtype.itemsize * 4 for step in (view.offset_bytes, *view.strides))
        views[x.slot] = table._replace(shape=view.shape, strides=tuple(strides), offset_bytes=offset)
        value = add(x._replace(op=Op.LOAD, dtype=FLOAT32))
        if x.dtype not in FLOATS:
            last = add(Instruction(Op.CONSTANT, FLOAT32, Level.UNIFORM, slot=len(constants)))
            constants.append(count - 1)
            for op, others in ((Op.ABS, ()), (Op.MINIMUM, (last,))):
                value = add(Instruction(op, FLOAT32, x.level, (value, *others)))
        renamed.append(value if x.dtype == FLOAT32 else add(Instruction(Op.CAST, x.dtype, x.level, (value,))))
    stores = tuple(renamed[value] for value in work.stores)
    return replace(work, views=tuple(views), body=tuple(body), stores=stores, constants=tuple(constants))
