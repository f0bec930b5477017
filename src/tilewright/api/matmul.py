"""`tw.matmul`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from tilewright.api.dispatch import Operator
from tilewright.compiler.request import Request, lower_safely
from tilewright.compiler.targets import Target
from tilewright.ir.dtypes import promote, require_float
from tilewright.ir.layout import Layout
from tilewright.ir.matmul import Matmul, product_shape
from tilewright.ir.program import Program
from tilewright.runtime.arrays import Array


def matmul(a: Array, b: Array, bias: Array = None, *, out: Array = None, target: Target = "cpu") -> Array:
    """`a @ b + bias` by numpy.matmul's shape rules. `bias` broadcasts to the product's shape."""
    return _MATMUL((a, b) if bias is None else (a, b, bias), (), (), out, target)


def _lower(request: Request) -> Program:
    for name, layout in zip(("a", "b", "bias"), request.inputs, strict=False):
        require_float(name, layout.dtype)
    a, b, *bias = request.inputs
    result = Layout.dense(product_shape(a.shape, b.shape), promote(*(x.dtype for x in request.inputs)))
    if bias:
        bias[0].broadcast_to(result.shape, "bias")
    draft = request.start_program(result)
    if result.size:
        draft.steps.append(Matmul.between(*map(draft.whole, (*draft.results, *range(len(request.inputs))))))
    return draft.finish()


def _formula(arrays: Sequence[Any], statics: Any, scalars: Any) -> Any:
    a, b, *bias = arrays
    product = a @ b
    return product + np.broadcast_to(bias[0], product.shape) if bias else product


_MATMUL = Operator("matmul", partial(lower_safely, _lower), _formula)
