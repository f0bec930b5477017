"""Rules for the nodes that give a size. They take no context, and their numbers may bind late."""

import operator
from collections.abc import Callable

import torch

from tilewright.ir.sizes import maximum, minimum

SIZE_RULES: dict[object, Callable[..., int]] = {
    **{op: op for op in (operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod)},
    operator.neg: operator.neg,
    torch.sym_max: maximum,
    torch.sym_min: minimum,
    torch.sym_sum: sum,
    torch.ops.aten.sym_size.int: lambda x, dim: x.shape[dim],
    torch.ops.aten.sym_numel.default: lambda x: x.size,
}
