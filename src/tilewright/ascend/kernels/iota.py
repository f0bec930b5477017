"""An iota as a table in GM, from which fused kernels load it like any operand."""

from dataclasses import replace

import numpy as np

from tilewright.ascend.chips import Chip
from tilewright.ir.errors import UnsupportedError
from tilewright.ir.mapreduce import MapReduce
from tilewright.ir.ops import Op
from tilewright.ir.program import Draft, Role

MAX_IOTA_ELEMS = 1 << 24  # as far as float32 counts


def tabulate_iotas(work: MapReduce, draft: Draft, chip: Chip) -> MapReduce:
    for buffer in (work.views[x.slot].buffer for x in work.body if x.op is Op.IOTA):
        layout, role, _ = draft.buffers[buffer]
        if layout.size > MAX_IOTA_ELEMS:
            raise UnsupportedError(f"{chip} counts to {MAX_IOTA_ELEMS:,} in a kernel, not to {layout.size:,}")
        if role is Role.IOTA:
            draft.buffers[buffer] = draft.buffers[buffer]._replace(role=Role.WEIGHT)
            draft.weights[buffer] = np.arange(layout.size).astype(layout.dtype)
    return replace(work, body=tuple(x._replace(op=Op.LOAD) if x.op is Op.IOTA else x for x in work.body))
