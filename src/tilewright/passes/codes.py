"""Quantised factors for a target that reads no packing: int8 codes, and a prologue that scales them."""

from dataclasses import replace

import numpy as np

from tilewright.ir.backend import Options
from tilewright.ir.bodies import BodyWriter
from tilewright.ir.constants import Constant
from tilewright.ir.dtypes import FLOAT32, FLOATS, INT8
from tilewright.ir.mapreduce import Level
from tilewright.ir.matmul import A, B, Matmul
from tilewright.ir.ops import Op
from tilewright.ir.products import Map
from tilewright.ir.program import Draft
from tilewright.ir.quantised import BITS, Codes, pack
from tilewright.ir.sizes import dims_of
from tilewright.passes.optimisations import Outcome


def with_codes(work: Matmul, constants: dict[int, Constant], draft: Draft, options: Options) -> Matmul:
    for operand in (B, A):
        view = work.views[operand]
        if view.buffer not in constants or work.map_on(operand) or any(view.batch_strides):
            continue
        matrix = view._replace(shape=view.shape[-2:], strides=view.strides[-2:])
        if dims_of(matrix) or not matrix.layout.size or view.dtype not in FLOATS:
            continue
        factor = constants[view.buffer].viewed(matrix if operand == B else matrix.turned)
        if isinstance(factor.store, Codes) or options.weights:
            work = _scaled(work, operand, factor, draft, options)
    return work


def _scaled(work: Matmul, operand: int, factor: Constant, draft: Draft, options: Options) -> Matmul:
    """`factor` is the operand as [k, channels]."""
    (depth, channels), view = factor.shape, work.views[operand]
    packed = pack(factor, BITS[options.weights] if options.weights else None)
    if packed is not None and not packed.packing.across:
        codes, scales = (x[:channels] for x in packed.packing.codes_and_scales(packed.words))
        if (scales == scales[:, :1]).all():
            arrays = codes[:, :depth].copy(), scales[:, :1].astype(FLOAT32)
            parts = (
                draft.add_weight(np.ascontiguousarray(x)).broadcast_to((channels, depth)) for x in arrays
            )
            stored, scale = ((x.turned if operand == B else x).broadcast_to(view.shape) for x in parts)
            w = BodyWriter([*work.views[:operand], stored, *work.views[operand + 1 :]], work.scalars)
            code = w.cast(w.add(Op.INPUT, INT8, level=Level.ELEMENT), FLOAT32)
            result = w.cast(w.apply(Op.MULTIPLY, code, w.access(Op.LOAD, scale)), view.dtype)
            maps = (*work.maps, (operand, Map(tuple(w.body), (result,))))
            return replace(work, views=tuple(w.views), maps=maps).noted(
                Outcome("prepack", True, "int8 codes, and a scale for each channel")
            )
    return work.noted(
        Outcome("prepack", False, "this target keeps codes only with one scale for each channel")
    )
